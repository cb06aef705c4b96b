"""Compute the trees' features from the impression counts and click rates of groups of rows.

A *block* is a set of levels of which no two occur in the same row. A single-valued field is one
block. The trees use up to `MAX_BLOCK_COUNT` blocks, and a *tree block index* counts only those.
A *cross* combines several blocks, as a cross in the spec combines fields. A *group* is a set of
rows that have the same value in one block, or in all blocks of a cross.

A row has two features for each block and then for each cross: its group's impression count and
click rate. These are followed by the row's *numeric value* in each block, which is the number in a
numeric field, and otherwise the feature value x (1 for a single category).
`bayesctr_model.scoring.target_statistics` computes the same features in serving.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bayesctr_common.array_types import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    UInt8Array,
    UInt64Array,
)
from bayesctr_common.kernels.jit import kernel
from bayesctr_featurestore.encoding.lookup_table import compute_record_ids
from bayesctr_featurestore.fitting.column_builder import Column, bin_keys
from bayesctr_model.scoring.target_statistics import (
    BLOCK_PER_VALUE,
    MAX_BLOCK_COUNT,
    NO_BLOCK,
    TargetStatistics,
    decode_numeric_value,
    encode_target_statistics,
    fill_statistics_table,
    hash_cross,
)
from bayesctr_trainer.data.csr_dataset import CsrDataset
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.estimators.gbdt.boosting import BIN_COUNT

FOLD_COUNT = 8
"""Number of folds of training rows. Validation rows have the fold index `FOLD_COUNT`."""
MAX_GROUP_COUNT = 2_000_000
"""Maximum number of groups in a model. The groups with the fewest rows are omitted first."""

_ABSENT_HASH = 0
"""The hash of a row that has no value in a block."""


class HashedBlocks(NamedTuple):
    """Each row's value in each block that the trees use, as dense arrays.

    A rare value has its own hash here, although the other base learners replace it with its field's
    pooled level.

    Attributes:
        hashes: Hash of the field index and the value, or the value's bin if the field has bins,
            shape (blocks, rows). It is 0 if a row has no value.
        numeric_values: Each row's numeric value in each block, with the shape of `hashes`. It is 0
            if a row has no value.
        field_block_indices: Tree block index of each field of the spec. It is `BLOCK_PER_VALUE` for
            a field that does not have exactly one entry in every row, and whose block therefore
            depends on the value. It is `NO_BLOCK` for any other field that the trees do not use.
        is_number: Whether each field of the spec is numeric.
    """

    hashes: UInt64Array
    numeric_values: Float32Array
    field_block_indices: Int32Array
    is_number: BoolArray

    @classmethod
    def from_columns(
        cls,
        encoded_fields: Sequence[Column],
        level_metadata: LevelMetadata,
        is_number: BoolArray,
        row_mask: BoolArray,
    ) -> HashedBlocks:
        """Hash the values of a subset of the rows.

        Args:
            encoded_fields: The entries of each field of the spec, with their keys.
            level_metadata: Blocks and bin edges of all levels.
            is_number: Whether each field is numeric.
            row_mask: True for each row of `encoded_fields` to include.
        """
        selected_block_indices = _select_blocks(level_metadata)
        block_count = len(selected_block_indices)
        # Maps each block index of `level_metadata` to its tree block index, or to NO_BLOCK.
        tree_block_indices = np.full(level_metadata.block_indices.max() + 1, NO_BLOCK)
        tree_block_indices[selected_block_indices] = np.arange(block_count)
        output_index_by_row = np.cumsum(row_mask) - 1

        # NO_BLOCK is a negative index, so writes to it go to padding that is discarded below.
        shape = (block_count + abs(NO_BLOCK), row_mask.sum())
        hashes = np.zeros(shape, np.uint64)
        numeric_values = np.zeros(shape, np.float32)
        field_block_indices = np.full(len(encoded_fields), BLOCK_PER_VALUE, np.int32)
        for field_index, field in enumerate(encoded_fields):
            assert field.keys is not None
            tree_block_index_by_key = tree_block_indices[
                level_metadata.block_indices[field.level_ids]
            ]
            if field.rows is None:  # Every row has exactly one entry.
                entry_mask = row_mask
                output_row_indices = np.arange(shape[1])
                field_block_indices[field_index] = tree_block_index_by_key[0]
            else:
                entry_mask = row_mask[field.rows]
                output_row_indices = output_index_by_row[field.rows[entry_mask]]
            key_indices = field.level_indices[entry_mask]
            output_indices = (tree_block_index_by_key[key_indices], output_row_indices)

            binned_keys = bin_keys(field.keys, level_metadata.fields[field_index].bin_edges)
            hashes[output_indices] = compute_record_ids(field_index, binned_keys)[key_indices]
            if is_number[field_index]:
                numeric_values[output_indices] = _decode_numbers(field.keys)[key_indices]
            elif field.values is None:
                numeric_values[output_indices] = 1
            else:
                numeric_values[output_indices] = field.values[entry_mask]
        return cls(
            hashes=hashes[:block_count],
            numeric_values=numeric_values[:block_count],
            field_block_indices=field_block_indices,
            is_number=is_number,
        )


def get_block_names(level_metadata: LevelMetadata, field_names: Sequence[str]) -> list[str]:
    """Name the blocks of `HashedBlocks` after their fields.

    Args:
        level_metadata: Blocks of all levels.
        field_names: Name of each field of the spec.

    Returns:
        The name of each block. A field with several blocks gives `name[1]`, `name[2]` and so on.
    """
    name_by_block: dict[int, str] = {}
    for name, field_slice in zip(field_names, level_metadata.get_field_slices(), strict=True):
        has_rows = level_metadata.impression_counts[field_slice] > 0
        block_indices = np.unique(level_metadata.block_indices[field_slice][has_rows])
        for ordinal, block_index in enumerate(block_indices, 1):
            name_by_block[block_index] = f"{name}[{ordinal}]" if len(block_indices) > 1 else name
    return [name_by_block[block_index] for block_index in _select_blocks(level_metadata)]


class _Grouping(NamedTuple):
    """The groups of one block or cross: each row's group index, and each group's hash."""

    group_indices: Int32Array
    group_hashes: UInt64Array

    @classmethod
    def from_row_hashes(cls, row_hashes: UInt64Array) -> _Grouping:
        dictionary_array = pa.array(row_hashes).dictionary_encode()
        return cls(dictionary_array.indices.to_numpy(), dictionary_array.dictionary.to_numpy())


class TargetEncoder:
    """Computes the target statistics of each block and cross, for training and for serving.

    Args:
        hashed_blocks: Values of the rows.
        crosses: Whether each block is part of each cross, shape (crosses, blocks).
    """

    def __init__(self, hashed_blocks: HashedBlocks, crosses: BoolArray) -> None:
        self._hashed_blocks = hashed_blocks
        self._crosses = crosses
        self._block_count = len(hashed_blocks.hashes)

        # The groupings of the blocks, followed by those of the crosses.
        self._groupings = [_Grouping.from_row_hashes(hashes) for hashes in hashed_blocks.hashes]
        for cross_index, block_mask in enumerate(crosses):
            row_hashes = hashed_blocks.hashes[block_mask].sum(axis=0)
            _convert_to_cross_hashes(cross_index, row_hashes)
            self._groupings.append(_Grouping.from_row_hashes(row_hashes))

        # Find the lowest threshold on a group's row count that at most MAX_GROUP_COUNT groups meet.
        group_sizes = np.concatenate(
            [np.bincount(grouping.group_indices) for grouping in self._groupings]
        )
        excess_group_sizes = np.sort(group_sizes)[:-MAX_GROUP_COUNT]
        self._min_group_row_count = excess_group_sizes.max(initial=0) + 1
        self._numeric_bin_edges = [
            _compute_bin_edges(numeric_values) for numeric_values in hashed_blocks.numeric_values
        ]

    def encode_out_of_fold(self, dataset: CsrDataset, fold_indices: Int64Array) -> UInt8Array:
        """Compute each row's features from the other folds, so that they do not leak its label.

        Args:
            dataset: Labels and impression counts of the rows.
            fold_indices: Fold index of each row, from 0 to `FOLD_COUNT`.

        Returns:
            The bin of each feature in each row, shape (features, rows).
        """
        click_counts = dataset.impression_counts * dataset.clicks
        is_training_row = dataset.impression_counts > 0  # Validation rows have a count of 0.
        click_rate = _compute_click_rate(dataset)
        statistic_bins = []
        numeric_bins = []
        for grouping_index, grouping in enumerate(self._groupings):
            group_impression_counts, group_click_counts, group_row_counts = _sum_out_of_fold(
                grouping, fold_indices, [dataset.impression_counts, click_counts, is_training_row]
            )
            has_value = (grouping.group_hashes != _ABSENT_HASH)[grouping.group_indices]
            is_in_table = has_value & (group_row_counts >= self._min_group_row_count)
            # A group that serving's table would omit gets the counts of an unseen group, 0.
            statistic_bins.append(
                encode_target_statistics(
                    group_impression_counts * is_in_table,
                    group_click_counts * is_in_table,
                    click_rate,
                )
            )
            if grouping_index < self._block_count:
                numeric_bins.append(self._bin_numeric_values(grouping_index, is_in_table))
        return np.vstack([*statistic_bins, *numeric_bins])

    def get_bin_thresholds(self) -> Float32Array:
        """Return the upper edge of each feature's bins, shape (features, BIN_COUNT).

        The edges convert a tree's split on a bin into a threshold on the feature's value.
        """
        # The count and the click rate are encoded as small integers, which are their own bins.
        statistic_bin_edges = [np.arange(BIN_COUNT)] * (2 * len(self._groupings))
        return np.array([*statistic_bin_edges, *self._numeric_bin_edges], np.float32)

    def build_target_statistics(self, dataset: CsrDataset) -> TargetStatistics:
        """Build the hash table that serving uses, from the rows of all folds.

        Args:
            dataset: Labels and impression counts of the rows.

        Returns:
            The statistics of up to `MAX_GROUP_COUNT` groups, those with the most rows.
        """
        click_counts = dataset.impression_counts * dataset.clicks
        is_training_row = dataset.impression_counts > 0  # Validation rows have a count of 0.
        click_rate = _compute_click_rate(dataset)
        hash_chunks = []
        tree_block_index_chunks = []
        encoded_statistic_chunks = []
        for grouping_index, (group_indices, group_hashes) in enumerate(self._groupings):
            group_impression_counts = np.bincount(group_indices, dataset.impression_counts)
            group_click_counts = np.bincount(group_indices, click_counts)
            group_row_counts = np.bincount(group_indices, is_training_row)
            has_value = group_hashes != _ABSENT_HASH
            is_in_table = has_value & (group_row_counts >= self._min_group_row_count)
            # Serving does not read the tree block index of a cross.
            tree_block_index = grouping_index if grouping_index < self._block_count else 0
            hash_chunks.append(group_hashes[is_in_table])
            tree_block_index_chunks.append(np.full(is_in_table.sum(), tree_block_index))
            encoded_statistic_chunks.append(
                encode_target_statistics(
                    group_impression_counts[is_in_table],
                    group_click_counts[is_in_table],
                    click_rate,
                )
            )

        hashes = np.concatenate(hash_chunks)
        encoded_statistics = np.concatenate(encoded_statistic_chunks, axis=1).astype(np.int64)
        table_length = 1 << (3 * len(hashes) // 2).bit_length()  # At most two thirds full.
        table = np.zeros(table_length, np.uint64)
        fill_statistics_table(
            hashes, np.concatenate(tree_block_index_chunks), encoded_statistics, table
        )
        return TargetStatistics(
            table=table,
            crosses=self._crosses,
            field_block_indices=self._hashed_blocks.field_block_indices,
            is_number=self._hashed_blocks.is_number,
        )

    def _bin_numeric_values(self, tree_block_index: int, is_in_table: BoolArray) -> UInt8Array:
        """Return the bin of each row's numeric value in one block, as serving would compute it."""
        numeric_values = self._hashed_blocks.numeric_values[tree_block_index]
        if tree_block_index not in self._hashed_blocks.field_block_indices:
            # The block's field is BLOCK_PER_VALUE, so serving reads each value's block index from
            # the table, and ignores a value that is not in the table.
            numeric_values = np.where(is_in_table, numeric_values, np.float32(0))
        bins = np.searchsorted(self._numeric_bin_edges[tree_block_index], numeric_values)
        return np.asarray(bins, np.uint8)


