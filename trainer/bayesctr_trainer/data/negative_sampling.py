"""Subsample the non-clicks when clicks are rare, preferring the most informative ones.

Every click is selected. A non-click is selected with the probability

    r = min(1, NON_CLICKS_PER_CLICK * (0.8 * p + 0.2 * mean click rate))

where p is the click rate that a *pilot model*, a small logistic regression, predicts for the row.
The offset -log(r) is added to the logit of each selected row, so the trained model needs no
recalibration. That correction is exact only if r depends on neither the row's own label nor its
position in the file. So two pilot models are each fitted to a random half of the rows, and each
predicts the other half.

If the rows have row weights (impression counts), there is no pilot model: p is the mean click rate.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, UInt64Array
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.kernels.hashing import hash_keys
from bayesctr_featurestore.fitting.column_builder import remap_indices
from bayesctr_model.losses import sigmoid
from bayesctr_trainer.data.blocks import Block
from bayesctr_trainer.data.training_set import TrainingSet

NON_CLICKS_PER_CLICK = 30
"""Approximate number of selected non-clicks for each click."""
MIN_IMPRESSION_COUNT = 50_000
"""A dataset with fewer impressions is not subsampled, because it trains in seconds."""

_MAX_NEGATIVE_RATE = 0.5
"""Sampling is skipped if `NON_CLICKS_PER_CLICK` * mean click rate exceeds this fraction."""

# The coefficients of p and of the mean click rate in the selection probability r.
_PILOT_RATE_COEFFICIENT = 0.8
_MEAN_RATE_COEFFICIENT = 0.2

_PILOT_PASS_COUNT = 4
_PILOT_L2_PENALTY = 12.0
_PILOT_MAX_CLICK_COUNT = 20_000
"""Approximate maximum number of clicks to which one pilot model is fitted."""
_PILOT_NON_CLICKS_PER_CLICK = 10
_PILOT_MAX_NEWTON_STEP = 1
"""Maximum absolute change of a level's weight in one Newton step."""


def sample_non_clicks(training_set: TrainingSet, seed: int) -> tuple[TrainingSet, BoolArray]:
    """Select the rows to train on. All processes must call this together.

    Args:
        training_set: All rows of this process.
        seed: Seed of the selection.

    Returns:
        The selected rows, and a mask that is True for each selected row of `training_set`. All
        rows are selected if there are fewer than `MIN_IMPRESSION_COUNT` impressions, or if
        `NON_CLICKS_PER_CLICK` * mean click rate exceeds `_MAX_NEGATIVE_RATE`.
    """
    impression_count, click_count = training_set.compute_totals()
    click_rate = click_count / impression_count
    negative_rate = NON_CLICKS_PER_CLICK * click_rate
    if negative_rate > _MAX_NEGATIVE_RATE or impression_count < MIN_IMPRESSION_COUNT:
        return training_set, np.broadcast_to(True, len(training_set.clicks))

    rng = np.random.default_rng([seed, round(impression_count)])
    if training_set.weights is not None:
        return _sample_weighted_rows(rng, training_set, negative_rate)

    is_first_half = _hash_to_uniform(rng, training_set.row_keys) < 0.5
    aggregators = [
        KeyAggregator(training_set.communicator, block.level_ids) for block in training_set.blocks
    ]
    first_pilot_rates = _predict_with_pilot(rng, training_set, is_first_half, aggregators)
    second_pilot_rates = _predict_with_pilot(rng, training_set, ~is_first_half, aggregators)
    pilot_rates = np.where(is_first_half, second_pilot_rates, first_pilot_rates)
    selection_probabilities = np.minimum(
        1,
        NON_CLICKS_PER_CLICK
        * (_PILOT_RATE_COEFFICIENT * pilot_rates + _MEAN_RATE_COEFFICIENT * np.float32(click_rate)),
    )
    row_mask = training_set.clicks | (
        _hash_to_uniform(rng, training_set.row_keys) < selection_probabilities
    )
    return training_set.select_rows(row_mask, selection_probabilities), row_mask


