"""Run sub-millisecond jobs on a worker thread that spins briefly before it blocks.

A sweep (one iteration of the Gibbs sampler) has hundreds of such jobs, and waking a blocked thread
takes about as long as one job. So the worker spins (busy-waits) while it waits for a job, and the
caller spins while it waits for the result. Both threads release the GIL as they spin, and yield the
core to any runnable thread.

Compared with `concurrent.futures.ThreadPoolExecutor`, training is 11% faster on 100,000 rows
(3.95 s against 4.37 s), 7% faster on 50,000 rows, and no faster on 1,000,000 rows, whose jobs are
long. These are medians of 7 to 9 interleaved runs of `bayesctr.train` on two threads and two
cores, from a simulated Parquet click log of 22 fields, for 200 sweeps (30 on 1,000,000 rows).
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import types

from bayesctr_common.array_types import Int64Array
from bayesctr_common.kernels.jit import kernel

_MAX_SPIN_COUNT = 2000
"""Number of spin iterations before a waiting thread blocks. They take about 0.5 ms in total."""

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
"""The C library's function that yields the core to another runnable thread."""


class SpinningWorker:
    """Daemon thread that runs jobs in submission order. Its methods are not thread-safe."""

    def __init__(self) -> None:
        self._jobs = _SpinQueue()
        self._outcomes = _SpinQueue()
        self._thread = threading.Thread(target=self._run_jobs, name="sampler", daemon=True)
        self._thread.start()

    def submit_job(self, job: Callable[[], object]) -> None:
        """Queue a job for the worker thread, and return without waiting for it.

        Args:
            job: Function to call with no arguments.
        """
        self._jobs.put(job)

    def wait_for_outcome(self) -> tuple[Any, Exception | None]:
        """Wait for the oldest job whose outcome has not been returned yet.

        Returns:
            `(result, None)` if the job returned, or `(None, error)` if it raised.
        """
        return self._outcomes.get()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop the worker thread after it has finished the submitted jobs."""
        self._jobs.put(None)  # The sentinel that ends `_run_jobs`.
        self._thread.join()

    def _run_jobs(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                self._outcomes.put((job(), None))
            except Exception as error:
                self._outcomes.put((None, error))


class _SpinQueue:
    """Single-producer, single-consumer queue whose `get` spins before it blocks."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[object] = SimpleQueue()
        # An array, so that a kernel can poll the count without holding the GIL.
        self._put_count = np.zeros(1, np.int64)
        self._get_count = 0

    def put(self, item: object) -> None:
        self._queue.put(item)
        self._put_count[0] += 1

    def get(self) -> Any:
        if self._queue.empty():
            _spin_until_put(self._put_count, self._get_count)
        self._get_count += 1
        return self._queue.get()


@kernel
def _spin_until_put(put_count: Int64Array, get_count: int) -> None:
    """Return when `put_count[0]` exceeds `get_count`, or after `_MAX_SPIN_COUNT` iterations."""
    for _ in range(_MAX_SPIN_COUNT):
        if put_count[0] > get_count:
            return
        _sched_yield()
