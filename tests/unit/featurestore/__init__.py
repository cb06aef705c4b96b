"""Unit tests of `bayesctr_featurestore`."""
