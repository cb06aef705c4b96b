"""Run the online learner in the current process, for `bayesctr update` and `bayesctr up`."""

import os
import signal
import threading
from collections.abc import Callable

from bayesctr.runtime.garbage_collection import start_periodic_gc
from bayesctr.runtime.logging_config import configure_logging
from bayesctr.runtime.supervisor import terminate_on_parent_exit
from bayesctr.settings import Settings, open_store, resolve_archive_uri

# These imports are slow, so they must happen after `run_learner` installs its signal handlers.
lazy from bayesctr_trainer.online.ftrl import FtrlOptions
lazy from bayesctr_trainer.online.leader_election import LeaderElection
lazy from bayesctr_trainer.online.learner import LearnerOptions
lazy from bayesctr_trainer.online.warmup import compile_learner_kernels


def run_learner(settings: Settings) -> None:
    """Learn from feedback until SIGTERM or Ctrl-C, then flush the archive and release the lease.

    The lease is the lock in Redis that the one active learner holds.

    Args:
        settings: Source of the Redis connection parameters and the learner's options.
    """
    with configure_logging(settings):
        terminate_on_parent_exit()
        # During start-up there is nothing to clean up. Exit immediately instead of raising
        # SystemExit, which Numba's compiler can catch and ignore.
        _set_shutdown_handler(lambda: os._exit(0))
        options = _build_learner_options(settings)
        compile_learner_kernels()
        start_periodic_gc()

        stop_event = threading.Event()
        _set_shutdown_handler(stop_event.set)
        with open_store(settings) as store:
            LeaderElection(store, options, stop_event).run_until_stopped()


def _build_learner_options(settings: Settings) -> LearnerOptions:
    default_ftrl = FtrlOptions()
    return LearnerOptions(
        archive_uri=resolve_archive_uri(settings),
        namespace=settings.namespace,
        join_window_seconds=settings.join_window_seconds,
        retention_seconds=settings.retention_seconds,
        archive_retention_days=settings.archive_retention_days,
        max_new_levels=settings.max_new_levels,
        ftrl=FtrlOptions(
            alpha=default_ftrl.alpha if settings.ftrl_alpha is None else settings.ftrl_alpha,
            beta=default_ftrl.beta if settings.ftrl_beta is None else settings.ftrl_beta,
            l1=default_ftrl.l1 if settings.ftrl_l1 is None else settings.ftrl_l1,
            l2=default_ftrl.l2 if settings.ftrl_l2 is None else settings.ftrl_l2,
            drift=default_ftrl.drift if settings.ftrl_drift is None else settings.ftrl_drift,
        ),
    )


def _set_shutdown_handler(handler: Callable[[], None]) -> None:
    """Call `handler` on SIGINT and SIGTERM."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda _signal_number, _frame: handler())
