"""Compute paired bootstrap intervals for the metrics, with one pass over the rows.

The source rows (the rows of the click log) are assigned at random to buckets, and the buckets are
resampled. Each metric is a function of sums over rows, so a resample only needs to add up the sums
of its buckets. The bootstrap is paired: all predictors (models, or columns of predictions) are
evaluated on the same resamples.
"""

from functools import lru_cache

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_model.metrics import compute_midranks, group_by_prediction
from bayesctr_trainer.evaluation.scored_rows import ScoredRows

METRIC_NAMES = ("logloss", "auc", "rmse", "calibration")
"""The metrics on which predictors are compared, by their keys in `Metrics.to_dict` and in JSON."""

CONFIDENCE_LEVEL = 0.95
MAX_BUCKET_COUNT = 1000
RESAMPLE_COUNT = 2000

_ROUNDING_TOLERANCE = 1e-12
"""A resampled sum of at most `_ROUNDING_TOLERANCE` * (sum over the original rows) is set to 0.

Such a sum is only rounding error.
"""


def resample_metrics(rows: ScoredRows, seed: int) -> Float64Array:
    """Compute every predictor's metrics on the same bootstrap resamples.

    A row with `repeat_counts` r (its `--weight` value) is r independent observations, so its
    resampled count must have mean r and variance r. The count r + sqrt(r) * (m - 1) satisfies both,
    where m is the number of times that the resample selects the row's bucket. In contrast, an
    aggregated row, or a non-click that is upweighted by `negative_rate`, is one observation.

    Args:
        rows: The scored rows.
        seed: Determines the buckets and the resamples.

    Returns:
        Shape (predictor_count, len(METRIC_NAMES), RESAMPLE_COUNT), with NaN where a metric is
        undefined.
    """
    rng = np.random.default_rng(seed)
    source_row_indices = np.cumsum(~rows.is_continuation) - 1
    source_row_count = int(source_row_indices[-1]) + 1
    bucket_count = min(MAX_BUCKET_COUNT, source_row_count)
    bucket_indices = (rng.permutation(source_row_count) % bucket_count)[source_row_indices]
    count_deviations = _sample_count_deviations(bucket_count, RESAMPLE_COUNT, seed)
    weights = rows.weights.astype(np.float64)
    # `count_deviations` is m - 1, which must be multiplied by sqrt(r). `weights` is already
    # multiplied by r, so divide `weights` by sqrt(r).
    deviation_weights = weights / np.sqrt(np.maximum(rows.repeat_counts, 1))

    def resample_sum(values: np.ndarray) -> Float64Array:
        """Return each resample's weighted sum of `values`, which has one item per row."""
        bucket_sums = np.bincount(bucket_indices, deviation_weights * values, bucket_count)
        original_sum = weights @ values
        sums = original_sum + count_deviations @ bucket_sums
        return np.where(sums > _ROUNDING_TOLERANCE * original_sum, sums, 0)

    click_counts = resample_sum(rows.clicks)
    non_click_counts = resample_sum(~rows.clicks)
    impression_counts = click_counts + non_click_counts
    metrics = []
    with np.errstate(divide="ignore", invalid="ignore"):
        for predictions in rows.predictions:
            placements = _compute_delong_placements(rows, predictions)
            original_auc = (weights * rows.clicks) @ placements / (weights @ rows.clicks)
            mean_click_placement = resample_sum(placements * rows.clicks) / click_counts
            mean_non_click_placement = resample_sum(placements * ~rows.clicks) / non_click_counts

            logloss = resample_sum(rows.compute_losses(predictions)) / impression_counts
            auc = mean_click_placement + mean_non_click_placement - original_auc
            rmse = np.sqrt(resample_sum((predictions - rows.clicks) ** 2) / impression_counts)
            calibration = resample_sum(predictions) / click_counts
            metrics.append([logloss, auc, rmse, calibration])
    return np.where(np.isfinite(metrics), metrics, np.nan)


def compute_percentile_interval(resamples: Float64Array) -> tuple[float, float] | tuple[None, None]:
    """Return the bounds of the central interval at `CONFIDENCE_LEVEL`.

    Args:
        resamples: The value of a statistic in each resample, with NaN where it is undefined.

    Returns:
        The lower and upper bound, or (None, None) if the fraction of NaNs exceeds
        (1 - `CONFIDENCE_LEVEL`) / 2.
    """
    tail_probability = (1 - CONFIDENCE_LEVEL) / 2
    valid_resamples = resamples[~np.isnan(resamples)]
    if len(valid_resamples) < (1 - tail_probability) * len(resamples):
        return None, None
    low, high = np.quantile(valid_resamples, [tail_probability, 1 - tail_probability])
    return float(low), float(high)


@lru_cache(maxsize=1)
def _sample_count_deviations(bucket_count: int, resample_count: int, seed: int) -> Float64Array:
    """Return the number of times that each resample selects each bucket, minus 1.

    The result has shape (resample_count, bucket_count). It is cached, because an evaluation by
    field value resamples many subsets of the rows, usually with the same `bucket_count`.
    """
    rng = np.random.default_rng([seed, 1])  # Independent of the generator that assigns buckets.
    resamples = rng.integers(bucket_count, size=(resample_count, bucket_count))
    deviations = [np.bincount(buckets, minlength=bucket_count) - 1 for buckets in resamples]
    return np.array(deviations, np.float64)


def _compute_delong_placements(
    rows: ScoredRows, predictions: Float32Array | Float64Array
) -> Float64Array:
    """Return each row's placement value, as defined by DeLong et al. (1988).

    For a click, it is the fraction of non-clicks with a lower prediction. For a non-click, it is
    the fraction of clicks with a higher prediction. Ties count as half.

    The mean placement of the clicks is the AUC, and so is that of the non-clicks. The AUC of a
    resample is the sum of those two means in the resample minus the original AUC, up to a term of
    order 1 / sqrt(click_count * non_click_count). No resample therefore needs to be sorted.
    """
    _, group_indices, click_weights, non_click_weights = group_by_prediction(
        rows.clicks, predictions, rows.weights
    )
    click_placements = compute_midranks(non_click_weights) / non_click_weights.sum()
    non_click_placements = 1 - compute_midranks(click_weights) / click_weights.sum()
    return np.where(
        rows.clicks, click_placements[group_indices], non_click_placements[group_indices]
    )