def _select_blocks(level_metadata: LevelMetadata) -> Int64Array:
    """Return the sorted indices of up to `MAX_BLOCK_COUNT` blocks with the most impressions."""
    block_impression_counts = np.bincount(
        level_metadata.block_indices, level_metadata.impression_counts
    )
    return np.sort(np.argsort(-block_impression_counts, kind="stable")[:MAX_BLOCK_COUNT])


def _sum_out_of_fold(
    grouping: _Grouping, fold_indices: Int64Array, row_arrays: Sequence[np.ndarray]
) -> list[Float64Array]:
    """Return one array of out-of-fold sums for each of `row_arrays`.

    Item i is the sum over the rows that are in row i's group but not in row i's fold.
    """
    shape = (len(grouping.group_hashes), FOLD_COUNT + 1)
    flat_indices = grouping.group_indices * np.int64(shape[1]) + fold_indices
    out_of_fold_sums = []
    for row_values in row_arrays:
        fold_sums = np.bincount(flat_indices, row_values, minlength=shape[0] * shape[1])
        group_sums = fold_sums.reshape(shape).sum(axis=1)
        out_of_fold_sums.append(group_sums[grouping.group_indices] - fold_sums[flat_indices])
    return out_of_fold_sums


def _compute_click_rate(dataset: CsrDataset) -> float:
    """Return the click rate of all rows, smoothed so that it is strictly between 0 and 1."""
    impression_count = dataset.impression_counts.sum(dtype=np.float64)
    click_count = (dataset.impression_counts * dataset.clicks).sum(dtype=np.float64)
    return float((click_count + 0.5) / (impression_count + 1))


def _compute_bin_edges(values: Float32Array) -> Float32Array:
    """Return `BIN_COUNT` upper edges: the distinct values, or else their quantiles.

    Quantiles are used for `BIN_COUNT` or more distinct values. The result is padded with the
    largest float32.
    """
    edges = np.unique(values)
    if len(edges) >= BIN_COUNT:
        quantile_indices = np.arange(BIN_COUNT - 1) * len(values) // (BIN_COUNT - 1)
        edges = np.unique(np.sort(values)[quantile_indices])
    return np.pad(edges, (0, BIN_COUNT - len(edges)), constant_values=np.finfo(np.float32).max)


@kernel
def _decode_numbers(keys: UInt64Array) -> Float32Array:
    """Return the number that each key of a numeric field encodes."""
    numeric_values = np.empty(len(keys), np.float32)
    for index, key in enumerate(keys):
        numeric_values[index] = decode_numeric_value(key)
    return numeric_values


@kernel
def _convert_to_cross_hashes(cross_index: int, hash_sums: UInt64Array) -> None:
    """Replace each row's sum of block hashes with the hash of its group in the cross."""
    for row_index, hash_sum in enumerate(hash_sums):
        hash_sums[row_index] = hash_cross(cross_index, hash_sum)
