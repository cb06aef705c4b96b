"""Fit the field-aware factorization machine (FFM) with AdaGrad.

`bayesctr_model.scoring.ffm` defines the score s, which is a logit. In training, its pairwise term
is multiplied by 2 / (mean number of entries in a row), where an *entry* is one level with its
feature value. For a row with the predicted probability p and the label y, the factors v of each of
its levels are updated with the learning rate eta, the L2 penalty lambda and the accumulator tau:

    g = (p - y) ds/dv + lambda v
    tau += mean(g^2)
    v -= eta g / sqrt(tau)

Efimov (2015) keeps an accumulator tau for every parameter. Here a level has one for all of v and
one for its linear weight w. Sharing tau roughly halves the size of the parameter table, whose
memory traffic dominates the training time.

Threads that wrote to the same levels would contend for cache lines and make the result
nondeterministic. So an epoch is divided into *rounds*, in which each thread trains on up to a
few thousand rows with private copies of the levels that other threads also use.
`thread_local_parameters` merges the copies at the end of each round.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array, Int64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_common.kernels.simd import (
    FLOATS_PER_CACHE_LINE,
    LANE_COUNT,
    allocate_aligned_zeros,
    broadcast_scalar,
    load_vector,
    prefetch,
    prefetch_to_l2,
    store_vector,
    sum_lanes,
)
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_model.scoring.ffm import (
    FACTOR_GROUP_SIZE,
    FfmWorkspace,
    create_ffm_workspace,
    get_entry_value,
    get_factor_width,
    pad_field_count,
    prepare_level_gradient,
    score_ffm_row,
)
from bayesctr_trainer.data.csr_dataset import UNSEEN_LEVEL, CsrDataset
from bayesctr_trainer.estimators.ffm.thread_local_parameters import (
    ThreadLocalLevels,
    copy_shared_levels,
    count_level_visits,
    merge_level_copies,
)

MAX_L2_PENALTY = 1e-3
"""Upper bound on lambda. Only small click logs reach it."""

_MAX_THREAD_COUNT = 8
"""Limit on the training threads, because averaging more copies of a level slows convergence."""
_MIN_UPDATE_COUNT_TO_SPECIALIZE = 3e8
"""Minimum of entry count * `factor_width` for compiling kernels for the table's row layout."""

# A chunk is the rows that one thread trains on in one round.
_MIN_CHUNK_ROW_COUNT = 512
_MAX_CHUNK_ROW_COUNT = 4096
_MIN_ROWS_PER_THREAD = 8 * _MIN_CHUNK_ROW_COUNT
_TARGET_ROUNDS_PER_EPOCH = 32

# Columns of the parameter table, relative to the end of the factors. The linear weight is at 0.
_FACTOR_ACCUMULATOR_OFFSET = 1
_LINEAR_ACCUMULATOR_OFFSET = 2

_MAX_SIGNED_SCORE = 30
"""Upper bound on the logit of a row's observed label, so that its exponential cannot overflow."""
_PREFETCH_DISTANCE = 4
"""Number of rows by which prefetching precedes training."""
_PEAK_TABLE_COPY_COUNT = 3
"""Estimated peak memory divided by the table's size. Initialization and export make copies."""


class AdaGradSettings(NamedTuple):
    """Hyperparameters of the optimizer.

    Attributes:
        factor_learning_rate: Learning rate eta of the factors v.
        l2_penalty: Lambda multiplied by the number of rows, because more rows need less
            regularization. `run_epoch` passes the kernels a copy that holds lambda itself.
        initial_factor_bound: Each factor starts uniformly distributed within this distance of 0.
        linear_learning_rate: Learning rate of the linear weights w.
    """

    factor_learning_rate: float = 0.25
    l2_penalty: float = 15.0
    initial_factor_bound: float = 0.2
    linear_learning_rate: float = 0.015


def estimate_ffm_bytes(level_count: int, field_count: int, rank: int) -> int:
    """Estimate the peak memory that the FFM's parameters need.

    Args:
        level_count: Number of levels.
        field_count: Number of FFM fields.
        rank: Length of each level's factor vector for one field.

    Returns:
        The size in bytes.
    """
    padded_rank = math.ceil(rank / FACTOR_GROUP_SIZE) * FACTOR_GROUP_SIZE
    column_count = pad_field_count(field_count) * padded_rank + LANE_COUNT
    return _PEAK_TABLE_COPY_COUNT * level_count * column_count * np.dtype(np.float32).itemsize


