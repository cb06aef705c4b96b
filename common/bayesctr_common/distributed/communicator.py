"""Define MPI-style collective operations among the processes that train one model.

Every process runs the same code on its own partition of the rows. As in MPI, a process's index is
its *rank*, which is unrelated to the rank of a factorization machine. The *root* process has rank
0 and receives the trained model. A *worker* is a training process that may hold rows: the root in a
single process, and every process but the root on Spark. A *collective operation* is one that every
process must call.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bayesctr_common.array_types import Int64Array, UInt64Array
from bayesctr_common.errors import BayesctrError, InputError

ROOT_RANK = 0


class Communicator:
    """Collective operations for a single process, which is both the root and the only worker.

    A subclass connects several processes by setting the attributes and overriding `all_to_all`,
    on which the other operations are built. Every process must call the same collective operations
    in the same order.

    Attributes:
        process_rank: Index of this process.
        process_count: Number of processes, including the root.
        worker_ranks: Ranks of the processes that may hold rows.
        host_process_count: Number of workers that share this machine's memory.
    """

    process_rank = ROOT_RANK
    process_count = 1
    worker_ranks = range(1)
    host_process_count = 1

    @property
    def is_root(self) -> bool:
        """Whether this process is the root."""
        return self.process_rank == ROOT_RANK

    def all_to_all(
        self, outgoing: Sequence[np.ndarray], reuse_buffer: bool = False
    ) -> list[np.ndarray]:
        """Send one array to each process, and receive one array from each.

        Args:
            outgoing: One array for each destination rank. Across all processes, the arrays must
                have the same dtype and may differ only in the length of their first axis.
            reuse_buffer: Whether to avoid allocations by receiving into buffers that the next call
                with `reuse_buffer=True` overwrites.

        Returns:
            One array for each source rank.
        """
        return list(outgoing)

    def all_gather(self, array: np.ndarray) -> list[np.ndarray]:
        """Collect an array from every process, on every process.

        Args:
            array: This process's contribution.

        Returns:
            One array for each source rank.
        """
        return self.all_to_all([array] * self.process_count)

    def all_reduce_sum(self, *values: float | np.number | np.ndarray) -> np.ndarray:
        """Sum values across processes, with a bit-identical result on every process.

        Args:
            *values: This process's scalars, or arrays of one shape.

        Returns:
            An array whose item `i` is the sum of `values[i]` over all processes.
        """
        return np.asarray(np.sum(self.all_gather(np.array(values)), axis=0))

    def gather(self, array: np.ndarray) -> list[np.ndarray]:
        """Collect an array from every process, on the root only.

        Args:
            array: This process's contribution.

        Returns:
            One array for each source rank. The arrays are empty on every process but the root.
        """
        return self.all_to_all(
            [array if rank == ROOT_RANK else array[:0] for rank in range(self.process_count)]
        )

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Send the root's array to every process.

        Args:
            array: On the root, the array to send. On other processes, any array with the same
                dtype and the same shape after the first axis.

        Returns:
            The root's array.
        """
        return self.all_gather(array if self.is_root else array[:0])[ROOT_RANK]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Make every process fail if any process raises a `BayesctrError` in the `with` block.

        Leaving the block is a collective operation.

        Raises:
            BayesctrError: The block raised it in this process.
            InputError: The block succeeded in this process and failed in another. The message is
                that of the failed process with the lowest rank.
        """
        try:
            yield
        except BayesctrError as error:
            self.all_gather(np.frombuffer(str(error).encode(errors="replace"), np.uint8))
            raise
        # A process that succeeded sends an empty message.
        for message in self.all_gather(np.empty(0, np.uint8)):
            if len(message):
                raise InputError(message.tobytes().decode())

    def find_split_offsets(self, destination_ranks: np.ndarray) -> Int64Array:
        """Find where to split an array into one slice for each rank, without communicating.

        Args:
            destination_ranks: Destination rank of each item of the array, in ascending order.

        Returns:
            `process_count - 1` offsets for `np.split`.
        """
        ranks_after_first = np.arange(1, self.process_count, dtype=destination_ranks.dtype)
        return np.searchsorted(destination_ranks, ranks_after_first)

    def assign_worker_ranks(self, hashes: UInt64Array) -> np.ndarray:
        """Assign each hash to a worker, without communicating.

        The hash space is divided into one interval of equal length for each worker, so sorted
        hashes give sorted ranks.

        Args:
            hashes: Uniformly distributed 64-bit hashes.

        Returns:
            The rank for each hash, as uint16.
        """
        worker_count = np.uint64(len(self.worker_ranks))
        # floor(hash / 2^64 * worker_count), from the high 32 bits to avoid overflow.
        worker_indices = ((hashes >> np.uint64(32)) * worker_count) >> np.uint64(32)
        return np.asarray(worker_indices.astype(np.uint16) + self.worker_ranks.start)
