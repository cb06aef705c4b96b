"""Unit tests of the Gibbs sampler."""
