"""Compare the test log-loss of default training with myFM's, on samples of public click logs."""

import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from bayesctr_model.metrics import compute_metrics
from benchmarks.common.baseline_process import run_baseline
from benchmarks.common.myfm_inputs import MYFM_PRIORS, MYFM_RANK, write_myfm_inputs
from tests.support.data.public_datasets import PUBLIC_DATASETS, measure_test_logloss

SEED_COUNT = 3
"""The number of seeds with which bayesctr trains. The table's column "bayesctr" reports seed 0."""
MYFM_SWEEP_COUNT = 200
MYFM_DRAW_COUNT = 150


def run_benchmark(data_directory):
    """Yield the rows of the result table, for the public click logs in `data_directory`."""
    yield (
        "Data",
        "Constant prediction",
        "myFM",
        "bayesctr",
        "bayesctr, seeds 1 and 2",
        "bayesctr's seconds",
    )
    for dataset_name, public_dataset in PUBLIC_DATASETS.items():
        myfm_metrics = _measure_myfm_metrics(public_dataset, data_directory)
        start_time = perf_counter()
        first_seed_logloss, *other_seed_loglosses = [
            measure_test_logloss(public_dataset, data_directory, seed=seed)
            for seed in range(SEED_COUNT)
        ]
        seconds_per_seed = (perf_counter() - start_time) / SEED_COUNT
        yield (
            dataset_name,
            f"{myfm_metrics.baseline_logloss:.4f}",  # The log-loss of a constant prediction.
            f"{myfm_metrics.logloss:.4f}",
            f"{first_seed_logloss:.4f}",
            ", ".join(f"{logloss:.4f}" for logloss in other_seed_loglosses),
            f"{seconds_per_seed:.0f}",
        )


def _measure_myfm_metrics(public_dataset, data_directory):
    """Return myFM's test `Metrics` with the prior that gives the lower log-loss."""
    metrics_by_prior = []
    with tempfile.TemporaryDirectory() as directory:
        inputs = write_myfm_inputs(
            public_dataset.get_train_paths(data_directory),
            public_dataset.get_test_path(data_directory),
            Path(directory),
        )
        predictions_path = Path(directory, "predictions.npy")
        for prior in MYFM_PRIORS:
            run_baseline(
                "myfm_tasks.train_and_predict",
                train_path=inputs.train_path,
                test_path=inputs.test_path,
                output_path=predictions_path,
                rank=MYFM_RANK,
                sweep_count=MYFM_SWEEP_COUNT,
                draw_count=MYFM_DRAW_COUNT,
                prior=prior,
            )
            metrics_by_prior.append(compute_metrics(inputs.test_clicks, np.load(predictions_path)))
    return min(metrics_by_prior, key=lambda metrics: metrics.logloss)
