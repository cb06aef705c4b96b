"""Grow decision trees by Newton boosting, on features that are quantized into 64 bins.

An *oblivious* tree uses the same split for all nodes of one depth. A *depthwise* tree has a
separate split for each node. Both kinds are complete binary trees of a fixed depth.

Each row's *derivatives* are stored as one complex number, so that a single addition sums both. The
real part is the gradient G of the log-likelihood with respect to the row's score, and the
imaginary part is the Hessian H of the log-loss. A row's *offset* is a constant that is added to its
score, a logit, to correct for negative sampling.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesctr_common.array_types import Float32Array, Int64Array, UInt8Array
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_model.losses import sigmoid
from bayesctr_model.scoring.trees import DEPTHWISE_DEPTH, OBLIVIOUS_DEPTH
from bayesctr_trainer.data.csr_dataset import CsrDataset

BIN_COUNT = 64
LEARNING_RATE = 0.08
L2_PENALTY = 20.0
FEATURE_FRACTION = 0.2
"""Fraction of the non-constant features that are sampled for the splits of each depth."""

_MIN_SAMPLED_FEATURE_COUNT = 4
"""Minimum number of features to sample for each depth, unless fewer are non-constant."""
_MAX_NEWTON_STEP = 4


class Tree(NamedTuple):
    """One decision tree.

    Attributes:
        split_features: Feature index of each split. An oblivious tree has one split for each depth,
            and a depthwise tree has one for each internal node, in breadth-first order.
        split_bins: Threshold bin of each split. A row with a higher bin goes to the right child.
        leaf_values: Amount that each leaf adds to the logit, from left to right.
    """

    split_features: Int64Array
    split_bins: Int64Array
    leaf_values: Float32Array


def generate_boosted_trees(
    feature_bins: UInt8Array,
    dataset: CsrDataset,
    scores: Float32Array,
    rng: np.random.Generator,
    is_oblivious: bool,
) -> Iterator[Tree]:
    """Generate an unbounded sequence of trees, each fitted to the residuals of the earlier trees.

    Args:
        feature_bins: Bin of each feature in each row, shape (features, rows).
        dataset: Labels, impression counts and offsets of the rows.
        scores: Initial logit of each row, without its offset. Each tree is added to it in place.
        rng: Generator for sampling the features that each depth may split on.
        is_oblivious: Whether to grow oblivious trees instead of depthwise trees.

    Yields:
        Each tree, after `scores` has been updated.
    """
    nonconstant_feature_indices = np.flatnonzero(
        feature_bins.min(axis=1) < feature_bins.max(axis=1)
    )
    if not len(nonconstant_feature_indices):
        # A split needs a feature, so use feature 0 although it is constant.
        nonconstant_feature_indices = np.zeros(1, np.int64)
    sampled_feature_count = max(
        _MIN_SAMPLED_FEATURE_COUNT, round(FEATURE_FRACTION * len(nonconstant_feature_indices))
    )
    depth = OBLIVIOUS_DEPTH if is_oblivious else DEPTHWISE_DEPTH
    leaf_indices = np.empty(len(scores), np.uint8)
    derivatives = np.empty(len(scores), np.complex64)
    while True:
        probabilities = sigmoid(scores + dataset.offsets)
        derivatives.real = dataset.impression_counts * (dataset.clicks - probabilities)
        derivatives.imag = dataset.impression_counts * probabilities * (1 - probabilities)
        shuffled_feature_indices = rng.permuted(
            np.tile(nonconstant_feature_indices, (depth, 1)), axis=1
        )
        sampled_feature_indices = shuffled_feature_indices[:, :sampled_feature_count].copy()
        tree = Tree(
            *grow_tree(
                feature_bins, derivatives, sampled_feature_indices, is_oblivious, leaf_indices
            )
        )
        scores += tree.leaf_values[leaf_indices]
        yield tree


@kernel
def grow_tree(
    feature_bins: UInt8Array,
    derivatives: NDArray[np.complex64],
    sampled_feature_indices: Int64Array,
    is_oblivious: bool,
    leaf_indices: UInt8Array,
) -> tuple[Int64Array, Int64Array, Float32Array]:
    """Grow one tree greedily, one depth at a time.

    Each split maximizes the *gain*, which is the sum of G^2 / (H + L2_PENALTY) over the nodes that
    it creates, where G and H are summed over a node's rows.

    Args:
        feature_bins: Bin of each feature in each row, shape (features, rows).
        derivatives: G + iH of each row.
        sampled_feature_indices: Indices of the features to evaluate at each depth, shape
            (tree depth, sampled features).
        is_oblivious: Whether all nodes of one depth share a split.
        leaf_indices: Output for the leaf index of each row. While the tree grows, it holds the
            index of the row's node within the current depth.

    Returns:
        `split_features`, `split_bins` and `leaf_values`, as in `Tree`.
    """
    tree_depth, sampled_feature_count = sampled_feature_indices.shape
    leaf_count = 1 << tree_depth
    split_count = tree_depth if is_oblivious else leaf_count - 1
    split_features = np.zeros(split_count, np.int64)
    split_bins = np.zeros(split_count, np.int64)
    best_gains = np.full(split_count, -1.0)
    # For two features at a time, the sum of the derivatives in each bin of each node.
    histograms = np.empty((2, BIN_COUNT * leaf_count // 2), np.complex64)
    gains = np.empty(BIN_COUNT, np.float32)

    leaf_indices[:] = 0
    for depth in range(tree_depth):
        node_count = 1 << depth
        first_split_index = depth if is_oblivious else node_count - 1
        split_count_at_depth = 1 if is_oblivious else node_count
        nodes_per_split = node_count // split_count_at_depth

        # One pass over the rows fills the histograms of two sampled features.
        for pair_start in range(0, sampled_feature_count, 2):
            feature_index_pair = (
                sampled_feature_indices[depth, pair_start],
                sampled_feature_indices[depth, min(pair_start + 1, sampled_feature_count - 1)],
            )
            histograms[:, : BIN_COUNT * node_count] = 0
            _fill_histograms(
                feature_bins[feature_index_pair[0]],
                feature_bins[feature_index_pair[1]],
                leaf_indices,
                derivatives,
                histograms,
            )
            for pair_index in range(2):
                for split_index in range(
                    first_split_index, first_split_index + split_count_at_depth
                ):
                    histogram = histograms[
                        pair_index, (split_index - first_split_index) * BIN_COUNT :
                    ]
                    _compute_split_gains(histogram, nodes_per_split, gains)
                    best_bin = gains.argmax()
                    if gains[best_bin] > best_gains[split_index]:
                        best_gains[split_index] = gains[best_bin]
                        split_features[split_index] = feature_index_pair[pair_index]
                        split_bins[split_index] = best_bin

        # Move each row to a child of its node. In an oblivious tree, all rows use the same split.
        for row_index in range(np.uint64(len(leaf_indices))):
            row_split_index = np.uint64(
                first_split_index + leaf_indices[row_index] * (not is_oblivious)
            )
            row_bin = feature_bins[np.uint64(split_features[row_split_index]), row_index]
            is_right_child = row_bin > split_bins[row_split_index]
            leaf_indices[row_index] = 2 * leaf_indices[row_index] + is_right_child

    leaf_sums = np.zeros(leaf_count, np.complex128)
    for row_index in range(np.uint64(len(leaf_indices))):
        leaf_sums[leaf_indices[row_index]] += derivatives[row_index]
    leaf_values = np.empty(leaf_count, np.float32)
    for leaf_index in range(leaf_count):
        newton_step = leaf_sums[leaf_index].real / (leaf_sums[leaf_index].imag + L2_PENALTY)
        clipped_step = min(max(newton_step, -_MAX_NEWTON_STEP), _MAX_NEWTON_STEP)
        leaf_values[leaf_index] = LEARNING_RATE * clipped_step
    return split_features, split_bins, leaf_values


@inline_kernel
def _fill_histograms(
    first_feature_bins: UInt8Array,
    second_feature_bins: UInt8Array,
    node_indices: UInt8Array,
    derivatives: NDArray[np.complex64],
    histograms: NDArray[np.complex64],
) -> None:
    """Add each row's derivatives to `histograms[i, node_index * BIN_COUNT + bin]`.

    The index i is 0 for `first_feature_bins` and 1 for `second_feature_bins`.
    """
    for row_index in range(np.uint64(len(node_indices))):
        node_start = np.uint64(node_indices[row_index]) * np.uint64(BIN_COUNT)
        row_derivatives = derivatives[row_index]
        histograms[0, node_start + first_feature_bins[row_index]] += row_derivatives
        histograms[1, node_start + second_feature_bins[row_index]] += row_derivatives


@inline_kernel
def _compute_split_gains(
    histogram: NDArray[np.complex64], node_count: int, gains: Float32Array
) -> None:
    """Set `gains[bin]` to the gain of a split with the threshold `bin`, summed over nodes.

    `histogram` starts with `BIN_COUNT` derivative sums for each of `node_count` nodes.
    """
    for bin_index in range(BIN_COUNT):
        gains[bin_index] = 0
    for node_start in range(0, node_count * BIN_COUNT, BIN_COUNT):
        node_sum = np.complex64(0)
        for bin_index in range(BIN_COUNT):
            node_sum += histogram[node_start + bin_index]
        left_sum = np.complex64(0)
        for bin_index in range(BIN_COUNT):
            left_sum += histogram[node_start + bin_index]
            right_sum = node_sum - left_sum
            left_gain = left_sum.real**2 / (left_sum.imag + L2_PENALTY)
            # abs() guards against a Hessian that rounding has made negative.
            right_gain = right_sum.real**2 / (abs(right_sum.imag) + L2_PENALTY)
            gains[bin_index] += left_gain + right_gain
