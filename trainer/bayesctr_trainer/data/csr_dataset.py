"""Store training rows in compressed sparse row (CSR) format.

The Gibbs sampler reads one block (a set of levels that never share a row) at a time. FTRL-Proximal
and the field-aware factorization machine (FFM) read one row at a time, so they use this format
instead. An *entry* is one occurrence of a level in a row, with its feature value x.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int32Array, Int64Array
from bayesctr_common.kernels.jit import kernel
from bayesctr_featurestore.fitting.column_builder import count_levels, remap_indices
from bayesctr_model.scoring.ffm import get_entry_value
from bayesctr_trainer.data.blocks import Block
from bayesctr_trainer.data.index_arrays import IndexArrays, copy_as_uint32, to_index_arrays
from bayesctr_trainer.data.training_set import TrainingSet

UNSEEN_LEVEL = 0
"""Level index shared by all levels that occur in no row with a positive row weight."""

_NO_LEVEL_ID = -1
"""The item of `CsrDataset.level_ids` for `UNSEEN_LEVEL`."""
_SPLIT_TARGET_ROW_COUNT = 1_000_000
"""Lower bound on the divisor of the total row weight in `split_weighted_rows`."""
_CHUNK_ROW_COUNT = 8192
"""Number of rows that are converted to CSR at a time, so that the output stays in the CPU cache."""
_BYTES_PER_ROW = 40
"""Approximate memory that an estimator needs for a row, in addition to the row's entries."""


class CsrDataset(NamedTuple):
    """Training rows, where row i has the entries in the slice `row_starts[i]:row_starts[i + 1]`.

    Attributes:
        row_starts: Index of each row's first entry, followed by the number of entries.
        level_indices: Level of each entry, as an index into `level_ids`.
        values: Feature value x of each entry, or an empty array if all blocks are dense (x = 1).
        clicks: The label of each row.
        impression_counts: The row weights: impressions per row, or 0 for a validation row.
        offsets: Constant added to each row's score, which corrects for negative sampling.
        level_ids: Id in `LevelMetadata` of each level, or -1 for `UNSEEN_LEVEL`.
    """

    row_starts: Int64Array
    level_indices: Int32Array
    values: Float32Array
    clicks: BoolArray
    impression_counts: Float32Array
    offsets: Float32Array
    level_ids: Int64Array

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> CsrDataset:
        """Convert blocks to CSR format.

        Args:
            training_set: The rows. A level that occurs in no row with a positive row weight is
                replaced by `UNSEEN_LEVEL`.

        Returns:
            The same rows in the same order, with each row's entries in block order.
        """
        blocks = training_set.blocks
        level_ids, level_maps = _index_training_levels(training_set)
        row_lengths = np.zeros(len(training_set.clicks), np.int64)
        for block in blocks:
            row_lengths[block.row_selector] += 1
        row_starts = np.append(0, np.cumsum(row_lengths))

        if all(block.is_dense for block in blocks):
            level_indices = _transpose_dense_blocks(blocks, level_maps, len(row_lengths))
            values = np.empty(0, np.float32)
        else:
            level_indices, values = _transpose_sparse_blocks(blocks, level_maps, row_starts)
        return cls(
            row_starts=row_starts,
            level_indices=level_indices,
            values=values,
            clicks=training_set.clicks,
            impression_counts=training_set.impression_counts.copy(),
            offsets=training_set.offsets.copy(),
            level_ids=level_ids,
        )

    def split_weighted_rows(self, row_indices: Int64Array) -> tuple[CsrDataset, Int64Array]:
        """Replace each row whose row weight exceeds a maximum by copies that share the weight.

        The size of an adaptive gradient step is almost independent of the row weight, so a row that
        represents many impressions needs several steps. The maximum is the total row weight divided
        by the larger of the row count and `_SPLIT_TARGET_ROW_COUNT`, and is at least 1.

        Args:
            row_indices: Indices of the rows of one training pass, in order.

        Returns:
            A dataset with the reduced weights, and `row_indices` with the rows repeated so that
            each row's total weight is unchanged.
        """
        total_weight = self.impression_counts[row_indices].sum(dtype=np.float64)
        max_weight = max(1, total_weight / max(len(row_indices), _SPLIT_TARGET_ROW_COUNT))
        repeat_counts = np.ceil(self.impression_counts / np.float32(max_weight)).clip(1)
        dataset = self._replace(impression_counts=self.impression_counts / repeat_counts)
        return dataset, row_indices.repeat(repeat_counts[row_indices].astype(np.int64))


