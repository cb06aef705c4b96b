"""Run long tasks, such as loading a model, at low CPU priority while the event loop is busy.

A thread of normal priority would take half of the core that is serving requests. The priority is
lowered only under request load: if other programs keep the core busy instead, the scheduler could
starve a low-priority thread while it holds the GIL, which would block requests too.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

NICENESS = 15
"""Increment of the low-priority thread's nice value.

While requests saturate a core, that thread gets about 1/30 of the core's time.
"""
_BUSY_CPU_FRACTION = 0.25
"""The event loop counts as busy if it uses more than this fraction of a core."""


class LowPriorityExecutor:
    """Executor that chooses each task's CPU priority from the event loop's recent CPU usage."""

    def __init__(self) -> None:
        self._low_priority_pool = ThreadPoolExecutor(
            max_workers=1, initializer=os.nice, initargs=(NICENESS,)
        )
        self._previous_wall_seconds = time.monotonic()
        self._previous_cpu_seconds = _get_event_loop_cpu_seconds()

    def run_task[Result](self, task: Callable[[], Result]) -> Result:
        """Run `task` and wait for it to finish.

        Args:
            task: Function to run. On Linux, it runs on the low-priority thread if the event loop
                has been busy since the previous call. Otherwise it runs on the calling thread.

        Returns:
            The return value of `task`.
        """
        wall_seconds = time.monotonic()
        cpu_seconds = _get_event_loop_cpu_seconds()
        elapsed_seconds = wall_seconds - self._previous_wall_seconds
        busy_seconds = cpu_seconds - self._previous_cpu_seconds
        self._previous_wall_seconds = wall_seconds
        self._previous_cpu_seconds = cpu_seconds
        if busy_seconds > _BUSY_CPU_FRACTION * elapsed_seconds:
            return self._low_priority_pool.submit(task).result()
        return task()


def _get_event_loop_cpu_seconds() -> float:
    """Return the CPU time of the event loop's (main) thread on Linux, and 0 on other platforms."""
    if sys.platform != "linux":
        # Only Linux applies `os.nice` to a single thread, so report an idle loop elsewhere.
        return 0
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
