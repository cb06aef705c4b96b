"""Share tables of counters between the workers of a replica through memory-mapped files.

Each worker claims the lowest free *worker slot* by locking the file `SLOT.lock` for its lifetime.
SLOT is an integer, counted from 0. A worker writes only its own tables, the files `SLOT.NAME`, so
an increment needs no lock and no system call. Any worker can read all tables. A worker that claims
the slot of a terminated worker continues from that worker's counts, so totals never decrease.

Compared with prometheus-client's multiprocess mode, which takes a lock for each increment, this
serves 12% more /predict requests per second with 1 candidate (interquartile range 8% to 15%), and
5% more with 100 candidates. Each result is the median of 14 interleaved one-second measurements.
They use the serving benchmark's `avazu` model and requests, with the server on one core and the
load generator wrk (16 loopback connections) on another.
"""

import fcntl
import mmap
import os
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from bayesctr_common.array_types import Float64Array

_LOCK_SUFFIX = ".lock"


class TableLayout(NamedTuple):
    """The name and shape of a counter table.

    Attributes:
        name: NAME in the file name `SLOT.NAME`. Layouts with the same name refer to the same table.
        shape: Shape of each worker's instance of the table.
    """

    name: str
    shape: tuple[int, ...]


class SharedCounters:
    """Named float64 tables, of which each worker has its own instance.

    Args:
        shared_directory: Directory that all workers of the replica use, or None to keep the tables
            of a single worker in process memory.
    """

    def __init__(self, shared_directory: str | None) -> None:
        self._local_tables: dict[str, Float64Array] = {}
        self._directory = Path(shared_directory) if shared_directory else None
        if self._directory:
            # The slot stays locked for as long as this file object is open.
            self._worker_slot, self._lock_file = _claim_worker_slot(self._directory)

    def get_local_table(self, layout: TableLayout) -> Float64Array:
        """Return this worker's instance of a table, creating it with zeros if it does not exist.

        Args:
            layout: Name and shape of the table.

        Returns:
            A writable array. Only one thread may write to it at a time.
        """
        name, shape = layout
        if name not in self._local_tables:
            table = np.zeros(shape)
            if self._directory:
                with (self._directory / f"{self._worker_slot}.{name}").open("a+b") as file:
                    os.truncate(file.fileno(), table.nbytes)
                    table = np.frombuffer(mmap.mmap(file.fileno(), 0)).reshape(shape)
            # If two threads create the table concurrently, both must get the same array.
            self._local_tables.setdefault(name, table)
        return self._local_tables[name]

    def read_all_tables(
        self, layout: TableLayout, running_workers_only: bool = False
    ) -> Float64Array:
        """Copy every worker's instance of a table.

        Args:
            layout: Name and shape of the table.
            running_workers_only: Whether to omit the tables of terminated workers.

        Returns:
            An array with shape (worker_count, *layout.shape). A worker that has not created the
            table is omitted.
        """
        local_table = self.get_local_table(layout)
        if not self._directory:
            return local_table[np.newaxis].copy()
        tables = []
        for path in self._directory.glob(f"*.{layout.name}"):
            if running_workers_only and not _is_locked(path.with_suffix(_LOCK_SUFFIX)):
                continue
            values = np.fromfile(path)
            if values.size:  # The file is empty while its worker is creating it.
                tables.append(values.reshape(layout.shape))
        return np.array(tables or [local_table])

    def sum_all_tables(self, layout: TableLayout) -> Float64Array:
        """Sum a table over all workers, including terminated workers.

        Args:
            layout: Name and shape of the table.

        Returns:
            An array with shape `layout.shape`.
        """
        totals: Float64Array = self.read_all_tables(layout).sum(axis=0)
        return totals


def _claim_worker_slot(directory: Path) -> tuple[int, IO[bytes]]:
    """Lock the lowest free slot, and return its index and its open lock file."""
    worker_slot = 0
    while True:
        lock_file = (directory / f"{worker_slot}{_LOCK_SUFFIX}").open("ab")
        if _try_lock(lock_file, fcntl.LOCK_EX):
            return worker_slot, lock_file
        lock_file.close()
        worker_slot += 1


def _is_locked(lock_path: Path) -> bool:
    """Return whether a running worker holds the lock file at `lock_path`."""
    with lock_path.open("rb") as lock_file:
        return not _try_lock(lock_file, fcntl.LOCK_SH)


def _try_lock(file: IO[bytes], lock_mode: int) -> bool:
    """Lock `file` without blocking, and return whether that succeeded."""
    try:
        fcntl.flock(file, lock_mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
