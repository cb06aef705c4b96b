"""Sample the parameters of a block's levels from their conditional distributions.

A *block* is a set of levels of which no two occur in the same row, so they are conditionally
independent.

The kernels process a *group* of `LANE_COUNT` levels at a time, with one level in each SIMD lane.
So the last axis of every workspace array is the lane, and `i`, `j` and `k` index coordinates.

The docstrings use these symbols, from the glossary in `bayesctr_model/__init__.py`:

    theta    A level's weight w, followed by its factors v. Each of those values is a *coordinate*.
    theta'   The newly sampled theta.
    A, g     The negated Hessian and the gradient of the log-likelihood in theta.
    mu, rho  The mean and the scale of theta's prior.
    phi      The latent variance, given which a Laplace prior is normal.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array, UInt64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    load_vector,
    select,
    sqrt,
    store_vector,
    to_float64,
)
from bayesctr_common.kernels.simd_math import absolute, load_column, maximum, store_column
from bayesctr_common.kernels.simd_random import derive_key, sample_inverse_gaussian, sample_normal
from bayesctr_trainer.gibbs.sufficient_statistics import StatisticsLayout

# The kinds of prior. They are integers because they are passed to Numba kernels.
LAPLACE_PRIOR = 0
NORMAL_PRIOR = 1
RIDGE_PRIOR = 2
"""A normal prior under which theta is set to its conditional mode instead of being sampled."""

_LANE_INDICES = np.arange(LANE_COUNT, dtype=np.float32)
_DIAGONAL_JITTER = 1e-6
"""Relative increase of A's diagonal, which keeps A positive definite despite float32 rounding."""
_MIN_STANDARDIZED_DEVIATION = 1e-6
"""Lower bound of |theta - mu| / rho, which keeps the mean of 1 / phi finite."""


class BlockParameters(NamedTuple):
    """The parameters of a block's levels on this process, padded to a multiple of `LANE_COUNT`.

    Attributes:
        owned_count: Number of levels, at the start of the arrays, that this process samples.
        level_ids: Id of each level, which seeds its random numbers.
        values: Theta, shape (levels, `StatisticsLayout.parameter_row_size`).
    """

    owned_count: int
    level_ids: UInt64Array
    values: Float32Array


