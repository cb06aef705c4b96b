"""Implement the blocked Gibbs sampler: the state of one Markov chain, and its sweep.

A *block* is a set of levels of which no two occur in the same row, so they are sampled in parallel.
A *dense* block has one level in every row, with the feature value 1. In distributed training, each
level is sampled by one process, which *owns* it, and the *root* process collects the draws.

The docstrings use these symbols, from the glossary in `bayesctr_model/__init__.py`:

    w0            The bias.
    theta         A level's parameters: its weight, followed by its factors.
    s, q          A row's score (by default a logit), and the sum of its levels' factors, each
                  multiplied by its feature value.
    omega, kappa  The coefficients of a row's log-likelihood, kappa s - omega s^2 / 2.
    A, g          A level's sufficient statistics: the negated Hessian and the gradient of the
                  log-likelihood in theta.
"""

from dataclasses import dataclass

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array, Int64Array
from bayesctr_common.errors import BayesctrError
from bayesctr_common.kernels.simd import LANE_COUNT, allocate_aligned_zeros, round_up_to_lanes
from bayesctr_common.kernels.simd_random import generate_random_key
from bayesctr_common.parallel.thread_pool import MIN_ROWS_PER_THREAD, ThreadPool
from bayesctr_featurestore.fitting.column_builder import count_levels
from bayesctr_trainer.data.blocks import Block
from bayesctr_trainer.data.index_arrays import EMPTY_INDEX_ARRAYS, to_index_arrays
from bayesctr_trainer.data.level_metadata import gather_level_values
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.gibbs.conditionals import (
    NORMAL_PRIOR,
    RIDGE_PRIOR,
    BlockParameters,
    apply_parameters,
    sample_parameters,
)
from bayesctr_trainer.gibbs.likelihoods import LikelihoodSums, LikelihoodType, LogisticLikelihood
from bayesctr_trainer.gibbs.priors import (
    INITIAL_SCALE,
    BlockLaplacePrior,
    BlockSums,
    ParameterMoments,
    Prior,
)
from bayesctr_trainer.gibbs.snapshots import Hyperparameters, Snapshot
from bayesctr_trainer.gibbs.sufficient_statistics import (
    FREQUENT_LEVEL_ROW_COUNT,
    RowState,
    StatisticsLayout,
    update_rows_and_sum_statistics,
)

REBUILD_INTERVAL_SWEEPS = 10
"""Number of sweeps after which the rows' scores and factor sums are recomputed from theta.

Recomputing removes accumulated rounding errors. Checkpoints are made only after a multiple of
`REBUILD_INTERVAL_SWEEPS` sweeps, so they need not store the scores and factor sums.
"""

_MIN_LEVELS_PER_THREAD = 1024
_MIN_THREAD_ROWS_PER_LEVEL = 4
"""Rows per level that a thread needs to amortize its private copy of a block's statistics."""
_BYTES_PER_FLOAT = 4


@dataclass(kw_only=True)
class BlockState:
    """One block's data and its parameters in one chain.

    Attributes:
        block: The block's levels and their occurrences in the rows. All chains share it.
        parameters: The current theta of the block's levels that occur on this process.
        frequent_level_indices: The levels that have more than `FREQUENT_LEVEL_ROW_COUNT` rows on
            this process. Their float32 sums of A and g are periodically added to float64 totals.
        row_ranges: For each thread, the (start, stop) of the rows over which it sums A and g.
    """

    block: Block
    parameters: BlockParameters
    frequent_level_indices: Int64Array
    row_ranges: list[tuple[int, int]]


