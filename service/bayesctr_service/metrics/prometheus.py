"""Define the names and help texts of the metrics, and render them in the Prometheus text format.

docs/reference/metrics.md documents each metric.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from bayesctr_common.array_types import Float64Array
from bayesctr_featurestore.online_store.feedback_status import FEEDBACK_METRICS, FeedbackStatus
from bayesctr_featurestore.online_store.model_registry import VersionListing
from bayesctr_service.metrics.feature_coverage import VALUE_KINDS

LATENCY_BUCKETS_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
"""Upper bounds of the latency buckets. A final +Inf bucket follows them."""
_ERROR_CODES = (400, 401, 413, 415, 422, 500, 503)
STATUS_CODES_BY_ROUTE = {"predict": (200, *_ERROR_CODES), "feedback": (202, *_ERROR_CODES)}
"""Status codes that each route can return.

The time series of each status code exists from startup, because PromQL's `rate` misses the first
value of a new series.
"""


class WorkerState(NamedTuple):
    """State of one worker's model. All fields are floats, to fit a `SharedCounters` table.

    Attributes:
        is_ready: 1 if the worker has a model.
        is_stale: 1 if there is no live version, or the worker cannot load or update it.
        version: Version that the worker serves, or 0 for a model file or no model.
        published_at: Unix time in seconds when that version was published, or 0 if unknown.
        data_ends_at: Unix time in seconds when the model's training data ends, or 0 if unknown.
    """

    is_ready: float = False
    is_stale: float = False
    version: float = 0
    published_at: float = 0
    data_ends_at: float = 0


def build_latency_metric(route: str, table: Float64Array) -> Metric:
    """Build the latency histogram of a route, labeled by status code.

    Args:
        route: A key of `STATUS_CODES_BY_ROUTE`.
        table: One row for each of the route's status codes. A row has the non-cumulative request
            count of each bucket, including +Inf, followed by the sum of the latencies in seconds.
    """
    metric = HistogramMetricFamily(
        f"bayesctr_{route}_seconds", f"Time to handle POST /{route}.", labels=["status"]
    )
    upper_bounds = [*map(str, LATENCY_BUCKETS_SECONDS), "+Inf"]
    for status_code, row in zip(STATUS_CODES_BY_ROUTE[route], table, strict=True):
        buckets = list(zip(upper_bounds, row[:-1].cumsum(), strict=True))
        metric.add_metric([str(status_code)], buckets, sum_value=row[-1])
    return metric


def build_traffic_metrics(
    prediction_count: float, sampled_request_count: float
) -> Iterator[Metric]:
    """Yield the counters of /predict traffic.

    Args:
        prediction_count: Number of candidates scored.
        sampled_request_count: Number of requests analyzed for `bayesctr_field_values_total`.
    """
    yield CounterMetricFamily("bayesctr_predictions", "Candidates scored.", prediction_count)
    yield CounterMetricFamily(
        "bayesctr_sampled_requests",
        "Requests sampled to estimate bayesctr_field_values_total.",
        sampled_request_count,
    )


def build_field_values_metric(field_names: Sequence[str], kind_counts: Float64Array) -> Metric:
    """Build the counter of candidates, labeled by field and by kind of value.

    Args:
        field_names: Names of the fields of the model that is being served.
        kind_counts: Candidate counts with shape (len(field_names), len(VALUE_KINDS)).
    """
    metric = CounterMetricFamily(
        "bayesctr_field_values",
        "Candidates by field and kind of value, estimated from sampled requests.",
        labels=["field", "kind"],
    )
    for field_name, row in zip(field_names, kind_counts, strict=True):
        for kind, candidate_count in zip(VALUE_KINDS, row, strict=True):
            metric.add_metric([field_name, kind], candidate_count)
    return metric


def build_model_metrics(
    worker_states: Sequence[WorkerState], version_listing: VersionListing
) -> Iterator[Metric]:
    """Yield the gauges of the workers, their models and the registry.

    If the workers' states differ, the worst value is reported, such as the lowest version or the
    greatest age. An age is omitted if no worker knows its timestamp.

    Args:
        worker_states: State of each running worker. There must be at least one.
        version_listing: Versions in the registry.
    """
    yield GaugeMetricFamily("bayesctr_workers", "Running worker processes.", len(worker_states))
    yield GaugeMetricFamily(
        "bayesctr_model_ready",
        "1 if every worker has a model.",
        min(state.is_ready for state in worker_states),
    )
    yield GaugeMetricFamily(
        "bayesctr_model_stale",
        "1 if any worker cannot load or update the live version.",
        max(state.is_stale for state in worker_states),
    )
    yield GaugeMetricFamily(
        "bayesctr_model_version",
        "Lowest version that a worker serves; 0 for a model file or no model.",
        min(state.version for state in worker_states),
    )
    yield GaugeMetricFamily(
        "bayesctr_model_live_version",
        "Live version in the registry; 0 if there is none.",
        version_listing.live_version or 0,
    )
    yield GaugeMetricFamily(
        "bayesctr_model_refused",
        "1 if the validation gate rejected the newest version.",
        version_listing.rejected_latest_version is not None,
    )
    if publish_times := [state.published_at for state in worker_states if state.published_at]:
        yield GaugeMetricFamily(
            "bayesctr_model_age_seconds",
            "Time since the served version was published.",
            time.time() - min(publish_times),
        )
    if data_end_times := [state.data_ends_at for state in worker_states if state.data_ends_at]:
        yield GaugeMetricFamily(
            "bayesctr_model_data_age_seconds",
            "Time since the end of the served version's training data.",
            time.time() - min(data_end_times),
        )


def build_feedback_metrics(status: FeedbackStatus) -> Iterator[Metric]:
    """Yield the metrics of online learning, which all replicas read from the same Redis keys.

    Args:
        status: Current feedback status. If Redis could not be read, or the service has no Redis,
            only `status.state` is exported.
    """
    state_metric = GaugeMetricFamily(
        "bayesctr_feedback_state",
        "Always 1. The `state` label is the feedback state of /status.",
        labels=["state"],
    )
    state_metric.add_metric([status.state], 1)
    yield state_metric
    if not status.has_current_counters:
        return
    for definition in FEEDBACK_METRICS:
        value = getattr(status, definition.name)
        if value is not None:
            family_type = CounterMetricFamily if definition.kind == "counter" else GaugeMetricFamily
            yield family_type(f"bayesctr_feedback_{definition.name}", definition.description, value)


def render_metrics(metrics: Sequence[Metric]) -> bytes:
    """Render metrics in the Prometheus text format.

    Args:
        metrics: Metrics in output order.
    """
    return generate_latest(_StaticCollector(metrics))


@dataclass
class _StaticCollector(Collector):
    """Adapter from a list of metrics to the interface that `generate_latest` requires."""

    metrics: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.metrics
