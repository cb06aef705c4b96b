"""Accumulate one field's entries over a whole dataset, and assign the field's levels.

An entry is one value in one row, with a 64-bit key and a feature value x. A level is a distinct
key, or a bin of keys, that has its own model parameters.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array, Int64Array, UInt64Array
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.hash_table import create_hash_table, intern_keys
from bayesctr_common.kernels.jit import kernel
from bayesctr_featurestore.encoding.encoder import DictionaryEncoded, SparseFeatures
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.spec.schema import Field

MAX_BINS = 64
"""The upper bound on the target bin count of a field. See `compute_bin_edges`."""
_BINNED_KINDS = "number", "count", "distinct"
_CHUNK_LENGTH = 65_536
"""The number of array elements to process at a time, so that temporary arrays stay small."""
_BUFFER_GROWTH_FACTOR = 4
_WEIGHT_ROUNDING_TOLERANCE = 1e-6
"""Subtracted from a sum of row weights before rounding up, to absorb floating-point error."""
_MIN_UNPOOLED_COUNT = 2
"""The impression count that a value or bin of a single-valued field needs for its own level."""


class Column(NamedTuple):
    """The entries of one field on one process, dictionary-encoded.

    The dictionary has one item for each distinct key or level that occurs on this process. Entry i
    has the level `level_ids[level_indices[i]]`. In a single-valued column, `rows` and `values` are
    None: entry i belongs to row i and has x = 1.

    Attributes:
        level_ids: The global level id of each dictionary item. Items in one bin have the same id,
            and so do all items in the pooled level (see `FieldLevels`).
        level_indices: The dictionary index of each entry, in the smallest dtype that holds it.
        rows: The row index of each entry.
        values: The feature value x of each entry.
        level_counts: The `count_levels` result for each dictionary item, if already computed.
        keys: The key of each dictionary item before binning and pooling, if available.
    """

    level_ids: Int64Array
    level_indices: np.ndarray
    rows: Int64Array | None = None
    values: Float32Array | None = None
    level_counts: Int64Array | None = None
    keys: UInt64Array | None = None


class FieldLevels(NamedTuple):
    """The levels of one field across all processes.

    One additional level, the pooled level, represents all values or bins of a single-valued field
    that have fewer than `_MIN_UNPOOLED_COUNT` impressions. Its index is `level_count`.

    Attributes:
        level_count: The number of levels, excluding the pooled level.
        keys: The key of each level, in level order. Empty except on the root process.
        bin_edges: The lowest key of each bin. Empty if the field is not binned.
    """

    level_count: int
    keys: UInt64Array
    bin_edges: UInt64Array


def get_index_dtype(item_count: int) -> np.dtype[np.unsignedinteger]:
    """Return the smallest unsigned dtype that can index an array.

    Args:
        item_count: The length of the array.
    """
    return np.min_scalar_type(max(0, item_count - 1))


def count_levels(
    level_indices: np.ndarray, level_count: int, weights: Float32Array | None = None
) -> Int64Array:
    """Count the entries of each level.

    Args:
        level_indices: The level index of each entry, in any unsigned dtype.
        level_count: The number of levels.
        weights: The row weight (impression count) of each entry, or None if all are 1.

    Returns:
        The entry count of each level. With `weights`, it is the sum of the entries' row weights,
        rounded up and at least 1.
    """
    if weights is not None:
        weight_sums = np.bincount(level_indices, weights, level_count)
        return np.asarray(np.ceil(weight_sums - _WEIGHT_ROUNDING_TOLERANCE).clip(1), np.int64)
    # `np.bincount` would copy all indices to 64 bits. Converting chunks uses less memory.
    counts = np.zeros(level_count, np.int64)
    for start in range(0, len(level_indices), _CHUNK_LENGTH):
        _increment_counts(level_indices[start : start + _CHUNK_LENGTH].astype(np.uint32), counts)
    return counts


@kernel
def _increment_counts(level_indices: np.ndarray, counts: Int64Array) -> None:
    for level_index in level_indices:
        counts[level_index] += 1


def remap_indices(mapping: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Compute `mapping[indices]` in chunks that fit in the CPU cache.

    Args:
        mapping: The new value for each index.
        indices: Indices into `mapping`.

    Returns:
        An array with the length of `indices` and the dtype of `mapping`.
    """
    result = np.empty(len(indices), mapping.dtype)
    for start in range(0, len(indices), _CHUNK_LENGTH):
        chunk = slice(start, start + _CHUNK_LENGTH)
        mapping.take(indices[chunk], out=result[chunk], mode="clip")
    return result


