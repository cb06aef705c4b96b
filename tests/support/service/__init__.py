"""Test helpers for the HTTP service: a browser, a load generator and response checks."""
