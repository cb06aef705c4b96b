"""Compare the time to reach the best test log-loss that myFM achieves within 200 sweeps.

bayesctr's time includes reading the click log and training. myFM's time includes only its sweeps.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bayesctr
from bayesctr_model.metrics import compute_metrics
from benchmarks.common.baseline_process import run_baseline
from benchmarks.common.myfm_inputs import MYFM_PRIORS, MYFM_RANK, write_myfm_inputs
from benchmarks.common.timing import measure_seconds
from tests.support.data.public_datasets import PUBLIC_DATASETS
from tests.support.data.wide_dataset import INTERACTION_SCALE, create_wide_log

SWEEP_COUNTS = (3, 4, 6, 8, 10, 12, 16, 20, 25, 30, 40, 50, 60, 80, 100, 120, 140, 170, 200)
"""The sweep counts at which myFM and bayesctr are evaluated."""
SIMULATED_ROW_COUNT = 300_000
REPETITION_COUNT = 3


class _Run(NamedTuple):
    """The outcome of training for `sweep_count` sweeps. `min` compares runs by `logloss` first."""

    logloss: float
    sweep_count: int
    seconds: float


def run_benchmark(data_directory):
    """Yield the rows of the result table.

    Args:
        data_directory: Directory of the public click logs. If it does not exist, only simulated
            data is used.
    """
    # Each value is a pair of training rows and test rows.
    splits = {
        f"simulated, {SIMULATED_ROW_COUNT:,} rows": [
            create_wide_log(SIMULATED_ROW_COUNT, seed, interaction_scale=INTERACTION_SCALE)
            for seed in (0, 1)
        ]
    }
    if data_directory.is_dir():
        for dataset_name, public_dataset in PUBLIC_DATASETS.items():
            splits[dataset_name] = [
                public_dataset.get_train_paths(data_directory),
                public_dataset.get_test_path(data_directory),
            ]
    yield (
        "Data",
        "myFM's best log-loss",
        "myFM's sweeps",
        "myFM's seconds",
        "bayesctr's sweeps",
        "bayesctr's seconds",
        "Ratio",
    )
    for dataset_name, (train_source, test_source) in splits.items():
        yield dataset_name, *_compare_on_split(train_source, test_source)


def _compare_on_split(train_source, test_source):
    """Return the table cells for one train/test split, without the dataset's name."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        inputs = write_myfm_inputs(train_source, test_source, directory)
        myfm_run = min(_find_best_myfm_run(inputs, prior, directory) for prior in MYFM_PRIORS)
        spec_path = directory / "spec.toml"
        spec_path.write_text(inputs.spec.to_toml())
        bayesctr_run = _find_shortest_bayesctr_run(
            train_source, test_source, spec_path, myfm_run.logloss
        )

    myfm_cells = (f"{myfm_run.logloss:.4f}", str(myfm_run.sweep_count), f"{myfm_run.seconds:.1f}")
    if bayesctr_run is None:
        return *myfm_cells, f"not within {max(SWEEP_COUNTS)}", "", ""
    speedup = myfm_run.seconds / bayesctr_run.seconds
    return (
        *myfm_cells,
        str(bayesctr_run.sweep_count),
        f"{bayesctr_run.seconds:.2f}",
        f"{speedup:.1f}",
    )


def _find_best_myfm_run(inputs, prior, directory):
    """Return myFM's `_Run` with the lowest test log-loss among `SWEEP_COUNTS`."""
    predictions_path = directory / "predictions.npy"
    elapsed_seconds = run_baseline(
        "myfm_tasks.trace_convergence",
        train_path=inputs.train_path,
        test_path=inputs.test_path,
        output_path=predictions_path,
        rank=MYFM_RANK,
        sweep_counts=SWEEP_COUNTS,
        prior=prior,
    )
    return min(
        _Run(compute_metrics(inputs.test_clicks, predictions).logloss, sweep_count, seconds)
        for predictions, sweep_count, seconds in zip(
            np.load(predictions_path), SWEEP_COUNTS, elapsed_seconds, strict=True
        )
    )


def _find_shortest_bayesctr_run(train_source, test_source, spec_path, target_logloss):
    """Return bayesctr's `_Run` with the fewest sweeps whose log-loss is at most `target_logloss`.

    Return None if no item of `SWEEP_COUNTS` achieves that log-loss.
    """
    for sweep_count in SWEEP_COUNTS:
        train_model = partial(
            bayesctr.train, train_source, spec=spec_path, sweeps=sweep_count, progress=False
        )
        logloss = train_model().evaluate(test_source)["logloss"]
        if logloss <= target_logloss:
            seconds = np.median([measure_seconds(train_model) for _ in range(REPETITION_COUNT)])
            return _Run(logloss, sweep_count, seconds)
    return None
