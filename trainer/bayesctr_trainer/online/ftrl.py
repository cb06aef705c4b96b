"""Update the corrections of every posterior draw with FTRL-Proximal (McMahan et al., 2013).

A correction is a delta that is added to one parameter of one draw. Each draw d learns from its own
prediction and from a label with its own noise. For one parameter:

    g_d  = (p_d - y + sqrt(p (1 - p)) e_d) h_d
    n   += p (1 - p) mean(h^2)
    z_d += g_d - sigma correction_d,    sigma = (sqrt(n) - sqrt(previous n)) / alpha
    learning rate = 1 / ((beta + sqrt(n)) / alpha + lambda_2)

    g_d       the gradient of the log-loss in draw d
    n, z_d    FTRL's accumulators: n of squared gradients, and z_d of gradients
    y         the label: 1 for a click, otherwise 0
    p_d, p    the click rate that draw d predicts, and the mean over all draws
    e_d       a standard normal deviate, centered over the draws
    h_d       the partial derivative of the draw's logit with respect to the parameter
    lambda_2  the L2 penalty: 1 / (the parameter's posterior variance + `drift`) + `l2`

`FtrlOptions` holds alpha, beta, `drift` and `l2`.

New data reduces the standard deviation of the draws. The label noise, sqrt(p (1 - p)) e_d, keeps
that standard deviation close to the sampling error of the mean draw, so the credible intervals stay
calibrated. n grows by the expected g^2, because the observed g^2 would lower the learning rate at
each click, and the model would then underestimate low click rates.

The bias and the weights of trained levels are updated, but their factors are not. An unseen value
(one without a level of its own) is scored with its field's fallback level. The learner creates a
new level for it, with a weight and factors, in an online slot: an entry of a fixed-size cache.

A row of the corrections belongs to one parameter: see `bayesctr_model.corrections`. A term is one
feature value of one impression. The terms of an impression form a linked list.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, UInt64Array
from bayesctr_common.kernels.hash_table import hash_field_key
from bayesctr_common.kernels.hashing import splitmix64
from bayesctr_common.kernels.jit import as_runtime_value, inline_kernel, kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    prefetch,
    store_vector,
    sum_lanes,
)
from bayesctr_common.kernels.simd_math import maximum, minimum, sigmoid
from bayesctr_featurestore.encoding.encoder import MAX_SPARSE_VALUE, SparseFeatures
from bayesctr_featurestore.encoding.vocabulary import Vocabulary
from bayesctr_model.corrections import (
    BIAS_ROW,
    L2_PENALTY,
    LEARNING_RATE,
    MAX_DERIVATIVE,
    NO_SLOT,
    SLOTS_PER_SET,
    SQUARED_GRADIENT_SUM,
    Corrections,
    compute_correction,
    find_online_slot,
    find_slot_set,
    get_slot_first_row,
    is_high_cardinality,
)
from bayesctr_model.scoring.factorization_machine import (
    END_OF_LIST,
    Scorer,
    ScoringWorkspace,
    Terms,
    compute_score_derivative,
    prefetch_level,
    prepare_scoring,
    score_row,
)

_FIRST_LEVEL_ROW = BIAS_ROW + 1
"""The row of the corrections that belongs to the weight of level 0."""
_FACTOR_LEARNING_THRESHOLD = 1.0
"""In a high-cardinality field, the n that a new level's weight must exceed to learn factors.

An n of 1 corresponds to about one expected click. A high-cardinality field is one such as a user
ID: see `is_high_cardinality`.
"""
_NEW_LEVEL_ALPHA_MULTIPLIER = 25.0
"""The multiplier of alpha for the new levels in online slots.

Trained levels need smaller steps, because all levels of an impression correct the same error.
"""
_MIN_FACTOR_VARIANCE = 1e-9
"""Added to the variance of a new level's factor in place of `drift`, so that lambda_2 is finite."""
_MIN_CLICK_RATE = 1e-7
"""The predicted click rate p is clipped to [`_MIN_CLICK_RATE`, 1 - `_MIN_CLICK_RATE`]."""
_PREFETCH_DISTANCE = 2
"""While impression i is learned, impression i + `_PREFETCH_DISTANCE` is prefetched."""


class FtrlOptions(NamedTuple):
    """The hyperparameters of FTRL-Proximal.

    Attributes:
        alpha: The scale of the learning rate.
        beta: The smoothing term, which limits the learning rate of the first updates.
        l1: The L1 penalty on the corrections. It takes effect only through
            `Corrections.l1_penalty`, which the caller of `update_corrections` must set.
        l2: The L2 penalty, in addition to the one that the posterior variance implies.
        drift: The variance by which a weight may have changed since training.
    """

    alpha: float = 0.01
    beta: float = 0.02
    l1: float = 0.0
    l2: float = 0.0
    drift: float = 0.01


