"""Fit logistic regression with FTRL-Proximal (McMahan et al., 2013).

Each level has a weight w, which is computed from its state: the adjusted gradient sum z and the sum
of squared gradients n. A row has the feature value x, the predicted probability p and the label y.
With the learning rate alpha, its smoothing term beta, and the L1 and L2 penalties lambda_1 and
lambda_2, the update for the gradient g is:

    w = -soft_threshold(z, lambda_1) / ((beta + sqrt(n)) / alpha + lambda_2)
    g = (p - y) x
    z += g - (sqrt(n + g^2) - sqrt(n)) / alpha * w
    n += g^2

Eight models are trained simultaneously, one in each SIMD lane and each with its own alpha. Every
row is scored before it is trained on (progressive validation), so one pass also finds the best
alpha. A row's *offset* is a constant that is added to its logit to correct for negative sampling.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array, Int64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    allocate_aligned_zeros,
    broadcast_scalar,
    get_lane,
    load_vector,
    prefetch,
    sqrt,
    store_vector,
    to_float64,
)
from bayesctr_common.kernels.simd_math import log, maximum, sigmoid
from bayesctr_model.corrections import soft_threshold_negated
from bayesctr_model.scoring.ffm import get_entry_value
from bayesctr_trainer.data.csr_dataset import CsrDataset, compute_linear_scores
from bayesctr_trainer.estimators.early_stopping import ValidationSet

LEARNING_RATES = np.array([0.01, 0.02, 0.035, 0.06, 0.1, 0.18, 0.35, 0.7], np.float32)
"""The values of alpha to compare, one for each SIMD lane."""
BETA = 1.0
"""The smoothing term beta, which limits the step size while a level's n is near 0."""
L1_PENALTY = 0.1
L2_PENALTY = 1.0

# A level's row of the state array holds one vector of z, followed by one vector of sqrt(n).
_Z_COLUMN = 0
_SQRT_N_COLUMN = LANE_COUNT

_MIN_PROBABILITY = 1e-7
"""Lower bound on the predicted probability of a row's label, so that the loss is finite."""
_MAX_DELAY_FRACTION = 0.5
"""Largest random delay in `_shuffle_locally`, as a fraction of the length of a pass."""
_PREFETCH_DISTANCE = 4
"""Number of rows between two stages of `_prefetch_upcoming_rows`."""


class LogisticRegressionFit(NamedTuple):
    """A trained logistic regression.

    Attributes:
        bias: Intercept, calibrated on the latest rows.
        weights: Weight of each level of the dataset.
        learning_rate: The selected item of `LEARNING_RATES`.
        pass_losses: Mean log-loss of each pass, in nats per impression.
    """

    bias: float
    weights: Float32Array
    learning_rate: float
    pass_losses: list[float]


def fit_logistic_regression(
    dataset: CsrDataset, row_order: Int64Array, bias: float, pass_count: int = 1
) -> LogisticRegressionFit:
    """Train with every learning rate, and keep the model with the lowest loss in the first pass.

    Later passes score rows that were already trained on, so their loss cannot select a model.

    Args:
        dataset: Training rows.
        row_order: Indices of the rows to train on, oldest first.
        bias: Intercept. It is constant during training and is calibrated afterward.
        pass_count: Number of passes over the rows.

    Returns:
        The model with the best learning rate.
    """
    # A row with a large impression count is visited several times, each with part of the count.
    split_dataset, visit_order = dataset.split_weighted_rows(row_order)
    if len(visit_order) > len(row_order):
        visit_order = _shuffle_locally(visit_order)
    state = _allocate_state(dataset)
    unused_scores = np.empty(0, np.float32)
    summed_losses = np.array(
        [
            run_ftrl_pass(split_dataset, visit_order, bias, LEARNING_RATES, state, unused_scores)
            for _ in range(pass_count)
        ]
    )
    best_lane_index = int(summed_losses[0].argmin())
    weights = compute_lane_weights(state, LEARNING_RATES, best_lane_index)

    calibration_set = ValidationSet.from_latest_rows(dataset, row_order)
    logits = bias + compute_linear_scores(dataset, weights, calibration_set.row_indices)
    mean_losses = summed_losses[:, best_lane_index] / dataset.impression_counts.sum(
        dtype=np.float64
    )
    return LogisticRegressionFit(
        bias=bias + calibration_set.fit_calibration_bias(logits),
        weights=weights,
        learning_rate=float(LEARNING_RATES[best_lane_index]),
        pass_losses=mean_losses.tolist(),
    )


