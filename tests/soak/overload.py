"""Check load shedding: send a replica three times its capacity, and then a quarter of it.

The capacity is the maximum number of requests per second that the replica can score. The replica
sheds excess requests by responding with status 503 and a Retry-After header.
"""

import json

import numpy as np

from tests.soak.check_results import CheckResult
from tests.soak.traffic import CONTEXT
from tests.support.service.load_generator import build_post_request, generate_load

OVERLOAD_FACTOR = 3
MAX_P99_SECONDS = 0.25
"""The limit on the 99th percentile of the latency, for both scored and shed requests."""
MIN_CAPACITY_FRACTION = 0.4
"""The throughput of scored requests that an overloaded replica must exceed, relative to capacity.

The fraction is below 1, because rejecting the other requests also takes CPU time.
"""

_CANDIDATE_COUNT = 500
_OVERLOAD_CONNECTION_COUNT = 512
# A burst schedules all of its requests almost simultaneously, to measure the capacity.
_BURST_REQUEST_COUNT = 300
_BURST_SECONDS = 1e-4


def run_overload_test(port, duration_seconds):
    """Overload a replica, and return a list of `CheckResult`s.

    Args:
        port: TCP port of the replica on 127.0.0.1.
        duration_seconds: Duration of the overload. The recovery phase lasts a quarter as long.
    """
    candidates = [{"ad": f"ad-{index}"} for index in range(_CANDIDATE_COUNT)]
    body = json.dumps({"context": CONTEXT, "candidates": candidates}).encode()
    requests = [build_post_request("/predict", body)]
    capacity = max(_measure_throughput(port, requests) for _ in range(5))
    overload_result = generate_load(
        port, requests, OVERLOAD_FACTOR * capacity, duration_seconds, _OVERLOAD_CONNECTION_COUNT
    )
    recovery_result = generate_load(port, requests, capacity / 4, duration_seconds / 4)
    return list(check_load_shedding(capacity, overload_result, recovery_result))


def check_load_shedding(capacity, overload_result, recovery_result):
    """Yield the `CheckResult`s of an overload.

    Args:
        capacity: Requests per second that the replica can score.
        overload_result: `LoadResult` at `OVERLOAD_FACTOR` times `capacity`.
        recovery_result: `LoadResult` at a quarter of `capacity`, immediately after the overload.
    """
    is_scored = overload_result.status_codes == 200
    is_shed = (overload_result.status_codes == 503) & overload_result.has_retry_after
    unexpected_count = np.sum(~is_scored & ~is_shed)
    yield CheckResult(
        name="Overload",
        details=(
            f"{OVERLOAD_FACTOR} × {capacity:,.0f} requests/s: {is_scored.sum():,} scored, "
            f"{is_shed.sum():,} shed with 503 and Retry-After, {unexpected_count} unexpected"
        ),
        passed=not unexpected_count,
    )

    capacity_fraction = OVERLOAD_FACTOR * is_scored.mean()
    yield _check_latency(
        "Overload: scored",
        overload_result,
        status_code=200,
        summary=f"{capacity_fraction:.0%} of capacity",
        has_valid_counts=capacity_fraction > MIN_CAPACITY_FRACTION,
    )
    yield _check_latency(
        "Overload: shed",
        overload_result,
        status_code=503,
        summary=f"{is_shed.mean():.0%} of requests",
    )

    failure_count = np.sum(recovery_result.status_codes != 200)
    yield _check_latency(
        "Overload: recovery",
        recovery_result,
        status_code=200,
        summary=f"{failure_count} failed",
        has_valid_counts=failure_count == 0,
    )


def _measure_throughput(port, requests):
    """Return the requests per second of one burst. With 8 connections, no request is shed."""
    result = generate_load(
        port, requests, _BURST_REQUEST_COUNT / _BURST_SECONDS, _BURST_SECONDS, connection_count=8
    )
    return _BURST_REQUEST_COUNT / result.latency_seconds.max()


def _check_latency(name, load_result, *, status_code, summary, has_valid_counts=True):
    """Return a `CheckResult` for the latency of the responses that have `status_code`.

    The check passes if their p99 latency is below `MAX_P99_SECONDS` and `has_valid_counts` is true.

    Args:
        name: Name of the check.
        load_result: `LoadResult` to check.
        status_code: HTTP status of the responses to include.
        summary: Text that precedes the latencies in the result's details.
        has_valid_counts: Whether the caller's check of the response counts passed.
    """
    median_seconds = load_result.compute_latency_percentile(50, status_code)
    p99_seconds = load_result.compute_latency_percentile(99, status_code)
    latency_summary = f"median {1000 * median_seconds:.0f} ms, p99 {1000 * p99_seconds:.0f} ms"
    return CheckResult(
        name=name,
        details=f"{summary}; {latency_summary}",
        passed=bool(has_valid_counts and p99_seconds < MAX_P99_SECONDS),
        is_timing_sensitive=True,
    )