class FfmOptimizer:
    """The parameters and training state of an FFM.

    The same seed and thread count give the same model.

    Args:
        dataset: All rows. A row with an impression count of 0 can be scored but is not trained on.
        ffm_field_by_level: FFM field index of each level of `dataset`.
        rank: Length of each level's factor vector for one field.
        bias: Intercept, which the epochs do not change.
        seed: Seed for the initial factors and the order of the rows.
        thread_pool: Threads to train and score on.

    Attributes:
        settings: Hyperparameters.
        bias: Intercept.
        padded_field_count: Number of FFM fields, rounded up to an even number.
        interaction_scale: Multiplier of the score's pairwise term.
        factor_width: Number of factor columns in `table`.
        table: A row for each level, followed by rows for the threads' copies. A row has the factors
            v, and then one SIMD vector whose first three lanes are the linear weight w, the AdaGrad
            accumulator of v and the accumulator of w.
    """

    settings = AdaGradSettings()

    def __init__(
        self,
        dataset: CsrDataset,
        ffm_field_by_level: Int32Array,
        rank: int,
        bias: float,
        seed: int,
        thread_pool: ThreadPool,
    ) -> None:
        self._dataset, self._training_row_indices = dataset.split_weighted_rows(
            np.flatnonzero(dataset.impression_counts)
        )
        self._rng = np.random.default_rng(seed)
        self._thread_pool = thread_pool
        self._level_count = len(ffm_field_by_level)
        self.bias = bias
        self.padded_field_count = pad_field_count(int(ffm_field_by_level.max()) + 1)
        self.interaction_scale = 2 * len(dataset.clicks) / len(dataset.level_indices)
        # A level's factors for one field are padded to whole groups of FACTOR_GROUP_SIZE.
        factor_group_count = max(1, math.ceil(rank / FACTOR_GROUP_SIZE))
        self.factor_width = factor_group_count * self.padded_field_count * FACTOR_GROUP_SIZE

        row_count = len(self._training_row_indices)
        self._thread_count = min(
            thread_pool.thread_count, _MAX_THREAD_COUNT, max(1, row_count // _MIN_ROWS_PER_THREAD)
        )
        target_chunk_row_count = row_count // (_TARGET_ROUNDS_PER_EPOCH * self._thread_count)
        self._chunk_row_count = int(
            np.clip(target_chunk_row_count, _MIN_CHUNK_ROW_COUNT, _MAX_CHUNK_ROW_COUNT)
        )
        self._local_levels = ThreadLocalLevels.allocate(
            self._thread_count, self._level_count, self._count_max_chunk_entries()
        )

        # The FFM field index of each row of the table, including the rows for the threads' copies.
        self._table_field_indices = np.pad(
            ffm_field_by_level, (0, self._local_levels.copy_row_count)
        )
        self.table = allocate_aligned_zeros(
            len(self._table_field_indices), self.factor_width + LANE_COUNT
        )
        self._initialize_table(rank, factor_group_count)

    def run_epoch(self) -> float:
        """Train on every row that has a positive impression count, in random order.

        A row with a large impression count is visited several times, each with part of the count.

        Returns:
            The mean log-loss in nats per impression, with each row scored just before its update.
        """
        row_order = self._rng.permutation(self._training_row_indices)
        # The kernel takes lambda itself instead of lambda times the number of rows.
        l2_penalty = min(self.settings.l2_penalty / len(row_order), MAX_L2_PENALTY)
        settings = self.settings._replace(l2_penalty=l2_penalty)
        workspaces = [self._create_workspace() for _ in range(self._thread_count)]

        def count_chunk_visits(thread_index: int, start: int, stop: int) -> None:
            row_indices = row_order[start:stop]
            count_level_visits(self._local_levels, thread_index, self._dataset, row_indices)

        def train_chunk(thread_index: int, start: int, stop: int) -> float:
            entry_table_indices = copy_shared_levels(
                self.table, self._table_field_indices, self._local_levels, thread_index
            )
            return _train_on_rows(
                self.table,
                self._table_field_indices,
                self.bias,
                self.interaction_scale,
                settings,
                self._dataset,
                row_order[start:stop],
                entry_table_indices,
                workspaces[thread_index],
            )

        def merge_copies(thread_index: int, *_: int) -> None:
            merge_level_copies(self.table, self._local_levels, thread_index)

        total_loss = 0.0
        round_row_count = self._chunk_row_count * self._thread_count
        for round_start in range(0, len(row_order), round_row_count):
            round_stop = round_start + round_row_count
            chunk_ranges = list(pairwise(range(round_start, round_stop + 1, self._chunk_row_count)))
            self._thread_pool.map_ranges(count_chunk_visits, chunk_ranges)
            total_loss += sum(self._thread_pool.map_ranges(train_chunk, chunk_ranges))
            self._thread_pool.map_ranges(merge_copies, chunk_ranges)
        return total_loss / float(self._dataset.impression_counts[row_order].sum(dtype=np.float64))

    def score_rows(self, row_indices: Int64Array) -> Float32Array:
        """Score rows with the current parameters.

        Args:
            row_indices: Indices of rows of the dataset.

        Returns:
            The logit of each row, with the bias but without the row's negative sampling offset.
        """

        def score_range(_thread_index: int, start: int, stop: int) -> Float32Array:
            return _score_rows(
                self.table,
                self._table_field_indices,
                self.interaction_scale,
                self._dataset,
                row_indices[start:stop],
                self._create_workspace(),
            )

        ranges = self._thread_pool.split_range(len(row_indices), min_length=_MAX_CHUNK_ROW_COUNT)
        scores = np.concatenate(self._thread_pool.map_ranges(score_range, ranges))
        return np.asarray(self.bias + scores, np.float32)

    def export_parameters(self) -> Float32Array:
        """Copy the parameters for serving.

        Returns:
            The levels' rows of `table`, with `interaction_scale` folded into the factors and with
            the AdaGrad accumulators set to 0.
        """
        parameters = self.table[: self._level_count].copy()
        parameters[:, : self.factor_width] *= np.float32(np.sqrt(self.interaction_scale))
        parameters[:, self.factor_width + _FACTOR_ACCUMULATOR_OFFSET :] = 0
        return parameters

    def _count_max_chunk_entries(self) -> int:
        """Return an upper bound on a chunk's entry count: that of the longest training rows."""
        row_lengths = np.diff(self._dataset.row_starts)[self._training_row_indices]
        return int(np.sort(row_lengths)[-self._chunk_row_count :].sum())

    def _initialize_table(self, rank: int, factor_group_count: int) -> None:
        """Set the accumulators to 1, and the factors to random values except for `UNSEEN_LEVEL`."""
        self.table[: self._level_count, self.factor_width + _FACTOR_ACCUMULATOR_OFFSET :] = 1
        # Padding factors beyond the rank start at 0 in every level, so their gradients stay 0.
        is_within_rank = (
            (np.arange(factor_group_count * FACTOR_GROUP_SIZE) < rank)
            .reshape(factor_group_count, FACTOR_GROUP_SIZE)
            .repeat(self.padded_field_count, axis=0)
            .ravel()
        )
        factors = self.table[UNSEEN_LEVEL + 1 : self._level_count, : self.factor_width]
        factors[:] = self._rng.random(factors.shape, np.float32) - np.float32(0.5)
        factors *= 2 * self.settings.initial_factor_bound * is_within_rank.astype(np.float32)

    def _create_workspace(self) -> FfmWorkspace:
        """Allocate one thread's scratch memory.

        For a large dataset, the workspace makes Numba compile kernels for the table's row layout.
        """
        workspace = create_ffm_workspace(self.padded_field_count, self.factor_width)
        if len(self._dataset.level_indices) * self.factor_width < _MIN_UPDATE_COUNT_TO_SPECIALIZE:
            return workspace
        # A tuple's length is part of its Numba type, so the loop bounds become constants.
        return workspace._replace(
            field_axis=(0,) * self.padded_field_count,
            factor_group_axis=(0,) * len(workspace.factor_group_axis),
        )


@kernel
def _train_on_rows(
    table: Float32Array,
    table_field_indices: Int32Array,
    bias: float,
    interaction_scale: float,
    settings: AdaGradSettings,
    dataset: CsrDataset,
    row_indices: Int64Array,
    entry_table_indices: Int32Array,
    workspace: FfmWorkspace,
) -> float:
    """Score each row of `row_indices` and update `table`. Return the summed log-loss.

    `entry_table_indices` has the index into `table` of every entry of those rows, in order.
    """
    next_entry_offset = 0
    loss = 0.0
    for index, row_index in enumerate(row_indices):
        upcoming_row_index = row_indices[min(index + _PREFETCH_DISTANCE, len(row_indices) - 1)]
        prefetch(dataset.row_starts, upcoming_row_index)
        prefetch(dataset.clicks, upcoming_row_index)
        prefetch(dataset.impression_counts, upcoming_row_index)
        prefetch(dataset.offsets, upcoming_row_index)

        start = dataset.row_starts[row_index]
        stop = dataset.row_starts[row_index + 1]
        table_indices = entry_table_indices[next_entry_offset : next_entry_offset + stop - start]
        values = dataset.values[start:stop]
        next_entry_offset += stop - start
        linear_term, pairwise_term = score_ffm_row(
            table, table_field_indices, table_indices, values, workspace
        )
        score = bias + dataset.offsets[row_index] + linear_term + interaction_scale * pairwise_term

        label_sign = 2 * dataset.clicks[row_index] - 1  # 1 for a click, and -1 for a non-click.
        impression_count = dataset.impression_counts[row_index]
        signed_score = min(label_sign * score, _MAX_SIGNED_SCORE)
        label_odds = np.exp(signed_score)  # The predicted odds of the observed label.
        loss += impression_count * (np.log1p(label_odds) - signed_score)
        score_gradient = np.float32(-label_sign * impression_count / (1 + label_odds))

        # While updating this row's levels, prefetch the levels of the row after the next one. Its
        # first entry index is estimated by assuming that the next row is as long as this row.
        upcoming_table_indices = entry_table_indices[next_entry_offset + len(table_indices) :]
        for entry_index in range(len(table_indices)):
            table_index = np.uint32(table_indices[entry_index])
            upcoming_table_index = (
                np.uint32(upcoming_table_indices[entry_index])
                if entry_index < len(upcoming_table_indices)
                else table_index
            )
            _update_level(
                table,
                table_index,
                np.uint32(table_field_indices[table_index]),
                get_entry_value(values, entry_index),
                score_gradient,
                interaction_scale,
                settings,
                workspace,
                upcoming_table_index,
            )
    return loss


@inline_kernel
def _update_level(
    table: Float32Array,
    table_index: np.uint32,
    field_index: np.uint32,
    value: np.float32,
    score_gradient: np.float32,
    interaction_scale: float,
    settings: AdaGradSettings,
    workspace: FfmWorkspace,
    upcoming_table_index: np.uint32,
) -> None:
    """Take one AdaGrad step on `table[table_index]`, and prefetch `table[upcoming_table_index]`.

    `score_gradient` is the derivative of the dataset row's loss with respect to its score.
    `workspace.field_sums` must hold the per-field sums of factors that `score_ffm_row` computed for
    that row.
    """
    # From `sums_offset` on, `field_sums` holds d(pairwise term)/dv divided by `value`.
    sums_offset = prepare_level_gradient(table, table_index, field_index, value, workspace)
    factor_width = get_factor_width(workspace)
    sum_multiplier = score_gradient * value * np.float32(interaction_scale)
    l2_penalty = np.float32(settings.l2_penalty)
    for column_index in range(0, factor_width + LANE_COUNT, FLOATS_PER_CACHE_LINE):
        prefetch_to_l2(table, (upcoming_table_index, column_index))

    # The step size depends on the whole gradient, so the gradient is computed in two passes.
    squared_gradients = broadcast_scalar(0)
    for column_index in range(0, factor_width, LANE_COUNT):
        loss_gradient = sum_multiplier * load_vector(
            workspace.field_sums, sums_offset + column_index
        )
        gradient = loss_gradient + l2_penalty * load_vector(table, (table_index, column_index))
        squared_gradients += gradient * gradient
    factor_accumulator_column = factor_width + _FACTOR_ACCUMULATOR_OFFSET
    table[table_index, factor_accumulator_column] += sum_lanes(squared_gradients) * np.float32(
        1 / factor_width
    )
    step_size = np.float32(settings.factor_learning_rate) / np.sqrt(
        table[table_index, factor_accumulator_column]
    )
    for column_index in range(0, factor_width, LANE_COUNT):
        loss_gradient = sum_multiplier * load_vector(
            workspace.field_sums, sums_offset + column_index
        )
        factors = load_vector(table, (table_index, column_index))
        gradient = loss_gradient + l2_penalty * factors
        store_vector(table, (table_index, column_index), factors - step_size * gradient)

    linear_accumulator_column = factor_width + _LINEAR_ACCUMULATOR_OFFSET
    table[table_index, linear_accumulator_column] += (score_gradient * value) ** 2
    scaled_gradient = np.float32(settings.linear_learning_rate) * score_gradient * value
    table[table_index, factor_width] -= scaled_gradient / np.sqrt(
        table[table_index, linear_accumulator_column]
    )


@kernel
def _score_rows(
    table: Float32Array,
    table_field_indices: Int32Array,
    interaction_scale: float,
    dataset: CsrDataset,
    row_indices: Int64Array,
    workspace: FfmWorkspace,
) -> Float32Array:
    """Return the score of each row of `row_indices`, without the bias or `dataset.offsets`."""
    scores = np.empty(len(row_indices), np.float32)
    for output_index, row_index in enumerate(row_indices):
        entry_slice = slice(dataset.row_starts[row_index], dataset.row_starts[row_index + 1])
        level_indices = dataset.level_indices[entry_slice]
        values = dataset.values[entry_slice]
        linear_term, pairwise_term = score_ffm_row(
            table, table_field_indices, level_indices, values, workspace
        )
        scores[output_index] = linear_term + interaction_scale * pairwise_term
    return scores
