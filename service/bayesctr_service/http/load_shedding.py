"""Reject excess /predict requests during overload, so that the admitted ones keep a low latency.

Pending requests wait in socket buffers, where they cannot be counted. However, one iteration of
the event loop reads all of them, so the number of requests in an iteration is the queue length.

Each iteration admits `MIN_ADMITTED_REQUESTS` requests, and then more until the scoring time exceeds
a time budget. It rejects the rest with a 503. After a long queue, the budget is at least halved,
down to `MIN_BUDGET_SECONDS`. After a short queue, it grows slowly, up to `MAX_BUDGET_SECONDS`.

A fixed budget does not work. A large budget leaves no time to reject the backlog. A small budget
rejects requests even when the worker is fully utilized but its backlog is not growing.
"""

import asyncio

from bayesctr_service.http.errors import create_unavailable_error

LONG_QUEUE_SECONDS = 0.05
"""A queue is long if scoring all of its requests would take longer than `LONG_QUEUE_SECONDS`.

A queue of at most `MIN_ADMITTED_REQUESTS` requests always counts as short.
"""
MAX_BUDGET_SECONDS = 0.25
"""Scoring time budget of one iteration under normal load.

The budget is large, because a single long queue can result from a burst of requests or from a pause
of the process, and does not imply overload.
"""
MIN_BUDGET_SECONDS = 0.005
"""Scoring time budget of one iteration under sustained overload."""
MIN_ADMITTED_REQUESTS = 32
"""Number of requests that each iteration admits even if they exceed the budget."""
_BUDGET_GROWTH_FACTOR = 1.1
"""Factor by which the budget grows after each short queue."""


class LoadShedder:
    """Admission control for one event loop.

    For each request, call `admit_request` before handling it and `record_duration` afterwards.
    """

    def __init__(self) -> None:
        self._budget_seconds = MAX_BUDGET_SECONDS
        self._reset_iteration_counters()

    def admit_request(self) -> None:
        """Count a request in the current iteration, and admit or reject it.

        Raises:
            HTTPException: 503 if the iteration has exhausted its budget and has already admitted
                `MIN_ADMITTED_REQUESTS` requests.
        """
        if not self._request_count:
            # The callback runs after all of the requests that are ready in this iteration.
            asyncio.get_running_loop().call_soon(self._finish_iteration)
        self._request_count += 1
        if (
            self._scoring_seconds > self._budget_seconds
            and self._request_count > MIN_ADMITTED_REQUESTS
        ):
            raise create_unavailable_error(
                "This replica is overloaded. Reduce the request rate, or add replicas."
            )
        self._admitted_count += 1

    def record_duration(self, duration_seconds: float) -> None:
        """Add the latest request's duration to the scoring time, unless the request was rejected.

        Args:
            duration_seconds: Time spent handling that request.
        """
        # After one rejection, all further requests of the iteration are rejected too. The counts
        # are therefore equal only if the latest request was admitted.
        if self._admitted_count == self._request_count:
            self._scoring_seconds += duration_seconds

    def _finish_iteration(self) -> None:
        """Adjust the budget from the estimated time to score the iteration's entire queue."""
        queue_seconds = self._request_count * self._scoring_seconds / self._admitted_count
        if queue_seconds > LONG_QUEUE_SECONDS and self._request_count > MIN_ADMITTED_REQUESTS:
            reduced_budget_seconds = min(self._budget_seconds / 2, LONG_QUEUE_SECONDS)
            self._budget_seconds = max(reduced_budget_seconds, MIN_BUDGET_SECONDS)
        else:
            increased_budget_seconds = self._budget_seconds * _BUDGET_GROWTH_FACTOR
            self._budget_seconds = min(increased_budget_seconds, MAX_BUDGET_SECONDS)
        self._reset_iteration_counters()

    def _reset_iteration_counters(self) -> None:
        self._request_count = 0
        self._admitted_count = 0
        self._scoring_seconds = 0.0
