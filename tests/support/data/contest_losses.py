"""Evaluate the models of `bayesctr contest` on a sample of Avazu's public click log."""

import numpy as np

from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.metrics import compute_metrics
from bayesctr_trainer.avazu_contest.ensemble import combine_predictions, predict_base_learners
from bayesctr_trainer.avazu_contest.features import AVAZU_SPEC, read_contest_data

_SEED = 0


def measure_contest_losses(public_dataset, data_directory):
    """Return the test log-loss of each model in the contest ensemble, and then the ensemble's.

    Args:
        public_dataset: Avazu split from `PUBLIC_DATASETS`.
        data_directory: Directory of the public click logs.
    """
    train_dataset = Dataset(public_dataset.get_train_paths(data_directory))
    test_dataset = Dataset(public_dataset.get_test_path(data_directory))
    contest_data = read_contest_data(train_dataset, test_dataset, _SEED, _ignore_progress)
    base_predictions = predict_base_learners(contest_data, _SEED, _ignore_progress)
    all_predictions = [*base_predictions.values(), combine_predictions(base_predictions)]
    batch_clicks = test_dataset.map_labeled_batches(AVAZU_SPEC, lambda batch: batch.clicks)
    clicks = np.concatenate(list(batch_clicks))
    return [compute_metrics(clicks, predictions).logloss for predictions in all_predictions]


def _ignore_progress(*_):
    pass