class ImpressionLabels(NamedTuple):
    """The labels of a chunk of impressions. Each array has one element for each impression.

    Attributes:
        clicks: Whether the impression was clicked.
        is_late: Whether it is a late click, which corrects a non-click that was learned earlier.
        id_hashes: The hash of the impression's ID. It determines the label noise, so the result
            does not depend on how impressions are batched.
    """

    clicks: BoolArray
    is_late: BoolArray
    id_hashes: UInt64Array


class _Buffers(NamedTuple):
    """The working arrays for one impression.

    The float arrays have one element for each draw, and are padded to a multiple of `LANE_COUNT`.

    Attributes:
        logits: The logit of each draw.
        extra_noise: A random addition to each logit, for the uncertainty of unseen values.
        errors: The gradient g_d for a parameter with h = 1.
        gradients: The gradient g_d for one parameter of a new level.
        draw_mask: 1 for a draw, and 0 for padding.
        changed_row_mask: One flag for each row of the corrections, set when that row is updated.
    """

    logits: Float32Array
    extra_noise: Float32Array
    errors: Float32Array
    gradients: Float32Array
    draw_mask: Float32Array
    changed_row_mask: BoolArray


@kernel
def update_corrections(
    scorer: Scorer,
    vocabulary: Vocabulary,
    options: FtrlOptions,
    features: SparseFeatures,
    logit_offsets: Float32Array,
    labels: ImpressionLabels,
    changed_row_mask: BoolArray,
) -> Float32Array:
    """Run one FTRL update for each impression, in order.

    Args:
        scorer: The model's posterior and corrections. The corrections are updated in place.
        vocabulary: The model's mapping from feature values to levels.
        options: The hyperparameters.
        features: The feature entries. Each impression needs at least one entry for every field.
        logit_offsets: The constant that the other models of an ensemble add to each impression's
            logit. It is 0 for a model without an ensemble.
        labels: The impressions' labels.
        changed_row_mask: One flag for each row of the corrections. Each updated row's flag is set.

    Returns:
        The click rate that was predicted for each impression immediately before its update.
    """
    impression_count = len(labels.clicks)
    terms, workspace = prepare_scoring(scorer.posterior, vocabulary, features, impression_count)
    # `value_effect` has one element for each draw, padded to a multiple of `LANE_COUNT`.
    padded_draw_count = len(workspace.value_effect)
    buffers = _Buffers(
        logits=np.zeros(padded_draw_count, np.float32),
        extra_noise=np.zeros(padded_draw_count, np.float32),
        errors=np.zeros(padded_draw_count, np.float32),
        gradients=np.zeros(padded_draw_count, np.float32),
        draw_mask=np.zeros(padded_draw_count, np.float32),
        changed_row_mask=changed_row_mask,
    )
    for draw_index in range(len(scorer.posterior.bias)):  # `bias` has one element for each draw.
        buffers.draw_mask[draw_index] = 1
    predictions = np.empty(impression_count, np.float32)
    _learn_impressions(
        scorer, options, terms, workspace, logit_offsets, labels, buffers, predictions
    )
    return predictions


