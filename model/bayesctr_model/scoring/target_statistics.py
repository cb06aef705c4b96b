"""Compute the trees' features by count and target encoding of a row's values.

The trees need a fixed number of features, so they read one value from each block. A block is a set
of levels of which no two occur in the same training row, such as the levels of a single-valued
field. Here, a block index counts only the blocks that the trees use, and a cross is a combination
of blocks that training selected, not a `cross` field of the spec.

A group is the set of training rows with equal values in one block, or in all blocks of a cross. A
code is a statistic of a group, quantized to 6 bits. The feature vector of a row is:

    for each block, then each cross:   the count code and click rate code of the row's group
    for each block:                    the row's numeric value: the number in a number field, and
                                       otherwise the feature value x; 0 if the block has no value

The statistics are in an open-addressing hash table. Each bucket is one uint64, or 0 if empty:

    bits 19-63   the upper bits of the group's hash
    bits 12-18   the block index
    bits 6-11    the count code
    bits 0-5     the click rate code
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int32Array, UInt64Array
from bayesctr_common.array_validation import validate_range, validate_shape
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.hash_table import hash_field_key
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, splitmix64
from bayesctr_common.kernels.jit import inline_kernel, kernel, noinline_kernel
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, decode_number
from bayesctr_featurestore.encoding.vocabulary import Vocabulary, bin_key
from bayesctr_model.scoring.factorization_machine import Terms

MAX_BLOCK_COUNT = 128
"""The maximum number of blocks that the trees use. A bucket has 7 bits for the block index."""
BLOCK_PER_VALUE = -1
"""In `field_block_indices`: the field is multi-valued, and each value's bucket holds the index of
the value's block."""
NO_BLOCK = -2
"""In `field_block_indices`: the trees do not use the field."""
MEAN_RATE_CODE = 32
"""The rate code of the dataset's mean click rate, which is also that of an unseen group."""
MISSING_NUMERIC_VALUE = -3e38
"""The numeric value of a missing number, which is less than every other numeric value."""

_MAX_NUMERIC_VALUE = 1e38
_PRIOR_CLICK_COUNT = 2
"""The number of pseudo-clicks that smooth a group's click rate toward the mean rate. If the mean
rate exceeds 0.5, the constant counts pseudo-non-clicks instead."""
_COUNT_CODES_PER_DOUBLING = 2
_RATE_CODES_PER_LOGIT = 10
_MAX_CODE = 63
# The bit offsets within a bucket, as the module docstring lists them.
_COUNT_SHIFT = 6
_BLOCK_INDEX_SHIFT = 12
_CODE_MASK = np.uint64(_MAX_CODE)
_PAYLOAD_MASK = np.uint64((1 << 19) - 1)
"""The bits of a bucket that hold the block index and the two codes."""


class TargetStatistics(NamedTuple):
    """The statistics of the training groups, and the mapping from fields to blocks.

    Attributes:
        table: The hash table of groups.
        crosses: A mask of the blocks that each cross combines, with shape
            (cross count, block count).
        field_block_indices: Each field's block index, or `BLOCK_PER_VALUE` or `NO_BLOCK`. Empty
            if the model has no trees.
        is_number: For each field, whether its numeric value is the decoded number instead of x.
    """

    table: UInt64Array
    crosses: BoolArray
    field_block_indices: Int32Array
    is_number: BoolArray

    @property
    def feature_count(self) -> int:
        """The length of a row's feature vector."""
        cross_count, block_count = self.crosses.shape
        # A block has two codes and a numeric value, and a cross has two codes.
        return int(3 * block_count + 2 * cross_count)

    def validate(self, field_count: int) -> None:
        """Reject arrays with which a lookup would read out of bounds or never terminate.

        Args:
            field_count: The number of fields in the spec.

        Raises:
            InputError: An array is inconsistent with the others or with `field_count`.
        """
        bucket_count = len(self.table)
        occupied_buckets = self.table[self.table != 0]
        if bucket_count.bit_count() != 1:
            raise InputError(
                f"target_statistics.table has {bucket_count} buckets, expected a power of two"
            )
        if len(occupied_buckets) == bucket_count:
            raise InputError("target_statistics.table has no empty bucket")

        block_count = self.crosses.shape[1]
        field_shape = (field_count if block_count else 0,)
        validate_shape(
            "target_statistics.field_block_indices", self.field_block_indices, field_shape
        )
        validate_shape("target_statistics.is_number", self.is_number, field_shape)
        validate_range(
            "target_statistics.field_block_indices",
            self.field_block_indices,
            -np.inf,
            block_count - 1,
        )
        bucket_block_indices = (occupied_buckets & _PAYLOAD_MASK) >> np.uint64(_BLOCK_INDEX_SHIFT)
        validate_range(
            "target_statistics.table block index", bucket_block_indices, 0, block_count - 1
        )


