"""Score gradient-boosted trees, with one row in each SIMD lane.

In an oblivious tree, all nodes at one depth share a split. In a depthwise tree, each node has its
own split. The two types make different errors, so averaging one forest of each is more accurate
than averaging two of the same type.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array
from bayesctr_common.array_validation import validate_range, validate_shape
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    get_lane,
    load_vector,
    select,
    store_vector,
    to_int32,
)

OBLIVIOUS_DEPTH = 6
DEPTHWISE_DEPTH = 4
"""The depth of a depthwise tree. `add_depthwise_scores` is unrolled and supports only depth 4."""
_DEPTHWISE_SPLIT_COUNT = (1 << DEPTHWISE_DEPTH) - 1
_ROOT_NODE_INDEX = 0


class Forest(NamedTuple):
    """Complete binary trees of one type.

    A split sends a row to the right child if the row's feature exceeds the threshold. The features
    are those that `target_statistics.write_tree_features` computes.

    An oblivious tree has one split per depth. A depthwise tree has one per node, in breadth-first
    order: the children of node n are 2n + 1 and 2n + 2.

    Attributes:
        features: The feature index of each split, with shape (tree count, split count).
        thresholds: The threshold of each split, with the same shape.
        leaves: The leaf values from left to right, with shape (tree count, 2**depth).
    """

    features: Int32Array
    thresholds: Float32Array
    leaves: Float32Array

    @classmethod
    def create_empty(cls, split_count: int, depth: int) -> Forest:
        """Create a forest with no trees.

        Args:
            split_count: The number of splits per tree.
            depth: The depth of each tree.
        """
        return cls(
            features=np.zeros((0, split_count), np.int32),
            thresholds=np.zeros((0, split_count), np.float32),
            leaves=np.zeros((0, 1 << depth), np.float32),
        )

    def validate(self, name: str, template: Forest, feature_count: int) -> None:
        """Reject arrays with which scoring would read out of bounds.

        Args:
            name: The name of the forest, for error messages.
            template: An empty forest of the expected tree type.
            feature_count: The number of features of a row.

        Raises:
            InputError: An array has the wrong shape, or a feature index is out of range.
        """
        tree_count = len(self.features)
        split_shape = (tree_count, template.features.shape[1])
        validate_shape(f"{name}.features", self.features, split_shape)
        validate_shape(f"{name}.thresholds", self.thresholds, split_shape)
        validate_shape(f"{name}.leaves", self.leaves, (tree_count, template.leaves.shape[1]))
        validate_range(f"{name}.features", self.features, 0, feature_count - 1)


EMPTY_OBLIVIOUS_FOREST = Forest.create_empty(split_count=OBLIVIOUS_DEPTH, depth=OBLIVIOUS_DEPTH)
EMPTY_DEPTHWISE_FOREST = Forest.create_empty(
    split_count=_DEPTHWISE_SPLIT_COUNT, depth=DEPTHWISE_DEPTH
)


@inline_kernel
def add_oblivious_scores(forest: Forest, features: Float32Array, scores: Float32Array) -> None:
    """Add the leaf values of oblivious trees to the scores of `LANE_COUNT` rows.

    Args:
        forest: Oblivious trees.
        features: The rows' features, with shape (feature count, `LANE_COUNT`).
        scores: The scores, whose first `LANE_COUNT` elements are updated in place.
    """
    for tree_index in range(len(forest.leaves)):
        leaf_bits = broadcast_scalar(0)  # Each split contributes one bit of the leaf index.
        for depth in range(OBLIVIOUS_DEPTH):
            bit = broadcast_scalar(1 << (OBLIVIOUS_DEPTH - 1 - depth))
            leaf_bits += select(_evaluate_split(forest, tree_index, depth, features), bit, 0)
        leaf_indices = to_int32(leaf_bits)
        for lane in range(LANE_COUNT):
            scores[lane] += forest.leaves[tree_index, np.uint32(get_lane(leaf_indices, lane))]


@inline_kernel
def add_depthwise_scores(forest: Forest, features: Float32Array, scores: Float32Array) -> None:
    """Add the leaf values of depthwise trees to the scores of `LANE_COUNT` rows.

    To avoid branches, this evaluates every split, and each node selects one child's value.

    Args:
        forest: Depthwise trees.
        features: The rows' features, with shape (feature count, `LANE_COUNT`).
        scores: The scores, whose first `LANE_COUNT` elements are updated in place.
    """
    score_sums = load_vector(scores, 0)
    for tree_index in range(len(forest.leaves)):
        # Each iteration moves `right_value` to `left_value` and computes a new `right_value`. They
        # end as the leaf values under the root's children, nodes 1 and 2.
        left_value = right_value = broadcast_scalar(0)
        for node_index in (1, 2):
            left_value = right_value
            right_value = select(
                _evaluate_split(forest, tree_index, node_index, features),
                _evaluate_subtree(forest, tree_index, 2 * node_index + 2, features),
                _evaluate_subtree(forest, tree_index, 2 * node_index + 1, features),
            )
        score_sums += select(
            _evaluate_split(forest, tree_index, _ROOT_NODE_INDEX, features), right_value, left_value
        )
    store_vector(scores, 0, score_sums)


@inline_kernel
def _evaluate_subtree(
    forest: Forest, tree_index: int, node_index: int, features: Float32Array
) -> SimdVector:
    """Return each row's leaf value in the subtree of a node whose grandchildren are leaves."""
    leaves = forest.leaves
    # The first grandchild is node 4n + 3, and the leaves are numbered after all split nodes.
    first_leaf_index = 4 * node_index + 3 - _DEPTHWISE_SPLIT_COUNT
    left_value = select(
        _evaluate_split(forest, tree_index, 2 * node_index + 1, features),
        broadcast_scalar(leaves[tree_index, first_leaf_index + 1]),
        leaves[tree_index, first_leaf_index],
    )
    right_value = select(
        _evaluate_split(forest, tree_index, 2 * node_index + 2, features),
        broadcast_scalar(leaves[tree_index, first_leaf_index + 3]),
        leaves[tree_index, first_leaf_index + 2],
    )
    return select(
        _evaluate_split(forest, tree_index, node_index, features), right_value, left_value
    )


@inline_kernel
def _evaluate_split(
    forest: Forest, tree_index: int, split_index: int, features: Float32Array
) -> SimdVector:
    """Return a mask of the rows that go to the right child."""
    return (
        load_vector(features, (forest.features[tree_index, split_index], 0))
        > forest.thresholds[tree_index, split_index]
    )
