"""Test the shared utilities in `bayesctr_common`."""
