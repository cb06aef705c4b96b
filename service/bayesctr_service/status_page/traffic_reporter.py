"""Add a worker's traffic counts to the status page's timeline in Redis, once per second."""

import secrets
import threading
import time
from collections import deque
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from bayesctr_featurestore.online_store.time_series import ActivityTotals, report_traffic
from bayesctr_featurestore.redis_client.client import RedisStore, RedisUnavailableError
from bayesctr_service.background.thread import run_in_background
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.feedback import FeedbackHandler

_REPORT_INTERVAL_SECONDS = 1
_MAX_PENDING_REPORTS = 3600
"""Capacity of the queue of unsent reports. Adding to a full queue drops its oldest report."""
_FINAL_REPORT_TIMEOUT_SECONDS = 1
"""Maximum time for which shutdown waits for the final report to be sent."""


class _Report(NamedTuple):
    """Traffic of one interval. Redis uses `sequence_number` to ignore a repeated report."""

    sequence_number: int
    totals: ActivityTotals
    midpoint_seconds: float
    """Midpoint of the interval, on the clock of `time.monotonic`."""


class TrafficReporter:
    """Reporter of one worker's prediction and event counts. Redis sums the reports of all workers.

    Args:
        model_loader: Source of the active version. A change of version also triggers a report,
            which makes Redis record when the version became live.
        feedback_handler: Source of the event count and of the Redis store.
        metrics: Source of the prediction count.
    """

    def __init__(
        self, model_loader: ModelLoader, feedback_handler: FeedbackHandler, metrics: MetricsRecorder
    ) -> None:
        self._model_loader = model_loader
        self._feedback_handler = feedback_handler
        self._metrics = metrics
        self._worker_id = secrets.token_hex(8)
        self._sequence_number = 0
        self._previous_prediction_count = metrics.prediction_count
        self._previous_event_count = feedback_handler.accepted_event_count
        self._previous_version: str | None = None
        self._pending_reports: deque[_Report] = deque(maxlen=_MAX_PENDING_REPORTS)

    def report_periodically(self) -> AbstractContextManager[None]:
        """Return a context manager that reports any new traffic each second, and again on exit.

        If the service has no Redis, nothing is reported.
        """
        return run_in_background(self._run_report_loop, _FINAL_REPORT_TIMEOUT_SECONDS)

    def _run_report_loop(self, stop_event: threading.Event) -> None:
        store = self._feedback_handler.store
        if store is None:
            return
        while not stop_event.is_set():
            # Report at whole seconds, so that each timeline period gets the same number of reports.
            stop_event.wait(_REPORT_INTERVAL_SECONDS - time.time() % _REPORT_INTERVAL_SECONDS)
            self._enqueue_report()
            with suppress(RedisUnavailableError):
                self._send_pending_reports(store)

    def _enqueue_report(self) -> None:
        """Enqueue a report if there was traffic or a version change since the previous call."""
        prediction_count = self._metrics.prediction_count
        event_count = self._feedback_handler.accepted_event_count
        active_model = self._model_loader.active_model
        version = active_model.version if active_model else None
        totals = ActivityTotals(
            predictions=prediction_count - self._previous_prediction_count,
            events=event_count - self._previous_event_count,
        )
        if totals.predictions or totals.events or version != self._previous_version:
            self._sequence_number += 1
            midpoint_seconds = time.monotonic() - _REPORT_INTERVAL_SECONDS / 2
            self._pending_reports.append(_Report(self._sequence_number, totals, midpoint_seconds))
        self._previous_prediction_count = prediction_count
        self._previous_event_count = event_count
        self._previous_version = version

    def _send_pending_reports(self, store: RedisStore) -> None:
        """Send the reports in order, removing each from the queue only after Redis confirms it."""
        while self._pending_reports:
            report = self._pending_reports[0]
            age_seconds = time.monotonic() - report.midpoint_seconds
            report_traffic(
                store, self._worker_id, report.sequence_number, report.totals, age_seconds
            )
            self._pending_reports.popleft()
