"""Select the feature crosses that best explain the residuals of a linear model.

A *block* is a set of levels of which no two occur in the same row, such as the levels of a
single-valued field. A *cross* combines several blocks, as a cross in the spec combines fields. Its
*groups* are the sets of rows that have equal values in all of those blocks.

To evaluate a cross, the rows are visited in random order. Each row is assigned to a *bucket*, which
depends on the count and the mean residual of the earlier rows of its group. That mean residual is
on the logit scale: those rows' summed gradients, divided by the penalized sum of their Hessians.

The *gain* of a cross is the increase in log-likelihood from one Newton step per bucket, minus a
penalty for noise. The buckets detect groups whose labels are positively correlated, and also groups
whose labels are negatively correlated, such as ads that compete on one page. One parameter per
bucket is too noisy to detect a weak correlation. So a second gain is computed, for a single
regression coefficient on the earlier rows' mean residual. The second gain is 0 unless the
coefficient is positive, and the larger of the two gains is used.

The search is greedy. After selecting a cross, it also evaluates the crosses that add one block to
the selected cross or remove one.
"""

from itertools import combinations

import numpy as np

from bayesctr_common.array_types import (
    BoolArray,
    Float32Array,
    Float64Array,
    UInt8Array,
    UInt64Array,
)
from bayesctr_common.kernels.hashing import splitmix64
from bayesctr_common.kernels.jit import kernel
from bayesctr_model.losses import sigmoid

Cross = frozenset[int]
"""The blocks of a cross, as indices into the `block_hashes` argument of `select_crosses`."""

MAX_CROSS_COUNT = 16

_MAX_SEARCH_BLOCK_COUNT = 40
"""Maximum number of highest-gain blocks that the search adds to or removes from crosses."""
_SHORTLIST_LENGTH = 48
"""Maximum number of highest-gain crosses that are retained for the next iteration of the search."""
_MIN_GAIN_NATS = 5.0
_L2_PENALTY = 3.0
_MAX_NEWTON_STEP = 2

# A bucket is a combination of a bin of the earlier rows' count and a bin of their mean residual.
_COUNT_BIN_EDGES = np.array([0.5, 1.5, 3.5, 9.5], np.float32)
_RESIDUAL_BIN_EDGES = np.array([-0.6, -0.3, -0.12, -0.04, 0.04, 0.12, 0.3, 0.6], np.float32)
_RESIDUAL_BIN_COUNT = len(_RESIDUAL_BIN_EDGES) + 1
_BUCKET_COUNT = (len(_COUNT_BIN_EDGES) + 1) * _RESIDUAL_BIN_COUNT
_COEFFICIENT_INDEX = _BUCKET_COUNT
"""Index of the regression coefficient's gradient and Hessian, after those of the buckets."""

# Column indices of the hash table of groups. A tag is a fingerprint of a group's hash, so two
# groups may collide. It is 0 in an empty slot.
_TAG_COLUMN = 0
_ROW_COUNT_COLUMN = 1
_GRADIENT_SUM_COLUMN = 2
_HESSIAN_SUM_COLUMN = 3
_GROUP_TABLE_COLUMN_COUNT = 4
_TAG_SHIFT = np.uint64(41)
"""A tag is 1 plus the top 23 bits of a group's hash, which a float32 represents exactly."""


def select_crosses(
    block_hashes: UInt64Array,
    clicks: BoolArray,
    impression_counts: Float32Array,
    scores: Float32Array,
    sort_keys: UInt64Array,
) -> BoolArray:
    """Select up to `MAX_CROSS_COUNT` crosses, from rows that are in random order.

    Args:
        block_hashes: Hash of each row's value in each block, shape (blocks, rows).
        clicks: Label of each row.
        impression_counts: Number of impressions that each row represents.
        scores: Logit of each row, from a linear model trained only on the rows before it.
        sort_keys: Key by which the rows are sorted. The clicks and the non-clicks of an aggregated
            input row are two adjacent rows with the same key.

    Returns:
        Whether each block is part of each selected cross, shape (crosses, blocks).
    """
    evaluator = _CrossEvaluator(block_hashes, clicks, impression_counts, scores, sort_keys)

    # Apply the single blocks first, so that the gain of a cross measures only its interaction.
    single_block_crosses = [
        Cross({block_index})
        for block_index, hashes in enumerate(block_hashes)
        if (hashes != hashes[0]).any()
    ]
    single_block_crosses.sort(key=evaluator.compute_gain, reverse=True)
    for single_block_cross in single_block_crosses:
        if evaluator.compute_gain(single_block_cross) > _MIN_GAIN_NATS:
            evaluator.apply_cross(single_block_cross)

    crosses = _search_crosses(evaluator, single_block_crosses)
    block_masks = np.zeros((len(crosses), len(block_hashes)), bool)
    for block_mask, cross in zip(block_masks, crosses, strict=True):
        block_mask[list(cross)] = True
    return block_masks


