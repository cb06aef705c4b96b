"""Test the status page's accuracy estimates and health checks."""

import numpy as np
import pytest

from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_featurestore.online_store.time_series import ActivityTotals, Period, Timeline
from bayesctr_model.model import create_placeholder_model
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from bayesctr_service.status_page.accuracy import summarize_recent_accuracy
from bayesctr_service.status_page.health_checks import run_health_checks


def summarize_periods(periods):
    """Return the `RecentMetrics` of a timeline with `periods`, which ends at second 3000."""
    timeline = Timeline(start=0, now=3000, step_seconds=30, periods=periods, switches=[])
    return summarize_recent_accuracy(timeline)


def create_recent_metrics(click_count, predicted_clicks, logloss=0.19):
    """Return the `RecentMetrics` of one recent period and an old period that must be ignored.

    The recent period has 20 impressions per click, or 20 impressions if `click_count` is 0. At
    that 5% click rate, a constant prediction has a log-loss of 0.199, just above the default value
    of `logloss`.
    """
    impression_count = 20 * max(click_count, 1)
    recent_totals = ActivityTotals(
        impressions=impression_count,
        clicks=click_count,
        predicted_clicks=predicted_clicks,
        loss=logloss * impression_count,
        squared_loss=0.5 * impression_count,
    )
    old_totals = ActivityTotals(impressions=10**6, predicted_clicks=10**5)
    return summarize_periods(
        [Period(start=0, sums=old_totals), Period(start=2970, sums=recent_totals)]
    )


NO_TRAFFIC_METRICS = summarize_periods([])
CALIBRATED_METRICS = create_recent_metrics(click_count=1000, predicted_clicks=1000)


@pytest.mark.parametrize(
    ("recent_metrics", "status_overrides", "expected_titles"),
    [
        (create_recent_metrics(click_count=1000, predicted_clicks=1100), {}, ["Healthy"]),
        (
            create_recent_metrics(click_count=1000, predicted_clicks=1400),
            {},
            ["Predictions are too high"],
        ),
        # The calibration is 1.4 again, but with 50 clicks its interval overlaps the healthy range.
        (create_recent_metrics(click_count=50, predicted_clicks=70), {}, ["Healthy"]),
        (
            create_recent_metrics(click_count=1000, predicted_clicks=700),
            {},
            ["Predictions are too low"],
        ),
        (
            create_recent_metrics(click_count=0, predicted_clicks=60),
            {},
            ["Predictions are too high"],
        ),
        (
            create_recent_metrics(click_count=0, predicted_clicks=4),
            {},
            ["Serving, with too few clicks to evaluate"],
        ),
        (
            create_recent_metrics(click_count=1000, predicted_clicks=1000, logloss=0.25),
            {},
            ["Predictions are worse than a constant"],
        ),
        (CALIBRATED_METRICS, {"state": "catching_up"}, ["Healthy", "Catching up"]),
        (NO_TRAFFIC_METRICS, {}, ["Serving, and waiting for feedback"]),
        (NO_TRAFFIC_METRICS, {"learned_impressions": 1}, ["Feedback has stopped"]),
        (CALIBRATED_METRICS, {"lag_seconds": 90}, ["Learner lag is high"]),
        (CALIBRATED_METRICS, {"stream_used": 0.9}, ["The feedback stream is nearly full"]),
        (
            create_recent_metrics(click_count=1000, predicted_clicks=700),
            {"state": "paused"},
            ["Predictions are too low", "Learning is paused"],
        ),
    ],
)
def test_health_checks_report_only_significant_problems(
    recent_metrics, status_overrides, expected_titles
):
    model_loader = ModelLoader(store=None)
    model_loader.activate_model(
        ActiveModel(version="1", revision=0, model=create_placeholder_model())
    )
    feedback_status = FeedbackStatus(**{"state": "learning", "reason": None} | status_overrides)

    results = run_health_checks(model_loader, feedback_status, recent_metrics)

    assert [result.title for result in results] == expected_titles


def test_calibration_interval_has_95_percent_coverage():
    expected_clicks = 20
    click_counts = np.random.default_rng(0).poisson(expected_clicks, size=2000).tolist()
    intervals = [
        create_recent_metrics(click_count, predicted_clicks=expected_clicks).calibration
        for click_count in click_counts
    ]
    # The predictions are calibrated, so the true ratio of predicted to actual clicks is 1.
    coverage = np.mean([interval.low < 1 < interval.high for interval in intervals])
    assert 0.94 < coverage < 0.98
