"""Estimate recent calibration and log-loss, with confidence intervals, from traffic totals.

The totals come from the learner, which predicts each impression just before it learns from it.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct, field

from bayesctr_featurestore.online_store.time_series import ActivityTotals, Timeline
from bayesctr_model.losses import binary_entropy

RECENT_WINDOW_SECONDS = 600
_Z_SCORE_95 = 1.96
"""Half-width of a 95% normal interval, in standard deviations."""


class IntervalEstimate(Struct):
    """An estimate with its 95% confidence interval."""

    value: Annotated[
        float | None, Meta(description="Estimate; null if it is infinite or undefined.")
    ]
    low: Annotated[float, Meta(description="Lower bound.")]
    high: Annotated[float | None, Meta(description="Upper bound; null if it is infinite.")]


class RecentMetrics(Struct):
    """Traffic and accuracy of all replicas in about the last ten minutes.

    The accuracy fields are null if no impressions were learned in that window.
    """

    window_seconds: Annotated[
        int, Meta(description="Window length: about 600, or less if recording began later.")
    ] = field(name="seconds")
    totals: ActivityTotals = field(name="sums")
    calibration: Annotated[
        IntervalEstimate | None, Meta(description="Ratio of predicted to actual clicks.")
    ] = None
    logloss: Annotated[
        IntervalEstimate | None, Meta(description="Mean log-loss of the model's predictions.")
    ] = None
    baseline_logloss: Annotated[
        float | None,
        Meta(description="Log-loss of the best constant prediction; null if all labels are equal."),
    ] = None


def summarize_recent_accuracy(timeline: Timeline) -> RecentMetrics:
    """Summarize the periods that overlap the last `RECENT_WINDOW_SECONDS`.

    Args:
        timeline: Totals for periods of equal length, over at least `RECENT_WINDOW_SECONDS`.

    Returns:
        The totals of those periods, and the accuracy of the impressions learned in them.
    """
    step_seconds = timeline.step_seconds
    # Round the start of the window down to the start of a period.
    window_start = (timeline.now - RECENT_WINDOW_SECONDS) // step_seconds * step_seconds
    window_seconds = max(timeline.now - max(window_start, timeline.start), 1)
    totals = ActivityTotals.from_totals(
        period.sums for period in timeline.periods if period.start >= window_start
    )
    if not totals.impressions:
        return RecentMetrics(window_seconds=window_seconds, totals=totals)
    return RecentMetrics(
        window_seconds=window_seconds,
        totals=totals,
        calibration=_estimate_calibration(totals),
        logloss=_estimate_logloss(totals),
        baseline_logloss=_compute_baseline_logloss(totals),
    )


def _estimate_calibration(totals: ActivityTotals) -> IntervalEstimate:
    """Estimate predicted / actual clicks, treating the click count as a Poisson variable.

    The square root of a Poisson count has a standard deviation of about 1/2, which gives an
    interval for the expected number of clicks. Adding 1 to the count in the upper bound is a
    continuity correction, which matters for small counts.
    """
    max_expected_clicks = (math.sqrt(totals.clicks + 1) + _Z_SCORE_95 / 2) ** 2
    min_expected_clicks = max(math.sqrt(totals.clicks) - _Z_SCORE_95 / 2, 0) ** 2
    return IntervalEstimate(
        value=totals.predicted_clicks / totals.clicks if totals.clicks else None,
        low=totals.predicted_clicks / max_expected_clicks,
        high=totals.predicted_clicks / min_expected_clicks if min_expected_clicks else None,
    )


def _estimate_logloss(totals: ActivityTotals) -> IntervalEstimate:
    """Estimate the mean log-loss, with a normal interval from its standard error."""
    mean = totals.loss / totals.impressions
    variance = max(totals.squared_loss / totals.impressions - mean**2, 0)
    half_width = _Z_SCORE_95 * math.sqrt(variance / totals.impressions)
    return IntervalEstimate(value=mean, low=max(mean - half_width, 0), high=mean + half_width)


def _compute_baseline_logloss(totals: ActivityTotals) -> float | None:
    """Return the log-loss of predicting the observed click rate, or None if that rate is 0 or 1."""
    click_rate = totals.clicks / totals.impressions
    return binary_entropy(click_rate) if 0 < click_rate < 1 else None
