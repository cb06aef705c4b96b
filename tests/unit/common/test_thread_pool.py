"""Test how the thread pool handles errors."""

import time

import pytest

from bayesctr_common.parallel.thread_pool import ThreadPool


@pytest.mark.parametrize("failing_thread_index", [0, 2])
def test_map_ranges_raises_error_of_any_thread_and_stays_usable(failing_thread_index):
    with ThreadPool(3) as thread_pool:
        ranges = thread_pool.split_range(48, min_length=1)
        # Only the thread with `failing_thread_index` divides by zero. Thread 0 is the caller.
        with pytest.raises(ZeroDivisionError):
            thread_pool.map_ranges(
                lambda thread_index, *_: 1 / (thread_index - failing_thread_index), ranges
            )
        time.sleep(0.02)  # Let the workers stop spinning and block.
        results = thread_pool.map_ranges(lambda *arguments: arguments, ranges)
    # Each result is (thread_index, start, stop).
    assert results == [(0, 0, 16), (1, 16, 32), (2, 32, 48)]