def _search_crosses(evaluator: _CrossEvaluator, single_block_crosses: list[Cross]) -> list[Cross]:
    """Select crosses greedily. `single_block_crosses` must be sorted by gain, highest first."""
    all_blocks_cross = Cross().union(*single_block_crosses)
    top_single_block_crosses = single_block_crosses[:_MAX_SEARCH_BLOCK_COUNT]
    # The search starts with the pairs of blocks, and the crosses of all blocks but one.
    new_crosses = [
        first_cross | second_cross
        for first_cross, second_cross in combinations(top_single_block_crosses, 2)
    ]
    new_crosses += [
        all_blocks_cross - single_block_cross for single_block_cross in top_single_block_crosses
    ]

    visited_crosses = {Cross(), *single_block_crosses}
    shortlist: list[Cross] = []
    selected_crosses: list[Cross] = []
    while len(selected_crosses) < MAX_CROSS_COUNT:
        for cross in new_crosses:
            if cross not in visited_crosses:
                visited_crosses.add(cross)
                shortlist.append(cross)
        gains = {cross: evaluator.compute_gain(cross) for cross in shortlist}
        shortlist = sorted(gains, key=lambda cross: -gains[cross])[:_SHORTLIST_LENGTH]
        if not shortlist or gains[shortlist[0]] < _MIN_GAIN_NATS:
            break
        best_cross = shortlist.pop(0)
        evaluator.apply_cross(best_cross)
        selected_crosses.append(best_cross)
        new_crosses = [
            best_cross.symmetric_difference(single_block_cross)
            for single_block_cross in top_single_block_crosses
        ]
    return selected_crosses


class _CrossEvaluator:
    """Computes the gains of crosses, relative to scores that `apply_cross` updates.

    The constructor's arguments are those of `select_crosses`.
    """

    def __init__(
        self,
        block_hashes: UInt64Array,
        clicks: BoolArray,
        impression_counts: Float32Array,
        scores: Float32Array,
        sort_keys: UInt64Array,
    ) -> None:
        self._block_hashes = block_hashes
        self._clicks = clicks
        self._impression_counts = impression_counts
        self._scores = scores.astype(np.float64)
        self._sort_keys = sort_keys
        self._bucket_indices = np.zeros(len(clicks), np.uint8)
        # The length is a power of two, and the table is at most half full.
        table_length = 2 << len(clicks).bit_length()
        self._group_table = np.empty((table_length, _GROUP_TABLE_COLUMN_COUNT), np.float32)
        self._derivatives = self._compute_derivatives()

    def compute_gain(self, cross: Cross) -> float:
        """Return the log-likelihood increase in nats, minus twice its expected value on noise."""
        gradients, hessians = self._sum_derivatives(cross)
        # On pure noise, the expected value of gradients**2 is `hessians`.
        gains = (gradients**2 / 2 - hessians) / (hessians + _L2_PENALTY)
        bucket_gain = gains[:_BUCKET_COUNT].sum()
        is_positively_correlated = gradients[_COEFFICIENT_INDEX] > 0
        coefficient_gain = gains[_COEFFICIENT_INDEX] if is_positively_correlated else 0.0
        return float(max(bucket_gain, coefficient_gain))

    def apply_cross(self, cross: Cross) -> None:
        """Add one Newton step for each bucket of `cross` to the scores of the bucket's rows."""
        gradients, hessians = self._sum_derivatives(cross)
        steps = (gradients / (hessians + _L2_PENALTY)).clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        self._scores += steps[self._bucket_indices]
        self._derivatives = self._compute_derivatives()

    def _compute_derivatives(self) -> Float32Array:
        """Return each row's log-likelihood gradient and log-loss Hessian, shape (rows, 2)."""
        probabilities = sigmoid(self._scores)
        gradients = self._impression_counts * (self._clicks - probabilities)
        hessians = self._impression_counts * probabilities * (1 - probabilities)
        return np.stack([gradients, hessians], axis=1, dtype=np.float32)

    def _sum_derivatives(self, cross: Cross) -> Float64Array:
        """Set `_bucket_indices` for `cross`. Return the result of `_sum_derivatives_by_bucket`."""
        hash_sums = np.zeros(len(self._clicks), np.uint64)
        for block_index in cross:
            hash_sums += self._block_hashes[block_index]
        return _sum_derivatives_by_bucket(
            hash_sums, self._sort_keys, self._derivatives, self._group_table, self._bucket_indices
        )