EMPTY_TARGET_STATISTICS = TargetStatistics(
    table=np.zeros(1, np.uint64),
    crosses=np.zeros((0, 0), bool),
    field_block_indices=np.zeros(0, np.int32),
    is_number=np.zeros(0, bool),
)


def encode_target_statistics(
    impressions: np.ndarray, clicks: np.ndarray, mean_rate: float
) -> np.ndarray:
    """Quantize the count and the click rate of each group to 6 bits each.

    The count is on a log scale. The rate is smoothed toward `mean_rate`, and is expressed as a log
    odds ratio to it.

    Args:
        impressions: The number of impressions in each group.
        clicks: The number of clicks in each group.
        mean_rate: The click rate of the whole dataset.

    Returns:
        The count codes and the rate codes, as uint8 with shape (2, group count).
    """
    impressions = impressions.clip(0)
    clicks = clicks.clip(0)
    non_clicks = (impressions - clicks).clip(0)
    prior_impression_count = _PRIOR_CLICK_COUNT / min(mean_rate, 1 - mean_rate)
    odds = (clicks + prior_impression_count * mean_rate) / (
        non_clicks + prior_impression_count * (1 - mean_rate)
    )
    count_codes = _COUNT_CODES_PER_DOUBLING * np.log2(1 + impressions)
    rate_codes = MEAN_RATE_CODE + _RATE_CODES_PER_LOGIT * np.log(odds * (1 / mean_rate - 1))
    return np.asarray(np.rint((count_codes, rate_codes)).clip(0, _MAX_CODE), np.uint8)


@kernel
def fill_statistics_table(
    group_hashes: UInt64Array, block_indices: np.ndarray, codes: np.ndarray, table: UInt64Array
) -> None:
    """Insert groups into the hash table.

    Args:
        group_hashes: The hash of each group.
        block_indices: The block index of each group.
        codes: The result of `encode_target_statistics` for the groups.
        table: The table to fill. Its length must be a power of two that exceeds the group count.
    """
    for index, group_hash in enumerate(group_hashes):
        payload = np.uint64(
            block_indices[index] << _BLOCK_INDEX_SHIFT
            | codes[0, index] << _COUNT_SHIFT
            | codes[1, index]
        )
        table[_find_bucket(table, group_hash)] = (group_hash & ~_PAYLOAD_MASK) | payload


@inline_kernel
def _find_bucket(table: UInt64Array, group_hash: np.uint64) -> np.uint64:
    """Return the index of the bucket for `group_hash`, which is empty if the group is unseen.

    Linear probing compares only the hash's upper bits, which are outside `_PAYLOAD_MASK`.
    """
    index_mask = np.uint64(len(table) - 1)
    bucket_index = group_hash & index_mask
    while table[bucket_index] and (table[bucket_index] ^ group_hash) > _PAYLOAD_MASK:
        bucket_index = (bucket_index + np.uint64(1)) & index_mask
    return bucket_index


@inline_kernel
def hash_cross(cross_index: int, hash_sum: np.uint64) -> np.uint64:
    """Return the hash of a row's group in a cross.

    Args:
        cross_index: The index of the cross.
        hash_sum: The sum of the row's group hashes in the blocks of the cross.
    """
    return splitmix64(hash_sum + GOLDEN_GAMMA * np.uint64(cross_index + 1))


@inline_kernel
def decode_numeric_value(key: np.uint64) -> float:
    """Decode a number and clip it to ±1e38. A missing number gives `MISSING_NUMERIC_VALUE`.

    Args:
        key: A key of a number field, before binning.
    """
    if key == MISSING_KEY:
        return MISSING_NUMERIC_VALUE
    return min(max(decode_number(key), -_MAX_NUMERIC_VALUE), _MAX_NUMERIC_VALUE)


