"""Restart child processes that exit, and stop them when their parent exits."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bayesctr.runtime.logging_config import logger

_POLL_INTERVAL_SECONDS = 0.2
_TERMINATE_TIMEOUT_SECONDS = 10
_RESTART_DELAY_SECONDS = 1


def terminate_on_parent_exit() -> None:
    """Send SIGTERM to this process when its `multiprocessing` parent exits.

    Otherwise, after the parent is killed, a worker would hold the port indefinitely, and a learner
    would hold the lease (the lock in Redis that makes it the active learner). The call has no
    effect in a process that `multiprocessing` did not start.
    """

    def send_sigterm_after_parent_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=send_sigterm_after_parent_exit, daemon=True).start()


@contextmanager
def supervise_process(target: Callable[[], None], name: str) -> Iterator[None]:
    """Run `target` in a child process during the `with` block, and restart it whenever it exits.

    At the end of the block the child receives SIGTERM, and SIGKILL if it does not exit within
    `_TERMINATE_TIMEOUT_SECONDS`.

    Args:
        target: Function that the child runs. It must be picklable, for the "spawn" start method.
        name: Name of the child in log messages.
    """
    stop_event = threading.Event()

    def run_until_stopped() -> None:
        while not stop_event.is_set():
            process = multiprocessing.get_context("spawn").Process(target=target)
            process.start()
            while process.is_alive() and not stop_event.wait(_POLL_INTERVAL_SECONDS):
                pass
            # Either `stop_event` is set, or the child has exited and these calls have no effect.
            process.terminate()
            process.join(_TERMINATE_TIMEOUT_SECONDS)
            process.kill()
            if not stop_event.wait(_RESTART_DELAY_SECONDS):
                logger.warning(
                    "The %s exited with status %s. Restarting it.", name, process.exitcode
                )

    supervisor_thread = threading.Thread(target=run_until_stopped)
    supervisor_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        supervisor_thread.join()