@inline_kernel
def _learn_impressions(
    scorer: Scorer,
    options: FtrlOptions,
    terms: Terms,
    workspace: ScoringWorkspace,
    logit_offsets: Float32Array,
    labels: ImpressionLabels,
    buffers: _Buffers,
    predictions: Float32Array,
) -> None:
    """Score each impression, write its click rate to `predictions`, and update its parameters."""
    posterior = scorer.posterior
    corrections = scorer.corrections
    # This array has one element for each fallback level. Those levels have the lowest indices.
    fallback_level_count = len(posterior.explained_variance_fraction)
    if corrections.row_state[BIAS_ROW, L2_PENALTY] == 0:  # The penalty is not initialized yet.
        corrections.row_state[BIAS_ROW, L2_PENALTY] = _compute_l2_penalty(
            options,
            posterior.bias,
            1.0,  # The scale. The bias is not quantized.
        )
    for impression_index in range(len(predictions)):
        # Initialize the L2 penalty of each level on first use, and give unseen values a slot.
        term_index = terms.row_heads[impression_index]
        while term_index != END_OF_LIST:
            level_index = terms.level_ids[term_index]
            if corrections.row_state[_FIRST_LEVEL_ROW + level_index, L2_PENALTY] == 0:
                weight_draws = posterior.parameters[level_index, 0, : len(posterior.bias)]
                corrections.row_state[_FIRST_LEVEL_ROW + level_index, L2_PENALTY] = (
                    _compute_l2_penalty(
                        options, weight_draws, posterior.quantization_steps[level_index]
                    )
                )
            if level_index < fallback_level_count:
                value_hash = hash_field_key(terms.fields[term_index], terms.keys[term_index])
                _allocate_slot(scorer, level_index, value_hash, buffers)
            term_index = terms.next_term[term_index]

        score_row(
            scorer,
            terms,
            workspace,
            as_runtime_value(0),  # `context_fallback_count`: there is no shared context.
            impression_index,
            logit_offsets[impression_index],
            buffers.logits,
            buffers.extra_noise,
        )
        click_rate, label_variance = _compute_errors(scorer, labels, impression_index, buffers)
        predictions[impression_index] = click_rate

        # Update the bias, whose feature value is 1, and then the levels. The casts to uint32 skip
        # Numba's check for negative indices.
        _update_weight(corrections, options, BIAS_ROW, 1.0, label_variance, buffers)
        term_index = terms.row_heads[impression_index]
        upcoming_term_index = terms.row_heads[
            min(impression_index + _PREFETCH_DISTANCE, len(predictions) - 1)
        ]
        while term_index != END_OF_LIST:
            # Prefetch one term per update, because a burst of prefetches would stall the processor.
            if upcoming_term_index != END_OF_LIST:
                _prefetch_term(scorer, terms, upcoming_term_index)
                upcoming_term_index = terms.next_term[np.uint32(upcoming_term_index)]
            level_index = terms.level_ids[np.uint32(term_index)]
            row_index = _FIRST_LEVEL_ROW + level_index
            _update_weight(
                corrections, options, row_index, terms.values[term_index], label_variance, buffers
            )
            if level_index < fallback_level_count:
                _update_new_level(
                    scorer, options, terms, term_index, workspace, label_variance, buffers
                )
            term_index = terms.next_term[term_index]


@inline_kernel
def _prefetch_term(scorer: Scorer, terms: Terms, term_index: int) -> None:
    """Start loading the parameters and FTRL state of term `term_index` into the CPU cache."""
    posterior = scorer.posterior
    corrections = scorer.corrections
    level_index = terms.level_ids[term_index]
    prefetch_level(scorer, level_index)
    # Two SIMD vectors fill one cache line.
    for first_draw in range(0, corrections.z_sums.shape[1], 2 * LANE_COUNT):
        prefetch(corrections.z_sums, (np.uint32(_FIRST_LEVEL_ROW + level_index), first_draw))
    # `explained_variance_fraction` has one element for each fallback level.
    if level_index < len(posterior.explained_variance_fraction):
        value_hash = hash_field_key(terms.fields[term_index], terms.keys[term_index])
        first_slot_index = find_slot_set(posterior, corrections, level_index, value_hash)
        prefetch(corrections.slot_keys, first_slot_index)
        for slot_index in range(first_slot_index, first_slot_index + SLOTS_PER_SET):
            prefetch(corrections.row_state, (get_slot_first_row(posterior, slot_index), 0))


@inline_kernel
def _compute_l2_penalty(options: FtrlOptions, draws: np.ndarray, scale: float) -> float:
    """Return lambda_2 for a parameter whose posterior draws are `draws` times `scale`."""
    mean = 0.0
    mean_square = 0.0
    for value in draws:
        mean += value / len(draws)
        mean_square += float(value) ** 2 / len(draws)
    variance = max(mean_square - mean**2, 0) * scale**2
    return 1 / (variance + options.drift) + options.l2


