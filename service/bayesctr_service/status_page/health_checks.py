"""Check the health of serving, online learning and accuracy, and describe the results as text."""

from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.status_page.accuracy import RecentMetrics

Severity = Literal["bad", "warning", "good", "note"]
"""Severity of a result. Results are displayed in this order."""

CALIBRATION_TOLERANCE = 1.25
"""Tolerated ratio of predicted to actual clicks.

The check fails if the ratio's entire 95% interval is above `CALIBRATION_TOLERANCE`, or below
1 / `CALIBRATION_TOLERANCE`.
"""
MIN_CLICK_COUNT = 50
"""Minimum number of recent clicks, either predicted or actual, for evaluating accuracy."""
MAX_LAG_SECONDS = 60
"""Warning threshold for the age of the oldest event that the learner has not read."""
MAX_STREAM_USAGE_FRACTION = 0.8
"""Warning threshold for the size of the feedback stream, as a fraction of its size limit."""

_SEVERITY_AND_TITLE_BY_FEEDBACK_STATE: dict[str, tuple[Severity, str]] = {
    "no_redis": ("bad", "Redis is unreachable"),
    "failing": ("bad", "Learning has failed"),
    "no_clicks": ("bad", "Clicks have stopped"),
    "no_learner": ("warning", "No learner is running"),
    "paused": ("warning", "Learning is paused"),
    "catching_up": ("note", "Catching up"),
}


class HealthCheckResult(Struct):
    """Result of one health check."""

    severity: Annotated[Severity, Meta(description="Severity; `note` is informational.")] = field(
        name="level"
    )
    title: Annotated[str, Meta(description="Short summary.")]
    reason: Annotated[str, Meta(description="Explanation, with any commands in backticks.")]


def run_health_checks(
    model_loader: ModelLoader, feedback_status: FeedbackStatus, recent_metrics: RecentMetrics | None
) -> list[HealthCheckResult]:
    """Run all health checks.

    Args:
        model_loader: Source of the active model, the last loading error and the versions.
        feedback_status: State and counters of online learning.
        recent_metrics: Recent accuracy, or None if it could not be read from Redis.

    Returns:
        At least one result, with the most severe first. There is a "good" result only if there is
        no "bad" or "warning" result.
    """
    results = [
        *_check_serving(model_loader, feedback_status),
        *_check_learning(model_loader, feedback_status),
        *_check_validation_gate(model_loader),
    ]
    if model_loader.active_model and recent_metrics:
        is_unhealthy = any(result.severity != "note" for result in results)
        has_learned = feedback_status.learned_impressions > 0
        accuracy_result = _check_accuracy(recent_metrics, has_learned)
        # If another result is "bad" or "warning", add `accuracy_result` only if it is "bad".
        if accuracy_result.severity == "bad" or not is_unhealthy:
            results.append(accuracy_result)
    if not results:
        # The feedback status was read from Redis, but the query for `recent_metrics` failed.
        reason = "The query for recent metrics timed out."
        return [HealthCheckResult("warning", "Redis is slow", reason)]
    return sorted(results, key=lambda result: get_args(Severity).index(result.severity))


def _check_serving(
    model_loader: ModelLoader, feedback_status: FeedbackStatus
) -> Iterator[HealthCheckResult]:
    """Yield a result if no model is loaded, or if the loaded model cannot be updated."""
    # `_check_learning` reports a Redis outage, so omit the loading error that it causes.
    error = None if feedback_status.state == "no_redis" else model_loader.last_error
    active_model = model_loader.active_model
    if active_model is None:
        reason = error or "No model is loaded yet."
        yield HealthCheckResult("bad", "No model is being served", reason)
    elif error:
        yield HealthCheckResult("bad", f"Cannot update from version {active_model.version}", error)


def _check_learning(
    model_loader: ModelLoader, feedback_status: FeedbackStatus
) -> Iterator[HealthCheckResult]:
    """Yield a result for each of: an abnormal feedback state, high lag and a nearly full stream."""
    state = feedback_status.state
    if state == "off":
        reason = (
            "A model file is served without Redis, so there is no feedback and no history. "
            "Run `bayesctr up` to enable both."
        )
        yield HealthCheckResult("note", "Serving, without learning", reason)
    if state in _SEVERITY_AND_TITLE_BY_FEEDBACK_STATE:
        severity, title = _SEVERITY_AND_TITLE_BY_FEEDBACK_STATE[state]
        reason = feedback_status.reason or ""
        if state == "no_redis" and model_loader.active_model:
            reason = f"Predictions are still served, but feedback is rejected. {reason}"
        yield HealthCheckResult(severity, title, reason)
    if feedback_status.lag_seconds > MAX_LAG_SECONDS:
        reason = f"The oldest unread event arrived {feedback_status.lag_seconds:,.0f} s ago."
        yield HealthCheckResult("warning", "Learner lag is high", reason)
    if feedback_status.stream_used > MAX_STREAM_USAGE_FRACTION:
        reason = (
            f"The stream is at {feedback_status.stream_used:.0%} of its size limit. "
            "At the limit, impressions are rejected."
        )
        yield HealthCheckResult("warning", "The feedback stream is nearly full", reason)


def _check_validation_gate(model_loader: ModelLoader) -> Iterator[HealthCheckResult]:
    """Yield a warning if the validation gate rejected the newest version."""
    listing = model_loader.version_listing
    if version := listing.rejected_latest_version:
        title = f"The validation gate rejected version {version}"
        yield HealthCheckResult("warning", title, listing.records[version].gate_summary)


def _check_accuracy(recent_metrics: RecentMetrics, has_learned: bool) -> HealthCheckResult:
    """Check the recent calibration and log-loss.

    Calibration is compared with `CALIBRATION_TOLERANCE`, and log-loss with that of a constant
    prediction. A metric fails only if its entire 95% confidence interval is beyond the threshold,
    so that sampling noise is not reported. `has_learned` is whether any impression was ever
    learned, which distinguishes feedback that has stopped from feedback that has not started.
    """
    totals = recent_metrics.totals
    calibration = recent_metrics.calibration
    logloss = recent_metrics.logloss
    baseline_logloss = recent_metrics.baseline_logloss
    if calibration is None or logloss is None:
        reason = "No impression was learned in the last ten minutes, so accuracy is unknown."
        if has_learned and not totals.events:
            return HealthCheckResult("warning", "Feedback has stopped", reason)
        return HealthCheckResult("note", "Serving, and waiting for feedback", reason)

    click_summary = (
        f"Recent impressions had {totals.predicted_clicks:,.0f} predicted clicks "
        f"and {totals.clicks:,} actual clicks."
    )
    if max(totals.clicks, totals.predicted_clicks) < MIN_CLICK_COUNT:
        return HealthCheckResult("note", "Serving, with too few clicks to evaluate", click_summary)
    if calibration.low > CALIBRATION_TOLERANCE:
        return HealthCheckResult("bad", "Predictions are too high", click_summary)
    if calibration.high is not None and calibration.high < 1 / CALIBRATION_TOLERANCE:
        return HealthCheckResult("bad", "Predictions are too low", click_summary)
    if baseline_logloss and logloss.low > baseline_logloss:
        reason = (
            f"Recent log-loss is {logloss.value:.4f}, "
            f"against {baseline_logloss:.4f} for a constant prediction."
        )
        return HealthCheckResult("bad", "Predictions are worse than a constant", reason)
    return HealthCheckResult("good", "Healthy", f"Serving and learning. {click_summary}")
