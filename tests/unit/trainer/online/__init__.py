"""Unit tests of the online learner."""
