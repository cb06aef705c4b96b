"""Express each likelihood as exp(kappa_i s_i - omega_i s_i^2 / 2) in the score s_i of row i.

In the code, omega is `precisions` and kappa is `targets`.

Pan et al. (*Sparse Factorization Machines for Click-through Rate Prediction*) fit clicks with a
Gaussian likelihood, which has this form. But its score is the click probability itself, and is not
restricted to [0, 1], so it is unusable at a click rate of 0.1%.

The logistic likelihood has exactly the same form given an auxiliary variable
omega_i ~ PolyaGamma(n_i, s_i), for a row of n_i impressions (Polson, Scott and Windle, 2013).
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array, UInt64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    is_any_lane_true,
    load_vector,
    select,
    store_vector,
    sum_lanes,
    to_float64,
)
from bayesctr_common.kernels.simd_math import absolute, exp, log
from bayesctr_common.kernels.simd_random import (
    MAX_REJECTION_ATTEMPTS,
    derive_key,
    generate_random_key,
    sample_polya_gamma_sum,
    try_sample_polya_gamma,
)
from bayesctr_common.parallel.thread_pool import MIN_ROWS_PER_THREAD, ThreadPool
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.gibbs.sufficient_statistics import RowState

_TILE_SIZE = 1024
"""Number of rows in a *tile*: a range of rows whose omega is rejection-sampled together."""
_LANE_INDICES = np.arange(LANE_COUNT, dtype=np.uint64)
_MIN_LABEL_VARIANCE = 1e-9
"""Prevents a division by zero at a click rate of 0 or 1."""


class LikelihoodSums(NamedTuple):
    """Sums over the rows of all processes, with the newly sampled omega.

    Attributes:
        bias_hessian: sum_i omega_i.
        bias_gradient: sum_i (kappa_i - omega_i s_i).
        loss: The total log-loss or squared error.
    """

    bias_hessian: float
    bias_gradient: float
    loss: float


class LogisticLikelihood:
    """The likelihood click_i ~ Bernoulli(sigmoid(s_i)), with kappa_i = n_i (click_i - 1/2).

    Here n_i is the number of impressions that row i represents.

    Args:
        training_set: The rows of this process.
        row_state: The chain's state. This class writes its targets and precisions.
        thread_pool: Threads that sample the precisions.

    Attributes:
        initial_bias: The bias with which a chain starts: the log-odds of a click.
    """

    def __init__(
        self, training_set: TrainingSet, row_state: RowState, thread_pool: ThreadPool
    ) -> None:
        row_count = len(training_set.clicks)
        self._communicator = training_set.communicator
        self._row_state = row_state
        self._thread_pool = thread_pool
        self._row_ranges = thread_pool.split_range(row_count, MIN_ROWS_PER_THREAD)
        self._row_keys = np.pad(training_set.row_keys, (0, len(row_state.scores) - row_count))
        row_state.targets[:row_count] = (
            training_set.clicks - np.float32(0.5)
        ) * training_set.impression_counts
        self.initial_bias = training_set.compute_log_odds()

    def sample_precisions(self, rng: np.random.Generator) -> LikelihoodSums:
        """Sample omega_i ~ PolyaGamma(n_i, s_i) for every row, in place.

        Args:
            rng: The sweep's random number generator.

        Returns:
            The sums for the bias update, with the log-loss as the loss.
        """
        random_key = generate_random_key(rng)

        def sample_range(_thread_index: int, start: int, stop: int) -> Float64Array:
            return np.array(
                _sample_polya_gamma_range(random_key, self._row_state, self._row_keys, start, stop)
            )

        thread_sums = self._thread_pool.map_ranges(sample_range, self._row_ranges)
        local_sums = self._thread_pool.sum_into_first(thread_sums)
        return LikelihoodSums(*self._communicator.all_reduce_sum(*local_sums))


class GaussianLikelihood:
    """The likelihood y_i ~ Normal(s_i, 1 / alpha), for the label y_i and noise precision alpha.

    For a row of n_i impressions, omega_i = alpha n_i and kappa_i = omega_i y_i.

    Args:
        training_set: The rows of this process.
        row_state: The chain's state. This class writes its targets and precisions.
        thread_pool: Unused. It is accepted so that all likelihoods are constructed the same way.

    Attributes:
        shape: Shape parameter of the gamma prior of alpha.
        rate: Rate of the gamma prior of alpha.
        labels: The observation y of each row: 1 for a click and 0 for a non-click.
        noise_precision: The current alpha.
        initial_bias: The bias with which a chain starts: the mean click rate.
    """

    shape = 1.0
    rate = 1.0

    def __init__(
        self, training_set: TrainingSet, row_state: RowState, thread_pool: ThreadPool
    ) -> None:
        row_count = len(training_set.clicks)
        self._communicator = training_set.communicator
        self._impression_counts = training_set.impression_counts
        # Views of the chain's arrays, without the padding after the last row.
        self._row_state = RowState._make(array[:row_count] for array in row_state)
        self._total_impression_count, click_count = training_set.compute_totals()
        self.labels = training_set.clicks.astype(np.float32)
        self.noise_precision = 1.0
        self.initial_bias = click_count / self._total_impression_count

    def sample_precisions(self, rng: np.random.Generator) -> LikelihoodSums:
        """Sample alpha, and set every row's omega and kappa from it, in place.

        Args:
            rng: The sweep's random number generator.

        Returns:
            The sums for the bias update, with the squared error as the loss.
        """
        row_state = self._row_state
        residuals = self.labels - row_state.scores
        weighted_residuals = residuals * self._impression_counts
        residual_sum, squared_error = self._communicator.all_reduce_sum(
            weighted_residuals.sum(dtype=np.float64),
            (weighted_residuals * residuals).sum(dtype=np.float64),
        )
        self.noise_precision = self._sample_noise_precision(rng, squared_error)
        np.multiply(
            self._impression_counts, np.float32(self.noise_precision), out=row_state.precisions
        )
        np.multiply(row_state.precisions, self.labels, out=row_state.targets)
        return LikelihoodSums(
            bias_hessian=self.noise_precision * self._total_impression_count,
            bias_gradient=self.noise_precision * residual_sum,
            loss=squared_error,
        )

    def _sample_noise_precision(self, rng: np.random.Generator, squared_error: float) -> float:
        """Sample alpha ~ Gamma(shape + n / 2, rate + squared_error / 2), over n impressions.

        This is eq. 20 of Pan et al. Their algorithm 1 samples alpha only once, but a Gibbs sampler
        must sample it in every sweep.
        """
        posterior_shape = self.shape + self._total_impression_count / 2
        return rng.standard_gamma(posterior_shape) / (self.rate + squared_error / 2)


class SquaredErrorLikelihood(GaussianLikelihood):
    """A Gaussian likelihood with a fixed alpha, so that every sweep lowers the same objective.

    Alpha is 1 / (p (1 - p)), the precision of predicting the mean click rate p for every row.
    """

    def _sample_noise_precision(self, rng: np.random.Generator, squared_error: float) -> float:
        click_rate = self.initial_bias
        return 1 / max(click_rate * (1 - click_rate), _MIN_LABEL_VARIANCE)


LikelihoodType = type[LogisticLikelihood] | type[GaussianLikelihood]


class _PendingRows(NamedTuple):
    """Workspace for the rows of a tile that have no accepted sample of omega yet.

    Attributes:
        row_indices: Index of each pending row in the `RowState`.
        random_keys: The key that seeds each pending row's random numbers in this sweep.
        scores: The score s of each pending row.
        proposals: The omega from each pending row's latest attempt, or 0 if it was rejected.
    """

    row_indices: UInt64Array
    random_keys: UInt64Array
    scores: Float32Array
    proposals: Float32Array


@kernel
def _sample_polya_gamma_range(
    random_key: np.uint64, row_state: RowState, row_keys: UInt64Array, start: int, stop: int
) -> tuple[float, float, float]:
    """Sample omega for the rows in [`start`, `stop`), and return their `LikelihoodSums` terms.

    A row has n = 2 |kappa| impressions, and its log-loss is

        n (log(1 + exp(-|s|)) + |s| / 2) - kappa s
    """
    hessian = gradient = loss = to_float64(broadcast_scalar(0))
    pending = _PendingRows(
        np.zeros(_TILE_SIZE, np.uint64),
        np.zeros(_TILE_SIZE, np.uint64),
        np.zeros(_TILE_SIZE, np.float32),
        np.zeros(_TILE_SIZE, np.float32),
    )
    for tile_start in range(start, stop, _TILE_SIZE):
        tile_stop = min(tile_start + _TILE_SIZE, stop)
        _sample_polya_gamma_tile(random_key, row_state, row_keys, tile_start, tile_stop, pending)
        for row_index in range(tile_start, tile_stop, LANE_COUNT):
            score = load_vector(row_state.scores, row_index)
            target = load_vector(row_state.targets, row_index)
            precision = load_vector(row_state.precisions, row_index)
            absolute_score = absolute(score)
            hessian += to_float64(precision)
            gradient += to_float64(target - precision * score)
            log_normalizer = log(1 + exp(0 - absolute_score)) + 0.5 * absolute_score
            loss += to_float64(2 * absolute(target) * log_normalizer - target * score)
    return sum_lanes(hessian), sum_lanes(gradient), sum_lanes(loss)


@inline_kernel
def _sample_polya_gamma_tile(
    random_key: np.uint64,
    row_state: RowState,
    row_keys: UInt64Array,
    tile_start: int,
    tile_stop: int,
    pending: _PendingRows,
) -> None:
    """Sample omega for one tile of rows.

    The rows are loaded `LANE_COUNT` at a time. If each lane's row has exactly one impression, the
    rows are added to `pending` for rejection sampling. Otherwise they use `sample_polya_gamma_sum`.
    The rejected rows are compacted after each attempt, to keep the SIMD lanes full. A row that is
    rejected `MAX_REJECTION_ATTEMPTS` times gets omega = 0.
    """
    row_indices, random_keys, scores, proposals = pending
    pending_count = np.uint64(0)
    for row_index in range(tile_start, tile_stop, LANE_COUNT):
        score = load_vector(row_state.scores, row_index)
        impression_count = 2 * absolute(load_vector(row_state.targets, row_index))
        row_key = derive_key(random_key, load_vector(row_keys, row_index))
        if is_any_lane_true(absolute(impression_count - 1) > 0):  # Any count other than 1.
            # Validation rows and the padding after the last row have 0 impressions, so omega = 0.
            precision = select(
                impression_count > 0, sample_polya_gamma_sum(row_key, score, impression_count), 0
            )
            store_vector(row_state.precisions, row_index, precision)
        else:
            store_vector(random_keys, pending_count, row_key)
            store_vector(scores, pending_count, score)
            store_vector(row_indices, pending_count, load_vector(_LANE_INDICES, 0) + row_index)
            pending_count += np.uint64(LANE_COUNT)

    attempt_number = 0
    while pending_count and attempt_number < MAX_REJECTION_ATTEMPTS:
        attempt_number += 1
        for index in range(0, pending_count, LANE_COUNT):
            attempt_key = derive_key(load_vector(random_keys, index), attempt_number)
            proposal = try_sample_polya_gamma(attempt_key, load_vector(scores, index))
            store_vector(proposals, index, proposal)
        # To avoid a branch, copy every row, but advance the write position only after a rejection.
        attempted_count = pending_count
        pending_count = np.uint64(0)
        for index in range(attempted_count):
            row_state.precisions[row_indices[index]] = proposals[index]
            row_indices[pending_count] = row_indices[index]
            random_keys[pending_count] = random_keys[index]
            scores[pending_count] = scores[index]
            pending_count += np.uint64(proposals[index] == 0)
