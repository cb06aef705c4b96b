"""Copy the parameters that several training threads update, and merge the copies.

An epoch of the field-aware factorization machine (FFM) is divided into *rounds*, in which each
thread trains on up to a few thousand rows. A round has three phases. All threads finish a phase
before any thread starts the next one.

1. `count_level_visits` counts the *visits* to each level: its occurrences in the thread's rows.
2. `copy_shared_levels` copies the levels that other threads also visit, and those with more than
   `_CONVERGED_VISIT_COUNT` visits. The thread then trains.
3. `merge_level_copies` combines the copies of each level and writes the result back.

The parameter table has one row for each level, followed by the rows for the copies. A *table index*
is the index of one of those rows. An *entry* is one occurrence of a level in a dataset row.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array, Int64Array
from bayesctr_common.kernels.jit import kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    prefetch,
    replace_lane,
    store_vector,
)
from bayesctr_trainer.data.csr_dataset import CsrDataset

_CONVERGED_VISIT_COUNT = 24
"""Number of visits in one round after which a level's copy is assumed to have converged."""
_FLUSH_TO_ZERO_OFFSET = 1e-6
"""In float32, x + offset - offset rounds a tiny factor x to 0, before x becomes subnormal."""

# Column indices of ThreadLocalLevels.lengths.
_ENTRY_COUNT_COLUMN = 0
_VISITED_COUNT_COLUMN = 1
_COPIED_COUNT_COLUMN = 2
_LENGTHS_COLUMN_COUNT = 3

# Prefetch distances. The first two are in dataset rows, and the last is in levels.
_ROW_START_PREFETCH_DISTANCE = 32
_ENTRY_PREFETCH_DISTANCE = 16
_LEVEL_PREFETCH_DISTANCE = 6


class ThreadLocalLevels(NamedTuple):
    """The state of one round. The first axis of each array is the thread index.

    Attributes:
        visit_counts: The thread's number of visits to each level.
        entry_level_indices: Level index of each entry of the thread's rows. `copy_shared_levels`
            replaces each level index with a table index.
        table_index_by_level: For each level that the thread visits, the table index that the thread
            updates: that of the level itself or of the thread's copy.
        visited_level_indices: The distinct levels that the thread visits. `copy_shared_levels`
            moves the copied levels to the front.
        lengths: The thread's numbers of entries, of visited levels and of copied levels.
    """

    visit_counts: Int32Array
    entry_level_indices: Int32Array
    table_index_by_level: Int32Array
    visited_level_indices: Int32Array
    lengths: Int64Array

    @classmethod
    def allocate(
        cls, thread_count: int, level_count: int, max_entry_count: int
    ) -> ThreadLocalLevels:
        """Allocate zeroed arrays, which are reused in every round.

        Args:
            thread_count: Number of training threads.
            level_count: Number of levels of the dataset.
            max_entry_count: Largest number of entries that a thread can have in one round.
        """
        # The branch-free loop in count_level_visits writes one item past the last distinct level.
        visited_capacity = min(level_count, max_entry_count) + 1
        return cls(
            visit_counts=np.zeros((thread_count, level_count), np.int32),
            entry_level_indices=np.zeros((thread_count, max_entry_count), np.int32),
            table_index_by_level=np.zeros((thread_count, level_count), np.int32),
            visited_level_indices=np.zeros((thread_count, visited_capacity), np.int32),
            lengths=np.zeros((thread_count, _LENGTHS_COLUMN_COUNT), np.int64),
        )

    @property
    def copy_row_count(self) -> int:
        """The number of extra rows that the parameter table needs for all threads' copies."""
        return self.visited_level_indices.size