@kernel
def _sum_derivatives_by_bucket(
    hash_sums: UInt64Array,
    sort_keys: UInt64Array,
    derivatives: Float32Array,
    group_table: Float32Array,
    bucket_indices: UInt8Array,
) -> Float64Array:
    """Write each row's bucket index to `bucket_indices`, using `group_table` as scratch memory.

    `hash_sums` has each row's sum of hashes over the cross's blocks, which determines its group.
    `derivatives` has each row's gradient and Hessian, shape (rows, 2). Return the summed gradients
    and the summed Hessians, shape (2, buckets + 1). The last column is that of the regression
    coefficient on the earlier rows' mean residual.
    """
    group_table[:] = 0
    index_mask = np.uint64(len(group_table) - 1)
    sums = np.zeros((2, _BUCKET_COUNT + 1))
    mean_residual = np.float32(0)
    bucket_index = 0
    for row_index in range(len(hash_sums)):
        # Find the group's slot in the table by linear probing.
        group_hash = splitmix64(hash_sums[row_index])
        tag = np.float32(np.int64(group_hash >> _TAG_SHIFT) + 1)
        slot_index = group_hash & index_mask
        while (
            group_table[slot_index, _TAG_COLUMN] != 0
            and group_table[slot_index, _TAG_COLUMN] != tag
        ):
            slot_index = (slot_index + np.uint64(1)) & index_mask

        # An aggregated row is stored as two rows, its clicks and its non-clicks. The second reuses
        # the bucket of the first, because a recomputed bucket would leak the label.
        if (
            row_index == 0
            or sort_keys[row_index] != sort_keys[row_index - 1]
            or hash_sums[row_index] != hash_sums[row_index - 1]
        ):
            penalized_hessian = group_table[slot_index, _HESSIAN_SUM_COLUMN] + np.float32(
                _L2_PENALTY
            )
            mean_residual = group_table[slot_index, _GRADIENT_SUM_COLUMN] / penalized_hessian
            # bucket_index = count bin * _RESIDUAL_BIN_COUNT + residual bin
            bucket_index = 0
            for edge in _COUNT_BIN_EDGES:
                bucket_index += (
                    group_table[slot_index, _ROW_COUNT_COLUMN] > edge
                ) * _RESIDUAL_BIN_COUNT
            for edge in _RESIDUAL_BIN_EDGES:
                bucket_index += mean_residual > edge
        bucket_indices[row_index] = bucket_index

        gradient = derivatives[row_index, 0]
        hessian = derivatives[row_index, 1]
        group_table[slot_index, _TAG_COLUMN] = tag
        group_table[slot_index, _ROW_COUNT_COLUMN] += 1
        group_table[slot_index, _GRADIENT_SUM_COLUMN] += gradient
        group_table[slot_index, _HESSIAN_SUM_COLUMN] += hessian
        sums[0, bucket_index] += gradient
        sums[1, bucket_index] += hessian
        sums[0, _COEFFICIENT_INDEX] += mean_residual * gradient
        sums[1, _COEFFICIENT_INDEX] += mean_residual * mean_residual * hessian
    return sums
