"""Evaluate one preset on the complete public datasets, which the user must download."""

from tests.support.data.full_splits import evaluate_full_splits


def run_benchmark(data_directory, preset):
    """Yield the rows of the result table.

    Args:
        data_directory: Directory that holds the train/test splits, at the paths that
            `tests.support.data.full_splits.FULL_SPLITS` lists.
        preset: Name of the preset to train.
    """
    yield from evaluate_full_splits(data_directory, preset)
