"""Derive each row's *row key* and *sort key* from its content.

The row key seeds the row's random numbers, and the sort key orders the rows by time. Both keys are
independent of the rows' order and partitioning, so reordering or repartitioning the rows does not
change the random numbers of a row. An *entry* is one value of one field in one row.
"""

import numpy as np

from bayesctr_common.array_types import Float32Array, Int64Array, UInt64Array
from bayesctr_common.distributed.aggregation import KeyAggregator, find_duplicates
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.hash_table import hash_field_key
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, hash_keys, splitmix64
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_common.timestamps import MICROSECONDS_PER_MILLISECOND
from bayesctr_featurestore.encoding.encoder import DictionaryEncoded, SparseFeatures
from bayesctr_featurestore.fitting.aggregate_features import TIE_BREAK_BITS

_FLOAT32_ONE_BITS = np.float32(1).view(np.uint32)
"""The bit pattern of the feature value 1, which every entry of a dictionary-encoded field has."""


@kernel
def add_entry_hashes(row_hashes: UInt64Array, entries: SparseFeatures) -> None:
    """Add the hash of each entry to the hash of its row, in place.

    Args:
        row_hashes: One hash for each row.
        entries: The entries of one field, with at least one for each row.
    """
    field_index = entries.fields[0]
    value_bits = entries.values.view(np.uint32)
    if len(entries.keys) == len(row_hashes):  # One entry per row: the compiler vectorizes this.
        for row_index in range(len(row_hashes)):
            row_hashes[row_index] += _hash_entry(
                field_index, entries.keys[row_index], value_bits[row_index]
            )
    else:
        for entry_index, row_index in enumerate(entries.rows):
            row_hashes[row_index] += _hash_entry(
                field_index, entries.keys[entry_index], value_bits[entry_index]
            )


@kernel
def add_dictionary_hashes(
    row_hashes: UInt64Array, field_index: int, column: DictionaryEncoded
) -> None:
    """Add a dictionary-encoded field to `row_hashes`, hashing each distinct value only once.

    The result equals that of `add_entry_hashes` with a feature value of 1 in every row.

    Args:
        row_hashes: One hash for each row, updated in place.
        field_index: Index of the field that `column` encodes.
        column: The field's distinct keys, and each row's code: an index into those keys.
    """
    key_hashes = np.empty_like(column.keys)
    for code, key in enumerate(column.keys):
        key_hashes[code] = _hash_entry(field_index, key, _FLOAT32_ONE_BITS)
    for row_index in range(len(row_hashes)):
        row_hashes[row_index] += key_hashes[np.uint32(column.codes[row_index])]


@inline_kernel
def _hash_entry(field_index: int, key: np.uint64, value_bits: np.uint32) -> np.uint64:
    """Hash a field index, the key of the field's value, and the bits of the feature value."""
    return splitmix64((key ^ hash_field_key(field_index, np.uint64(0))) + np.uint64(value_bits))


def compute_row_keys(
    communicator: Communicator,
    row_hashes: UInt64Array,
    timestamps: Int64Array,
    weights: Float32Array,
) -> UInt64Array:
    """Compute a distinct row key for each row. All processes must call this together.

    Identical rows are distinguished by an occurrence index. They are interchangeable, so it does
    not matter which of them gets which index.

    Args:
        communicator: Connection to the processes that hold the other rows.
        row_hashes: Hash of each row's features and label. It is overwritten, to save memory.
        timestamps: Time of each row in microseconds, or an empty array to omit it from the hash.
        weights: Number of impressions that each row represents, or an empty array for one each.

    Returns:
        The key that seeds each row's random numbers.
    """
    for column_bits in (timestamps.view(np.uint64), weights.view(np.uint32)):
        if len(column_bits):
            row_hashes += hash_keys(column_bits.astype(np.uint64))
    duplicate_indices = find_duplicates(communicator, row_hashes)
    occurrence_indices = KeyAggregator(
        communicator, row_hashes[duplicate_indices]
    ).compute_occurrence_indices()
    row_hashes[duplicate_indices] += GOLDEN_GAMMA * occurrence_indices.view(np.uint64)
    return hash_keys(row_hashes)


def compute_sort_keys(timestamps: Int64Array, tie_breakers: UInt64Array) -> UInt64Array:
    """Compute keys that sort rows by millisecond, and pseudorandomly within a millisecond.

    Ties are not broken by position in the file. If the file were sorted by label, a row's sort key
    would then reveal its label.

    Args:
        timestamps: Time of each row in microseconds, or 0 if unknown. Negative times count as 0.
        tie_breakers: A hash for each row.

    Returns:
        Keys with the millisecond in the high bits, followed by the top `TIE_BREAK_BITS` bits of
        the tie-breaker.
    """
    milliseconds = (timestamps.clip(0) // MICROSECONDS_PER_MILLISECOND).view(np.uint64)
    return np.asarray(
        milliseconds << TIE_BREAK_BITS | tie_breakers >> (np.uint64(64) - TIE_BREAK_BITS)
    )
