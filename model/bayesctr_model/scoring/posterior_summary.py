"""Reduce each row's logit draws to a mean click rate, a standard deviation and a 90% interval.

Each SIMD lane processes one row. In this module, a rate is the click probability under one draw.
"""

import numpy as np

from bayesctr_common.array_types import Float32Array
from bayesctr_common.kernels.jit import gil_kernel, inline_kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    is_any_lane_true,
    load_vector,
    select,
    sqrt,
    store_vector,
)
from bayesctr_common.kernels.simd_math import absolute, exp, load_column, maximum, minimum

PREDICTION_COLUMNS = ("ctr", "std", "low", "high", "sample")
TAIL_PROBABILITY = 0.05
"""The posterior probability of each tail: below `low`, and above `high`."""
MIN_LOGIT = -30.0
MAX_LOGIT = 15.0
"""Clipping a logit to [`MIN_LOGIT`, `MAX_LOGIT`] keeps its float32 click rate within (0, 1)."""

_CTR, _STD, _LOW, _HIGH, _SAMPLE = range(len(PREDICTION_COLUMNS))
_FLOAT32_EPSILON = 2.0**-23
_RESCALING_ITERATION_COUNT = 4
"""The number of fixed-point iterations in `_add_noise_preserving_mean`."""
# The `sign` argument of `_compute_tail_quantile`.
_LOWER_TAIL_SIGN = 1
_UPPER_TAIL_SIGN = -1


@gil_kernel
def summarize_draws(logits: Float32Array, draw_count: int, sample_draw_index: int) -> Float32Array:
    """Compute the prediction columns from the draws.

    The quantile for probability p is at the 1-based position p (draw_count + 1) in the sorted
    draws, so that a new draw falls in the interval with a probability of about 90%. NumPy's default
    position, 1 + p (draw_count - 1), would cover only 85% with 32 draws. With fewer than 19 draws,
    the interval runs from the lowest draw to the highest, and covers less than 90%. The interval is
    extended to include `ctr` if necessary.

    Args:
        logits: The result of `score_features`, with shape (2, padded row count, padded draw count).
            Element 0 is the logits, and element 1 is extra noise that widens the interval without
            changing the mean.
        draw_count: The number of draws, without padding.
        sample_draw_index: The index of the draw whose click rate is the `sample` column.

    Returns:
        The `PREDICTION_COLUMNS`, with shape (5, padded row count). With only one draw, `std`, `low`
        and `high` are NaN.
    """
    tail_position = max(TAIL_PROBABILITY * (draw_count + 1), 1.0)
    predictions = np.empty((len(PREDICTION_COLUMNS), logits.shape[1]), np.float32)
    rates = np.empty((draw_count, LANE_COUNT), np.float32)
    tail_rates = np.empty((min(int(tail_position) + 1, draw_count), LANE_COUNT), np.float32)
    base_logits = logits[0]
    extra_noise = logits[1]
    for first_row_index in range(0, logits.shape[1], LANE_COUNT):
        mean = broadcast_scalar(0)
        absolute_noise_sum = broadcast_scalar(0)
        for draw_index in range(draw_count):
            odds = _compute_odds(load_column(base_logits, first_row_index, draw_index))
            store_vector(rates, (draw_index, 0), odds / (1 + odds))
            mean += load_vector(rates, (draw_index, 0))
            absolute_noise_sum += absolute(load_column(extra_noise, first_row_index, draw_index))
        mean /= draw_count
        has_noise = absolute_noise_sum > 0
        if is_any_lane_true(has_noise):
            _add_noise_preserving_mean(
                base_logits, extra_noise, first_row_index, mean, has_noise, rates
            )

        squared_deviation_sum = broadcast_scalar(0)
        for draw_index in range(draw_count):
            deviation = load_vector(rates, (draw_index, 0)) - mean
            squared_deviation_sum += deviation * deviation
        variance = squared_deviation_sum / max(draw_count - 1, 1)
        low = _compute_tail_quantile(rates, tail_position, _LOWER_TAIL_SIGN, tail_rates)
        high = _compute_tail_quantile(rates, tail_position, _UPPER_TAIL_SIGN, tail_rates)

        store_vector(predictions, (_CTR, first_row_index), minimum(mean, 1 - _FLOAT32_EPSILON))
        store_vector(predictions, (_STD, first_row_index), sqrt(variance))
        store_vector(predictions, (_LOW, first_row_index), minimum(low, mean))
        store_vector(predictions, (_HIGH, first_row_index), maximum(high, mean))
        store_vector(
            predictions, (_SAMPLE, first_row_index), load_vector(rates, (sample_draw_index, 0))
        )
        if draw_count == 1:
            for column_index in range(_STD, _HIGH + 1):
                store_vector(predictions, (column_index, first_row_index), broadcast_scalar(np.nan))
    return predictions


