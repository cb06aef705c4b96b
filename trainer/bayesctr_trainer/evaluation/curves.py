"""Compute ROC, lift and calibration curves.

Rows with equal predictions are treated as one group, so the curves do not depend on the row order.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_model.metrics import compute_midranks, group_by_prediction
from bayesctr_trainer.evaluation.bootstrap import CONFIDENCE_LEVEL
from bayesctr_trainer.evaluation.scored_rows import ScoredRows

_ROC_SEGMENT_COUNT = 400
"""The number of line segments in a ROC curve."""

# A calibration curve has one bin per `_TARGET_CLICKS_PER_BIN` clicks. The bin count is clipped to
# the range from `_MIN_BIN_COUNT` to `_MAX_BIN_COUNT`, and then empty bins are omitted.
_TARGET_CLICKS_PER_BIN = 30
_MIN_BIN_COUNT = 3
_MAX_BIN_COUNT = 15


class CalibrationCurve(NamedTuple):
    """Predicted and actual click rates in bins of about equally many impressions.

    Each array has shape (bin_count,), with the highest predictions first.

    Attributes:
        predicted: The mean predicted click probability.
        actual: The observed click rate.
        low: The lower confidence bound of `actual`.
        high: The upper confidence bound of `actual`.
    """

    predicted: Float64Array
    actual: Float64Array
    low: Float64Array
    high: Float64Array


class Ranking(NamedTuple):
    """One predictor's distinct predictions in descending order, with the label counts of each.

    Attributes:
        predictions: The distinct click probabilities.
        click_counts: The weighted number of clicks that have each prediction.
        non_click_counts: The weighted number of non-clicks that have each prediction.
    """

    predictions: Float64Array
    click_counts: Float64Array
    non_click_counts: Float64Array

    @classmethod
    def from_rows(cls, rows: ScoredRows, predictions: Float32Array | Float64Array) -> Ranking:
        """Rank rows by their predictions.

        Args:
            rows: Supplies the labels and the weights.
            predictions: One predictor's click probability for each row.
        """
        groups = group_by_prediction(rows.clicks, predictions, rows.weights)
        return cls(
            predictions=groups.predictions[::-1].astype(np.float64),
            click_counts=groups.click_weights[::-1].copy(),
            non_click_counts=groups.non_click_weights[::-1].copy(),
        )

    def compute_roc_curve(self) -> tuple[Float64Array, Float64Array]:
        """Return the false positive rates and the true positive rates of the curve's points.

        The points are evenly spaced in the sum of the two rates, which ranges from 0 to 2.
        """
        false_positive_rates = _compute_cumulative_fractions(self.non_click_counts)
        true_positive_rates = _compute_cumulative_fractions(self.click_counts)
        rate_sums = false_positive_rates + true_positive_rates
        grid = np.linspace(0, 2, _ROC_SEGMENT_COUNT + 1)
        return (
            np.interp(grid, rate_sums, false_positive_rates),
            np.interp(grid, rate_sums, true_positive_rates),
        )

    def compute_lift(self, top_fractions: Float64Array) -> Float64Array:
        """Return the click rate of the top-ranked impressions divided by the overall click rate.

        Args:
            top_fractions: The fractions of all impressions to select, starting with the highest
                prediction, each in (0, 1]. The result has one lift for each fraction.
        """
        impression_fractions = _compute_cumulative_fractions(
            self.click_counts + self.non_click_counts
        )
        click_fractions = _compute_cumulative_fractions(self.click_counts)
        return np.interp(top_fractions, impression_fractions, click_fractions) / top_fractions

    def compute_calibration_curve(self, negative_rate: float) -> CalibrationCurve:
        """Bin the predictions, and compare each bin's mean with its actual click rate.

        Args:
            negative_rate: The fraction of non-clicks that the dataset retained. The Wilson score
                interval is computed for the retained rows, and the odds of its bounds are then
                multiplied by `negative_rate`.
        """
        impression_counts = self.click_counts + self.non_click_counts
        bin_count = np.clip(
            self.click_counts.sum() // _TARGET_CLICKS_PER_BIN, _MIN_BIN_COUNT, _MAX_BIN_COUNT
        )
        # For each prediction, the fraction of impressions with a higher one. Ties count as half.
        midrank_fractions = compute_midranks(impression_counts) / impression_counts.sum()
        bin_indices = np.minimum(midrank_fractions * bin_count, bin_count - 1).astype(int)
        terms = impression_counts, self.click_counts, impression_counts * self.predictions
        bin_sums = np.array([np.bincount(bin_indices, term) for term in terms])
        is_non_empty = bin_sums[0] > 0
        bin_impression_counts, bin_click_counts, bin_predicted_clicks = bin_sums[:, is_non_empty]

        retained_non_click_counts = (bin_impression_counts - bin_click_counts) * negative_rate
        bounds = _compute_wilson_bounds(bin_click_counts, retained_non_click_counts)
        # Multiply the odds of each bound by `negative_rate`, and convert back to a probability.
        low, high = (bounds / (bounds + (1 - bounds) / negative_rate)).clip(0, 1)
        return CalibrationCurve(
            predicted=bin_predicted_clicks / bin_impression_counts,
            actual=bin_click_counts / bin_impression_counts,
            low=low,
            high=high,
        )


def _compute_wilson_bounds(
    click_counts: Float64Array, non_click_counts: Float64Array
) -> Float64Array:
    """Return the lower and upper Wilson score bounds of each click rate, shape (2, bin_count)."""
    z_score = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)
    row_counts = click_counts + non_click_counts
    scaled_half_width = z_score * np.sqrt(
        click_counts * non_click_counts / row_counts + z_score**2 / 4
    )
    numerators = click_counts + z_score**2 / 2 + np.array([-scaled_half_width, scaled_half_width])
    return np.asarray(numerators / (row_counts + z_score**2))


def _compute_cumulative_fractions(counts: Float64Array) -> Float64Array:
    """Return 0, followed by the cumulative sums of `counts` as fractions of their total."""
    return np.append(0.0, np.cumsum(counts) / counts.sum())
