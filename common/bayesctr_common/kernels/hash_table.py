"""Map pairs of a field index and a 64-bit key to non-negative integers, inside kernels.

The hash table uses open addressing with linear probing. It consists of two arrays with one item
for each bucket, so it loads from a file without building Python objects:

    bucket_hashes   `hash_field_key(field_index, key)`, which is stored instead of the pair
    bucket_values   the value, or `EMPTY_BUCKET`

The table never grows. Its length is a power of two, and at least one bucket must stay empty so that
every lookup terminates. Two pairs whose 64-bit hashes collide are treated as the same pair.
"""

import numpy as np

from bayesctr_common.array_types import Int32Array, UInt64Array
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, splitmix64
from bayesctr_common.kernels.jit import inline_kernel, kernel

EMPTY_BUCKET = -1


def create_hash_table(key_count: int) -> tuple[UInt64Array, Int32Array]:
    """Allocate an empty hash table.

    Args:
        key_count: Number of keys to reserve capacity for. They fill less than half of the buckets.

    Returns:
        The arrays `bucket_hashes` and `bucket_values`.
    """
    bucket_count = 2 << key_count.bit_length()  # The smallest power of two above 2 * key_count.
    return np.zeros(bucket_count, np.uint64), np.full(bucket_count, EMPTY_BUCKET, np.int32)


@inline_kernel
def find_value(
    bucket_hashes: UInt64Array, bucket_values: Int32Array, field_index: int, key: np.uint64
) -> int:
    """Look up a key.

    Args:
        bucket_hashes: The table's hashes.
        bucket_values: The table's values.
        field_index: Index of the field that the key belongs to.
        key: Key to look up.

    Returns:
        The key's value, or `EMPTY_BUCKET` if the key is not in the table.
    """
    bucket_index = _find_bucket(bucket_hashes, bucket_values, hash_field_key(field_index, key))
    return int(bucket_values[bucket_index])


@kernel
def has_key(
    bucket_hashes: UInt64Array, bucket_values: Int32Array, field_index: int, key: np.uint64
) -> bool:
    """Return whether a key is in the table. Unlike `find_value`, it is callable from Python.

    Args:
        bucket_hashes: The table's hashes.
        bucket_values: The table's values.
        field_index: Index of the field that the key belongs to.
        key: Key to look up.
    """
    return find_value(bucket_hashes, bucket_values, field_index, key) != EMPTY_BUCKET


@kernel
def intern_keys(
    bucket_hashes: UInt64Array,
    bucket_values: Int32Array,
    field_index: int,
    keys: UInt64Array,
    output_values: Int32Array,
    next_value: int,
) -> int:
    """Look up keys, and insert each one that is missing with the next consecutive value.

    Args:
        bucket_hashes: The table's hashes, updated in place.
        bucket_values: The table's values, updated in place. The caller must ensure that the table
            has capacity for all new keys.
        field_index: Index of the field that the keys belong to.
        keys: Keys to look up, which may repeat.
        output_values: Array as long as `keys`, which receives the value of each key.
        next_value: Value to assign to the first new key.

    Returns:
        `next_value` plus the number of inserted keys.
    """
    # An unsigned index avoids Numba's check for negative indices.
    for index in range(np.uint64(len(keys))):
        key_hash = hash_field_key(field_index, keys[index])
        bucket_index = _find_bucket(bucket_hashes, bucket_values, key_hash)
        if bucket_values[bucket_index] == EMPTY_BUCKET:
            bucket_hashes[bucket_index] = key_hash
            bucket_values[bucket_index] = next_value
            next_value += 1
        output_values[index] = bucket_values[bucket_index]
    return next_value


@inline_kernel
def hash_field_key(field_index: int, key: np.uint64) -> np.uint64:
    """Hash a key with its field index, so that equal keys of two fields have different hashes.

    Args:
        field_index: Index of the field that the key belongs to.
        key: The 64-bit encoding of a category, number or timestamp.
    """
    return splitmix64(key + GOLDEN_GAMMA * np.uint64(field_index + 1))


@inline_kernel
def _find_bucket(
    bucket_hashes: UInt64Array, bucket_values: Int32Array, key_hash: np.uint64
) -> np.uint64:
    """Return the index of the bucket that holds `key_hash`, or else of the next empty bucket."""
    index_mask = np.uint64(len(bucket_hashes) - 1)
    bucket_index = key_hash & index_mask
    while bucket_hashes[bucket_index] != key_hash and bucket_values[bucket_index] != EMPTY_BUCKET:
        bucket_index = (bucket_index + np.uint64(1)) & index_mask
    return bucket_index
