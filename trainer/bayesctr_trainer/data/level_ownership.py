"""Assign each level of a block to one process, and exchange the data that its sampling needs.

The *owner* of a level samples its parameters. It is one of the processes whose rows contain the
level. In each sweep, the other such processes send the owner their sufficient statistics (sums over
the level's rows), and receive the new parameters. A level that occurs on only one process takes no
part in this exchange.

A *process rank* is the index of a process. In an array shape, `rank` is the number of factors.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int64Array
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, hash_keys
from bayesctr_common.kernels.jit import kernel
from bayesctr_common.kernels.simd import LANE_COUNT

_PROCESS_RANK_BITS = np.uint64(16)
"""Number of low bits that hold the process rank in the priorities of `assign_owner_ranks`."""


def assign_owner_ranks(communicator: Communicator, level_ids: Int64Array) -> np.ndarray:
    """Choose each level's owner pseudorandomly, so that the sampling work is spread evenly.

    Each process computes a priority for each of its levels: a hash, with the process rank in the
    low bits. The process with the highest priority owns the level.

    Args:
        communicator: Connection to the other processes, which must make the same call.
        level_ids: Ids of the levels that occur on this process.

    Returns:
        The process rank of each level's owner, as uint16.
    """
    process_rank = np.uint64(communicator.process_rank)
    hashes = hash_keys(level_ids.view(np.uint64) * GOLDEN_GAMMA + process_rank)
    priorities = hashes << _PROCESS_RANK_BITS | process_rank
    max_priorities = KeyAggregator(communicator, level_ids).all_reduce(priorities, np.maximum)
    return max_priorities.astype(np.uint16)  # The low `_PROCESS_RANK_BITS` are the process rank.


class LevelOwnership(NamedTuple):
    """The owners of a block's *local* levels: those that occur in the rows of this process.

    The levels that this process owns come first. The other levels follow, sorted by their
    owner's process rank.

    Attributes:
        communicator: Connection to the other processes.
        owned_count: Number of levels that this process owns.
        owner_split_offsets: Offsets for `np.split` that divide the non-owned levels by owner.
        shared_level_indices_by_process: For each process, the indices of this process's owned
            levels that also occur in that process's rows.
    """

    communicator: Communicator
    owned_count: int
    owner_split_offsets: Int64Array
    shared_level_indices_by_process: list[Int64Array]

    @classmethod
    def from_owner_ranks(
        cls, communicator: Communicator, level_ids: Int64Array, owner_ranks: np.ndarray
    ) -> LevelOwnership:
        """Send the non-owned `level_ids` to their owners, and build the ownership.

        Args:
            communicator: Connection to the other processes, which must make the same call.
            level_ids: Ids of the block's local levels: the owned levels first, and then the other
                levels sorted by `owner_ranks`.
            owner_ranks: Process rank of each level's owner.

        Returns:
            The ownership of the block on this process.
        """
        owned_count = int(np.count_nonzero(owner_ranks == communicator.process_rank))
        split_offsets = communicator.find_split_offsets(owner_ranks[owned_count:])
        ids_by_process = communicator.all_to_all(np.split(level_ids[owned_count:], split_offsets))
        id_order = np.argsort(level_ids[:owned_count])
        sorted_ids = level_ids[id_order]
        return cls(
            communicator=communicator,
            owned_count=owned_count,
            owner_split_offsets=split_offsets,
            shared_level_indices_by_process=[
                id_order[np.searchsorted(sorted_ids, ids)] for ids in ids_by_process
            ],
        )

    def reduce_statistics(self, statistics: Float32Array) -> None:
        """Add the other processes' sufficient statistics to those of the owned levels, in place.

        All processes must call this together.

        Args:
            statistics: This process's sums, shape (local levels, statistics per level).
        """
        outgoing = np.split(statistics[self.owned_count :], self.owner_split_offsets)
        incoming = self.communicator.all_to_all(outgoing, reuse_buffer=True)
        for level_indices, remote_statistics in zip(
            self.shared_level_indices_by_process, incoming, strict=True
        ):
            if len(level_indices):
                _add_statistics(statistics, level_indices, remote_statistics)

    def broadcast_parameters(self, packed_parameters: Float32Array) -> None:
        """Send the new parameters of the owned levels, and receive those of the non-owned levels.

        All processes must call this together.

        Args:
            packed_parameters: Each level's weight and factors, with one level in each SIMD lane,
                shape (groups, 1 + rank, LANE_COUNT). Level i is lane i % LANE_COUNT of group
                i // LANE_COUNT. The array is updated in place.
        """
        if self.communicator.process_count == 1:
            return
        outgoing = [
            _read_parameters(packed_parameters, indices)
            for indices in self.shared_level_indices_by_process
        ]
        # The non-owned levels are sorted by owner, so each owner's levels are consecutive.
        first_level_index = self.owned_count
        for parameters in self.communicator.all_to_all(outgoing, reuse_buffer=True):
            _write_parameters(packed_parameters, first_level_index, parameters)
            first_level_index += len(parameters)


@kernel
def _add_statistics(
    statistics: Float32Array, level_indices: Int64Array, remote_statistics: Float32Array
) -> None:
    """Compute `statistics[level_indices] += remote_statistics` without temporary arrays."""
    for remote_index, level_index in enumerate(level_indices):
        totals = statistics[level_index]
        addends = remote_statistics[remote_index]
        for column_index in range(len(totals)):
            totals[column_index] += addends[column_index]


@kernel
def _read_parameters(packed_parameters: Float32Array, level_indices: Int64Array) -> Float32Array:
    """Return a copy of the parameters of `level_indices`, shape (levels, 1 + rank)."""
    parameters = np.empty((len(level_indices), packed_parameters.shape[1]), np.float32)
    for output_index, level_index in enumerate(level_indices):
        group_index, lane_index = level_index // LANE_COUNT, level_index % LANE_COUNT
        for coordinate_index in range(packed_parameters.shape[1]):
            parameters[output_index, coordinate_index] = packed_parameters[
                group_index, coordinate_index, lane_index
            ]
    return parameters


@kernel
def _write_parameters(
    packed_parameters: Float32Array, first_level_index: int, parameters: Float32Array
) -> None:
    """Copy `parameters`, shape (levels, 1 + rank), to the levels from `first_level_index` on."""
    for level_index in range(first_level_index, first_level_index + len(parameters)):
        group_index, lane_index = level_index // LANE_COUNT, level_index % LANE_COUNT
        for coordinate_index in range(packed_parameters.shape[1]):
            packed_parameters[group_index, coordinate_index, lane_index] = parameters[
                level_index - first_level_index, coordinate_index
            ]
