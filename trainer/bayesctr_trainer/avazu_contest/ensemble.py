"""Train the four base learners of Efimov (2015), and combine them by a weighted geometric mean.

These base learners differ from those of the `best` preset, and have Efimov's names. "fm" is a
field-aware factorization machine (FFM). The three "ftrlb" base learners are FTRL-Proximal Batch,
which sorts the training and test rows together and runs online logistic regression over them,
predicting each test row when it is reached.
"""

from functools import partial

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_common.parallel.cpu_count import get_usable_cpu_count
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_model.losses import sigmoid
from bayesctr_trainer.avazu_contest.features import ContestData
from bayesctr_trainer.data.csr_dataset import CsrDataset
from bayesctr_trainer.data.validation_split import pool_rare_levels
from bayesctr_trainer.estimators.early_stopping import ValidationSet
from bayesctr_trainer.estimators.ffm.epochs import fit_ffm, select_epoch_count
from bayesctr_trainer.estimators.ffm.export import assign_ffm_fields
from bayesctr_trainer.estimators.ffm.optimizer import FfmOptimizer
from bayesctr_trainer.estimators.logistic_regression import compute_progressive_scores
from bayesctr_trainer.options import DEFAULT_FFM_RANK, ProgressCallback

SORT_ORDERS = {
    "ftrlb1": ("app_id", "site_id", "banner_pos", "count1", "time"),
    "ftrlb2": ("app_domain", "site_domain", "count1", "time"),
    "ftrlb3": ("user", "time"),
}
"""The features that each FTRL base learner sorts the rows by, primary sort key first.

"time" is the timestamp truncated to the hour, and "count1" is the number of the user's other rows.
"""

ENSEMBLE_EXPONENTS = {"fm": 0.6, "ftrlb1": 0.1, "ftrlb2": 0.2, "ftrlb3": 0.1}
"""The weight of each base learner in the geometric mean."""


def predict_base_learners(
    contest_data: ContestData, seed: int, progress: ProgressCallback
) -> dict[str, Float64Array]:
    """Train each base learner and predict the test rows.

    Args:
        contest_data: Features of the training and test rows.
        seed: Seed for the FFM, and for the order of rows that have equal sort keys.
        progress: Receives the progress of each stage.

    Returns:
        The click probability of each test row, keyed by the names in `ENSEMBLE_EXPONENTS`.
    """
    logits_by_learner = {"fm": _predict_ffm_logits(contest_data, seed, progress)}

    dataset = CsrDataset.from_training_set(contest_data.training_set)
    bias = contest_data.training_set.compute_log_odds()
    is_test_row = dataset.impression_counts == 0
    # Break ties at random, so that test rows are interleaved with similar training rows.
    shuffled_row_indices = np.random.default_rng(seed).permutation(len(dataset.clicks))
    for completed_count, (learner_name, feature_names) in enumerate(SORT_ORDERS.items(), 1):
        sort_columns = [
            contest_data.feature_codes[name][shuffled_row_indices] for name in feature_names
        ]
        # `np.lexsort` takes the primary sort key last.
        row_order = shuffled_row_indices[np.lexsort(sort_columns[::-1])]
        del sort_columns  # Limits peak memory.
        logits = compute_progressive_scores(dataset, row_order, bias)
        logits_by_learner[learner_name] = logits[is_test_row]
        progress("sort orders", completed_count, len(SORT_ORDERS))
    return {name: sigmoid(logits.astype(np.float64)) for name, logits in logits_by_learner.items()}


def combine_predictions(probabilities_by_learner: dict[str, Float64Array]) -> Float64Array:
    """Compute the weighted geometric mean of the base learners' predictions.

    Args:
        probabilities_by_learner: Result of `predict_base_learners`.

    Returns:
        The ensemble's click probability for each test row.
    """
    powers = [
        probabilities_by_learner[name] ** exponent for name, exponent in ENSEMBLE_EXPONENTS.items()
    ]
    return np.asarray(np.prod(powers, axis=0))


def _predict_ffm_logits(
    contest_data: ContestData, seed: int, progress: ProgressCallback
) -> Float32Array:
    """Select the FFM's epoch count, train it on all labeled rows, and score the test rows."""
    training_set = contest_data.training_set
    pooled_level_ids = contest_data.level_metadata.get_pooled_level_ids()
    is_labeled = training_set.impression_counts > 0
    bias = training_set.compute_log_odds()
    with ThreadPool(get_usable_cpu_count()) as thread_pool:

        def create_optimizer(dataset: CsrDataset) -> FfmOptimizer:
            ffm_field_by_level = assign_ffm_fields(contest_data.level_metadata, dataset.level_ids)
            return FfmOptimizer(
                dataset, ffm_field_by_level, DEFAULT_FFM_RANK, bias, seed, thread_pool
            )

        # "trials" and "passes" are progress units: the epochs of tuning and of the final fit.
        epoch_count = select_epoch_count(
            training_set.select_rows(is_labeled, negative_rate=1.0),  # No negative sampling.
            pooled_level_ids,
            create_optimizer,
            partial(progress, "trials"),
        )
        dataset = CsrDataset.from_training_set(pool_rare_levels(training_set, pooled_level_ids))
        optimizer = create_optimizer(dataset)
        calibration_set = ValidationSet.from_latest_rows(dataset, training_set.compute_row_order())
        fit_ffm(optimizer, epoch_count, calibration_set, partial(progress, "passes"))
        return optimizer.score_rows(np.flatnonzero(~is_labeled))