def append_to_buffer(array: np.ndarray, new_items: np.ndarray) -> np.ndarray:
    """Append items in amortized constant time, using the spare capacity of `array.base`.

    The operating system allocates no memory for spare capacity until it is written.

    Args:
        array: An array that owns its memory, or the result of an earlier call.
        new_items: The items to append.

    Returns:
        A view of the buffer with the items of both arrays.
    """
    buffer = array.base
    new_length = len(array) + len(new_items)
    if buffer is None or len(buffer) < new_length:
        buffer = np.empty(_BUFFER_GROWTH_FACTOR * new_length, array.dtype)
        buffer[: len(array)] = array
    buffer[len(array) : new_length] = new_items
    return buffer[:new_length]


class ColumnBuilder:
    """Accumulates the entries of one field, batch by batch.

    A field is single-valued if each row has exactly one entry, with x = 1. Such a field takes one,
    two or four bytes per row, plus a hash table of its distinct keys.
    """

    def __init__(self, field: Field) -> None:
        """Create an empty builder.

        Args:
            field: The field, whose kind determines whether its values are binned.
        """
        self._field = field
        self._distinct_keys = np.empty(0, np.uint64)
        self._hash_table = create_hash_table(0)
        self._key_indices = np.empty(0, get_index_dtype(0))
        self._batch_row_offsets = [0]
        # By batch index, the row indices and feature values of each batch that isn't single-valued.
        self._sparse_batches: dict[int, tuple[Int32Array, Float32Array]] = {}

    @property
    def key_indices(self) -> np.ndarray:
        """For each entry, the index of its key among the distinct keys in order of appearance."""
        return self._key_indices

    @property
    def nbytes(self) -> int:
        """The size of the builder's arrays in bytes, excluding the buffers' spare capacity."""
        arrays = [self._distinct_keys, self._key_indices, *self._hash_table]
        for rows_and_values in self._sparse_batches.values():
            arrays.extend(rows_and_values)
        return sum(array.nbytes for array in arrays)

    def add_entries(self, features: SparseFeatures, row_count: int) -> None:
        """Append a batch of rows.

        Args:
            features: The field's entries in row order, at least one for each row.
            row_count: The number of rows in the batch.
        """
        key_indices = self._intern_keys(features.keys)
        if len(key_indices) > row_count or (features.values != 1).any():
            batch_index = len(self._batch_row_offsets) - 1
            self._sparse_batches[batch_index] = features.rows, features.values
        self._append_batch(key_indices, row_count)

    def add_dictionary_encoded(self, column: DictionaryEncoded) -> None:
        """Append a batch of single-valued rows.

        Args:
            column: The field's values in the batch.
        """
        key_indices = self._intern_keys(column.keys)
        key_indices = key_indices.astype(get_index_dtype(len(self._distinct_keys)))
        self._append_batch(remap_indices(key_indices, column.codes), len(column.codes))

    def add_rows(self, keys: UInt64Array, values: Float32Array) -> None:
        """Append any number of rows that have one entry each.

        Args:
            keys: The key of each row.
            values: The feature value x of each row.
        """
        for start in range(0, len(keys), _CHUNK_LENGTH):
            chunk = slice(start, start + _CHUNK_LENGTH)
            row_indices = np.arange(len(keys[chunk]), dtype=np.int32)
            unused_field_indices = row_indices  # `add_entries` does not read the field indices.
            features = SparseFeatures(row_indices, unused_field_indices, keys[chunk], values[chunk])
            self.add_entries(features, len(row_indices))

    def build_column(
        self, communicator: Communicator, first_level_id: int, weights: Float32Array | None
    ) -> tuple[Column, FieldLevels]:
        """Bin numbers, pool rare values and assign level ids. The builder is unusable afterwards.

        Only a single-valued field is binned and pooled. All processes must call `build_column`
        together. The set of levels does not depend on how the rows are partitioned.

        Args:
            communicator: The processes that hold the rows.
            first_level_id: The id of the field's first level.
            weights: The row weight (impression count) of each local row, or None if all are 1.

        Returns:
            This process's entries, and the field's levels.
        """
        del self._hash_table  # Free its memory before more arrays are allocated.
        is_single_valued = not communicator.all_reduce_sum(len(self._sparse_batches))[0]
        keys = self._distinct_keys
        counts = count_levels(self._key_indices, len(keys), weights if is_single_valued else None)
        bin_edges = np.empty(0, np.uint64)
        if self._field.kind in _BINNED_KINDS and is_single_valued:
            is_present = keys != MISSING_KEY
            bin_edges = _compute_global_bin_edges(
                communicator, keys[is_present], counts[is_present]
            )
        keys = bin_keys(keys, bin_edges)

        # Only single-valued fields are pooled. In others, a row could get the pooled level twice.
        min_count = _MIN_UNPOOLED_COUNT if is_single_valued else 1
        aggregator = KeyAggregator(communicator, keys)
        has_level = aggregator.reduce_to_owners(counts) >= min_count

        # Each process assigns consecutive level indices to the keys that it owns (that
        # `aggregator` assigns to it), after the levels of processes with a lower `process_rank`.
        process_level_counts = np.concatenate(communicator.all_gather(np.array([has_level.sum()])))
        level_count = process_level_counts.sum()
        first_owned_level_index = process_level_counts[: communicator.process_rank].sum()
        pooled_level_index = level_count
        owned_level_indices = np.where(
            has_level, first_owned_level_index + np.cumsum(has_level) - 1, pooled_level_index
        )
        column = Column(
            level_ids=aggregator.fetch_from_owners(first_level_id + owned_level_indices),
            level_indices=self._key_indices,
            level_counts=counts,
            keys=self._distinct_keys,
        )
        # The maximum of equal keys is that key, so the reduction lists each owned key once.
        owned_level_keys = aggregator.reduce_to_owners(keys, np.maximum)[has_level]
        level_keys = np.concatenate(communicator.gather(owned_level_keys))
        if not is_single_valued:
            column = self._attach_rows_and_values(column)
        return column, FieldLevels(int(level_count), level_keys, bin_edges)

    def _intern_keys(self, keys: UInt64Array) -> Int32Array:
        """Return the index of each key in `_distinct_keys`, appending those that are new."""
        old_key_count = len(self._distinct_keys)
        bucket_count = len(self._hash_table[0])
        if old_key_count + len(keys) > bucket_count // 2:  # Keep the load factor at most 1/2.
            self._hash_table = create_hash_table(old_key_count + len(keys))
            intern_keys(
                *self._hash_table,
                field_index=0,
                keys=self._distinct_keys,
                output_values=np.empty(old_key_count, np.int32),
                next_value=0,
            )
        key_indices = np.empty(len(keys), np.int32)
        total_key_count = intern_keys(
            *self._hash_table,
            field_index=0,
            keys=keys,
            output_values=key_indices,
            next_value=old_key_count,
        )
        if total_key_count > old_key_count:
            new_entry_indices = np.flatnonzero(key_indices >= old_key_count)
            new_keys = np.empty(total_key_count - old_key_count, np.uint64)
            new_keys[key_indices[new_entry_indices] - old_key_count] = keys[new_entry_indices]
            self._distinct_keys = append_to_buffer(self._distinct_keys, new_keys)
        return key_indices

    def _append_batch(self, key_indices: np.ndarray, row_count: int) -> None:
        """Append a batch's `key_indices` to `_key_indices`, whose dtype is widened if necessary."""
        self._batch_row_offsets.append(self._batch_row_offsets[-1] + row_count)
        dtype = get_index_dtype(len(self._distinct_keys))
        earlier_indices = self._key_indices.astype(dtype, copy=False)
        self._key_indices = append_to_buffer(earlier_indices, key_indices)

    def _attach_rows_and_values(self, column: Column) -> Column:
        """Return `column` with an explicit row index and x for every entry."""
        row_indices = [np.empty(0, np.int64)]
        values = [np.empty(0, np.float32)]
        for batch_index, row_count in enumerate(np.diff(self._batch_row_offsets)):
            if batch_index in self._sparse_batches:
                batch_row_indices, batch_values = self._sparse_batches[batch_index]
            else:
                batch_row_indices = np.arange(row_count, dtype=np.int32)
                batch_values = np.ones(row_count, np.float32)
            row_indices.append(
                batch_row_indices.astype(np.int64) + self._batch_row_offsets[batch_index]
            )
            values.append(batch_values)
        return column._replace(
            rows=np.concatenate(row_indices), values=np.concatenate(values), level_counts=None
        )


