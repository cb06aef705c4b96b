"""Code that several benchmarks share. Unlike `benchmarks.baselines`, it may import bayesctr."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[2]
