"""Test the estimators against reference implementations of their objectives."""
