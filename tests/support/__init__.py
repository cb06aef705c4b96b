"""Helpers that the tests and the benchmarks share. This package contains no tests."""