@kernel
def sample_parameters(
    random_key: np.uint64,
    layout: StatisticsLayout,
    parameters: BlockParameters,
    start: int,
    stop: int,
    statistics: Float32Array,
    prior_kind: int,
    prior_means: Float32Array,
    prior_scales: Float32Array,
    packed_parameters: Float32Array,
) -> Float64Array:
    """Sample phi and then the new parameters theta' of a range of levels.

        1 / phi ~ InverseGaussian(mean 1 / (rho |theta - mu|), shape parameter 1 / rho^2)
        P       = A + diag(1 / phi)
        theta'  ~ Normal(theta + P^-1 (g - (theta - mu) / phi), P^-1)

    These are eqs. 18 and 15-17 of Pan et al., for all of a level's coordinates jointly. Phi is
    sampled immediately before its use, so it is never stored, and an update of rho cannot make it
    stale. Under `NORMAL_PRIOR` and `RIDGE_PRIOR`, phi = rho^2. Under `RIDGE_PRIOR`, theta' is the
    mean of its distribution instead of a sample.

    Args:
        random_key: Key of this block's random numbers in this sweep.
        layout: The column indices of `parameters.values` and `statistics`.
        parameters: The current theta. It is not modified.
        start: Index of the first level to sample, a multiple of `LANE_COUNT`.
        stop: Index after the last level to sample.
        statistics: A and g of each level, shape (levels, statistics_size).
        prior_kind: `LAPLACE_PRIOR`, `NORMAL_PRIOR` or `RIDGE_PRIOR`.
        prior_means: Mu, shape (coordinates,).
        prior_scales: Rho, shape (coordinates,).
        packed_parameters: Output for theta', shape (groups, coordinates, LANE_COUNT).

    Returns:
        The sums over the levels that the update of rho needs, shape (coordinates + 2, coordinates,
        LANE_COUNT). `priors.BlockSums.from_array` describes the first axis.
    """
    coordinate_count = len(prior_scales)
    hessian = np.empty((coordinate_count, coordinate_count, LANE_COUNT), np.float32)
    cholesky = np.empty((coordinate_count, coordinate_count, LANE_COUNT), np.float32)
    gradient = np.empty((coordinate_count, LANE_COUNT), np.float32)
    step = np.empty((coordinate_count, LANE_COUNT), np.float32)
    prior_precisions = np.empty((coordinate_count, LANE_COUNT), np.float32)
    block_sums = np.zeros((coordinate_count + 2, coordinate_count, LANE_COUNT))
    for first_level_index in range(start, stop, LANE_COUNT):
        group_index = first_level_index // LANE_COUNT
        level_keys = derive_key(random_key, load_vector(parameters.level_ids, first_level_index))

        # Load the lower triangle of A, g and theta, with one level in each lane.
        for i in range(coordinate_count):
            for j in range(i):
                element = load_column(statistics, first_level_index, layout.hessian_columns[i, j])
                store_vector(hessian, (i, j, 0), element)
            diagonal = load_column(statistics, first_level_index, layout.hessian_columns[i, i])
            store_vector(hessian, (i, i, 0), diagonal * (1 + _DIAGONAL_JITTER))
            element = load_column(statistics, first_level_index, layout.gradient_columns[i])
            store_vector(gradient, (i, 0), element)
            old_value = load_column(
                parameters.values, first_level_index, layout.parameter_columns[i]
            )
            store_vector(packed_parameters, (group_index, i, 0), old_value)

        # Sample 1 / phi, and set step = g - (theta - mu) / phi.
        for i in range(coordinate_count):
            deviation = load_vector(packed_parameters, (group_index, i, 0)) - prior_means[i]
            inverse_scale = 1 / prior_scales[i]
            precision = broadcast_scalar(inverse_scale**2)
            if prior_kind == LAPLACE_PRIOR:
                standardized_deviation = maximum(
                    absolute(deviation) * inverse_scale, _MIN_STANDARDIZED_DEVIATION
                )
                # `_solve_and_sample` derives keys from the integers in [1, `coordinate_count`], so
                # use the subsequent integers here to get independent random numbers.
                precision_keys = derive_key(level_keys, coordinate_count + i + 1)
                precision *= sample_inverse_gaussian(precision_keys, standardized_deviation)
            store_vector(prior_precisions, (i, 0), precision)
            store_vector(step, (i, 0), load_vector(gradient, (i, 0)) - precision * deviation)

        # Overwrite `step` with a sample of theta' - theta.
        _compute_cholesky_factor(hessian, prior_precisions, cholesky)
        add_noise = prior_kind != RIDGE_PRIOR
        _solve_and_sample(level_keys, cholesky, step, add_noise)

        # Store theta'. Levels from `owned_count` on get 0, so that they add nothing to a sum.
        is_owned = load_vector(_LANE_INDICES, 0) < parameters.owned_count - first_level_index
        for i in range(coordinate_count):
            old_value = load_vector(packed_parameters, (group_index, i, 0))
            new_value = old_value + load_vector(step, (i, 0))
            store_vector(packed_parameters, (group_index, i, 0), select(is_owned, new_value, 0))
        _accumulate_block_sums(hessian, gradient, step, packed_parameters, group_index, block_sums)
    return block_sums


@inline_kernel
def _compute_cholesky_factor(
    hessian: Float32Array, prior_precisions: Float32Array, cholesky: Float32Array
) -> None:
    """Compute the lower triangular L for which L L^T = P = A + diag(1 / phi).

    `cholesky` receives L, with each diagonal element replaced by its reciprocal.
    """
    for j in range(len(cholesky)):
        pivot = load_vector(hessian, (j, j, 0))
        for k in range(j):
            pivot -= load_vector(cholesky, (j, k, 0)) * load_vector(cholesky, (j, k, 0))
        pivot = maximum(pivot, 0.0)  # Only rounding errors can make it negative.
        inverse_diagonal = 1 / sqrt(pivot + load_vector(prior_precisions, (j, 0)))
        store_vector(cholesky, (j, j, 0), inverse_diagonal)
        for i in range(j + 1, len(cholesky)):
            remainder = load_vector(hessian, (i, j, 0))
            for k in range(j):
                remainder -= load_vector(cholesky, (i, k, 0)) * load_vector(cholesky, (j, k, 0))
            store_vector(cholesky, (i, j, 0), remainder * inverse_diagonal)


