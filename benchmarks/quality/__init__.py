"""Benchmarks of prediction quality: log-loss, calibration, interval coverage and exploration."""