@noinline_kernel
def look_up_terms(
    statistics: TargetStatistics,
    vocabulary: Vocabulary,
    terms: Terms,
    term_hashes: UInt64Array,
    term_statistics: UInt64Array,
) -> None:
    """Look up the group of every term of a request.

    Args:
        statistics: The model's target statistics.
        vocabulary: The model's vocabulary, which bins numbers.
        terms: The terms (entries with their levels) of all rows.
        term_hashes: Receives the hash of each term's group.
        term_statistics: Receives the contents of each term's bucket, or 0 for an unseen group.
    """
    for term_index, field_index in enumerate(terms.fields):
        term_hashes[term_index] = hash_field_key(
            field_index, bin_key(vocabulary, field_index, terms.keys[term_index])
        )
    for term_index in range(len(term_hashes)):
        term_statistics[term_index] = statistics.table[
            _find_bucket(statistics.table, term_hashes[term_index])
        ]


@noinline_kernel
def write_tree_features(
    statistics: TargetStatistics,
    terms: Terms,
    row_term_indices: Int32Array,
    term_hashes: UInt64Array,
    term_statistics: UInt64Array,
    group_hashes: UInt64Array,
    features: Float32Array,
) -> None:
    """Compute the feature vector of one row.

    Args:
        statistics: The model's target statistics.
        terms: The terms of all rows.
        row_term_indices: The indices of this row's terms.
        term_hashes: The hash of each term's group, from `look_up_terms`.
        term_statistics: The contents of each term's bucket, from `look_up_terms`.
        group_hashes: A scratch array with one element for each block and each cross.
        features: Receives the `statistics.feature_count` features.
    """
    cross_count, block_count = statistics.crosses.shape
    numeric_values_start = 2 * len(group_hashes)
    for block_index in range(block_count):
        group_hashes[block_index] = 0
        features[numeric_values_start + block_index] = 0
        _write_codes(np.uint64(0), block_index, features)  # The default is an unseen group.

    for term_index in row_term_indices:
        field_index = terms.fields[term_index]
        packed_statistics = term_statistics[term_index]
        block_index = int(statistics.field_block_indices[field_index])
        if block_index == BLOCK_PER_VALUE and packed_statistics:
            block_index = int(
                np.int64((packed_statistics & _PAYLOAD_MASK) >> np.uint64(_BLOCK_INDEX_SHIFT))
            )
        # Unlike a training row, a new row can have several values in a block. Taking the largest
        # hash makes the result independent of their order.
        if block_index >= 0 and term_hashes[term_index] > group_hashes[block_index]:
            group_hashes[block_index] = term_hashes[term_index]
            _write_codes(packed_statistics, block_index, features)
            if statistics.is_number[field_index]:
                features[numeric_values_start + block_index] = decode_numeric_value(
                    terms.keys[term_index]
                )
            else:
                features[numeric_values_start + block_index] = terms.values[term_index]

    for cross_index in range(cross_count):
        hash_sum = np.uint64(0)
        for block_index in range(block_count):
            hash_sum += group_hashes[block_index] * np.uint64(
                statistics.crosses[cross_index, block_index]
            )
        group_hashes[block_count + cross_index] = hash_cross(cross_index, hash_sum)
    for group_index in range(block_count, len(group_hashes)):
        bucket_index = _find_bucket(statistics.table, group_hashes[group_index])
        _write_codes(statistics.table[bucket_index], group_index, features)


@inline_kernel
def _write_codes(packed_statistics: np.uint64, group_index: int, features: Float32Array) -> None:
    """Unpack a bucket's count code and rate code into the two features of a block or cross.

    `group_index` is the block index, or the block count plus the cross index.
    """
    count_code = np.int64((packed_statistics >> np.uint64(_COUNT_SHIFT)) & _CODE_MASK)
    rate_code = np.int64(packed_statistics & _CODE_MASK) if packed_statistics else MEAN_RATE_CODE
    features[2 * group_index] = count_code
    features[2 * group_index + 1] = rate_code