def bin_keys(keys: UInt64Array, bin_edges: UInt64Array) -> UInt64Array:
    """Replace each number's key with the lowest key of its bin.

    Args:
        keys: Keys of training values. `MISSING_KEY` stays unchanged.
        bin_edges: The lowest key of each bin, sorted. If empty, all keys stay unchanged.

    Returns:
        One key for each of `keys`.
    """
    if not len(bin_edges):
        return keys
    bin_indices = np.searchsorted(bin_edges, keys, "right") - 1
    return np.where(keys == MISSING_KEY, keys, bin_edges[bin_indices])


def _compute_global_bin_edges(
    communicator: Communicator, keys: UInt64Array, counts: Int64Array
) -> UInt64Array:
    """Compute the bin edges of all processes' keys on the root process, and broadcast them."""
    aggregator = KeyAggregator(communicator, keys)
    keys = np.concatenate(communicator.gather(aggregator.reduce_to_owners(keys, np.maximum)))
    counts = np.concatenate(communicator.gather(aggregator.reduce_to_owners(counts)))
    return communicator.broadcast(compute_bin_edges(keys, counts) if len(keys) else keys)


def compute_bin_edges(keys: UInt64Array, counts: Int64Array) -> UInt64Array:
    """Divide numbers into bins of about equal frequency. A frequent value gets its own bin.

    The target bin count is the fourth root of the row count, rounded up, and at most `MAX_BINS`. A
    value is frequent if its count is at least the row count divided by the target bin count.

    Args:
        keys: The distinct keys of the numbers, in any order.
        counts: The number of rows with each key.

    Returns:
        The lowest key of each bin, sorted.

    >>> keys = np.arange(1, 7, dtype=np.uint64)
    >>> compute_bin_edges(keys, np.array([1, 1, 600, 1, 1, 1])).tolist()
    [1, 3, 4]
    """
    order = np.argsort(keys)
    keys = keys[order]
    counts = counts[order]
    bin_count = min(MAX_BINS, np.ceil(counts.sum() ** 0.25))
    rows_per_bin = counts.sum() / bin_count
    bin_indices = (np.cumsum(counts) - counts) // rows_per_bin
    is_bin_start = np.diff(bin_indices, prepend=-1) > 0
    return keys.compress(is_bin_start | (counts >= rows_per_bin))
