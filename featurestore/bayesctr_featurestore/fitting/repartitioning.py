"""Repartition training rows so that the workers have similar row counts and share few levels.

A worker is a training process, and a level is one value of a field. Each Gibbs sweep must
synchronize the levels that occur on several workers.
"""

import numpy as np
import pyarrow as pa

from bayesctr_common.array_types import UInt64Array
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.hashing import hash_keys
from bayesctr_featurestore.fitting.column_builder import Column, count_levels, get_index_dtype

_MIN_LEVELS_PER_WORKER = 1000
"""Limits the size of a level whose rows are all sent to one worker.

The level's row count must be at most `total_row_count / (worker_count * _MIN_LEVELS_PER_WORKER)`.
"""


class Repartitioner:
    """Assigns each row to a worker, and sends the row's data to that worker.

    Rows are hash-partitioned by their level in one field, so that each of those levels is on a
    single worker. The rows of a level that is frequent enough to cause skew are distributed across
    all workers instead.

    The constructor and the methods are collective operations: all processes must call them.
    """

    def __init__(
        self, communicator: Communicator, partition_column: Column, row_hashes: UInt64Array
    ) -> None:
        """Assign a destination to each local row.

        Args:
            communicator: The processes that hold the rows.
            partition_column: The field to partition by, normally the one with the most levels. It
                is ignored unless it is single-valued.
            row_hashes: A hash of each local row. It selects the worker for the rows of frequent
                levels, and for all rows if `partition_column` is ignored.
        """
        self._communicator = communicator
        # A rank is the index of a process, as in MPI.
        self._destination_ranks = communicator.assign_worker_ranks(row_hashes)
        if partition_column.rows is None:  # The column is single-valued.
            level_ids = partition_column.level_ids
            level_indices = partition_column.level_indices
            aggregator = KeyAggregator(communicator, level_ids)
            level_row_counts = aggregator.all_reduce(count_levels(level_indices, len(level_ids)))
            total_row_count = communicator.all_reduce_sum(len(row_hashes))[0]
            worker_count = len(communicator.worker_ranks)
            max_level_row_count = total_row_count / (worker_count * _MIN_LEVELS_PER_WORKER)
            owner_ranks = communicator.assign_worker_ranks(hash_keys(level_ids.view(np.uint64)))
            has_infrequent_level = (level_row_counts <= max_level_row_count)[level_indices]
            self._destination_ranks[has_infrequent_level] = owner_ranks[
                level_indices[has_infrequent_level]
            ]
        self._send_order = np.argsort(self._destination_ranks, kind="stable")

    def repartition_rows(self, row_values: np.ndarray) -> np.ndarray:
        """Send one value per row to the row's destination.

        Args:
            row_values: One value for each row that this process held before repartitioning.

        Returns:
            One value for each row that this process holds after repartitioning.
        """
        return self._exchange(row_values, self._destination_ranks, self._send_order)

    def repartition_column(self, column: Column) -> Column:
        """Send a field's entries to the destinations of their rows.

        Args:
            column: The entries of the rows that this process held before repartitioning.

        Returns:
            The entries that this process received, with a dictionary of sorted, distinct level ids.
        """
        entry_level_ids = column.level_ids.astype(np.int32)[column.level_indices]
        row_indices = values = None
        if column.rows is None or column.values is None:  # The column is single-valued.
            entry_level_ids = self.repartition_rows(entry_level_ids)
        else:
            row_entry_counts = self.repartition_rows(
                np.bincount(column.rows, minlength=len(self._destination_ranks))
            )
            row_indices = np.arange(len(row_entry_counts)).repeat(row_entry_counts)
            destination_ranks = self._destination_ranks[column.rows]
            send_order = np.argsort(destination_ranks, kind="stable")
            entry_level_ids = self._exchange(entry_level_ids, destination_ranks, send_order)
            values = self._exchange(column.values, destination_ranks, send_order)

        # Arrow deduplicates by hashing, so only the distinct ids need sorting.
        encoded_ids = pa.array(entry_level_ids).dictionary_encode()
        level_ids, dictionary_to_level_index = np.unique(
            encoded_ids.dictionary.to_numpy(), return_inverse=True
        )
        dictionary_to_level_index = dictionary_to_level_index.astype(
            get_index_dtype(len(level_ids))
        )
        return Column(
            level_ids=level_ids.astype(np.int64),
            level_indices=dictionary_to_level_index[encoded_ids.indices.to_numpy()],
            rows=row_indices,
            values=values,
        )

    def _exchange(
        self, array: np.ndarray, destination_ranks: np.ndarray, send_order: np.ndarray
    ) -> np.ndarray:
        """Send each element of `array` to its destination, and return the received elements.

        `send_order` must be the indices that sort `destination_ranks`.
        """
        split_offsets = self._communicator.find_split_offsets(destination_ranks[send_order])
        outgoing_arrays = np.split(array[send_order], split_offsets)
        return np.concatenate(self._communicator.all_to_all(outgoing_arrays))