@inline_kernel
def _allocate_slot(
    scorer: Scorer, level_index: int, value_hash: np.uint64, buffers: _Buffers
) -> None:
    """Assign an online slot to the unseen value `value_hash`, unless it already has a slot.

    `level_index` is the value's fallback level. Of the `SLOTS_PER_SET` slots that the value may
    occupy, it takes the one whose weight has the smallest n, and clears that slot's rows.
    """
    posterior = scorer.posterior
    corrections = scorer.corrections
    if find_online_slot(posterior, corrections, level_index, value_hash) != NO_SLOT:
        return
    first_slot_index = find_slot_set(posterior, corrections, level_index, value_hash)
    squared_gradient_sums = corrections.row_state[:, SQUARED_GRADIENT_SUM]
    slot_index = first_slot_index
    for candidate_slot_index in range(first_slot_index, first_slot_index + SLOTS_PER_SET):
        candidate_sum = squared_gradient_sums[get_slot_first_row(posterior, candidate_slot_index)]
        if candidate_sum < squared_gradient_sums[get_slot_first_row(posterior, slot_index)]:
            slot_index = candidate_slot_index

    corrections.slot_keys[slot_index] = value_hash
    for row_index in range(
        get_slot_first_row(posterior, slot_index), get_slot_first_row(posterior, slot_index + 1)
    ):
        if corrections.row_state[row_index, LEARNING_RATE] == 0:
            break  # This row and the following ones were never updated.
        for first_draw in range(0, corrections.z_sums.shape[1], LANE_COUNT):
            store_vector(corrections.z_sums, (row_index, first_draw), broadcast_scalar(0))
        corrections.row_state[row_index, LEARNING_RATE] = 0
        corrections.row_state[row_index, SQUARED_GRADIENT_SUM] = 0
        corrections.row_state[row_index, MAX_DERIVATIVE] = 0
        buffers.changed_row_mask[row_index] = True


@inline_kernel
def _compute_errors(
    scorer: Scorer, labels: ImpressionLabels, impression_index: int, buffers: _Buffers
) -> tuple[float, float]:
    """Write each draw's g for h = 1 to `buffers.errors`, from the logits in `buffers`.

    The error of a late click is -1: the error of a click (y = 1) minus the error of the non-click
    (y = 0) that was learned earlier.

    Returns:
        The predicted click rate p, and the label variance p (1 - p). The variance is 0 for a late
        click, because its impression has already been added to n.
    """
    rate_sums = broadcast_scalar(0)
    noisy_rate_sums = broadcast_scalar(0)
    for first_draw in range(0, len(buffers.logits), LANE_COUNT):
        logits = load_vector(buffers.logits, first_draw)
        draw_mask = load_vector(buffers.draw_mask, first_draw)
        noisy_rates = draw_mask * sigmoid(logits + load_vector(buffers.extra_noise, first_draw))
        store_vector(buffers.errors, first_draw, noisy_rates)
        rate_sums += draw_mask * sigmoid(logits)
        noisy_rate_sums += load_vector(buffers.errors, first_draw)
    mean_rate = sum_lanes(rate_sums) / len(scorer.posterior.bias)
    click_rate = min(max(mean_rate, _MIN_CLICK_RATE), 1 - _MIN_CLICK_RATE)
    label_variance = click_rate * (1 - click_rate)
    # Each p_d includes `extra_noise`, and is rescaled so that the mean of all p_d is still p.
    rate_scale = sum_lanes(rate_sums) / sum_lanes(noisy_rate_sums)

    id_hash = labels.id_hashes[impression_index]
    noise_row_index = np.int64(splitmix64(id_hash) % np.uint64(len(scorer.normal_deviates)))
    # A draw's column of `normal_deviates` does not have a mean of exactly zero. Without a random
    # sign, the draw would accumulate a systematic error.
    noise_sign = 1 if np.int64(id_hash) >= 0 else -1
    for first_draw in range(0, len(buffers.logits), LANE_COUNT):
        errors = -1.0 * labels.clicks[impression_index] * load_vector(buffers.draw_mask, first_draw)
        if not labels.is_late[impression_index]:
            noise_scale = noise_sign * np.sqrt(label_variance)
            label_noise = noise_scale * load_vector(
                scorer.normal_deviates, (noise_row_index, first_draw)
            )
            errors += rate_scale * load_vector(buffers.errors, first_draw) + label_noise
        store_vector(buffers.errors, first_draw, errors)
    return click_rate, 0.0 if labels.is_late[impression_index] else label_variance


@inline_kernel
def _update_weight(
    corrections: Corrections,
    options: FtrlOptions,
    row_index: int,
    feature_value: float,
    label_variance: float,
    buffers: _Buffers,
) -> None:
    """Update the bias or weight in row `row_index`. Its h is `feature_value` for every draw."""
    _update_parameter(
        corrections,
        options.alpha,
        options.beta,
        row_index,
        label_variance,
        feature_value * feature_value,
        buffers.errors,
        feature_value,
        buffers,
    )