@kernel
def count_level_visits(
    local_levels: ThreadLocalLevels, thread_index: int, dataset: CsrDataset, row_indices: Int64Array
) -> None:
    """Start a round by listing the entries of a thread's rows and counting the visits per level.

    Args:
        local_levels: State of the round. This thread's arrays are overwritten.
        thread_index: Index of the calling thread.
        dataset: Training rows.
        row_indices: Indices of the rows that this thread trains on in this round.
    """
    visit_counts = local_levels.visit_counts[thread_index]
    entry_level_indices = local_levels.entry_level_indices[thread_index]
    visited_level_indices = local_levels.visited_level_indices[thread_index]
    row_starts = dataset.row_starts

    # Reset only the counts that the previous round set.
    previous_visited_count = local_levels.lengths[thread_index, _VISITED_COUNT_COLUMN]
    for level_index in visited_level_indices[:previous_visited_count]:
        visit_counts[np.uint32(level_index)] = 0

    entry_count = np.uint64(0)
    last_index = len(row_indices) - 1
    for index, row_index in enumerate(row_indices):
        far_row_index = row_indices[min(index + _ROW_START_PREFETCH_DISTANCE, last_index)]
        prefetch(row_starts, far_row_index)
        near_row_index = row_indices[min(index + _ENTRY_PREFETCH_DISTANCE, last_index)]
        # Prefetch the first, middle and last entries, which may be in different cache lines.
        prefetch(dataset.level_indices, row_starts[near_row_index])
        prefetch(
            dataset.level_indices,
            (row_starts[near_row_index] + row_starts[near_row_index + 1]) // 2,
        )
        prefetch(dataset.level_indices, row_starts[near_row_index + 1] - 1)
        for entry_index in range(
            np.uint64(row_starts[row_index]), np.uint64(row_starts[row_index + 1])
        ):
            entry_level_indices[entry_count] = dataset.level_indices[entry_index]
            entry_count += np.uint64(1)

    visited_count = np.uint64(0)
    for entry_index in range(entry_count):
        level_index = np.uint32(entry_level_indices[entry_index])
        # Append without a branch: the item is overwritten unless this is the level's first visit.
        visited_level_indices[visited_count] = level_index
        visited_count += np.uint64(visit_counts[level_index] == 0)
        visit_counts[level_index] += 1
    local_levels.lengths[thread_index, _ENTRY_COUNT_COLUMN] = entry_count
    local_levels.lengths[thread_index, _VISITED_COUNT_COLUMN] = visited_count


@kernel
def copy_shared_levels(
    table: Float32Array,
    table_field_indices: Int32Array,
    local_levels: ThreadLocalLevels,
    thread_index: int,
) -> Int32Array:
    """Copy the levels that both this thread and another thread visit.

    A level with more than `_CONVERGED_VISIT_COUNT` visits is copied even if it is not shared. The
    thread updates all its other levels in place.

    Args:
        table: Parameter table, of which this thread's copy rows are overwritten.
        table_field_indices: FFM field index of each row of `table`, updated for the copy rows.
        local_levels: State of the round, after every thread has run `count_level_visits`.
        thread_index: Index of the calling thread.

    Returns:
        The table index to use for each entry of the thread's rows.
    """
    table_index_by_level = local_levels.table_index_by_level[thread_index]
    visited_level_indices = local_levels.visited_level_indices[thread_index]
    level_count = len(table_index_by_level)
    first_copy_index = level_count + thread_index * len(visited_level_indices)

    copied_count = 0
    for index in range(local_levels.lengths[thread_index, _VISITED_COUNT_COLUMN]):
        level_index = np.uint32(visited_level_indices[index])
        total_visit_count = 0
        for other_thread_index in range(len(local_levels.visit_counts)):
            total_visit_count += local_levels.visit_counts[other_thread_index, level_index]
        is_shared = total_visit_count > local_levels.visit_counts[thread_index, level_index]
        is_copied = is_shared | (total_visit_count > _CONVERGED_VISIT_COUNT)
        table_index_by_level[level_index] = (
            first_copy_index + copied_count if is_copied else level_index
        )
        # Partition without a branch, so that the copied levels come first.
        visited_level_indices[index] = visited_level_indices[copied_count]
        visited_level_indices[copied_count] = level_index
        copied_count += is_copied
    local_levels.lengths[thread_index, _COPIED_COUNT_COLUMN] = copied_count

    for index in range(copied_count):
        source_index = visited_level_indices[index]
        copy_index = first_copy_index + index
        table_field_indices[copy_index] = table_field_indices[source_index]
        upcoming_level_index = visited_level_indices[
            min(index + _LEVEL_PREFETCH_DISTANCE, copied_count - 1)
        ]
        for column_index in range(0, table.shape[1], LANE_COUNT):
            prefetch(table, (upcoming_level_index, column_index))
            # The L2 penalty shrinks unused factors toward 0, and subnormal numbers are slow.
            parameters = load_vector(table, (source_index, column_index))
            flushed_parameters = parameters + _FLUSH_TO_ZERO_OFFSET - _FLUSH_TO_ZERO_OFFSET
            store_vector(table, (copy_index, column_index), flushed_parameters)

    entry_count = local_levels.lengths[thread_index, _ENTRY_COUNT_COLUMN]
    entry_table_indices = local_levels.entry_level_indices[thread_index, :entry_count]
    for entry_index in range(np.uint64(len(entry_table_indices))):
        entry_table_indices[entry_index] = table_index_by_level[
            np.uint32(entry_table_indices[entry_index])
        ]
    return entry_table_indices