@kernel
def compute_linear_scores(
    dataset: CsrDataset, weights: Float32Array, row_indices: Int64Array
) -> Float32Array:
    """Compute each row's sum of level weight times feature value, without a bias or an offset.

    Args:
        dataset: The rows.
        weights: Weight w of each level of `dataset`.
        row_indices: Indices of the rows to score.

    Returns:
        One score for each item of `row_indices`.
    """
    scores = np.zeros(len(row_indices), np.float32)
    for output_index, row_index in enumerate(row_indices):
        for entry_index in range(dataset.row_starts[row_index], dataset.row_starts[row_index + 1]):
            weight = weights[dataset.level_indices[entry_index]]
            scores[output_index] += weight * get_entry_value(dataset.values, entry_index)
    return scores


def estimate_csr_bytes(training_set: TrainingSet) -> int:
    """Estimate the memory that training on a `CsrDataset` needs, excluding the parameters.

    Args:
        training_set: The rows to convert.

    Returns:
        The size in bytes.
    """
    entry_count = sum(len(block.level_indices) for block in training_set.blocks)
    has_values = not all(block.is_dense for block in training_set.blocks)
    bytes_per_entry = 8 if has_values else 4  # An int32 level index, and a float32 value.
    return bytes_per_entry * entry_count + _BYTES_PER_ROW * len(training_set.clicks)


def _index_training_levels(training_set: TrainingSet) -> tuple[Int64Array, list[Int32Array]]:
    """Assign consecutive indices, after `UNSEEN_LEVEL`, to the levels of non-validation rows.

    Return the level id of each new index, and one *level map* for each block, which converts the
    block's level indices to the new indices.
    """
    level_id_chunks = [np.array([_NO_LEVEL_ID])]
    level_maps = []
    next_index = UNSEEN_LEVEL + 1
    for block in training_set.blocks:
        entry_level_indices = block.level_indices
        if training_set.weights is not None:
            entry_level_indices = block.select_rows(training_set.weights > 0).level_indices
        has_training_rows = count_levels(entry_level_indices, len(block.level_ids)) > 0
        level_map = np.where(
            has_training_rows, next_index + np.cumsum(has_training_rows) - 1, UNSEEN_LEVEL
        )
        level_maps.append(level_map.astype(np.int32))
        level_id_chunks.append(block.level_ids[has_training_rows])
        next_index += len(level_id_chunks[-1])
    return np.concatenate(level_id_chunks), level_maps


def _transpose_dense_blocks(
    blocks: list[Block], level_maps: list[Int32Array], row_count: int
) -> Int32Array:
    """Return the level indices in row-major order, where every row has one entry per block."""
    row_level_indices = np.empty((row_count, len(blocks)), np.int32)
    for first_row_index in range(0, row_count, _CHUNK_ROW_COUNT):
        chunk = row_level_indices[first_row_index : first_row_index + _CHUNK_ROW_COUNT]
        for block_index, (block, level_map) in enumerate(zip(blocks, level_maps, strict=True)):
            _fill_column(
                chunk, first_row_index, block_index, level_map, to_index_arrays(block.level_indices)
            )
    return row_level_indices.ravel()


def _transpose_sparse_blocks(
    blocks: list[Block], level_maps: list[Int32Array], row_starts: Int64Array
) -> tuple[Int32Array, Float32Array]:
    """Return the level index and the value of each entry, in row-major order."""
    level_indices = np.empty(row_starts[-1], np.int32)
    values = np.empty(row_starts[-1], np.float32)
    next_entry_indices = row_starts[:-1].copy()
    for block, level_map in zip(blocks, level_maps, strict=True):
        entry_indices = next_entry_indices[block.row_selector]
        level_indices[entry_indices] = remap_indices(level_map, block.level_indices)
        values[entry_indices] = 1 if block.values is None else block.values
        next_entry_indices[block.row_selector] += 1
    return level_indices, values


@kernel
def _fill_column(
    chunk: Int32Array,
    first_row_index: int,
    column_index: int,
    level_map: Int32Array,
    level_indices: IndexArrays,
) -> None:
    """Set every `chunk[i, column_index]` to `level_map[level_indices[first_row_index + i]]`."""
    chunk_level_indices = np.empty(len(chunk), np.uint32)
    copy_as_uint32(level_indices, first_row_index, chunk_level_indices)
    for row_index in range(np.uint64(len(chunk))):
        chunk[row_index, np.uint64(column_index)] = level_map[chunk_level_indices[row_index]]
