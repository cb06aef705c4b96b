"""Record a worker's metrics, and aggregate those of all workers for GET /metrics.

No label value comes from a request, so the number of time series is bounded.
"""

import logging
import threading
import time
import zlib
from bisect import bisect_left
from contextlib import AbstractContextManager
from functools import partial

from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_model.model import Model
from bayesctr_service.background.thread import run_in_background
from bayesctr_service.metrics import prometheus
from bayesctr_service.metrics.feature_coverage import VALUE_KINDS, count_value_kinds
from bayesctr_service.metrics.prometheus import (
    LATENCY_BUCKETS_SECONDS,
    STATUS_CODES_BY_ROUTE,
    WorkerState,
)
from bayesctr_service.metrics.reservoir import ReservoirSampler
from bayesctr_service.metrics.shared_counters import SharedCounters, TableLayout
from bayesctr_service.model_loader import ModelLoader

MONITOR_INTERVAL_SECONDS = 0.25
"""How often a worker writes its `WorkerState`, and the minimum time between request analyses."""
_MAX_ANALYSIS_CPU_FRACTION = 0.01
"""Fraction of a core that `analyze_sampled_request` may use on average.

A single call is not limited, but a slow call delays the next call.
"""

_PREDICTION_COUNT_LAYOUT = TableLayout("predictions", shape=(1,))
_SAMPLED_REQUEST_COUNT_LAYOUT = TableLayout("sampled_requests", shape=(1,))
_WORKER_STATE_LAYOUT = TableLayout("state", shape=(len(WorkerState._fields),))

logger = logging.getLogger("bayesctr")


class LatencyHistogram:
    """Latency histogram of one route, by status code. Only the event loop may update it.

    Args:
        counters: Storage for the histogram.
        route: A key of `STATUS_CODES_BY_ROUTE`.

    Attributes:
        layout: Name and shape of the histogram's table. `build_latency_metric` describes its rows.
    """

    def __init__(self, counters: SharedCounters, route: str) -> None:
        status_codes = STATUS_CODES_BY_ROUTE[route]
        column_count = len(LATENCY_BUCKETS_SECONDS) + 2  # The +Inf bucket and the sum come last.
        self.layout = TableLayout(route, shape=(len(status_codes), column_count))
        table = counters.get_local_table(self.layout)
        # `row.data` is a memoryview, which is faster to index than a NumPy array.
        self._rows_by_status_code = {
            status_code: row.data for status_code, row in zip(status_codes, table, strict=True)
        }

    def observe(self, status_code: int, duration_seconds: float) -> None:
        """Record one request.

        Args:
            status_code: HTTP status code of the response.
            duration_seconds: Time spent handling the request.
        """
        row = self._rows_by_status_code[status_code]
        row[bisect_left(LATENCY_BUCKETS_SECONDS, duration_seconds)] += 1
        row[-1] += duration_seconds  # The last column is the sum of the latencies.