def compute_progressive_scores(
    dataset: CsrDataset, row_order: Int64Array, bias: float
) -> Float32Array:
    """Score each row with a model that was trained only on the rows before it.

    If `row_order` makes similar rows adjacent, the scores are those of "FTRL-Proximal Batch" in
    Efimov (2015). The learning rate is selected in a preliminary pass over all of `row_order`.

    Args:
        dataset: Rows to score. Rows with an impression count of 0 are not trained on.
        row_order: Indices of the rows, in the order in which to process them.
        bias: Intercept.

    Returns:
        The logit of each row of `dataset` without its offset, or 0 if it is not in `row_order`.
    """
    learning_rate = fit_logistic_regression(dataset, row_order, bias).learning_rate
    learning_rates = np.full(LANE_COUNT, learning_rate, np.float32)
    scores = np.zeros(len(dataset.clicks), np.float32)
    run_ftrl_pass(dataset, row_order, bias, learning_rates, _allocate_state(dataset), scores)
    return scores


@kernel
def run_ftrl_pass(
    dataset: CsrDataset,
    row_order: Int64Array,
    bias: float,
    learning_rates: Float32Array,
    state: Float32Array,
    scores: Float32Array,
) -> Float64Array:
    """Score each row and then train on it, with one model in each SIMD lane.

    Args:
        dataset: Training rows.
        row_order: Indices of the rows to visit, in order.
        bias: Intercept.
        learning_rates: Learning rate alpha of each lane.
        state: Each level's z and sqrt(n) in every lane, shape (levels, 2 * `LANE_COUNT`). It is
            updated in place.
        scores: Output for each row's logit in lane 0, without its offset. Pass an empty array to
            skip the output.

    Returns:
        The log-loss of each lane, summed over the impressions.
    """
    row_starts = dataset.row_starts
    level_indices = dataset.level_indices
    values = dataset.values
    # The weight w of each entry (level and feature value) of the current row.
    entry_weights = np.empty((np.diff(row_starts).max(), LANE_COUNT), np.float32)
    inverse_learning_rate = 1 / load_vector(learning_rates, 0)
    loss = to_float64(broadcast_scalar(0))
    for order_index, row_index in enumerate(row_order):
        _prefetch_upcoming_rows(dataset, row_order, order_index, state)
        entry_start = row_starts[row_index]
        entry_stop = row_starts[row_index + 1]

        score = broadcast_scalar(bias)
        for entry_index in range(entry_start, entry_stop):
            weight = _compute_weight(
                state, np.uint32(level_indices[entry_index]), inverse_learning_rate
            )
            store_vector(entry_weights, (entry_index - entry_start, 0), weight)
            score += get_entry_value(values, entry_index) * weight
        if len(scores):
            scores[row_index] = get_lane(score, 0)

        label_sign = 2 * dataset.clicks[row_index] - 1  # 1 for a click, and -1 for a non-click.
        impression_count = dataset.impression_counts[row_index]
        absolute_error = sigmoid((score + dataset.offsets[row_index]) * -label_sign)  # |p - y|
        loss -= to_float64(impression_count * log(maximum(1 - absolute_error, _MIN_PROBABILITY)))
        if not impression_count:
            continue

        for entry_index in range(entry_start, entry_stop):
            level_index = np.uint32(level_indices[entry_index])
            value = get_entry_value(values, entry_index)
            gradient = absolute_error * (-label_sign * impression_count * value)
            old_sqrt_n = load_vector(state, (level_index, _SQRT_N_COLUMN))
            new_sqrt_n = sqrt(old_sqrt_n * old_sqrt_n + gradient * gradient)
            # The increase in the level's inverse step size, called sigma by McMahan et al.
            sigma = (new_sqrt_n - old_sqrt_n) * inverse_learning_rate
            z_change = gradient - sigma * load_vector(entry_weights, (entry_index - entry_start, 0))
            new_z = load_vector(state, (level_index, _Z_COLUMN)) + z_change
            store_vector(state, (level_index, _Z_COLUMN), new_z)
            store_vector(state, (level_index, _SQRT_N_COLUMN), new_sqrt_n)
    lane_losses = np.empty(LANE_COUNT)
    store_vector(lane_losses, 0, loss)
    return lane_losses


