"""Map each (field, key) pair to its level id, the index of its parameters in the model.

The vocabulary is an open-addressing hash table stored in arrays, so loading it creates no Python
objects. The first levels are fallback levels, for values without a level of their own:

    level f                  the rare and unseen values of field f
    level field_count + f    a missing value of field f, if missing values were rare in training
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Int32Array, Int64Array, UInt64Array
from bayesctr_common.array_validation import validate_layout, validate_range, validate_shape
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.hash_table import (
    EMPTY_BUCKET,
    create_hash_table,
    find_value,
    intern_keys,
)
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY

FALLBACK_LEVELS_PER_FIELD = 2


class Vocabulary(NamedTuple):
    """The levels of all fields, and the bins of the numeric fields.

    Attributes:
        bucket_hashes: The hash of a field index and a key in each hash bucket.
        bucket_levels: The level id in each hash bucket, or `EMPTY_BUCKET`.
        bin_edges: The lowest key of each bin, for all fields in order.
        bin_offsets: Field f has the bins `bin_edges[bin_offsets[f]:bin_offsets[f + 1]]`.
    """

    bucket_hashes: UInt64Array
    bucket_levels: Int32Array
    bin_edges: UInt64Array
    bin_offsets: Int64Array

    @classmethod
    def from_keys(cls, keys: Sequence[UInt64Array], bin_edges: Sequence[UInt64Array]) -> Vocabulary:
        """Assign consecutive level ids to the keys of each field, after the fallback levels.

        Args:
            keys: For each field, its distinct keys in level order.
            bin_edges: For each field, the lowest key of each bin. Empty if it is not binned.
        """
        key_count = sum(len(field_keys) for field_keys in keys)
        bucket_hashes, bucket_levels = create_hash_table(key_count)
        next_level_id = FALLBACK_LEVELS_PER_FIELD * len(keys)
        for field_index, field_keys in enumerate(keys):
            level_ids = np.empty(len(field_keys), np.int32)  # An output that is not needed here.
            next_level_id = intern_keys(
                bucket_hashes,
                bucket_levels,
                field_index,
                field_keys,
                level_ids,
                next_level_id,
            )
        bin_offsets = np.cumsum([0, *map(len, bin_edges)])
        return cls(bucket_hashes, bucket_levels, np.concatenate(bin_edges), bin_offsets)

    def validate(self, field_count: int, level_count: int) -> None:
        """Reject arrays with which a lookup would read out of bounds or never terminate.

        Args:
            field_count: The number of fields in the spec.
            level_count: The number of levels in the posterior.

        Raises:
            InputError: An array is inconsistent with the others or with the counts.
        """
        validate_layout("vocabulary.bucket_hashes", self.bucket_hashes, np.uint64, ndim=1)
        validate_layout("vocabulary.bucket_levels", self.bucket_levels, np.int32, ndim=1)
        validate_layout("vocabulary.bin_edges", self.bin_edges, np.uint64, ndim=1)
        validate_layout("vocabulary.bin_offsets", self.bin_offsets, np.int64, ndim=1)

        bucket_count = len(self.bucket_hashes)
        if bucket_count.bit_count() != 1:
            raise InputError(f"vocabulary has {bucket_count} buckets, expected a power of two")
        validate_shape("vocabulary.bucket_levels", self.bucket_levels, (bucket_count,))
        validate_range(
            "vocabulary.bucket_levels", self.bucket_levels, EMPTY_BUCKET, level_count - 1
        )
        if self.bucket_levels.min() != EMPTY_BUCKET:
            raise InputError("vocabulary has no empty bucket")

        offsets = self.bin_offsets
        validate_shape("vocabulary.bin_offsets", offsets, (field_count + 1,))
        if offsets[0] != 0 or offsets[-1] != len(self.bin_edges):
            raise InputError(
                f"vocabulary.bin_offsets covers {offsets[0]} to {offsets[-1]}, "
                f"expected 0 to {len(self.bin_edges)}"
            )
        if (offsets[1:] < offsets[:-1]).any():
            raise InputError("vocabulary.bin_offsets is not sorted")


@inline_kernel
def bin_key(vocabulary: Vocabulary, field_index: int, key: np.uint64) -> np.uint64:
    """Replace a number's key with the lowest key of its bin, by binary search.

    Args:
        vocabulary: The model's vocabulary.
        field_index: The field index.
        key: The value's key. A number outside all bins is assigned to the nearest bin.

    Returns:
        The bin's key, or `key` itself if the field has no bins or the value is missing.
    """
    low = vocabulary.bin_offsets[field_index]
    high = vocabulary.bin_offsets[field_index + 1]
    if low < high and key != MISSING_KEY:
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (middle, high) if vocabulary.bin_edges[middle] <= key else (low, middle)
        key = vocabulary.bin_edges[low]
    return key


@inline_kernel
def find_level(vocabulary: Vocabulary, field_index: int, key: np.uint64) -> int:
    """Look up the level of a value.

    Args:
        vocabulary: The model's vocabulary.
        field_index: The field index.
        key: The value's key, before binning.

    Returns:
        The id of the value's level, or of one of the field's fallback levels if the value has no
        level of its own.
    """
    binned_key = bin_key(vocabulary, field_index, key)
    level_id = find_value(
        vocabulary.bucket_hashes, vocabulary.bucket_levels, field_index, binned_key
    )
    field_count = len(vocabulary.bin_offsets) - 1
    fallback_level_id = field_index + field_count * (key == MISSING_KEY)
    return fallback_level_id if level_id == EMPTY_BUCKET else level_id
