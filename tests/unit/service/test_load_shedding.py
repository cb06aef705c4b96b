"""Test load shedding on a simulated clock."""

import asyncio
import math
from contextlib import suppress

from starlette.exceptions import HTTPException

from bayesctr_service.http.load_shedding import MIN_ADMITTED_REQUESTS, LoadShedder

SCORING_SECONDS = 0.001
"""Simulated time to score one request. The capacity is therefore 1,000 requests per second."""
REJECTION_SECONDS = 0.0001
"""Simulated time to reject one request."""


def run_iteration(load_shedder, request_count, scoring_seconds=SCORING_SECONDS):
    """Submit `request_count` requests in one event loop iteration. Return the number admitted."""

    async def submit_requests():
        admitted_count = 0
        for _ in range(request_count):
            with suppress(HTTPException):
                load_shedder.admit_request()
                load_shedder.record_duration(scoring_seconds)
                admitted_count += 1
        return admitted_count

    return asyncio.run(submit_requests())


def test_load_shedder_bounds_backlog_during_overload_and_recovers_afterwards():
    requests_per_second = 3000  # Three times the capacity.
    connection_count = 160  # An iteration reads at most one request from each connection.
    load_shedder = LoadShedder()
    pending_request_count = 1
    total_admitted_count = 0
    elapsed_seconds = 0
    while elapsed_seconds < 5:
        request_count = min(pending_request_count, connection_count)
        admitted_count = run_iteration(load_shedder, request_count)
        rejected_count = request_count - admitted_count
        iteration_seconds = SCORING_SECONDS * admitted_count + REJECTION_SECONDS * rejected_count
        arrival_count = math.ceil(requests_per_second * iteration_seconds)
        pending_request_count += arrival_count - request_count
        total_admitted_count += admitted_count
        elapsed_seconds += iteration_seconds
    assert pending_request_count < 200
    assert total_admitted_count > 700 * elapsed_seconds  # 70% of the capacity.

    # When the queue is short again, all requests are admitted after at most 30 iterations.
    admitted_counts = [run_iteration(load_shedder, request_count=45) for _ in range(100)]
    assert admitted_counts[30:] == [45] * 70


def test_load_shedder_admits_all_of_first_burst_and_only_part_of_second_burst():
    load_shedder = LoadShedder()
    assert run_iteration(load_shedder, request_count=200) == 200
    # The first burst reduces the time budget to 0.05 s, which is about 50 requests.
    assert run_iteration(load_shedder, request_count=200) < 60


def test_load_shedder_admits_minimum_request_count_when_budget_is_exhausted():
    load_shedder = LoadShedder()
    admitted_counts = [
        run_iteration(load_shedder, MIN_ADMITTED_REQUESTS, scoring_seconds=0.1) for _ in range(5)
    ]
    assert admitted_counts == [MIN_ADMITTED_REQUESTS] * 5