@kernel
def compute_lane_weights(
    state: Float32Array, learning_rates: Float32Array, lane_index: int
) -> Float32Array:
    """Compute the weights of one of the eight models.

    Args:
        state: State array that `run_ftrl_pass` updated.
        learning_rates: Learning rate alpha of each lane.
        lane_index: Index of the model's SIMD lane.

    Returns:
        The weight w of each level.
    """
    weights = np.empty(len(state), np.float32)
    inverse_learning_rate = 1 / load_vector(learning_rates, 0)
    for level_index in range(len(state)):
        lane_weights = _compute_weight(state, np.uint32(level_index), inverse_learning_rate)
        weights[level_index] = get_lane(lane_weights, lane_index)
    return weights


def _allocate_state(dataset: CsrDataset) -> Float32Array:
    return allocate_aligned_zeros(len(dataset.level_ids), 2 * LANE_COUNT)


def _shuffle_locally(visit_order: Int64Array) -> Int64Array:
    """Move each item of `visit_order` later by a random distance.

    The delays separate the repeated visits to one row, and approximately preserve the time order.
    """
    visit_count = len(visit_order)
    delays = np.random.default_rng(0).uniform(0, _MAX_DELAY_FRACTION * visit_count, visit_count)
    return visit_order[np.argsort(np.arange(visit_count) + delays)]


@inline_kernel
def _compute_weight(
    state: Float32Array, level_index: np.uint32, inverse_learning_rate: SimdVector
) -> SimdVector:
    """Compute one level's weight w in every lane, from its z and sqrt(n)."""
    numerator = soft_threshold_negated(load_vector(state, (level_index, _Z_COLUMN)), L1_PENALTY)
    sqrt_n = load_vector(state, (level_index, _SQRT_N_COLUMN))
    return numerator / ((BETA + sqrt_n) * inverse_learning_rate + L2_PENALTY)


@inline_kernel
def _prefetch_upcoming_rows(
    dataset: CsrDataset, row_order: Int64Array, order_index: int, state: Float32Array
) -> None:
    """Prefetch the data of the rows that follow `row_order[order_index]`, in three stages.

    The first stage fetches a row's items of the per-row arrays, the second its level indices, and
    the third its levels' state. Each stage reads the data that the previous stage prefetched
    `_PREFETCH_DISTANCE` rows earlier.
    """
    if order_index + 3 * _PREFETCH_DISTANCE < len(row_order):
        first_stage_row_index = row_order[order_index + 3 * _PREFETCH_DISTANCE]
        prefetch(dataset.row_starts, first_stage_row_index)
        prefetch(dataset.impression_counts, first_stage_row_index)
        prefetch(dataset.offsets, first_stage_row_index)

        second_stage_row_index = row_order[order_index + 2 * _PREFETCH_DISTANCE]
        prefetch(dataset.level_indices, dataset.row_starts[second_stage_row_index])
        prefetch(dataset.level_indices, dataset.row_starts[second_stage_row_index + 1] - 1)

        third_stage_row_index = row_order[order_index + _PREFETCH_DISTANCE]
        for entry_index in range(
            dataset.row_starts[third_stage_row_index], dataset.row_starts[third_stage_row_index + 1]
        ):
            prefetch(state, (np.uint32(dataset.level_indices[entry_index]), 0))
