"""Reserve the latest training rows for validation.

Validation rows stay in the training set with a row weight (impression count) of 0. They do not
affect the parameters, but the Gibbs sampler updates their scores, so it needs no separate scoring
pass. Rows are ordered by their *sort keys*, which have a timestamp in the high bits and a
pseudorandom tie-breaker in the low `TIE_BREAK_BITS` bits.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Int64Array, UInt64Array
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, hash_keys
from bayesctr_featurestore.fitting.aggregate_features import TIE_BREAK_BITS, compute_key_quantiles
from bayesctr_featurestore.fitting.column_builder import count_levels, remap_indices
from bayesctr_trainer.data.blocks import Block
from bayesctr_trainer.data.training_set import TrainingSet

VALIDATION_FRACTION = 0.2


class ValidationSplit(NamedTuple):
    """A division of the rows into training rows and validation rows.

    Attributes:
        training_set: All rows, with the row weights of the validation rows set to 0.
        is_validation: True for each validation row.
        is_chronological: Whether the validation rows are later than the training rows. It is False
            if the sort keys at the quantiles `VALIDATION_FRACTION` and 1 - `VALIDATION_FRACTION`
            are in the same millisecond, as without timestamps. The split is then mostly random.
    """

    training_set: TrainingSet
    is_validation: BoolArray
    is_chronological: bool


def create_validation_split(training_set: TrainingSet) -> ValidationSplit:
    """Reserve the last `VALIDATION_FRACTION` of the rows. All processes must call this together.

    Args:
        training_set: The rows, which must have sort keys.

    Returns:
        The split of this process's rows.
    """
    assert training_set.sort_keys is not None
    low_quantile_key, boundary_key = compute_key_quantiles(
        training_set.communicator,
        training_set.sort_keys,
        np.array([VALIDATION_FRACTION, 1 - VALIDATION_FRACTION]),
    )
    is_validation = training_set.sort_keys > boundary_key
    weights = np.where(is_validation, np.float32(0), training_set.impression_counts)
    return ValidationSplit(
        training_set=training_set._replace(weights=weights),
        is_validation=is_validation,
        # Compare only the timestamps, which are in the high bits of the keys.
        is_chronological=bool(low_quantile_key >> TIE_BREAK_BITS < boundary_key >> TIE_BREAK_BITS),
    )


def pool_rare_levels(training_set: TrainingSet, pooled_level_ids: Int64Array) -> TrainingSet:
    """Replace each level that has at most one training impression by its field's pooled level.

    A field's *pooled level* is shared by its values that occur only once. `encode_dataset` counted
    the occurrences in all rows, so this function counts them again without the validation rows. It
    changes only the dense blocks (one entry with x = 1 in each row) that contain a pooled level.

    Args:
        training_set: The rows, in which validation rows have a row weight of 0.
        pooled_level_ids: The id of each field's pooled level.

    Returns:
        A copy of `training_set` with the new blocks.
    """

    def pool_block(block: Block) -> Block:
        # A block has levels of only one field, so this array has at most one item.
        (pooled_level_indices,) = np.nonzero(np.isin(block.level_ids, pooled_level_ids))
        if not block.is_dense or not len(pooled_level_indices):
            return block
        level_count = len(block.level_ids)
        impression_counts = count_levels(
            block.level_indices, level_count, training_set.impression_counts
        )
        level_map = np.where(impression_counts > 1, np.arange(level_count), pooled_level_indices)
        level_map = level_map.astype(block.level_indices.dtype)
        return block._replace(level_indices=remap_indices(level_map, block.level_indices))

    return training_set._replace(blocks=[pool_block(block) for block in training_set.blocks])


def shuffle_sort_keys(sort_keys: UInt64Array, seed: int, by_time: bool = True) -> UInt64Array:
    """Derive sort keys that give another pseudorandom order. Equal keys stay equal.

    Args:
        sort_keys: Keys with a timestamp in the high bits and a tie-breaker in the low bits.
        seed: Seed of the new order.
        by_time: If True, preserve the time order, and shuffle only among rows in the same
            millisecond. If False, shuffle all rows.

    Returns:
        The new key of each row.
    """
    random_keys = hash_keys(sort_keys + np.array([seed + 1], np.uint64) * GOLDEN_GAMMA)
    if not by_time:
        return random_keys
    timestamp_bits = sort_keys >> TIE_BREAK_BITS << TIE_BREAK_BITS
    return np.asarray(timestamp_bits | random_keys >> (64 - TIE_BREAK_BITS))
