"""Group values by key across processes, partitioning the distinct keys among them by hash.

A *rank* is the index of a process, as in MPI. A *collective operation* is one that every process
must call, in the same order.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesctr_common.array_types import BoolArray, Int64Array, UInt64Array
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.hashing import hash_keys
from bayesctr_common.kernels.jit import kernel

_ALL_KEYS = slice(None)
"""Index that selects a whole array without copying it."""


class KeyAggregator:
    """Distributed group-by over a fixed array of keys.

    The hash of each distinct key determines its *owner*, the process that reduces the values of
    all processes for that key. Each process in `communicator.worker_ranks` owns one interval of
    hashes and orders its keys by hash. Concatenating the owned keys in rank order therefore gives
    the same sequence for any number of processes. The constructor and every method are collective
    operations.

    Args:
        communicator: Connection to the other processes.
        keys: This process's keys, called the *local* keys. They may repeat.

    Examples:
        >>> aggregator = KeyAggregator(Communicator(), np.array([7, 9, 7], np.uint64))
        >>> aggregator.all_reduce(np.array([1, 2, 4])).tolist()
        [5, 2, 5]
        >>> aggregator.compute_occurrence_indices().tolist()
        [0, 0, 1]
    """

    def __init__(self, communicator: Communicator, keys: UInt64Array | Int64Array) -> None:
        self._communicator = communicator
        # _distinct_indices maps each item of `keys` to its index among the distinct local keys.
        distinct_hashes, self._distinct_indices = np.unique(
            hash_keys(keys.view(np.uint64)), return_inverse=True
        )
        self._distinct_count = len(distinct_hashes)
        # Offsets that split the distinct local keys into one slice for each owner.
        self._split_offsets = communicator.find_split_offsets(
            communicator.assign_worker_ranks(distinct_hashes)
        )
        hashes_by_rank = self._send_to_owners(distinct_hashes)

        # Item r maps each key received from rank r to its index among this process's owned keys.
        self._owned_indices_by_rank: list[Int64Array | slice]
        if len(hashes_by_rank) == 1:  # A single process owns all of its keys.
            self._owned_count = self._distinct_count
            self._owned_indices_by_rank = [_ALL_KEYS]
        else:
            owned_hashes, owned_indices = np.unique(
                np.concatenate(hashes_by_rank), return_inverse=True
            )
            rank_end_offsets = np.cumsum([len(hashes) for hashes in hashes_by_rank])
            self._owned_count = len(owned_hashes)
            self._owned_indices_by_rank = [*np.split(owned_indices, rank_end_offsets[:-1])]

    def reduce_to_owners(
        self,
        values: np.ndarray,
        reduce_ufunc: np.ufunc = np.add,
        key_indices: Int64Array | slice = _ALL_KEYS,
    ) -> np.ndarray:
        """Reduce values by key across processes, leaving each result on the key's owner.

        Args:
            values: One value for each of the local keys that `key_indices` selects.
            reduce_ufunc: Binary reduction, such as `np.maximum`. Each key's result starts at 0.
            key_indices: Indices into the constructor's `keys`. The default selects all keys.

        Returns:
            One value for each key that this process owns.
        """
        local_results = np.zeros(self._distinct_count, values.dtype)
        reduce_ufunc.at(local_results, self._distinct_indices[key_indices], values)
        results_by_rank = self._send_to_owners(local_results)
        owner_values = np.zeros(self._owned_count, values.dtype)
        for indices, results in zip(self._owned_indices_by_rank, results_by_rank, strict=True):
            owner_values[indices] = reduce_ufunc(owner_values[indices], results)
        return owner_values

    def fetch_from_owners(
        self, owner_values: np.ndarray, key_indices: Int64Array | slice = _ALL_KEYS
    ) -> np.ndarray:
        """Fetch the value of each local key from that key's owner.

        Args:
            owner_values: One value for each key that this process owns, in the order that
                `reduce_to_owners` returns.
            key_indices: Indices into the constructor's `keys`. The default selects all keys.

        Returns:
            One value for each of the local keys that `key_indices` selects.
        """
        values_by_rank = self._communicator.all_to_all(
            [owner_values[indices] for indices in self._owned_indices_by_rank]
        )
        return np.asarray(np.concatenate(values_by_rank)[self._distinct_indices[key_indices]])

    def all_reduce(self, values: np.ndarray, reduce_ufunc: np.ufunc = np.add) -> np.ndarray:
        """Reduce values by key across processes, like a SQL window function.

        Args:
            values: One value for each local key.
            reduce_ufunc: Binary reduction, such as `np.maximum`. Each key's result starts at 0.

        Returns:
            For each local key, the reduction of all processes' values for that key.
        """
        return self.fetch_from_owners(self.reduce_to_owners(values, reduce_ufunc))

    def compute_occurrence_indices(self) -> Int64Array:
        """Number the occurrences of each key from 0, in order of rank and then of local index.

        Returns:
            For each local key, the number of earlier occurrences of that key on all processes.
        """
        counts_by_rank = self._send_to_owners(np.bincount(self._distinct_indices))
        # As the owner, overwrite each key's count from each rank with the sum of that key's counts
        # from all lower ranks. Then return these sums to the ranks that sent the counts.
        running_totals = np.zeros(self._owned_count, np.int64)
        for rank, indices in enumerate(self._owned_indices_by_rank):
            running_totals[indices] += counts_by_rank[rank]
            np.subtract(running_totals[indices], counts_by_rank[rank], out=counts_by_rank[rank])
        del running_totals  # Free the memory before the next exchange.
        lower_rank_counts = np.concatenate(self._communicator.all_to_all(counts_by_rank))
        return _enumerate_occurrences(self._distinct_indices, lower_rank_counts)

    def _send_to_owners(self, values: np.ndarray) -> list[np.ndarray]:
        """Send each of `values`, one per distinct local key, to the owner of that key.

        Return the values that this process received, as one array for each source rank.
        """
        return self._communicator.all_to_all(np.split(values, self._split_offsets))


def find_duplicates(communicator: Communicator, hashes: UInt64Array) -> Int64Array:
    """Find the items of `hashes` that occur more than once across all processes.

    This collective operation needs less memory than counting with a `KeyAggregator`.

    Args:
        communicator: Connection to the other processes.
        hashes: This process's uniformly distributed 64-bit hashes.

    Returns:
        The indices in `hashes` of every occurrence of a duplicated hash.
    """
    sorted_hashes = np.sort(hashes)
    if communicator.process_count == 1:
        return np.flatnonzero(is_in(hashes, _find_repeated_values(sorted_hashes)))
    split_offsets = communicator.find_split_offsets(communicator.assign_worker_ranks(sorted_hashes))
    hashes_by_rank = communicator.all_to_all(np.split(sorted_hashes, split_offsets))
    owned_duplicates = _find_repeated_values(np.sort(np.concatenate(hashes_by_rank)))
    duplicates_by_owner = communicator.all_to_all(
        [rank_hashes[is_in(rank_hashes, owned_duplicates)] for rank_hashes in hashes_by_rank]
    )
    return np.flatnonzero(is_in(hashes, np.concatenate(duplicates_by_owner)))


def is_in(keys: UInt64Array, key_set: UInt64Array) -> BoolArray:
    """Test membership like `np.isin`, using Arrow's hash table instead of sorting.

    Args:
        keys: Keys to look up.
        key_set: Keys to match against, which may repeat.

    Returns:
        Whether each item of `keys` occurs in `key_set`.
    """
    return np.asarray(pc.is_in(keys, pa.array(key_set)))


def _find_repeated_values(sorted_values: UInt64Array) -> UInt64Array:
    """Return the items of `sorted_values` that equal the item before them."""
    return np.compress(sorted_values[1:] == sorted_values[:-1], sorted_values[1:])


@kernel
def _enumerate_occurrences(distinct_indices: Int64Array, counters: Int64Array) -> Int64Array:
    """For each i in `distinct_indices`, output `counters[i]` and then increment `counters[i]`."""
    occurrence_indices = np.empty_like(distinct_indices)
    for index, distinct_index in enumerate(distinct_indices):
        occurrence_indices[index] = counters[distinct_index]
        counters[distinct_index] += 1
    return occurrence_indices
