"""Simulate predictions, and compute reference metrics for the tests of the bootstrap."""

import numpy as np
from scipy import stats

from bayesctr_trainer.evaluation.bootstrap import METRIC_NAMES
from bayesctr_trainer.evaluation.comparison import compare_on_rows
from bayesctr_trainer.evaluation.scored_rows import ScoredRows


def create_scored_rows(clicks, predictions, weights=1, repeat_counts=1, is_continuation=False):
    """Return `ScoredRows` in which each scalar argument is repeated for every row.

    Args:
        clicks: The boolean label of each row.
        predictions: One array of click probabilities per predictor.
        weights: The number of impressions that each row represents.
        repeat_counts: The number of identical observations that each source row represents, which
            is its value in the `--weight` column. A source row is a row of the click log. An
            aggregated source row is split into a click row and a non-click row.
        is_continuation: Whether each row comes from the same source row as the previous row.
    """
    return ScoredRows(
        clicks=clicks,
        weights=np.full(len(clicks), weights, np.float32),
        repeat_counts=np.full(len(clicks), repeat_counts, np.float32),
        is_continuation=np.full(len(clicks), is_continuation),
        predictions=list(predictions),
    )


def simulate_probabilities(rng, row_count):
    """Return true click probabilities and two noisy predictions of them, shape (3, row_count).

    The first prediction is more accurate than the second. All values are rounded, to create ties.

    Args:
        rng: The NumPy random generator.
        row_count: The number of rows to simulate.
    """
    true_logits = rng.normal(-1.5, 1, row_count)
    better_logits = true_logits + rng.normal(0, 0.4, row_count)
    worse_logits = true_logits + rng.normal(0.2, 0.8, row_count)
    logits = np.array([true_logits, better_logits, worse_logits])
    return (1 / (1 + np.exp(-logits))).round(2).clip(0.01, 0.99)


def compute_reference_metrics(clicks, predictions):
    """Return the metrics in the order of `METRIC_NAMES`, computed from their definitions.

    Args:
        clicks: The boolean label of each unweighted row.
        predictions: The click probability of each row.
    """
    click_count = clicks.sum()
    pair_count = click_count * (~clicks).sum()
    # The Mann-Whitney U statistic divided by `pair_count` is the AUC.
    mann_whitney_u = stats.rankdata(predictions)[clicks].sum() - click_count * (click_count + 1) / 2
    log_likelihood = np.log(predictions[clicks]).sum() + np.log1p(-predictions[~clicks]).sum()
    rmse = np.sqrt(np.mean((predictions - clicks) ** 2))
    calibration = predictions.sum() / click_count
    return np.array([-log_likelihood / len(clicks), mann_whitney_u / pair_count, rmse, calibration])


def compute_reference_differences(clicks, first_predictions, second_predictions):
    """Return the second predictor's reference metrics minus the first's.

    Args:
        clicks: The boolean label of each unweighted row.
        first_predictions: The first predictor's click probabilities.
        second_predictions: The second predictor's click probabilities.
    """
    first_metrics = compute_reference_metrics(clicks, first_predictions)
    return compute_reference_metrics(clicks, second_predictions) - first_metrics


def compute_bootstrap_differences(rows, seed=0):
    """Return bayesctr's estimate of the metric differences between two predictors.

    The result has shape (4, 3): for each of `METRIC_NAMES`, the difference and the lower and upper
    bounds of its confidence interval.

    Args:
        rows: `ScoredRows` with two predictors.
        seed: The bootstrap's seed.
    """
    (differences,) = compare_on_rows(rows, seed).differences
    return np.array([differences[name] for name in METRIC_NAMES])
