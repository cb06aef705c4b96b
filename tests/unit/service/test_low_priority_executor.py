"""Test the choice of CPU priority for background tasks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from bayesctr_service.background import low_priority_executor
from bayesctr_service.background.low_priority_executor import NICENESS, LowPriorityExecutor

MAX_NICENESS = 19


def get_niceness():
    """Return the calling thread's nice value. A higher value is a lower CPU priority."""
    return os.nice(0)


def test_executor_lowers_priority_only_while_main_thread_is_busy(monkeypatch):
    # Other tests run in parallel, so the main thread may get only a small fraction of a core.
    monkeypatch.setattr(low_priority_executor, "_BUSY_CPU_FRACTION", 0.05)
    default_niceness = get_niceness()
    executor = LowPriorityExecutor()

    def get_task_niceness():
        """Return the nice value of a task that a background thread passes to `executor`."""
        with ThreadPoolExecutor() as pool:
            return pool.submit(executor.run_task, get_niceness).result()

    # Busy-wait on the main thread, to simulate an event loop under load.
    end_cpu_seconds = time.thread_time() + 0.05
    while time.thread_time() < end_cpu_seconds:
        pass
    assert get_task_niceness() == min(default_niceness + NICENESS, MAX_NICENESS)

    time.sleep(0.5)  # The main thread is idle.
    assert get_task_niceness() == default_niceness
    assert get_niceness() == default_niceness
