"""Acquire the learner lease, run a learner while holding it, and retry after any failure.

The lease is a lock with a timeout in Redis. A process that waits for it is a standby. A step is
one iteration of the learner: it joins events, trains and commits.
"""

import logging
import threading
import time
from contextlib import suppress

from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.online_store.learner_state import LEASE_SECONDS, LearnerStateStore
from bayesctr_featurestore.redis_client.client import RedisStore, RedisUnavailableError
from bayesctr_trainer.online.learner import Learner, LearnerOptions

MIN_STEP_INTERVAL_SECONDS = 0.04
"""The minimum time between the starts of two steps, unless there is a backlog."""
STEP_TIMEOUT_SECONDS = 300
"""The duration of a step after which lease renewal stops, so that a standby can take over."""
LEASE_POLL_SECONDS = 0.2
"""The interval at which a standby tries to acquire the lease."""
RETRY_DELAY_SECONDS = 1
"""The delay after a failure. It exceeds `LEASE_POLL_SECONDS`, so a standby can take over first."""

_LEASE_RENEWAL_SECONDS = LEASE_SECONDS / 5

logger = logging.getLogger("bayesctr")


class LeaderElection:
    """The main loop of a learner process, which alternates between standby and learning."""

    def __init__(
        self, store: RedisStore, options: LearnerOptions, stop_event: threading.Event
    ) -> None:
        """Create the loop without starting it.

        Args:
            store: The Redis namespace.
            options: The configuration of each `Learner`.
            stop_event: The event that ends `run_until_stopped`.
        """
        self._store = store
        self._options = options
        self._stop_event = stop_event
        self._state_store = LearnerStateStore(store)
        self._step_start_time: float | None = None  # None while this process is a standby.
        self._last_error: str | None = None

    def run_until_stopped(self) -> None:
        """Run until `stop_event` is set.

        If this process holds the lease at that time, it writes its buffered rows to the archive and
        releases the lease.
        """
        threading.Thread(target=self._renew_lease_periodically, daemon=True).start()
        logger.info("Waiting for the learner lease")
        while not self._stop_event.is_set():
            try:
                if self._state_store.acquire_lease():
                    self._run_learner()
                self._stop_event.wait(LEASE_POLL_SECONDS)
            except Exception as error:  # Uncommitted events stay in the stream, so retry is safe.
                self._handle_failure(error)
                self._stop_event.wait(RETRY_DELAY_SECONDS)
        with suppress(RedisUnavailableError):
            self._state_store.release_lease()

    def _run_learner(self) -> None:
        """Restore a learner from the committed state, and run it until the stop event is set."""
        self._step_start_time = time.monotonic()
        learner = Learner(self._store, self._state_store, self._options)
        logger.info("Learning from feedback")
        while not self._stop_event.is_set():
            self._step_start_time = time.monotonic()
            has_backlog = learner.run_step()
            if not has_backlog:
                next_step_time = self._step_start_time + MIN_STEP_INTERVAL_SECONDS
                self._stop_event.wait(next_step_time - time.monotonic())
            self._last_error = None
        learner.run_step(flush_archive=True)

    def _handle_failure(self, error: Exception) -> None:
        """Log `error` unless it repeats the previous error, and make the lease available."""
        self._step_start_time = None
        is_expected_error = isinstance(error, BayesctrError | OSError)
        error_message = str(error) if is_expected_error else repr(error)
        if error_message != self._last_error:
            logger.warning("Learning stopped: %s", error_message, exc_info=not is_expected_error)
        self._last_error = error_message
        with suppress(RedisUnavailableError):
            self._state_store.report_failure(error_message)

    def _renew_lease_periodically(self) -> None:
        """Renew the lease while the learner is running and its current step has not timed out."""
        while not self._stop_event.wait(_LEASE_RENEWAL_SECONDS):
            step_start_time = self._step_start_time
            if step_start_time and time.monotonic() - step_start_time < STEP_TIMEOUT_SECONDS:
                with suppress(RedisUnavailableError):
                    self._state_store.acquire_lease()
