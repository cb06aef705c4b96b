"""Compute factorization machine scores (logits) directly from the definition, as a test oracle.

This module shares no code with bayesctr, and does not use the linear-time reformulation of the
pairwise interactions.
"""

from itertools import combinations

import numpy as np


def compute_scores(bias, parameters, design_matrix):
    """Return w0 + sum_j w_j x_j + sum_{j<l} <v_j, v_l> x_j x_l for each row x.

    j and l are level indices, and <v_j, v_l> is the dot product of two levels' factors.

    Args:
        bias: Global intercept w0.
        parameters: Weight w_j followed by the factors v_j, shape (level_count, 1 + rank).
        design_matrix: Dense feature values, shape (row_count, level_count).
    """
    parameters = np.asarray(parameters, np.float64)
    weights = parameters[:, 0]
    factors = parameters[:, 1:]
    pair_coefficients = np.triu(factors @ factors.T, k=1)
    interactions = np.einsum("ij,jl,il->i", design_matrix, pair_coefficients, design_matrix)
    return bias + design_matrix @ weights + interactions


def compute_row_score(bias, terms):
    """Return the score that `compute_scores` defines, for one sparse row.

    Args:
        bias: Global intercept w0.
        terms: One (feature value, parameters) pair for each level in the row. The parameters are
            the level's weight followed by its factors.
    """
    linear_sum = sum(value * parameters[0] for value, parameters in terms)
    interaction_sum = sum(
        left_value * right_value * (left_parameters[1:] @ right_parameters[1:])
        for (left_value, left_parameters), (right_value, right_parameters) in combinations(terms, 2)
    )
    return bias + linear_sum + interaction_sum


def build_design_matrix(blocks, row_count):
    """Return the dense design matrix of a training set, shape (row_count, level_count).

    Args:
        blocks: Blocks of the training set, which are groups of levels of which a row has at most
            one. Their levels become the columns, in order.
        row_count: Number of rows in the training set.
    """
    block_matrices = []
    for block in blocks:
        matrix = np.zeros((row_count, len(block.impression_counts)))
        # `row_indices` is None if every row has an entry, and `values` is None if all values are 1.
        row_indices = np.arange(row_count) if block.row_indices is None else block.row_indices
        matrix[row_indices, block.level_indices] = 1 if block.values is None else block.values
        block_matrices.append(matrix)
    return np.hstack(block_matrices)


def sigmoid(logits):
    """Return the logistic function of `logits`, elementwise."""
    return 1 / (1 + np.exp(-logits))
