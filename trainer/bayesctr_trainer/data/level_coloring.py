"""Assign colors to the levels of a multi-valued field, so that a row's levels differ in color.

This is graph coloring, where two levels are adjacent if they occur in the same row. Each color
becomes one block, whose levels the Gibbs sampler updates in parallel. Fewer blocks make a sweep
faster. A *local* level is one that occurs in the rows of this process. An *entry* is one occurrence
of a level in a row.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray, Int64Array
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.jit import kernel
from bayesctr_featurestore.fitting.column_builder import count_levels

_NO_COLOR = -1


def color_levels(
    communicator: Communicator,
    aggregator: KeyAggregator,
    impression_counts: Int64Array,
    entry_row_indices: Int64Array,
    entry_level_indices: np.ndarray,
) -> tuple[Int64Array, int]:
    """Color the levels of one field. All processes must call this together.

    An entry's *position* is its index among the field's entries in its row. If all entries of each
    level have the same position, the position is the level's color. Otherwise, coloring is greedy.

    Args:
        communicator: Connection to the processes that hold the other rows.
        aggregator: Reduces an array with an item per local level over all processes.
        impression_counts: Impressions of each local level, summed over all processes.
        entry_row_indices: Row index of each entry, in ascending order.
        entry_level_indices: Level of each entry, as an index into `impression_counts`.

    Returns:
        The color of each local level, and the number of colors, which is the same on all processes.
    """
    level_count = len(impression_counts)
    colors, color_count = _color_by_position(
        communicator, aggregator, level_count, entry_row_indices, entry_level_indices
    )
    if color_count:
        return colors, color_count
    return _color_greedily(
        communicator, aggregator, impression_counts, entry_row_indices, entry_level_indices
    )


def _color_by_position(
    communicator: Communicator,
    aggregator: KeyAggregator,
    level_count: int,
    entry_row_indices: Int64Array,
    entry_level_indices: np.ndarray,
) -> tuple[Int64Array, int]:
    """Use each level's position within its rows as its color.

    A libFM file does not name its fields, but often lists them in the same order in every row.
    Greedy coloring would mix the levels of different fields. The returned color count is 0 if
    any level occurs at more than one position.
    """
    row_lengths = np.bincount(entry_row_indices)
    row_starts = np.cumsum(row_lengths) - row_lengths
    entry_positions = np.arange(len(entry_row_indices)) - row_starts.repeat(row_lengths)
    # Store any one position for each level, and then count the entries that differ from it.
    level_positions = np.zeros(level_count, np.int64)
    level_positions[entry_level_indices] = entry_positions
    level_positions = aggregator.all_reduce(level_positions, np.maximum)

    local_mismatch_count = (level_positions[entry_level_indices] != entry_positions).sum()
    local_summary = np.array([local_mismatch_count, row_lengths.max(initial=0)])
    max_mismatch_count, max_row_length = np.max(communicator.all_gather(local_summary), axis=0)
    return level_positions, 0 if max_mismatch_count else int(max_row_length)


def _color_greedily(
    communicator: Communicator,
    aggregator: KeyAggregator,
    impression_counts: Int64Array,
    entry_row_indices: Int64Array,
    entry_level_indices: np.ndarray,
) -> tuple[Int64Array, int]:
    """Assign to each level, in descending order of frequency, the first color unused in its rows.

    A level has a *conflict* if it shares a row with a level that already has the current color.
    A process cannot detect conflicts in the rows of other processes. So for each color, all
    processes repeat `_find_conflicts` (one *attempt*), with the other processes' conflicts as
    input, until no conflict changes. The result equals that of a single process with all the rows.
    """
    level_count = len(impression_counts)
    row_indices_by_level = entry_row_indices[np.argsort(entry_level_indices, kind="stable")]
    level_starts = np.concatenate([[0], np.cumsum(count_levels(entry_level_indices, level_count))])
    # For each row, the number of the last attempt in which one of its levels took the color.
    row_claim_attempts = np.zeros(row_indices_by_level.max(initial=0) + 1, np.int64)
    uncolored_level_indices = np.argsort(-impression_counts, kind="stable")
    colors = np.full(level_count, _NO_COLOR)
    color_count = 0
    attempt_number = 0
    while communicator.all_reduce_sum(len(uncolored_level_indices))[0]:
        has_remote_conflict = np.zeros(level_count, bool)
        has_converged = False
        while not has_converged:
            attempt_number += 1
            local_conflict_flags = _find_conflicts(
                uncolored_level_indices,
                level_starts,
                row_indices_by_level,
                has_remote_conflict,
                row_claim_attempts,
                attempt_number,
            )
            had_remote_conflict = has_remote_conflict
            # The sum over all processes exceeds the local value if another process has a conflict.
            has_remote_conflict = aggregator.all_reduce(local_conflict_flags) > local_conflict_flags
            change_count = (had_remote_conflict != has_remote_conflict).sum()
            has_converged = not communicator.all_reduce_sum(change_count)[0]
        has_conflict = ((local_conflict_flags != 0) | has_remote_conflict)[uncolored_level_indices]
        colors[uncolored_level_indices[~has_conflict]] = color_count
        uncolored_level_indices = uncolored_level_indices[has_conflict]
        color_count += 1
    return colors, color_count


@kernel
def _find_conflicts(
    uncolored_level_indices: Int64Array,
    level_starts: Int64Array,
    row_indices_by_level: Int64Array,
    has_remote_conflict: BoolArray,
    row_claim_attempts: Int64Array,
    attempt_number: int,
) -> Int64Array:
    """Try to assign the current color to each of `uncolored_level_indices`, in order.

    The rows of level i are `row_indices_by_level[level_starts[i] : level_starts[i + 1]]`. A level
    without a local or remote conflict claims its rows by setting their `row_claim_attempts` to
    `attempt_number`. A later level that has a claimed row is in conflict.

    Return, for each local level, 1 if it has a local conflict and otherwise 0.
    """
    conflict_flags = np.zeros(len(has_remote_conflict), np.int64)
    for level_index in uncolored_level_indices:
        # Advance to the level's first claimed row. If there is none, the level has no conflict.
        entry_index = level_starts[level_index]
        while (
            entry_index < level_starts[level_index + 1]
            and row_claim_attempts[row_indices_by_level[entry_index]] != attempt_number
        ):
            entry_index += 1
        conflict_flags[level_index] = entry_index < level_starts[level_index + 1]
        if not (conflict_flags[level_index] or has_remote_conflict[level_index]):
            for entry_index in range(level_starts[level_index], level_starts[level_index + 1]):
                row_claim_attempts[row_indices_by_level[entry_index]] = attempt_number
    return conflict_flags
