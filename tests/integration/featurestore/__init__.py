"""Integration tests of `bayesctr_featurestore`."""
