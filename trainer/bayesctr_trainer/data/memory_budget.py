"""Detect that training will not fit in memory before the memory runs out."""

from pathlib import Path

import psutil

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.errors import LimitError
from bayesctr_trainer.data.training_set import TrainingSet

_CGROUP_LIMIT_PATHS = (
    Path("/sys/fs/cgroup/memory.max"),  # cgroup v2
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),  # cgroup v1
)
_BYTES_PER_GB = 1e9
_ENCODING_BYTES_PER_ROW = 40
"""Estimated memory per row while the loaded rows are hashed, in addition to `buffer_bytes`."""


class MemoryBudget:
    """The memory that one training process may use.

    Args:
        communicator: Provides the number of training processes on this host.
        limit_gb: Limit for this process in GB. If None or 0, the limit is the smaller of: this
            process's resident memory plus the host's available memory / `host_process_count`, and
            the container's memory limit / `host_process_count`.
    """

    def __init__(self, communicator: Communicator, limit_gb: float | None) -> None:
        self._communicator = communicator
        self._initial_bytes = _get_resident_bytes()
        if limit_gb:
            self._limit_bytes = limit_gb * _BYTES_PER_GB
        else:
            process_count = communicator.host_process_count
            available_bytes = psutil.virtual_memory().available / process_count
            container_limits = [limit / process_count for limit in _read_container_limits()]
            self._limit_bytes = min([self._initial_bytes + available_bytes, *container_limits])

    def check_loading(self, row_count: int, buffer_bytes: int) -> None:
        """Check that the rows read so far can be encoded within the limit.

        Args:
            row_count: Number of rows that this process has read.
            buffer_bytes: Size of the buffers that hold those rows, except for labels and hashes.

        Raises:
            LimitError: If the estimated memory for encoding exceeds the limit.
        """
        self._check_limit(
            buffer_bytes + row_count * _ENCODING_BYTES_PER_ROW, f"the first {row_count:,} rows"
        )

    def check_allocation(self, training_set: TrainingSet, rank: int, additional_bytes: int) -> None:
        """Check that an allocation fits in addition to the memory that is in use.

        Args:
            training_set: The rows of this process, for the error message.
            rank: Number of factors per level, for the error message.
            additional_bytes: Estimated size of the allocation.

        Raises:
            LimitError: If the allocation would exceed the limit.
        """
        allocated_bytes = _get_resident_bytes() - self._initial_bytes
        level_count = sum(len(block.level_ids) for block in training_set.blocks)
        self._check_limit(
            allocated_bytes + additional_bytes,
            f"{len(training_set.clicks):,} rows and {level_count:,} levels at rank {rank}",
        )

    def _check_limit(self, training_bytes: int, workload_description: str) -> None:
        """Raise LimitError if the initial memory plus `training_bytes` exceeds the limit."""
        required_bytes = self._initial_bytes + training_bytes
        if required_bytes <= self._limit_bytes:
            return
        if self._communicator.process_count > 1:
            subject = "A Spark task"
            scaling_hint = "add executors"
        else:
            subject = "Training"
            scaling_hint = "distribute the rows with --engine spark if the preset supports it"
        raise LimitError(
            f"{subject} needs {required_bytes / _BYTES_PER_GB:.2f} GB of memory for "
            f"{workload_description}, but the limit is {self._limit_bytes / _BYTES_PER_GB:.2f} GB. "
            f"Select fewer rows with --since, {scaling_hint}, exclude a high-cardinality field "
            "with --ignore, or lower --rank. If more memory is available, set --memory-gb."
        )


def _get_resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _read_container_limits() -> list[int]:
    """Return the cgroup memory limits in bytes. Skip a file with "max", which means no limit."""
    limits = (path.read_text().strip() for path in _CGROUP_LIMIT_PATHS if path.exists())
    return [int(limit) for limit in limits if limit.isdigit()]
