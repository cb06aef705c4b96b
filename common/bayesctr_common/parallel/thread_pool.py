"""Process ranges of rows or levels in parallel, one range on each thread.

Numba's own threading layers are not used: `workqueue`, the only layer that is always available,
aborts the process if two threads use it concurrently.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from bayesctr_common.kernels.simd import round_up_to_lanes
from bayesctr_common.parallel.spinning_worker import SpinningWorker

MIN_ROWS_PER_THREAD = 16_384
"""The `min_length` argument of `ThreadPool.split_range` for the rows of a dataset.

For a shorter range, the overhead of dispatching it to a thread outweighs the speedup.
"""

_MIN_SUMMED_ROWS_PER_THREAD = 4096
"""Minimum number of array rows for each thread in `sum_into_first`."""


class ThreadPool:
    """Fork-join pool for kernels that release the GIL. The calling thread is thread 0.

    Worker threads start on first use. Use the pool as a context manager, which stops them.

    Args:
        thread_count: Number of threads, including the calling thread. `split_range` returns at most
            this many ranges.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._workers: list[SpinningWorker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    def split_range(self, item_count: int, min_length: int) -> list[tuple[int, int]]:
        """Split `range(item_count)` into ranges of similar length, at most one for each thread.

        Args:
            item_count: Number of rows or levels.
            min_length: Minimum number of items per range, before the starts are rounded. If
                `item_count` is smaller, there is a single range.

        Returns:
            At least one `(start, stop)` pair. Each start is a multiple of the SIMD lane count.
        """
        range_count = max(1, min(self.thread_count, item_count // min_length))
        starts = [
            round_up_to_lanes(item_count * index // range_count) for index in range(range_count)
        ]
        return list(pairwise([*starts, item_count]))

    def map_ranges[Result](
        self, function: Callable[[int, int, int], Result], ranges: Sequence[tuple[int, int]]
    ) -> list[Result]:
        """Call a function for all ranges in parallel, and wait for every call to finish.

        If calls raise errors, the error from the thread with the lowest index is re-raised. The
        pool stays usable.

        Args:
            function: Called as `function(thread_index, start, stop)`.
            ranges: One `(start, stop)` pair for each thread to use.

        Returns:
            The results, in the order of `ranges`.
        """
        worker_count = len(ranges) - 1
        while len(self._workers) < worker_count:
            self._workers.append(SpinningWorker())
        workers = self._workers[:worker_count]
        for thread_index, worker in enumerate(workers, 1):
            worker.submit_job(partial(function, thread_index, *ranges[thread_index]))
        try:
            results = [function(0, *ranges[0])]
        finally:
            outcomes = [worker.wait_for_outcome() for worker in workers]
        for result, error in outcomes:
            if error:
                raise error
            results.append(result)
        return results

    def sum_into_first(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Add `arrays[1:]` to `arrays[0]` in place, in parallel.

        Args:
            arrays: Arrays of the same shape, such as the partial sums of each thread.

        Returns:
            `arrays[0]`, which then holds the elementwise sum.
        """
        total = arrays[0]

        def add_range(_thread_index: int, start: int, stop: int) -> None:
            for array in arrays[1:]:
                total[start:stop] += array[start:stop]

        if len(arrays) > 1:
            self.map_ranges(add_range, self.split_range(len(total), _MIN_SUMMED_ROWS_PER_THREAD))
        return total
