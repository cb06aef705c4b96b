"""Measure the test log-loss of each model of `bayesctr contest`, on samples of Avazu's data.

That command trains the ensemble that Efimov (2015) describes for the Avazu CTR contest.
"""

from bayesctr_trainer.avazu_contest.ensemble import ENSEMBLE_EXPONENTS
from tests.support.data.contest_losses import measure_contest_losses
from tests.support.data.public_datasets import PUBLIC_DATASETS


def run_benchmark(data_directory):
    """Yield the rows of the result table, for the public click logs in `data_directory`."""
    model_names = list(ENSEMBLE_EXPONENTS)
    yield "Data", *model_names, "Ensemble"
    for dataset_name, public_dataset in PUBLIC_DATASETS.items():
        if dataset_name.startswith("avazu"):
            loglosses = measure_contest_losses(public_dataset, data_directory)
            yield dataset_name, *(f"{logloss:.4f}" for logloss in loglosses)
