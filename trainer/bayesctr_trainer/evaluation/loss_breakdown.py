"""Compute the mean log-loss for each value of a field, and for each period of time.

A predictor is a model or a column of predictions. A slice is the set of rows that have one value,
or one range of values, of a field.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float64Array, Int64Array
from bayesctr_common.timestamps import (
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_MINUTE,
    MICROSECONDS_PER_SECOND,
)
from bayesctr_trainer.evaluation.scored_rows import ScoredRows
from bayesctr_trainer.evaluation.slices import Slicing, get_slice_memberships

_PERIOD_MICROSECONDS = {
    "second": MICROSECONDS_PER_SECOND,
    "10 seconds": 10 * MICROSECONDS_PER_SECOND,
    "minute": MICROSECONDS_PER_MINUTE,
    "5 minutes": 5 * MICROSECONDS_PER_MINUTE,
    "15 minutes": 15 * MICROSECONDS_PER_MINUTE,
    "hour": MICROSECONDS_PER_HOUR,
    "3 hours": 3 * MICROSECONDS_PER_HOUR,
    "6 hours": 6 * MICROSECONDS_PER_HOUR,
    "12 hours": 12 * MICROSECONDS_PER_HOUR,
    "day": MICROSECONDS_PER_DAY,
    "week": 7 * MICROSECONDS_PER_DAY,
    "30 days": 30 * MICROSECONDS_PER_DAY,
    "365 days": 365 * MICROSECONDS_PER_DAY,
}
"""The period lengths that a timeline may use, by name, in ascending order."""

# `_select_period` limits a timeline to one period per `_TARGET_CLICKS_PER_PERIOD` clicks.
# `_MIN_PERIOD_COUNT` and `_MAX_PERIOD_COUNT` bound the limit, not the actual number of periods.
_TARGET_CLICKS_PER_PERIOD = 30
_MIN_PERIOD_COUNT = 8
_MAX_PERIOD_COUNT = 60


class LossBreakdown(NamedTuple):
    """The mean log-loss in each of several groups of rows. It is NaN for an empty group.

    Attributes:
        impression_counts: The weighted number of impressions, shape (group_count,).
        baseline_losses: The loss of predicting the whole dataset's click rate for every row, shape
            (group_count,).
        predictor_losses: Each predictor's loss, shape (predictor_count, group_count).
    """

    impression_counts: Float64Array
    baseline_losses: Float64Array
    predictor_losses: Float64Array


class LossTimeline(NamedTuple):
    """The log-loss in each period of time that has impressions.

    Attributes:
        period_name: The length of a period, such as "hour" or "5 minutes".
        start_times: The start of each period, in microseconds since 1970.
        losses: The losses, with one group per period.
        untimed_impression_count: Number of impressions that are omitted because they have no time.
    """

    period_name: str
    start_times: Int64Array
    losses: LossBreakdown
    untimed_impression_count: int


def compute_loss_by_value(rows: ScoredRows, slicings: Sequence[Slicing]) -> list[LossBreakdown]:
    """Compute the losses in each slice of several fields.

    Args:
        rows: The scored rows.
        slicings: For each field, the slices to which each row belongs.

    Returns:
        One breakdown per slicing, with a group for each of its values. The last group is the pooled
        slice, which has all remaining rows.
    """
    terms = _compute_weighted_terms(rows)
    breakdowns = []
    for slicing in slicings:
        # A row's bit mask lists its slices. Sum by mask first, and then combine the sums of the
        # masks that include a slice, so that the rows are read once rather than once per slice.
        row_masks = slicing.masks.astype(np.intp)
        sums_by_mask = np.array([np.bincount(row_masks, term) for term in terms])
        all_masks = np.arange(sums_by_mask.shape[1], dtype=np.uint16)
        memberships = np.array(get_slice_memberships(all_masks, len(slicing.values)))
        breakdowns.append(_create_breakdown(sums_by_mask @ memberships.T))
    return breakdowns


def compute_loss_over_time(rows: ScoredRows, timestamps: Int64Array) -> LossTimeline:
    """Compute the losses in each period of time. More clicks result in shorter periods.

    Args:
        rows: The scored rows.
        timestamps: Each row's time in microseconds since 1970, or 0 if the row has none. At least
            one must be nonzero.
    """
    has_time = timestamps != 0
    click_count = rows.weights[rows.clicks & has_time].sum()
    period_name = _select_period(timestamps[has_time], click_count)
    period_microseconds = _PERIOD_MICROSECONDS[period_name]
    periods_since_1970, period_indices = np.unique(
        timestamps[has_time] // period_microseconds, return_inverse=True
    )
    sums = [np.bincount(period_indices, term[has_time]) for term in _compute_weighted_terms(rows)]
    return LossTimeline(
        period_name=period_name,
        start_times=periods_since_1970 * period_microseconds,
        losses=_create_breakdown(np.array(sums, float)),
        untimed_impression_count=round(rows.weights[~has_time].sum(dtype=float)),
    )


def _select_period(timestamps: Int64Array, click_count: float) -> str:
    """Return the name of the shortest period length that meets a limit on non-empty periods.

    The limit is `click_count // _TARGET_CLICKS_PER_PERIOD`, clipped to the range from
    `_MIN_PERIOD_COUNT` to `_MAX_PERIOD_COUNT`. If no length satisfies it, return the longest. A
    period is never shorter than the resolution of `timestamps`, such as whole hours.
    """
    max_period_count = np.clip(
        click_count // _TARGET_CLICKS_PER_PERIOD, _MIN_PERIOD_COUNT, _MAX_PERIOD_COUNT
    )
    distinct_times = np.unique(timestamps // MICROSECONDS_PER_SECOND) * MICROSECONDS_PER_SECOND
    # The resolution is the longest period length, up to a day, that divides every timestamp.
    resolution_microseconds = max(
        period_microseconds
        for period_microseconds in _PERIOD_MICROSECONDS.values()
        if period_microseconds <= MICROSECONDS_PER_DAY
        and not (distinct_times % period_microseconds).any()
    )
    for name, period_microseconds in _PERIOD_MICROSECONDS.items():
        if period_microseconds < resolution_microseconds:
            continue
        period_count = 1 + np.count_nonzero(np.diff(distinct_times // period_microseconds))
        if period_count <= max_period_count:
            return name
    return next(reversed(_PERIOD_MICROSECONDS))


def _compute_weighted_terms(rows: ScoredRows) -> list[Float64Array]:
    """Return the arrays to sum by group, each with shape (row_count,).

    They are the row weights, the weighted baseline losses, and each predictor's weighted losses.
    The baseline predicts the click rate of all of `rows` for every row.
    """
    weights = rows.weights.astype(np.float64)
    baseline_losses = weights * rows.compute_losses(rows.click_rate)
    predictor_losses = [
        weights * rows.compute_losses(predictions) for predictions in rows.predictions
    ]
    return [weights, baseline_losses, *predictor_losses]


def _create_breakdown(sums: Float64Array) -> LossBreakdown:
    """Convert the sums of the weighted terms, shape (term_count, group_count), to mean losses."""
    impression_counts = sums[0]
    mean_losses = sums[1:] / np.where(impression_counts > 0, impression_counts, np.nan)
    return LossBreakdown(
        impression_counts=impression_counts,
        baseline_losses=mean_losses[0],
        predictor_losses=mean_losses[1:],
    )
