"""Implement the row pass: apply one block's new parameters, and sum the next block's statistics.

The log-likelihood of row i is kappa_i s_i - omega_i s_i^2 / 2 in its score s_i (see `likelihoods`).
The score is linear in any one level's parameters theta = (weight w, factors v), with the derivative
h_i = x_i (1, q_i - v x_i). Here x_i is the level's feature value, and q_i is the sum of x v over
all levels of the row. So the level's conditional distribution depends on the data only through two
sums over its rows:

    A = sum_i omega_i h_i h_i^T              the Hessian of the negative log-likelihood
    g = sum_i h_i (kappa_i - omega_i s_i)    the gradient of the log-likelihood

These are the level's *sufficient statistics*. They are stored in `statistics[level_index]`, as
float32, and `StatisticsLayout` gives the column of each element.

A *block* is a set of levels of which no two occur in the same row, and an *entry* is one occurrence
of a level in a row. A *dense* block has one entry in every row, with x = 1.

The loops use unsigned indices, for which Numba omits the check for negative ones.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array, Int64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel, noinline_kernel
from bayesctr_common.kernels.simd import (
    FLOATS_PER_CACHE_LINE,
    LANE_COUNT,
    assume,
    broadcast_scalar,
    load_vector,
    prefetch,
    replace_lane,
    rotate_lanes,
    round_up_to_lanes,
    store_vector,
    sum_lanes,
)
from bayesctr_trainer.data.index_arrays import IndexArrays, copy_as_uint32

FREQUENT_LEVEL_ROW_COUNT = 1024
"""The row count above which a level is *frequent*.

To limit rounding errors, a frequent level's float32 sums are periodically *flushed*: added to
float64 totals, and reset to 0.
"""

_MIN_FLUSH_ENTRIES_PER_LEVEL = 64
"""Minimum number of entries between two flushes, per frequent level. It amortizes a flush."""
_TILE_SIZE = 256
"""Number of entries in a *tile*, whose rows stay in the CPU cache from the update to the sum."""
_PREFETCH_DISTANCE = 24
"""Number of entries by which the prefetch of a level's data precedes its use."""
_PREFETCHED_STATISTICS_SIZE = 4 * FLOATS_PER_CACHE_LINE
"""Number of floats of a level's statistics to prefetch: all, for ranks from 1 to `LANE_COUNT`."""
_MAX_CACHED_LEVEL_COUNT = 1024
"""Largest level count of a block whose statistics are assumed to be cached, and not prefetched."""
_SELF_ROTATION_COUNT = LANE_COUNT // 2 + 1
"""Number of lane rotations that pair each lane of a vector with every lane of the same vector."""


