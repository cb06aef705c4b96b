"""Unit tests of bayesctr_model."""