@inline_kernel
def _update_new_level(
    scorer: Scorer,
    options: FtrlOptions,
    terms: Terms,
    term_index: int,
    workspace: ScoringWorkspace,
    label_variance: float,
    buffers: _Buffers,
) -> None:
    """Update the weight (coordinate 0) and the factors in the online slot of term `term_index`.

    In a high-cardinality field, only the weight is updated until its n exceeds
    `_FACTOR_LEARNING_THRESHOLD`.
    """
    posterior = scorer.posterior
    corrections = scorer.corrections
    level_index = terms.level_ids[term_index]
    value_hash = hash_field_key(terms.fields[term_index], terms.keys[term_index])
    slot_index = find_online_slot(posterior, corrections, level_index, value_hash)
    if slot_index == NO_SLOT:  # Another value of the same impression has evicted this value.
        return
    first_row_index = get_slot_first_row(posterior, slot_index)
    should_learn_factors = (
        not is_high_cardinality(posterior, level_index)
        or corrections.row_state[first_row_index, SQUARED_GRADIENT_SUM] > _FACTOR_LEARNING_THRESHOLD
    )
    # `row_sums` has one row for each coordinate.
    for coordinate_index in range(len(workspace.row_sums) if should_learn_factors else 1):
        row_index = first_row_index + coordinate_index
        added_variance = options.drift if coordinate_index == 0 else _MIN_FACTOR_VARIANCE
        variance = posterior.fallback_variances[level_index, coordinate_index] + added_variance
        corrections.row_state[row_index, L2_PENALTY] = 1 / variance + options.l2

        squared_derivative_sums = broadcast_scalar(0)
        for first_draw in range(0, len(buffers.gradients), LANE_COUNT):
            derivatives = compute_score_derivative(
                posterior, terms, term_index, workspace, coordinate_index, first_draw
            )
            derivatives = derivatives * load_vector(buffers.draw_mask, first_draw)
            derivatives = minimum(maximum(derivatives, -MAX_SPARSE_VALUE), MAX_SPARSE_VALUE)
            store_vector(
                buffers.gradients, first_draw, derivatives * load_vector(buffers.errors, first_draw)
            )
            squared_derivative_sums += derivatives * derivatives
        mean_squared_derivative = sum_lanes(squared_derivative_sums) / len(posterior.bias)
        _update_parameter(
            corrections,
            _NEW_LEVEL_ALPHA_MULTIPLIER * options.alpha,
            options.beta,
            row_index,
            label_variance,
            mean_squared_derivative,
            buffers.gradients,
            1.0,  # `gradient_scale`: `buffers.gradients` already includes h.
            buffers,
        )


@inline_kernel
def _update_parameter(
    corrections: Corrections,
    alpha: float,
    beta: float,
    row_index: int,
    label_variance: float,
    mean_squared_derivative: float,
    gradients: Float32Array,
    gradient_scale: float,
    buffers: _Buffers,
) -> None:
    """Apply the update in the module docstring to the parameter in row `row_index`.

    g is `gradient_scale * gradients`, p (1 - p) is `label_variance`, and mean(h^2) is
    `mean_squared_derivative`. If the root mean square of h has ever exceeded 1, the update acts as
    if h were divided by the highest such value, so that it stays stable for large feature values.
    """
    # An unsigned index skips Numba's check for negative indices.
    row_index = np.uint32(row_index)  # type: ignore[assignment]
    row_state = corrections.row_state[row_index]
    if mean_squared_derivative > row_state[MAX_DERIVATIVE] ** 2 or row_state[MAX_DERIVATIVE] == 0:
        row_state[MAX_DERIVATIVE] = max(np.sqrt(mean_squared_derivative), 1)
    max_derivative = row_state[MAX_DERIVATIVE]

    previous_sqrt_n = np.sqrt(row_state[SQUARED_GRADIENT_SUM])
    row_state[SQUARED_GRADIENT_SUM] += label_variance * mean_squared_derivative
    sqrt_n = np.sqrt(row_state[SQUARED_GRADIENT_SUM])
    inverse_alpha = max_derivative * np.float32(1 / alpha)
    sigma = (sqrt_n - previous_sqrt_n) * inverse_alpha
    for first_draw in range(0, len(buffers.errors), LANE_COUNT):
        scaled_gradients = load_vector(gradients, first_draw) * gradient_scale
        z_change = scaled_gradients - sigma * compute_correction(corrections, row_index, first_draw)
        z_sums = load_vector(corrections.z_sums, (row_index, first_draw)) + z_change
        store_vector(corrections.z_sums, (row_index, first_draw), z_sums)
    row_state[LEARNING_RATE] = np.float32(1) / (
        (np.float32(beta) * max_derivative + sqrt_n) * inverse_alpha + row_state[L2_PENALTY]
    )
    buffers.changed_row_mask[row_index] = True