@inline_kernel
def _solve_and_sample(
    level_keys: SimdVector, cholesky: Float32Array, vector: Float32Array, add_noise: bool
) -> None:
    """Replace b = `vector` by L^-T (L^-1 b + z), with L from `_compute_cholesky_factor`.

    With `add_noise`, z is standard normal, and the result is a sample from Normal(P^-1 b, P^-1),
    where P = L L^T. Otherwise z is 0, and the result is the mean.
    """
    coordinate_count = len(cholesky)
    for i in range(coordinate_count):  # Forward substitution.
        remainder = load_vector(vector, (i, 0))
        for k in range(i):
            remainder -= load_vector(cholesky, (i, k, 0)) * load_vector(vector, (k, 0))
        store_vector(vector, (i, 0), remainder * load_vector(cholesky, (i, i, 0)))
    if add_noise:
        for i in range(coordinate_count):
            noisy_value = load_vector(vector, (i, 0)) + sample_normal(derive_key(level_keys, i + 1))
            store_vector(vector, (i, 0), noisy_value)
    for i in range(coordinate_count - 1, -1, -1):  # Back substitution.
        remainder = load_vector(vector, (i, 0))
        for k in range(coordinate_count - 1, i, -1):
            remainder -= load_vector(cholesky, (k, i, 0)) * load_vector(vector, (k, 0))
        store_vector(vector, (i, 0), remainder * load_vector(cholesky, (i, i, 0)))


@inline_kernel
def _add_vector(sums: Float64Array, i: int, j: int, addend: SimdVector) -> None:
    """Compute `sums[i, j] += addend`."""
    store_vector(sums, (i, j, 0), load_vector(sums, (i, j, 0)) + addend)


@inline_kernel
def _accumulate_block_sums(
    hessian: Float32Array,
    gradient: Float32Array,
    step: Float32Array,
    packed_parameters: Float32Array,
    group_index: int,
    block_sums: Float64Array,
) -> None:
    """Add one group's terms to `block_sums`.

    With n coordinates, and the gradient g' = g - A `step` at theta':

        block_sums[i, j]     += A_ij theta'_i theta'_j    for j <= i
        block_sums[n, i]     += g'_i theta'_i
        block_sums[n + 1, i] += |theta'_i|
    """
    coordinate_count = len(step)
    for i in range(coordinate_count):
        new_value = load_vector(packed_parameters, (group_index, i, 0))
        new_gradient = load_vector(gradient, (i, 0))
        for j in range(coordinate_count):
            element = load_vector(hessian, (max(i, j), min(i, j), 0))
            new_gradient -= element * load_vector(step, (j, 0))
        for j in range(i + 1):
            other_value = load_vector(packed_parameters, (group_index, j, 0))
            product = to_float64(new_value) * to_float64(other_value)
            _add_vector(block_sums, i, j, to_float64(load_vector(hessian, (i, j, 0))) * product)
        _add_vector(block_sums, coordinate_count, i, to_float64(new_gradient * new_value))
        _add_vector(block_sums, coordinate_count + 1, i, to_float64(absolute(new_value)))


@kernel
def apply_parameters(
    layout: StatisticsLayout,
    parameters: BlockParameters,
    start: int,
    stop: int,
    packed_parameters: Float32Array,
    scale_factors: Float32Array,
    deltas: Float32Array,
) -> None:
    """Set theta to `scale_factors` times theta' for a range of levels, and record the change.

    Args:
        layout: The column indices of `parameters.values`.
        parameters: Theta = (w, v), which is updated in place.
        start: Index of the first level to update, a multiple of `LANE_COUNT`.
        stop: Index after the last level to update.
        packed_parameters: Theta', the output of `sample_parameters`.
        scale_factors: Multiplier of each coordinate, from `Prior.sample_block_scales`.
        deltas: Output for `update_rows_and_sum_statistics`, shaped like `parameters.values`. It
            receives the changes dv of the factors and dw of the weight. The column after dw
            receives the dot product of dv and the old v.
    """
    for first_level_index in range(start, stop, LANE_COUNT):
        group_index = first_level_index // LANE_COUNT
        dot_product = broadcast_scalar(0)
        for i in range(len(scale_factors)):
            column_index = layout.parameter_columns[i]
            old_value = load_column(parameters.values, first_level_index, column_index)
            new_value = load_vector(packed_parameters, (group_index, i, 0)) * scale_factors[i]
            store_column(parameters.values, first_level_index, column_index, new_value)
            store_column(deltas, first_level_index, column_index, new_value - old_value)
            if i > 0:  # Coordinate 0 is the weight.
                dot_product += (new_value - old_value) * old_value
        store_column(deltas, first_level_index, layout.parameter_columns[0] + 1, dot_product)