class MetricsRecorder:
    """Metrics of one worker. Any worker can render the totals of its whole replica.

    Args:
        shared_directory: Directory in which the workers share their counters, or None if there is
            only one worker.

    Attributes:
        predict_latency: Latency histogram of POST /predict.
        feedback_latency: Latency histogram of POST /feedback.
    """

    def __init__(self, shared_directory: str | None) -> None:
        counters = SharedCounters(shared_directory)
        self.predict_latency = LatencyHistogram(counters, "predict")
        self.feedback_latency = LatencyHistogram(counters, "feedback")
        self._counters = counters
        self._prediction_counter = counters.get_local_table(_PREDICTION_COUNT_LAYOUT).data
        self._sampled_request_counter = counters.get_local_table(_SAMPLED_REQUEST_COUNT_LAYOUT)
        self._request_sampler: ReservoirSampler[tuple[Model, bytes]] = ReservoirSampler()
        self._state = WorkerState()
        self._state_lock = threading.Lock()
        # A worker inherits the tables of the terminated worker that it replaces, so overwrite that
        # worker's `WorkerState`.
        counters.get_local_table(_WORKER_STATE_LAYOUT)[:] = self._state

    @property
    def prediction_count(self) -> int:
        """Number of candidates scored by this worker and by the workers that it replaced."""
        return int(self._prediction_counter[0])

    def record_predictions(self, model: Model, json_rows: bytes, candidate_count: int) -> None:
        """Count a successful request's predictions, and add the request to the reservoir sampler.

        Args:
            model: Model that scored the request.
            json_rows: JSON objects of the context and the candidates, separated by commas.
            candidate_count: Number of candidates scored.
        """
        self._prediction_counter[0] += candidate_count
        self._request_sampler.add_item((model, json_rows))

    def monitor_worker(self, model_loader: ModelLoader) -> AbstractContextManager[None]:
        """Write this worker's state, and return a context manager that runs the monitoring thread.

        The thread periodically writes this worker's `WorkerState` to its shared table, and calls
        `analyze_sampled_request`.

        Args:
            model_loader: Source of this worker's state.
        """
        self._write_worker_state(model_loader)
        return run_in_background(partial(self._run_monitor_loop, model_loader))

    def _run_monitor_loop(self, model_loader: ModelLoader, stop_event: threading.Event) -> None:
        next_analysis_time = 0.0
        while not stop_event.wait(MONITOR_INTERVAL_SECONDS):
            self._write_worker_state(model_loader)
            if time.monotonic() < next_analysis_time:
                continue
            start_cpu_seconds = time.thread_time()
            try:
                self.analyze_sampled_request()
            except Exception:
                # Keep writing the worker state after any failure, such as a full disk.
                logger.exception("Analyzing the field values of a sampled request failed")
            cpu_seconds = time.thread_time() - start_cpu_seconds
            next_analysis_time = time.monotonic() + cpu_seconds / _MAX_ANALYSIS_CPU_FRACTION

    def analyze_sampled_request(self) -> None:
        """Update `bayesctr_field_values_total` from one random request since the previous call.

        The metric counts candidates by field and by kind of value (see `VALUE_KINDS`). The sampled
        request's counts are multiplied by the number of requests since the previous call, so that
        each period and each worker contributes in proportion to its traffic. Taking the first
        request instead of a random one would be biased toward requests that start a burst.
        """
        sampler = self._request_sampler
        self._request_sampler = ReservoirSampler()
        if sampler.selected_item is None:
            return
        model, json_rows = sampler.selected_item
        kind_counts = self._counters.get_local_table(_build_field_values_layout(model.spec))
        kind_counts += sampler.item_count * count_value_kinds(model, json_rows)
        self._sampled_request_counter += 1

    def _write_worker_state(self, model_loader: ModelLoader) -> None:
        """Write this worker's current state to its shared table."""
        with self._state_lock:
            self._state = _build_worker_state(model_loader, previous_state=self._state)
            self._counters.get_local_table(_WORKER_STATE_LAYOUT)[:] = self._state

    def render_prometheus_text(
        self, model_loader: ModelLoader, feedback_status: FeedbackStatus
    ) -> bytes:
        """Render the metrics of the whole replica.

        Args:
            model_loader: Source of this worker's state and of the registry's versions.
            feedback_status: Current state and counters of online learning.

        Returns:
            The body of a GET /metrics response.
        """
        self._write_worker_state(model_loader)
        counters = self._counters
        state_rows = counters.read_all_tables(_WORKER_STATE_LAYOUT, running_workers_only=True)
        worker_states = [WorkerState(*row) for row in state_rows]
        predict_latencies = counters.sum_all_tables(self.predict_latency.layout)
        feedback_latencies = counters.sum_all_tables(self.feedback_latency.layout)
        (prediction_count,) = counters.sum_all_tables(_PREDICTION_COUNT_LAYOUT)
        (sampled_request_count,) = counters.sum_all_tables(_SAMPLED_REQUEST_COUNT_LAYOUT)
        metrics = [
            prometheus.build_latency_metric("predict", predict_latencies),
            prometheus.build_latency_metric("feedback", feedback_latencies),
            *prometheus.build_traffic_metrics(prediction_count, sampled_request_count),
            *prometheus.build_model_metrics(worker_states, model_loader.version_listing),
            *prometheus.build_feedback_metrics(feedback_status),
        ]
        if active_model := model_loader.active_model:
            spec = active_model.model.spec
            kind_counts = counters.sum_all_tables(_build_field_values_layout(spec))
            metrics.append(prometheus.build_field_values_metric(spec.field_names, kind_counts))
        return prometheus.render_metrics(metrics)


def _build_worker_state(model_loader: ModelLoader, previous_state: WorkerState) -> WorkerState:
    """Return this worker's current state.

    `previous_state` supplies `published_at` if the served version is no longer in the registry.
    """
    is_stale = model_loader.last_error is not None
    active_model = model_loader.active_model
    if active_model is None:
        return WorkerState(is_stale=is_stale)

    # The version of a model file is "file", which is exported as 0.
    version = int(active_model.version) if active_model.version.isdecimal() else 0
    if record := model_loader.version_listing.records.get(version):
        published_at = record.published_at
    elif version == previous_state.version:
        published_at = previous_state.published_at
    else:
        published_at = 0
    return WorkerState(
        is_ready=True,
        is_stale=is_stale,
        version=version,
        published_at=published_at,
        data_ends_at=(active_model.model.training.watermark or 0) / MICROSECONDS_PER_SECOND,
    )


def _build_field_values_layout(spec: Spec) -> TableLayout:
    """Return the layout of the table behind `bayesctr_field_values_total`.

    The table's name contains a checksum of the field names, so specs with the same fields share it.
    """
    checksum = zlib.crc32(repr(spec.field_names).encode())
    return TableLayout(f"values-{checksum}", shape=(len(spec.fields), len(VALUE_KINDS)))