class StatisticsLayout(NamedTuple):
    """The columns of a level's parameters and sufficient statistics, for one rank.

    Here a *row* is one level's row of the parameter or statistics array, not a training row.

    A row of parameters has the factors, padded to whole SIMD vectors, and then one more vector,
    whose first lane is the weight.

    A row of statistics starts with a vector that has the weight's elements of A and g in its first
    two lanes. Then, for each vector u of factors, it has:

    - one vector of the elements of A between the weight and u;
    - one vector of the elements of g for u;
    - for u itself and each later vector u', the elements of A between u and each lane rotation of
      u'. A is symmetric, so `_SELF_ROTATION_COUNT` rotations suffice when u' is u.

    Attributes:
        factor_vectors: One item for each SIMD vector of factors. Only the length is used, which
            Numba treats as a compile-time constant.
        parameter_columns: Column of the weight and of each factor in a row of parameters, shape
            (1 + rank,).
        hessian_columns: Column of each element of A, shape (1 + rank, 1 + rank).
        gradient_columns: Column of each element of g, shape (1 + rank,).
        statistics_size: Number of floats in a row of statistics.
    """

    factor_vectors: tuple[int, ...]
    parameter_columns: Int64Array
    hessian_columns: Int64Array
    gradient_columns: Int64Array
    statistics_size: int

    @classmethod
    def from_rank(cls, rank: int) -> StatisticsLayout:
        """Compute the columns that `_accumulate_entry` writes.

        Args:
            rank: Number of factors per level.

        Returns:
            The layout. In each of its arrays, index 0 is the weight, and the factors follow.
        """
        padded_rank = round_up_to_lanes(rank)
        hessian_columns = np.zeros((1 + padded_rank, 1 + padded_rank), np.int64)
        gradient_columns = np.zeros(1 + padded_rank, np.int64)
        gradient_columns[0] = 1  # The weight's element of A is in column 0, and that of g in 1.
        lane_indices = np.arange(LANE_COUNT)
        column_index = LANE_COUNT
        for vector_start in range(1, 1 + padded_rank, LANE_COUNT):
            indices = vector_start + lane_indices  # This vector's factors, as indices into A and g.
            hessian_columns[0, indices] = column_index + lane_indices
            hessian_columns[indices, 0] = column_index + lane_indices
            gradient_columns[indices] = column_index + LANE_COUNT + lane_indices
            column_index += 2 * LANE_COUNT
            for other_start in range(vector_start, 1 + padded_rank, LANE_COUNT):
                rotation_count = _SELF_ROTATION_COUNT if other_start == vector_start else LANE_COUNT
                for rotation in range(rotation_count):
                    other_indices = other_start + (lane_indices + rotation) % LANE_COUNT
                    hessian_columns[indices, other_indices] = column_index + lane_indices
                    hessian_columns[other_indices, indices] = hessian_columns[
                        indices, other_indices
                    ]
                    column_index += LANE_COUNT
        return cls(
            factor_vectors=tuple(range(padded_rank // LANE_COUNT)),
            parameter_columns=np.array([padded_rank, *range(rank)]),
            hessian_columns=hessian_columns[: 1 + rank, : 1 + rank].copy(),
            gradient_columns=gradient_columns[: 1 + rank].copy(),
            statistics_size=column_index,
        )

    @property
    def parameter_row_size(self) -> int:
        """The number of floats in a row of parameters."""
        return LANE_COUNT * (len(self.factor_vectors) + 1)


class RowState(NamedTuple):
    """The sampler's values for each row. The row count is padded to whole SIMD vectors.

    Attributes:
        scores: The score s, including the constant that corrects for negative sampling.
        factor_sums: q = sum_j v_j x_j, shape (rows, padded rank).
        precisions: The coefficient omega of -s^2 / 2 in the row's log-likelihood.
        targets: The coefficient kappa of s in the row's log-likelihood.
    """

    scores: Float32Array
    factor_sums: Float32Array
    precisions: Float32Array
    targets: Float32Array


@kernel
def update_rows_and_sum_statistics(
    factor_vectors: tuple[int, ...],
    row_state: RowState,
    start: int,
    stop: int,
    row_indices: Int64Array | None,
    values: Float32Array | None,
    previous_level_indices: IndexArrays,
    deltas: Float32Array,
    next_level_indices: IndexArrays,
    parameters: Float32Array,
    statistics: Float32Array,
    frequent_level_indices: Int64Array,
    frequent_sums: Float64Array,
) -> None:
    """Update `row_state` for the previous block, and sum `statistics` for the next, in place.

    The update is skipped if `previous_level_indices` is empty, and the sums are skipped if
    `next_level_indices` is empty. Both steps use `row_indices` and `values`, so two blocks can
    share a call only if both are dense.

    Args:
        factor_vectors: `StatisticsLayout.factor_vectors`.
        row_state: Its scores and factor sums are updated.
        start: Index of the first entry to process.
        stop: Index after the last entry to process.
        row_indices: Row index of each entry, or None for dense blocks.
        values: Feature value x of each entry, or None for dense blocks.
        previous_level_indices: Level index of each entry in the block that was just sampled.
        deltas: The previous block's parameter changes, from `conditionals.apply_parameters`.
        next_level_indices: Level index of each entry in the block to sample next.
        parameters: The next block's current parameters, shape (levels, parameter_row_size).
        statistics: Zeroed output for the next block, shape (levels, statistics_size).
        frequent_level_indices: The next block's levels with more than `FREQUENT_LEVEL_ROW_COUNT`
            rows.
        frequent_sums: Zeroed workspace, shape (frequent levels, statistics_size).
    """
    last_flush_index = start
    tile_level_indices = np.zeros(_TILE_SIZE + _PREFETCH_DISTANCE, np.uint32)
    for tile_start in range(start, stop, _TILE_SIZE):
        tile_stop = min(tile_start + _TILE_SIZE, stop)
        # Two loops with short bodies let the CPU overlap more memory accesses than one fused loop.
        if copy_as_uint32(previous_level_indices, tile_start, tile_level_indices):
            _update_tile(
                factor_vectors,
                row_state,
                tile_start,
                tile_stop,
                row_indices,
                values,
                deltas,
                tile_level_indices,
            )
        if copy_as_uint32(next_level_indices, tile_start, tile_level_indices):
            _accumulate_tile(
                factor_vectors,
                row_state,
                tile_start,
                tile_stop,
                row_indices,
                values,
                parameters,
                statistics,
                tile_level_indices,
            )

        is_last_tile = tile_stop == stop
        flush_interval = max(
            FREQUENT_LEVEL_ROW_COUNT, _MIN_FLUSH_ENTRIES_PER_LEVEL * len(frequent_sums)
        )
        if is_last_tile or tile_stop - last_flush_index >= flush_interval:
            last_flush_index = tile_stop
            # Move the float32 sums to float64. After the last tile, write the totals back.
            for sum_index, level_index in enumerate(frequent_level_indices):
                for column_index in range(frequent_sums.shape[1]):
                    frequent_sums[sum_index, column_index] += statistics[level_index, column_index]
                    statistics[level_index, column_index] = (
                        frequent_sums[sum_index, column_index] if is_last_tile else 0
                    )


@inline_kernel
def _get_row_index_and_value(
    row_indices: Int64Array | None, values: Float32Array | None, entry_index: np.uint64
) -> tuple[np.uint64, np.float32]:
    row_index = entry_index if row_indices is None else np.uint64(row_indices[entry_index])
    return row_index, np.float32(1) if values is None else values[entry_index]


@noinline_kernel
def _update_tile(
    factor_vectors: tuple[int, ...],
    row_state: RowState,
    tile_start: int,
    tile_stop: int,
    row_indices: Int64Array | None,
    values: Float32Array | None,
    deltas: Float32Array,
    tile_level_indices: np.ndarray,
) -> None:
    """Call `_update_row` for each entry of a tile."""
    padded_rank = LANE_COUNT * len(factor_vectors)
    # These assumptions let the compiler use constant strides.
    assume(row_state.factor_sums.shape[1] == padded_rank)
    assume(deltas.shape[1] == padded_rank + LANE_COUNT)
    for index_in_tile in range(np.uint64(tile_stop - tile_start)):
        prefetch(deltas, (tile_level_indices[index_in_tile + np.uint64(_PREFETCH_DISTANCE)], 0))
        row_index, value = _get_row_index_and_value(
            row_indices, values, np.uint64(tile_start) + index_in_tile
        )
        _update_row(
            factor_vectors, row_state, row_index, value, deltas, tile_level_indices[index_in_tile]
        )


@noinline_kernel
def _accumulate_tile(
    factor_vectors: tuple[int, ...],
    row_state: RowState,
    tile_start: int,
    tile_stop: int,
    row_indices: Int64Array | None,
    values: Float32Array | None,
    parameters: Float32Array,
    statistics: Float32Array,
    tile_level_indices: np.ndarray,
) -> None:
    """Call `_accumulate_entry` for each entry of a tile.

    This loop is compute-bound and `_update_tile` is memory-bound, so the rows of the next tile
    are prefetched here, one cache line of scores at a time.
    """
    vector_count = len(factor_vectors)
    # These assumptions let the compiler use constant strides. See `StatisticsLayout`.
    vector_pair_count = vector_count * (vector_count - 1) // 2
    statistics_vector_count = (
        1 + (2 + _SELF_ROTATION_COUNT) * vector_count + LANE_COUNT * vector_pair_count
    )
    assume(row_state.factor_sums.shape[1] == LANE_COUNT * vector_count)
    assume(parameters.shape[1] == LANE_COUNT * (vector_count + 1))
    assume(statistics.shape[1] == LANE_COUNT * statistics_vector_count)
    for cache_line_start in range(tile_start, tile_stop, FLOATS_PER_CACHE_LINE):
        prefetch_row_index = cache_line_start + _TILE_SIZE
        prefetch_stop = prefetch_row_index + FLOATS_PER_CACHE_LINE
        if row_indices is None and prefetch_stop <= len(row_state.scores):
            prefetch(row_state.scores, prefetch_row_index)
            prefetch(row_state.precisions, prefetch_row_index)
            prefetch(row_state.targets, prefetch_row_index)
            # A cache line holds the factor sums of two rows, for ranks up to LANE_COUNT. At rank 0,
            # `vector_count` is 0, and there are no factor sums.
            for row_offset in range(0, FLOATS_PER_CACHE_LINE if vector_count else 0, 2):
                prefetch(row_state.factor_sums, (prefetch_row_index + row_offset, 0))
        cache_line_stop = min(cache_line_start + FLOATS_PER_CACHE_LINE, tile_stop)
        for index_in_tile in range(
            np.uint64(cache_line_start - tile_start), np.uint64(cache_line_stop - tile_start)
        ):
            if len(statistics) > _MAX_CACHED_LEVEL_COUNT:
                prefetch_level_index = tile_level_indices[
                    index_in_tile + np.uint64(_PREFETCH_DISTANCE)
                ]
                prefetch(parameters, (prefetch_level_index, 0))
                prefetch_size = _PREFETCHED_STATISTICS_SIZE if vector_count else 1
                for column_index in range(0, prefetch_size, FLOATS_PER_CACHE_LINE):
                    prefetch(statistics, (prefetch_level_index, column_index))
            row_index, value = _get_row_index_and_value(
                row_indices, values, np.uint64(tile_start) + index_in_tile
            )
            _accumulate_entry(
                factor_vectors,
                row_state,
                row_index,
                value,
                parameters,
                statistics,
                tile_level_indices[index_in_tile],
            )


@inline_kernel
def _update_row(
    factor_vectors: tuple[int, ...],
    row_state: RowState,
    row_index: np.uint64,
    value: np.float32,
    deltas: Float32Array,
    level_index: np.uint32,
) -> None:
    """Update one row after a level's parameters (w, v) have changed by (dw, dv).

        s += x (dw - x <dv, v> + <dv, q>)
        q += x dv

    Here x is `value`, <a, b> is the dot product, and `deltas[level_index]` holds dv, dw and
    <dv, v>.
    """
    padded_rank = LANE_COUNT * len(factor_vectors)
    products = broadcast_scalar(0)
    for column_index in range(0, padded_rank, LANE_COUNT):
        factor_deltas = load_vector(deltas, (level_index, column_index))
        factor_sums = load_vector(row_state.factor_sums, (row_index, column_index))
        products = (
            factor_deltas * factor_sums
            if column_index == 0
            else products + factor_deltas * factor_sums
        )
        store_vector(
            row_state.factor_sums, (row_index, column_index), factor_sums + value * factor_deltas
        )
    # dw - x <dv, v>
    row_independent_term = (
        deltas[level_index, padded_rank] - value * deltas[level_index, padded_rank + 1]
    )
    row_state.scores[row_index] += value * (row_independent_term + sum_lanes(products))


@inline_kernel
def _accumulate_entry(
    factor_vectors: tuple[int, ...],
    row_state: RowState,
    row_index: np.uint64,
    value: np.float32,
    parameters: Float32Array,
    statistics: Float32Array,
    level_index: np.uint32,
) -> None:
    """Add one row's terms to a level's A and g, in the order of `StatisticsLayout`.

    Let x be `value`, and let d = q - x v be the sum of the other levels' factors, which the code
    calls `derivative`. Then:

        A += omega x^2 (1, d) (1, d)^T
        g += (kappa - omega s) x (1, d)
    """
    padded_rank = LANE_COUNT * len(factor_vectors)
    weight_hessian = row_state.precisions[row_index] * value * value
    weight_gradient = (
        row_state.targets[row_index] - row_state.precisions[row_index] * row_state.scores[row_index]
    ) * value
    # The weight's element of A goes in lane 0, and its element of g in lane 1.
    weight_terms = replace_lane(broadcast_scalar(weight_hessian), 1, weight_gradient)
    store_vector(
        statistics, (level_index, 0), load_vector(statistics, (level_index, 0)) + weight_terms
    )
    column_index = LANE_COUNT
    for vector_start in range(0, padded_rank, LANE_COUNT):
        factor_sums = load_vector(row_state.factor_sums, (row_index, vector_start))
        derivative = factor_sums - value * load_vector(parameters, (level_index, vector_start))
        weighted_derivative = derivative * weight_hessian
        index = (level_index, column_index)
        store_vector(statistics, index, load_vector(statistics, index) + weighted_derivative)
        index = (level_index, column_index + LANE_COUNT)
        store_vector(
            statistics, index, load_vector(statistics, index) + derivative * weight_gradient
        )
        column_index += 2 * LANE_COUNT
        for _ in range(_SELF_ROTATION_COUNT):
            index = (level_index, column_index)
            total = load_vector(statistics, index) + weighted_derivative * derivative
            store_vector(statistics, index, total)
            derivative = rotate_lanes(derivative)
            column_index += LANE_COUNT
        for other_start in range(vector_start + LANE_COUNT, padded_rank, LANE_COUNT):
            factor_sums = load_vector(row_state.factor_sums, (row_index, other_start))
            derivative = factor_sums - value * load_vector(parameters, (level_index, other_start))
            for _ in range(LANE_COUNT):
                index = (level_index, column_index)
                total = load_vector(statistics, index) + weighted_derivative * derivative
                store_vector(statistics, index, total)
                derivative = rotate_lanes(derivative)
                column_index += LANE_COUNT