class Chain:
    """A Markov chain whose stationary distribution is the model's posterior.

    Each process holds the state of its own rows and of their levels, and all processes must call
    the same methods in the same order. They all sample the same hyperparameters, because they
    have the same sums and the same seed.

    With a prior of the kind `RIDGE_PRIOR`, the chain converges to a point estimate instead.

    Args:
        training_set: The rows of this process.
        rank: Number of factors per level.
        seed: Together with the sweep number, it determines each sweep's random numbers.
        thread_pool: Threads among which the rows and the levels are divided.
        prior: The prior, which the chain updates in place. The default is `BlockLaplacePrior`.
        likelihood: The class of the likelihood.

    Attributes:
        communicator: Connection to the other processes.
        layout: The column indices of the parameter and statistics arrays.
        prior: The prior, with the current hyperparameters.
        likelihood: The likelihood instance, which samples omega.
        bias: The current w0.
        block_states: Each block with its current theta, which is initially 0.
        row_state: The current s, q, omega and kappa of each row.
        sweep_count: Number of completed sweeps.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        rank: int,
        seed: tuple[int, ...],
        thread_pool: ThreadPool,
        prior: Prior | None = None,
        likelihood: LikelihoodType = LogisticLikelihood,
    ) -> None:
        self._rank = rank
        self._seed = seed
        self._thread_pool = thread_pool
        self._offsets = training_set.offsets
        self._row_count = len(training_set.clicks)
        self._row_ranges = thread_pool.split_range(self._row_count, MIN_ROWS_PER_THREAD)
        self._total_impression_count, _ = training_set.compute_totals()

        self.communicator = training_set.communicator
        self.layout = StatisticsLayout.from_rank(rank)
        self.prior = prior or BlockLaplacePrior(
            len(training_set.blocks), np.full(1 + rank, INITIAL_SCALE)
        )
        self.block_states = [self._create_block_state(block) for block in training_set.blocks]
        padded_row_count = round_up_to_lanes(self._row_count)
        self.row_state = RowState(
            scores=allocate_aligned_zeros(padded_row_count),
            factor_sums=allocate_aligned_zeros(padded_row_count, round_up_to_lanes(rank)),
            precisions=allocate_aligned_zeros(padded_row_count),
            targets=allocate_aligned_zeros(padded_row_count),
        )
        self.likelihood = likelihood(training_set, self.row_state, thread_pool)
        self.bias = self.likelihood.initial_bias
        self.sweep_count = 0

        # Blocks are sampled one at a time, so they share buffers that fit the largest of them.
        # In `_statistics`, each thread has its own array row for each level.
        max_level_count = max(len(state.parameters.values) for state in self.block_states)
        max_statistics_row_count = max(
            len(state.parameters.values) * len(state.row_ranges) for state in self.block_states
        )
        self._statistics = allocate_aligned_zeros(
            max_statistics_row_count, self.layout.statistics_size
        )
        self._packed_parameters = allocate_aligned_zeros(
            max_level_count // LANE_COUNT, rank + 1, LANE_COUNT
        )
        self._deltas = allocate_aligned_zeros(max_level_count, self.layout.parameter_row_size)

    def run_sweep(self) -> float:
        """Sample every variable once from its conditional distribution.

        Returns:
            The mean loss per impression at the start of the sweep.

        Raises:
            BayesctrError: If the loss is not finite.
        """
        if self.sweep_count % REBUILD_INTERVAL_SWEEPS == 0:
            self._rebuild_row_state()
        rng = np.random.default_rng([*self._seed, self.sweep_count])

        likelihood_sums = self.likelihood.sample_precisions(rng)
        self._check_loss(likelihood_sums.loss)
        self._sample_bias(rng, likelihood_sums)

        # For each block: sum A and g, sample theta, and sample the prior scales, which can also
        # rescale theta. The next row pass applies the new theta to s and q.
        previous_state = None
        for block_index, block_state in enumerate(self.block_states):
            statistics = self.run_row_pass(previous_state, block_state)
            block_sums = self._sample_level_parameters(rng, block_index, statistics)
            scale_factors = self.prior.sample_block_scales(rng, block_index, block_sums)
            self._apply_level_parameters(block_state, scale_factors)
            previous_state = block_state
        self.run_row_pass(previous_state, None)

        self.prior.sample_shared_hyperparameters(rng, self._compute_parameter_moments)
        self.sweep_count += 1
        return float(likelihood_sums.loss / self._total_impression_count)

    def _rebuild_row_state(self) -> None:
        """Recompute s and q, by applying every theta as a change from 0."""
        np.add(self._offsets, np.float32(self.bias), out=self.row_state.scores[: self._row_count])
        self.row_state.factor_sums.fill(0)
        for block_state in self.block_states:
            values = block_state.parameters.values
            self._deltas[: len(values)] = values
            self.run_row_pass(block_state, None)

    def _check_loss(self, loss: float) -> None:
        if not np.isfinite(loss):
            raise BayesctrError(
                f"The training loss is not finite in sweep {self.sweep_count}, so no model was "
                "created. Check the data for extreme feature values, or lower --rank."
            )

    def _sample_bias(self, rng: np.random.Generator, sums: LikelihoodSums) -> None:
        """Sample the bias w0, whose prior is Normal(0, 1 / lambda), and update the scores.

            variance = 1 / (sum_i omega_i + lambda)
            w0' - w0 ~ Normal(variance * (sum_i (kappa_i - omega_i s_i) - lambda w0), variance)

        Here w0' is the new bias. Under a ridge prior, w0' is the mean instead of a random sample.
        """
        prior_precision = self.prior.bias_standard_deviation**-2
        variance = 1 / (sums.bias_hessian + prior_precision)
        step_mean = variance * (sums.bias_gradient - prior_precision * self.bias)
        standard_deviation = 0 if self.prior.kind == RIDGE_PRIOR else np.sqrt(variance)
        step = rng.normal(step_mean, standard_deviation)
        self.bias += step
        self.row_state.scores[: self._row_count] += step

    def run_row_pass(
        self, previous_state: BlockState | None, next_state: BlockState | None
    ) -> Float32Array:
        """Update s and q for one block's new theta, and sum A and g for the next block.

        Memory bandwidth limits the speed of a sweep, so two dense blocks share one pass over the
        rows. `sufficient_statistics` has the formulas. At least one argument must not be None.

        Args:
            previous_state: The block whose parameters have just changed, or None.
            next_state: The block to sample next, or None.

        Returns:
            A and g of the next block's levels, shape (padded levels, `layout.statistics_size`).
            The sums cover all processes only for the levels that this process owns. The next call
            overwrites the array. It is empty if `next_state` is None.
        """
        if next_state is None:
            assert previous_state is not None
            return self._run_row_kernel(previous_state.block, previous_state, None)

        block = next_state.block
        if previous_state and not (previous_state.block.is_dense and block.is_dense):
            self._run_row_kernel(previous_state.block, previous_state, None)
            previous_state = None
        statistics = self._run_row_kernel(block, previous_state, next_state)
        block.ownership.reduce_statistics(statistics[: len(block.level_ids)])
        return statistics

    def _run_row_kernel(
        self, block: Block, previous_state: BlockState | None, next_state: BlockState | None
    ) -> Float32Array:
        """Run `update_rows_and_sum_statistics` in the thread pool, over the rows of `block`.

        Return A and g of the levels of `next_state`, summed over the rows of this process only.
        """
        # With empty level indices, the kernel skips the update (previous) or the sums (next).
        previous_level_indices = next_level_indices = EMPTY_INDEX_ARRAYS
        deltas = parameters = self._deltas[:0]
        frequent_level_indices = np.empty(0, np.int64)
        row_ranges = self._row_ranges
        if previous_state:
            previous_level_indices = to_index_arrays(previous_state.block.level_indices)
            deltas = self._deltas[: len(previous_state.block.level_ids)]
        if next_state:
            next_level_indices = to_index_arrays(next_state.block.level_indices)
            parameters = next_state.parameters.values
            frequent_level_indices = next_state.frequent_level_indices
            row_ranges = next_state.row_ranges

        def process_range(thread_index: int, start: int, stop: int) -> Float32Array:
            if block.row_indices is not None:
                # Convert the range of rows to a range of indices into `block.row_indices`.
                start, stop = np.searchsorted(block.row_indices, [start, stop])
            buffer_start = thread_index * len(parameters)
            statistics: Float32Array = self._statistics[
                buffer_start : buffer_start + len(parameters)
            ]
            statistics.fill(0)
            frequent_sums = np.zeros((len(frequent_level_indices), self.layout.statistics_size))
            update_rows_and_sum_statistics(
                self.layout.factor_vectors,
                self.row_state,
                start,
                stop,
                block.row_indices,
                block.values,
                previous_level_indices,
                deltas,
                next_level_indices,
                parameters,
                statistics,
                frequent_level_indices,
                frequent_sums,
            )
            return statistics

        thread_statistics = self._thread_pool.map_ranges(process_range, row_ranges)
        return self._thread_pool.sum_into_first(thread_statistics)

    def _sample_level_parameters(
        self, rng: np.random.Generator, block_index: int, statistics: Float32Array
    ) -> BlockSums:
        """Sample theta of the levels that this process owns, into `_packed_parameters`.

        Return the sums, over the levels of all processes, that the update of the prior needs.
        """
        block_state = self.block_states[block_index]
        random_key = generate_random_key(rng)
        prior_means = self.prior.means.astype(np.float32)
        prior_scales = self.prior.scales[block_index].astype(np.float32)
        prior_kind = self.prior.kind
        if prior_kind == RIDGE_PRIOR and self.sweep_count == 0:
            # All-zero factors are a saddle point, so a point estimate starts with a random sweep.
            prior_kind = NORMAL_PRIOR

        def sample_range(_thread_index: int, start: int, stop: int) -> Float64Array:
            return sample_parameters(
                random_key,
                self.layout,
                block_state.parameters,
                start,
                stop,
                statistics,
                prior_kind,
                prior_means,
                prior_scales,
                self._packed_parameters,
            )

        level_ranges = self._thread_pool.split_range(
            block_state.parameters.owned_count, _MIN_LEVELS_PER_THREAD
        )
        thread_sums = self._thread_pool.map_ranges(sample_range, level_ranges)
        local_sums = np.sum(thread_sums, axis=(0, -1))  # Over the threads and the SIMD lanes.
        (sums,) = self.communicator.all_reduce_sum(local_sums)
        return BlockSums.from_array(block_state.block.total_level_count, sums)

    def _apply_level_parameters(self, block_state: BlockState, scale_factors: Float64Array) -> None:
        """Set theta to `scale_factors` times its sampled value. Store the change in `_deltas`."""
        block = block_state.block
        float32_scale_factors = scale_factors.astype(np.float32)
        block.ownership.broadcast_parameters(self._packed_parameters)

        def apply_range(_thread_index: int, start: int, stop: int) -> None:
            apply_parameters(
                self.layout,
                block_state.parameters,
                start,
                stop,
                self._packed_parameters,
                float32_scale_factors,
                self._deltas,
            )

        level_ranges = self._thread_pool.split_range(len(block.level_ids), _MIN_LEVELS_PER_THREAD)
        self._thread_pool.map_ranges(apply_range, level_ranges)

    def _compute_parameter_moments(self) -> ParameterMoments:
        """Sum theta, |theta| and theta^2 over the levels of all processes."""
        owned_parameters = np.concatenate(
            [
                self.get_parameters(state)[: state.parameters.owned_count]
                for state in self.block_states
            ],
            dtype=np.float64,
        )
        sums, absolute_sums, squared_sums = self.communicator.all_reduce_sum(
            owned_parameters.sum(axis=0),
            np.abs(owned_parameters).sum(axis=0),
            (owned_parameters**2).sum(axis=0),
        )
        level_count = sum(state.block.total_level_count for state in self.block_states)
        return ParameterMoments(level_count, sums, absolute_sums, squared_sums)

    def get_parameters(self, block_state: BlockState) -> Float32Array:
        """Copy the current theta of a block's levels that occur on this process.

        Args:
            block_state: An item of `block_states`.

        Returns:
            The weight and then the factors of each level, shape (levels, 1 + rank).
        """
        level_count = len(block_state.block.level_ids)
        return block_state.parameters.values[:level_count, self.layout.parameter_columns]

    def create_snapshot(self, level_count: int) -> Snapshot:
        """Copy the state of the chain, and gather theta on the root process.

        Args:
            level_count: Number of levels in the model on the root process, and 0 on the others.

        Returns:
            The snapshot. Its `parameters` array is empty, except on the root process.
        """
        parameters = np.zeros((level_count, 1 + self._rank), np.float32)
        for state in self.block_states:
            level_ids = gather_level_values(state.block, state.block.level_ids)
            parameters[level_ids] = gather_level_values(state.block, self.get_parameters(state))
        hyperparameters = Hyperparameters(
            bias=float(self.bias),
            means=self.prior.means.tolist(),
            variances=self.prior.variances.tolist(),
            scales=self.prior.scales.tolist(),
            multipliers=self.prior.multipliers.tolist(),
        )
        return Snapshot(hyperparameters, parameters)

    def restore_snapshot(self, snapshot: Snapshot, sweep_count: int) -> None:
        """Restore the chain from a snapshot, and distribute theta from the root process.

        Args:
            snapshot: The state to restore. `snapshot.hyperparameters` is read on every process,
                and `snapshot.parameters` only on the root process.
            sweep_count: Number of sweeps before the snapshot. It must be a multiple of
                `REBUILD_INTERVAL_SWEEPS`, so that the next sweep recomputes the row state.
        """
        hyperparameters = snapshot.hyperparameters
        self.sweep_count = sweep_count
        self.bias = hyperparameters.bias
        self.prior.means = np.array(hyperparameters.means)
        self.prior.scales = np.array(hyperparameters.scales)
        self.prior.multipliers = np.array(hyperparameters.multipliers)
        for state in self.block_states:
            # Each process sends its level ids to the root, which responds with their theta.
            ids_by_process = self.communicator.gather(state.block.level_ids)
            outgoing = [snapshot.parameters[level_ids] for level_ids in ids_by_process]
            parameters = np.concatenate(self.communicator.all_to_all(outgoing))
            state.parameters.values[: len(parameters), self.layout.parameter_columns] = parameters

    def _create_block_state(self, block: Block) -> BlockState:
        level_count = len(block.level_ids)
        padded_level_count = round_up_to_lanes(level_count)
        row_counts = count_levels(block.level_indices, level_count)
        return BlockState(
            block=block,
            parameters=BlockParameters(
                owned_count=block.ownership.owned_count,
                level_ids=np.pad(block.level_ids, (0, padded_level_count - level_count)).view(
                    np.uint64
                ),
                values=allocate_aligned_zeros(padded_level_count, self.layout.parameter_row_size),
            ),
            frequent_level_indices=np.flatnonzero(row_counts > FREQUENT_LEVEL_ROW_COUNT),
            row_ranges=self._thread_pool.split_range(
                self._row_count, _get_min_rows_per_thread(block)
            ),
        )


def estimate_chain_bytes(training_set: TrainingSet, rank: int, thread_count: int) -> int:
    """Estimate the memory that one chain needs in addition to its training set.

    Args:
        training_set: The rows of this process.
        rank: Number of factors per level.
        thread_count: Size of the chain's thread pool.

    Returns:
        The size in bytes.
    """
    layout = StatisticsLayout.from_rank(rank)
    row_count = len(training_set.clicks)
    level_counts = [len(block.level_ids) for block in training_set.blocks]
    thread_counts = [
        min(thread_count, max(1, row_count // _get_min_rows_per_thread(block)))
        for block in training_set.blocks
    ]
    # A row has one float each for s, omega and kappa, two for its 64-bit key, and then q.
    row_float_count = row_count * (5 + round_up_to_lanes(rank))
    # A level has 2 floats for a 64-bit id, its parameters, and their copies in two snapshots.
    level_float_count = sum(level_counts) * (2 + layout.parameter_row_size + 2 * (1 + rank))
    # `_packed_parameters` and `_deltas` each hold the parameters of the largest block.
    workspace_float_count = max(level_counts) * 2 * layout.parameter_row_size
    statistics_float_count = np.multiply(level_counts, thread_counts).max() * layout.statistics_size
    float_count = (
        row_float_count + level_float_count + workspace_float_count + statistics_float_count
    )
    return _BYTES_PER_FLOAT * int(float_count)


def _get_min_rows_per_thread(block: Block) -> int:
    """Return the minimum row count for each thread that sums the statistics of `block`."""
    return max(MIN_ROWS_PER_THREAD, _MIN_THREAD_ROWS_PER_LEVEL * len(block.level_ids))
