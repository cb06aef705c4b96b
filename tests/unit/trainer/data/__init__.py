"""Unit tests of the preparation of training data."""
