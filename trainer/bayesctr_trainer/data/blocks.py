"""Group the levels of each field into blocks: sets of levels that never occur in the same row.

Given all other parameters, the levels of a block are conditionally independent, so the Gibbs
sampler samples them in parallel. A *local* level is one that occurs in the rows of this process.
An *entry* is one occurrence of a level in a row, with its feature value x.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int64Array
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.fitting.column_builder import (
    Column,
    count_levels,
    get_index_dtype,
    remap_indices,
)
from bayesctr_trainer.data.level_coloring import color_levels
from bayesctr_trainer.data.level_ownership import LevelOwnership, assign_owner_ranks

_SELECT_ALL = slice(None)


class Block(NamedTuple):
    """One process's entries for a set of levels that never occur in the same row.

    Entry i means that row `row_indices[i]` has the level `level_indices[i]` with x = `values[i]`.
    A *dense* block has one entry for each row and x = 1, so its `row_indices`, `values`,
    `value_scales` and `value_moments` are None.

    The levels are ordered by the process that owns (samples) them, starting with this process.
    Each owner's levels are in descending order of frequency, which keeps the most frequently
    accessed parameters together in the CPU cache.

    Attributes:
        total_level_count: Number of distinct levels in the block, over all processes.
        level_ids: Id of each local level in the model. The id seeds the level's random numbers.
        impression_counts: Impressions of each local level, summed over all processes.
        ownership: The process that samples each local level.
        level_indices: Level of each entry, as an index into `level_ids` (uint8, uint16 or uint32).
        row_indices: Row index of each entry, in ascending order.
        values: Feature value x of each entry, divided by its level's item of `value_scales`.
        value_scales: Each local level's max(1, |x|) over the entries of all processes. The scaled x
            is in [-1, 1], so that all levels can have the same prior.
        value_moments: Each local level's sums of the scaled x and of its square, over the
            impressions of all processes, shape (levels, 2).
    """

    total_level_count: int
    level_ids: Int64Array
    impression_counts: Int64Array
    ownership: LevelOwnership
    level_indices: np.ndarray
    row_indices: Int64Array | None = None
    values: Float32Array | None = None
    value_scales: Float32Array | None = None
    value_moments: Float32Array | None = None

    @property
    def is_dense(self) -> bool:
        """Whether entry i belongs to row i, and every x is 1."""
        return self.row_indices is None

    @property
    def row_selector(self) -> Int64Array | slice:
        """The row indices of the entries, or for a dense block a slice of all rows."""
        return _SELECT_ALL if self.row_indices is None else self.row_indices

    def select_rows(self, row_mask: BoolArray) -> Block:
        """Return a copy that has only the entries of the rows in `row_mask`.

        Args:
            row_mask: True for each row to select. The selected rows are renumbered from 0.

        Returns:
            A block with the same levels. Its `impression_counts`, `value_scales` and
            `value_moments` are unchanged, so they still describe all rows.
        """
        if self.row_indices is None or self.values is None:
            return self._replace(level_indices=self.level_indices[row_mask])
        entry_mask = row_mask[self.row_indices]
        row_indices = (np.cumsum(row_mask) - 1)[self.row_indices[entry_mask]]
        return self._replace(
            level_indices=self.level_indices[entry_mask],
            row_indices=row_indices,
            values=self.values[entry_mask],
        )


def build_blocks(
    communicator: Communicator, column: Column, weights: Float32Array | None = None
) -> Iterator[Block]:
    """Split one field into blocks. All processes must call this together.

    Args:
        communicator: Connection to the processes that hold the other rows.
        column: The field's entries on this process.
        weights: Number of impressions that each row represents, or None for one each.

    Yields:
        One dense block if every row of every process has exactly one entry with x = 1. Otherwise,
        one sparse block for each group of levels (color) that `color_levels` forms.
    """
    entry_weights = weights
    if weights is not None and column.rows is not None:
        entry_weights = weights[column.rows]
    levels = _LocalLevels(communicator, column, entry_weights)
    if column.rows is None or column.values is None:
        yield levels.create_block(
            block_level_indices=levels.storage_order,
            entry_level_indices=column.level_indices,
            level_index_map=levels.level_indices_by_item,
        )
        return

    level_count = len(levels.level_ids)
    entry_level_indices = remap_indices(
        levels.level_indices_by_item.astype(get_index_dtype(level_count)), column.level_indices
    )
    colors, color_count = color_levels(
        communicator, levels.aggregator, levels.impression_counts, column.rows, entry_level_indices
    )

    value_scales = np.ones(level_count, np.float32)
    np.maximum.at(value_scales, entry_level_indices, np.abs(column.values))
    value_scales = levels.aggregator.all_reduce(value_scales, np.maximum)
    values = np.divide(column.values, value_scales[entry_level_indices])
    value_moments = _sum_value_moments(
        levels.aggregator, level_count, entry_level_indices, values, entry_weights
    )

    # Group the entries by the color of their level. Each color becomes one block.
    entry_colors = colors[entry_level_indices]
    color_ends = np.cumsum(np.bincount(entry_colors, minlength=color_count))
    entry_indices_by_color = np.split(np.argsort(entry_colors, kind="stable"), color_ends[:-1])
    for color, entry_indices in enumerate(entry_indices_by_color):
        block_level_indices = levels.storage_order[colors[levels.storage_order] == color]
        yield levels.create_block(block_level_indices, entry_level_indices[entry_indices])._replace(
            row_indices=column.rows[entry_indices],
            values=values[entry_indices],
            value_scales=value_scales[block_level_indices],
            value_moments=value_moments[block_level_indices],
        )


class _LocalLevels:
    """The distinct levels of one field that occur on this process, sorted by level id.

    Attributes:
        level_ids: Id of each level.
        level_indices_by_item: For each dictionary item (distinct value) of the `Column`, an index
            into `level_ids`. Several items can have the same level, because rare values share one
            level and numbers are binned.
        aggregator: Reduces an array with an item per level over all processes.
        impression_counts: Impressions of each level, summed over all processes.
        storage_order: Indices into `level_ids`, in the order in which a `Block` stores its levels.
    """

    def __init__(
        self, communicator: Communicator, column: Column, entry_weights: Float32Array | None
    ) -> None:
        self._communicator = communicator
        self.level_ids, self.level_indices_by_item = np.unique(
            column.level_ids, return_inverse=True
        )
        self.aggregator = KeyAggregator(communicator, self.level_ids)
        self._owner_ranks = assign_owner_ranks(communicator, self.level_ids)

        local_counts = column.level_counts
        if local_counts is None:
            local_counts = count_levels(column.level_indices, len(column.level_ids), entry_weights)
        self.impression_counts = self.aggregator.all_reduce(
            np.bincount(self.level_indices_by_item, local_counts).astype(np.int64)
        )
        is_remote = self._owner_ranks != communicator.process_rank
        # The last key is the primary one: owned levels first, then by owner, then by frequency.
        self.storage_order = np.lexsort((-self.impression_counts, self._owner_ranks, is_remote))
        # Each level's index within its block, which `create_block` fills in.
        self._indices_in_block = np.empty(len(self.level_ids), get_index_dtype(len(self.level_ids)))

    def create_block(
        self,
        block_level_indices: Int64Array,
        entry_level_indices: np.ndarray,
        level_index_map: Int64Array | slice = _SELECT_ALL,
    ) -> Block:
        """Create a block from a subset of the levels. All processes must call this together.

        Args:
            block_level_indices: The block's levels, as indices into `level_ids`.
            entry_level_indices: Level of each entry, as an index into `level_index_map`.
            level_index_map: Converts `entry_level_indices` to indices into `level_ids`. The default
                leaves them unchanged.

        Returns:
            A dense block. To make it sparse, the caller sets `row_indices`, `values`,
            `value_scales` and `value_moments`.
        """
        self._indices_in_block[block_level_indices] = np.arange(len(block_level_indices))
        level_ids = self.level_ids[block_level_indices]
        ownership = LevelOwnership.from_owner_ranks(
            self._communicator, level_ids, self._owner_ranks[block_level_indices]
        )
        (total_level_count,) = self._communicator.all_reduce_sum(ownership.owned_count)
        return Block(
            total_level_count=int(total_level_count),
            level_ids=level_ids,
            impression_counts=self.impression_counts[block_level_indices],
            ownership=ownership,
            level_indices=remap_indices(
                self._indices_in_block[level_index_map], entry_level_indices
            ),
        )


def _sum_value_moments(
    aggregator: KeyAggregator,
    level_count: int,
    entry_level_indices: np.ndarray,
    values: Float32Array,
    entry_weights: Float32Array | None,
) -> Float32Array:
    """Sum x and x^2 over each level's impressions on all processes, shape (level_count, 2)."""
    moments = []
    for power in (1, 2):
        terms = values**power * (1 if entry_weights is None else entry_weights)
        # On a process without entries, bincount returns integers.
        local_sums = np.bincount(entry_level_indices, terms, level_count).astype(np.float64)
        moments.append(aggregator.all_reduce(local_sums))
    return np.stack(moments, axis=1, dtype=np.float32)