@kernel
def merge_level_copies(
    table: Float32Array, local_levels: ThreadLocalLevels, thread_index: int
) -> None:
    """End a round by applying the changes of each level's copies to the level's own row.

    The changes are summed, and divided by a value from 1 to the number of copies. That divisor
    grows linearly with the mean number of visits per copy. Rarely visited copies have taken
    independent steps, so the result is close to the sum. From a mean of `_CONVERGED_VISIT_COUNT`
    visits per copy, the copies are assumed to have converged to the same optimum, so the result is
    their mean. The changes of the AdaGrad accumulators are summed and never divided.

    Args:
        table: Parameter table, which is updated in place.
        local_levels: State of the round, after every thread has finished training on its rows.
        thread_index: Index of the calling thread. Exactly one thread merges each copied level.
    """
    factor_width = table.shape[1] - LANE_COUNT  # Number of factor columns.
    thread_count = len(local_levels.visit_counts)
    copied_count = local_levels.lengths[thread_index, _COPIED_COUNT_COLUMN]
    copy_indices = np.empty(thread_count, np.int32)
    for level_index in local_levels.visited_level_indices[thread_index, :copied_count]:
        copy_count = 0
        total_visit_count = 0
        for other_thread_index in range(thread_count):
            # Append without a branch: the item is overwritten unless that thread visited the level.
            copy_indices[copy_count] = local_levels.table_index_by_level[
                other_thread_index, level_index
            ]
            copy_count += local_levels.visit_counts[other_thread_index, level_index] > 0
            total_visit_count += local_levels.visit_counts[other_thread_index, level_index]
        # Only one thread merges the level: the owner of the copy at `level_index % copy_count`.
        if (
            copy_indices[level_index % copy_count]
            != local_levels.table_index_by_level[thread_index, level_index]
        ):
            continue

        convergence_fraction = min(1, total_visit_count / copy_count / _CONVERGED_VISIT_COUNT)
        change_scale = 1 / (1 + (copy_count - 1) * convergence_fraction)
        for column_index in range(0, factor_width + LANE_COUNT, LANE_COUNT):
            old_parameters = load_vector(table, (level_index, column_index))
            total_change = load_vector(table, (copy_indices[0], column_index)) - old_parameters
            for index in range(1, copy_count):
                total_change += (
                    load_vector(table, (copy_indices[index], column_index)) - old_parameters
                )
            if column_index < factor_width:
                lane_scales = broadcast_scalar(change_scale)
            else:
                # The last vector has the linear weight in lane 0, followed by the accumulators.
                lane_scales = replace_lane(broadcast_scalar(1), 0, np.float32(change_scale))
            store_vector(
                table, (level_index, column_index), old_parameters + total_change * lane_scales
            )
