"""Determine how many CPU cores this process may use."""

import numba
import polars as pl
import pyarrow as pa


def get_usable_cpu_count() -> int:
    """Return the number of cores that this process may use, which is at least 1.

    The result is the smaller of Numba's and Polars's thread counts. Both respect the CPU affinity.
    `NUMBA_NUM_THREADS` can lower Numba's count, and a container's CPU limit (rounded down) can
    lower Polars's count.
    """
    return min(int(numba.config.NUMBA_NUM_THREADS), pl.thread_pool_size())


def limit_arrow_threads() -> None:
    """Limit Arrow's thread pool, which reads Parquet files, to the usable cores.

    By default Arrow starts a thread for each core of the host, even inside a container.
    """
    pa.set_cpu_count(min(pa.cpu_count(), get_usable_cpu_count()))