@inline_kernel
def _compute_odds(logits: SimdVector) -> SimdVector:
    return exp(minimum(maximum(logits, MIN_LOGIT), MAX_LOGIT))


@inline_kernel
def _add_noise_preserving_mean(
    base_logits: Float32Array,
    extra_noise: Float32Array,
    first_row_index: int,
    target_mean: SimdVector,
    has_noise: SimdVector,
    rates: Float32Array,
) -> None:
    """Recompute `rates` with `extra_noise` added, in the lanes where `has_noise` is true.

    A fixed-point iteration finds the multiplier of the odds with which the mean over the draws is
    still `target_mean`. Until the last loop, the recomputed lanes of `rates` hold odds.
    """
    for draw_index in range(len(rates)):
        odds = _compute_odds(
            load_column(base_logits, first_row_index, draw_index)
            + load_column(extra_noise, first_row_index, draw_index)
        )
        store_vector(
            rates, (draw_index, 0), select(has_noise, odds, load_vector(rates, (draw_index, 0)))
        )

    odds_scale = broadcast_scalar(1)
    for _ in range(_RESCALING_ITERATION_COUNT):
        rate_sum = broadcast_scalar(0)
        for draw_index in range(len(rates)):
            odds = odds_scale * load_vector(rates, (draw_index, 0))
            rate_sum += odds / (1 + odds)
        mean = minimum(rate_sum / len(rates), 1 - _FLOAT32_EPSILON)
        odds_scale *= target_mean / mean * (1 - mean) / maximum(1 - target_mean, _FLOAT32_EPSILON)

    for draw_index in range(len(rates)):
        odds = minimum(odds_scale * load_vector(rates, (draw_index, 0)), np.exp(MAX_LOGIT))
        rate = select(has_noise, odds / (1 + odds), load_vector(rates, (draw_index, 0)))
        store_vector(rates, (draw_index, 0), rate)


@inline_kernel
def _compute_tail_quantile(
    rates: Float32Array, tail_position: float, sign: int, tail_rates: Float32Array
) -> SimdVector:
    """Interpolate the rate at the fractional, 1-based position `tail_position` in the sorted draws.

    Positions start at the lowest rate if `sign` is 1, and at the highest rate if `sign` is -1.
    A branch-free insertion sort keeps the most extreme rates in the scratch array `tail_rates`.
    """
    for index in range(len(tail_rates)):
        store_vector(tail_rates, (index, 0), broadcast_scalar(np.inf))
    for draw_index in range(len(rates)):
        new_value = sign * load_vector(rates, (draw_index, 0))
        for index in range(len(tail_rates)):
            stored_value = load_vector(tail_rates, (index, 0))
            store_vector(tail_rates, (index, 0), minimum(stored_value, new_value))
            new_value = maximum(stored_value, new_value)
    # `tail_rates` ends with the two rates on either side of `tail_position`, multiplied by `sign`.
    upper = load_vector(tail_rates, (len(tail_rates) - 1, 0))
    lower = load_vector(tail_rates, (int(tail_position) - 1, 0))
    return sign * (lower + (tail_position - int(tail_position)) * (upper - lower))
