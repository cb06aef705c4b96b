"""Tests that use Redis, HTTP, Spark or subprocesses, or that train for several seconds."""