def _sample_weighted_rows(
    rng: np.random.Generator, training_set: TrainingSet, negative_rate: float
) -> tuple[TrainingSet, BoolArray]:
    """Multiply the row weights of non-clicks by `negative_rate`, with stochastic rounding.

    Return the rows whose row weight is still positive, and their mask. No pilot model is used: an
    input row with several impressions becomes a click row and a non-click row, and the two could be
    in different halves, which would leak the label into the pilot model's prediction.
    """
    row_weights = training_set.impression_counts
    sampled_weights = np.floor(
        row_weights * np.float64(negative_rate) + _hash_to_uniform(rng, training_set.row_keys)
    ).astype(np.float32)
    row_weights = np.where(training_set.clicks, row_weights, sampled_weights)
    row_mask = row_weights > 0
    return training_set._replace(weights=row_weights).select_rows(row_mask, negative_rate), row_mask


def _hash_to_uniform(rng: np.random.Generator, row_keys: UInt64Array) -> Float32Array:
    """Return a uniform number in [0, 1] for each row, which depends only on its key and `rng`."""
    random_bits = hash_keys(row_keys + rng.integers(2**64, dtype=np.uint64)).astype(np.uint32)
    return np.asarray(np.multiply(random_bits, 2.0**-32, dtype=np.float32))


def _predict_with_pilot(
    rng: np.random.Generator,
    training_set: TrainingSet,
    half_mask: BoolArray,
    aggregators: list[KeyAggregator],
) -> Float32Array:
    """Fit a pilot model to a random subset of the rows in `half_mask`, and predict every row."""
    impression_count, click_count = training_set.compute_totals()
    # Multiplying by 2 compensates for using only half of the rows.
    click_selection_rate = min(1, 2 * _PILOT_MAX_CLICK_COUNT / click_count)
    negative_rate = _PILOT_NON_CLICKS_PER_CLICK * click_count / impression_count
    # The selection probability is `click_selection_rate` for a click, and
    # `click_selection_rate * negative_rate` for a non-click.
    random_values = _hash_to_uniform(rng, training_set.row_keys) / click_selection_rate
    row_mask = half_mask & (random_values < np.where(training_set.clicks, 1, negative_rate))

    log_odds = np.log(click_count / (impression_count - click_count))
    level_weights_by_block = _fit_pilot_weights(
        pilot_set=training_set.select_rows(row_mask, negative_rate),
        bias=log_odds - np.log(negative_rate),  # The log-odds of a click in `pilot_set`.
        aggregators=aggregators,
    )
    scores = np.full(len(half_mask), log_odds)
    for block, level_weights in zip(training_set.blocks, level_weights_by_block, strict=True):
        scores[block.row_selector] += _get_feature_values(block) * remap_indices(
            level_weights, block.level_indices
        )
    return sigmoid(scores).astype(np.float32)


def _fit_pilot_weights(
    pilot_set: TrainingSet, bias: float, aggregators: list[KeyAggregator]
) -> list[np.ndarray]:
    """Fit an L2-regularized logistic regression, and return the level weights of each block.

    The intercept is fixed at `bias`. Each pass takes one clipped Newton step for each block (a set
    of levels that never share a row). The sums are in float64, so that the partitioning of the rows
    does not change which rows are selected.
    """
    scores = np.full(len(pilot_set.clicks), bias)
    level_weights_by_block = [np.zeros(len(block.level_ids)) for block in pilot_set.blocks]
    for _ in range(_PILOT_PASS_COUNT):
        for block, aggregator, level_weights in zip(
            pilot_set.blocks, aggregators, level_weights_by_block, strict=True
        ):
            values = _get_feature_values(block)
            predicted_rates = sigmoid(scores[block.row_selector])
            residuals = pilot_set.clicks[block.row_selector] - predicted_rates
            gradient = _sum_by_level(block, aggregator, values * residuals)
            hessian = _sum_by_level(
                block, aggregator, values * values * predicted_rates * (1 - predicted_rates)
            )
            step = (gradient - _PILOT_L2_PENALTY * level_weights) / (hessian + _PILOT_L2_PENALTY)
            step = step.clip(-_PILOT_MAX_NEWTON_STEP, _PILOT_MAX_NEWTON_STEP)
            level_weights += step
            scores[block.row_selector] += values * step[block.level_indices]
    return level_weights_by_block


def _sum_by_level(block: Block, aggregator: KeyAggregator, entry_terms: np.ndarray) -> np.ndarray:
    """Sum `entry_terms` for each level of `block`, over all processes."""
    local_sums = np.bincount(block.level_indices, entry_terms, len(block.level_ids))
    # On a process without entries, bincount returns integers.
    return aggregator.all_reduce(local_sums.astype(np.float64))


def _get_feature_values(block: Block) -> Float32Array | float:
    return 1.0 if block.values is None else block.values
