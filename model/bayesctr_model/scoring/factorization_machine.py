"""Compute the factorization machine's logit for each row under every posterior draw.

Each SIMD lane processes one draw. A row's score s (its logit) and its factor sum q are built
incrementally. Adding a level with weight w, factors v and feature value x takes O(rank) time:

    s += x w + <x v, q>
    q += x v

A row is a candidate, and it overrides each context field that it sets. The fields that no row
overrides are summed once per request. Each row then adds its remaining fields to a copy of those
sums. In a loop that steps by `LANE_COUNT`, `draw_index` is the draw in the first lane.

The variables `value` and `values` hold x. In comments and in other names, such as `value_effect`
and `value_hash`, a value is a field's value, such as one ad's id.
"""

from collections.abc import Sized
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array, UInt64Array
from bayesctr_common.kernels.hash_table import hash_field_key
from bayesctr_common.kernels.jit import as_runtime_value, gil_kernel, inline_kernel, noinline_kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    assume,
    broadcast_scalar,
    load_vector,
    prefetch,
    sqrt,
    store_vector,
    sum_lanes,
    to_float32,
)
from bayesctr_featurestore.encoding.encoder import SparseFeatures
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.encoding.vocabulary import Vocabulary, find_level
from bayesctr_model.corrections import (
    BIAS_ROW,
    LEARNING_RATE,
    NO_SLOT,
    Corrections,
    compute_correction,
    find_online_slot,
    get_slot_first_row,
)
from bayesctr_model.posterior import Posterior
from bayesctr_model.scoring.linear_link import convert_score_to_logit

END_OF_LIST = -1
_NOT_OVERRIDDEN = -1
_PREFETCH_DISTANCE = 16
"""The number of entries by which prefetching runs ahead of the vocabulary lookups."""

# The shape of a model with the default rank (8 factors, plus the weight) and draw count. Numba
# treats the length of a tuple as a compile-time constant, so it unrolls the loops over these axes.
_DEFAULT_COORDINATE_AXIS = (0,) * 9
_DEFAULT_DRAW_AXIS = (0,) * 32


class Scorer(NamedTuple):
    """The parameters that scoring reads.

    Attributes:
        posterior: The posterior draws.
        corrections: The deltas from online learning.
        normal_deviates: A table of standard normal deviates with one column per draw, for sampling
            the parameters of values that have no level of their own.
        link_mean_rate: The mean click rate if the model was fitted with a Gaussian likelihood (see
            `LinearizedLink`), or 0 for a logistic likelihood.
    """

    posterior: Posterior
    corrections: Corrections
    normal_deviates: Float32Array
    link_mean_rate: float


class Terms(NamedTuple):
    """The entries of a request with their levels, in singly linked lists.

    A term is an entry together with its level. The terms are the request's entries, followed by one
    "missing" entry for each field. Each row has a list of its own terms. Each field has a list of
    default terms, which apply to the rows that do not set the field.

    Attributes:
        fields: The field index of each term.
        keys: The key of each term.
        values: The feature value x of each term.
        level_ids: The level id of each term.
        next_term: The index of the next term in each term's list, or `END_OF_LIST`.
        row_heads: The index of each row's first term, or `END_OF_LIST` if it sets no field.
        context_heads: The index of each field's first default term. That is a term of the context,
            or the "missing" term if the context does not set the field.
        last_overriding_row: For each field, the index of the last scored row that set the field.
            Before scoring, it is the row count, or `_NOT_OVERRIDDEN` if no row sets the field.
    """

    fields: Int32Array
    keys: UInt64Array
    values: Float32Array
    level_ids: Int32Array
    next_term: Int32Array
    row_heads: Int32Array
    context_heads: Int32Array
    last_overriding_row: Int32Array


class ScoringWorkspace(NamedTuple):
    """Scratch memory for scoring one row at a time.

    Attributes:
        context_sums: s and then q over the fields that no row overrides, with shape
            (rank + 1, padded draw count).
        row_sums: s and then q over all terms of the current row, with the same shape.
        fallback_terms: The indices of the current row's terms that have a fallback level. The terms
            that `context_sums` includes are first.
        value_effect: For each draw, how much one fallback term's value changes s relative to its
            fallback level, with the mean over the draws subtracted.
    """

    context_sums: Float32Array
    row_sums: Float32Array
    fallback_terms: Int32Array
    value_effect: Float32Array


@gil_kernel
def score_features(
    scorer: Scorer, vocabulary: Vocabulary, features: SparseFeatures, offsets: Float32Array
) -> Float32Array:
    """Compute the logit of each row under each draw.

    Args:
        scorer: The model's parameters.
        vocabulary: The model's vocabulary.
        features: The entries of the spec's fields. Row -1 is the context.
        offsets: For each row, a constant to add to all of its logits.

    Returns:
        An array of shape (2, row count, draw count), with the last two axes padded to whole SIMD
        vectors. Element 0 holds the logits, whose mean click rate is the prediction. Element 1
        holds extra noise from values with a fallback level. That noise widens the interval but must
        not shift the mean, because the fallback level's parameters already average over it.
    """
    row_count = len(offsets)
    terms, workspace = prepare_scoring(scorer.posterior, vocabulary, features, row_count)
    padded_row_count = -(-row_count // LANE_COUNT) * LANE_COUNT
    logits = np.zeros((2, padded_row_count, len(workspace.value_effect)), np.float32)
    _score_rows(scorer, terms, workspace, offsets, logits)
    return logits


@gil_kernel
def prepare_scoring(
    posterior: Posterior, vocabulary: Vocabulary, features: SparseFeatures, row_count: int
) -> tuple[Terms, ScoringWorkspace]:
    """Look up the level of each entry, and allocate scratch memory.

    Args:
        posterior: The model's posterior.
        vocabulary: The model's vocabulary.
        features: The entries of the spec's fields. Row -1 is the context.
        row_count: The number of rows, excluding the context.

    Returns:
        The terms, and a workspace whose `context_sums` contain only the bias.
    """
    field_count = len(vocabulary.bin_offsets) - 1
    term_count = len(features.keys) + field_count
    terms = Terms(
        fields=np.empty(term_count, np.int32),
        keys=np.empty(term_count, np.uint64),
        values=np.empty(term_count, np.float32),
        level_ids=np.empty(term_count, np.int32),
        next_term=np.empty(term_count, np.int32),
        row_heads=np.empty(row_count, np.int32),
        context_heads=np.empty(field_count, np.int32),
        last_overriding_row=np.empty(field_count, np.int32),
    )
    _fill_terms(vocabulary, features, terms)

    _, coordinate_count, padded_draw_count = posterior.parameters.shape
    context_sums = np.zeros((coordinate_count, padded_draw_count), np.float32)
    for draw_index in range(len(posterior.bias)):
        context_sums[0, draw_index] = posterior.bias[draw_index]
    workspace = ScoringWorkspace(
        context_sums=context_sums,
        row_sums=np.empty((coordinate_count, padded_draw_count), np.float32),
        fallback_terms=np.empty(term_count, np.int32),
        value_effect=np.empty(padded_draw_count, np.float32),
    )
    return terms, workspace


@inline_kernel
def _fill_terms(vocabulary: Vocabulary, features: SparseFeatures, terms: Terms) -> None:
    """Copy the entries to `terms`, look up their levels, and build the linked lists.

    The terms are prepended in reverse order, so each list has the order of the entries.
    """
    entry_count = len(features.keys)
    row_heads = terms.row_heads
    context_heads = terms.context_heads
    for row in range(len(row_heads)):
        row_heads[row] = END_OF_LIST
    for term_index in range(max(entry_count - _PREFETCH_DISTANCE, 0), entry_count):
        _prefetch_bucket(vocabulary, features, term_index)

    for term_index in range(len(terms.keys) - 1, -1, -1):
        if term_index >= entry_count:  # The "missing" term of a field.
            field_index = term_index - entry_count
            key = MISSING_KEY
            value = np.float32(1)
            terms.next_term[term_index] = END_OF_LIST
            context_heads[field_index] = term_index
            terms.last_overriding_row[field_index] = _NOT_OVERRIDDEN
        else:
            if term_index >= _PREFETCH_DISTANCE:
                _prefetch_bucket(vocabulary, features, term_index - _PREFETCH_DISTANCE)
            field_index = features.fields[term_index]
            key = features.keys[term_index]
            value = features.values[term_index]
            row = features.rows[term_index]
            if row < 0:  # The context's entries replace the field's "missing" term.
                head_index = context_heads[field_index]
                terms.next_term[term_index] = (
                    head_index if head_index < entry_count else END_OF_LIST
                )
                context_heads[field_index] = term_index
            else:
                terms.next_term[term_index] = row_heads[row]
                row_heads[row] = term_index
                terms.last_overriding_row[field_index] = len(row_heads)
        terms.fields[term_index] = field_index
        terms.keys[term_index] = key
        terms.values[term_index] = value
        terms.level_ids[term_index] = find_level(vocabulary, field_index, key)


@inline_kernel
def _prefetch_bucket(vocabulary: Vocabulary, features: SparseFeatures, entry_index: int) -> None:
    """Start loading the vocabulary bucket of an entry into the CPU cache."""
    value_hash = hash_field_key(
        features.fields[np.uint32(entry_index)], features.keys[np.uint32(entry_index)]
    )
    bucket_index = value_hash & np.uint64(len(vocabulary.bucket_hashes) - 1)
    prefetch(vocabulary.bucket_hashes, bucket_index)
    prefetch(vocabulary.bucket_levels, bucket_index)


@inline_kernel
def list_row_terms(terms: Terms, row: int, output: Int32Array) -> int:
    """List the terms of one row, including the defaults that it does not override.

    Args:
        terms: The terms of all rows. This updates `last_overriding_row`.
        row: The row index.
        output: Receives the indices of the terms.

    Returns:
        The number of terms written.
    """
    term_count = 0
    term_index = terms.row_heads[row]
    while term_index != END_OF_LIST:
        output[term_count] = term_index
        term_count += 1
        terms.last_overriding_row[terms.fields[term_index]] = row
        term_index = terms.next_term[term_index]
    for field_index, term_index in enumerate(terms.context_heads):
        while term_index != END_OF_LIST and terms.last_overriding_row[field_index] != row:
            output[term_count] = term_index
            term_count += 1
            term_index = terms.next_term[term_index]
    return term_count


@inline_kernel
def _score_rows(
    scorer: Scorer,
    terms: Terms,
    workspace: ScoringWorkspace,
    offsets: Float32Array,
    logits: Float32Array,
) -> None:
    """Sum the fields that no row overrides, and then score each row into `logits`."""
    context_fallback_count = as_runtime_value(0)
    for term_index in terms.context_heads:
        prefetch_level(scorer, terms.level_ids[term_index])
    for field_index, head_index in enumerate(terms.context_heads):
        if terms.last_overriding_row[field_index] < 0:  # `_NOT_OVERRIDDEN`
            context_fallback_count = _add_term_list(
                scorer,
                terms,
                head_index,
                workspace.context_sums,
                workspace.fallback_terms,
                context_fallback_count,
            )

    row_count = len(terms.row_heads)
    for row in range(row_count):
        term_index = terms.row_heads[min(row + 1, row_count - 1)]  # Prefetch the next row's levels.
        while term_index != END_OF_LIST:
            prefetch_level(scorer, terms.level_ids[term_index])
            term_index = terms.next_term[term_index]
        score_row(
            scorer,
            terms,
            workspace,
            context_fallback_count,
            row,
            offsets[row],
            logits[0, row],
            logits[1, row],
        )


@inline_kernel
def score_row(
    scorer: Scorer,
    terms: Terms,
    workspace: ScoringWorkspace,
    context_fallback_count: int,
    row: int,
    offset: float,
    logits: Float32Array,
    extra_noise: Float32Array,
) -> None:
    """Score one row under every draw, and leave its s and q in `workspace.row_sums`.

    Unlike `logits`, the s in `row_sums` excludes `offset`, the online correction of the bias, and
    the sampled effects of values that have a fallback level.

    Args:
        scorer: The model's parameters.
        terms: The terms of all rows. This updates `last_overriding_row`.
        workspace: Scratch memory whose `context_sums` cover the fields that no row overrides.
        context_fallback_count: The number of `fallback_terms` that belong to `context_sums`.
        row: The row index.
        offset: The row's logit offset: a constant to add to its logit under every draw.
        logits: Receives the logit under each draw.
        extra_noise: Receives the extra noise under each draw, as `score_features` describes it.
    """
    row_sums = workspace.row_sums
    fallback_terms = workspace.fallback_terms
    for coordinate in range(len(row_sums)):
        for draw_index in range(0, len(logits), LANE_COUNT):
            context_sum = load_vector(workspace.context_sums, (coordinate, draw_index))
            store_vector(row_sums, (coordinate, draw_index), context_sum)

    # Add the row's own terms, and then the defaults of the fields that only other rows override.
    fallback_count = _add_term_list(
        scorer, terms, terms.row_heads[row], row_sums, fallback_terms, context_fallback_count
    )
    term_index = terms.row_heads[row]
    while term_index != END_OF_LIST:
        terms.last_overriding_row[terms.fields[term_index]] = row
        term_index = terms.next_term[term_index]
    for field_index, head_index in enumerate(terms.context_heads):
        if (
            terms.last_overriding_row[field_index] >= 0
            and terms.last_overriding_row[field_index] != row
        ):
            fallback_count = _add_term_list(
                scorer, terms, head_index, row_sums, fallback_terms, fallback_count
            )

    for draw_index in range(0, len(logits), LANE_COUNT):
        intercept = offset + compute_correction(scorer.corrections, BIAS_ROW, draw_index)
        store_vector(logits, draw_index, load_vector(row_sums, (0, draw_index)) + intercept)
        store_vector(extra_noise, draw_index, broadcast_scalar(0))

    # Split each fallback value's effect between `logits`, where it shifts the mean click rate, and
    # `extra_noise`, where it does not. The fallback level's parameters already include the shift
    # for `explained_variance_fraction` of the variance, so `logits` gets only the other fraction.
    for term_index in fallback_terms[:fallback_count]:
        mean_effect = _sample_value_effect(scorer, terms, term_index, workspace)
        logit_scale = np.sqrt(
            1 - scorer.posterior.explained_variance_fraction[terms.level_ids[term_index]]
        )
        for draw_index in range(0, len(logits), LANE_COUNT):
            effect = load_vector(workspace.value_effect, draw_index)
            store_vector(
                logits,
                draw_index,
                load_vector(logits, draw_index) + mean_effect + logit_scale * effect,
            )
            noise = load_vector(extra_noise, draw_index) + (1 - logit_scale) * effect
            store_vector(extra_noise, draw_index, noise)
    if scorer.link_mean_rate:
        _apply_linearized_link(scorer.link_mean_rate, logits, extra_noise)


@noinline_kernel
def _apply_linearized_link(
    mean_rate: float, logits: Float32Array, extra_noise: Float32Array
) -> None:
    """Convert a Gaussian-likelihood model's scores and extra noise to exact logits, in place."""
    for draw_index in range(0, len(logits), LANE_COUNT):
        scores = load_vector(logits, draw_index)
        store_vector(logits, draw_index, convert_score_to_logit(mean_rate, scores))
        noisy_logits = convert_score_to_logit(
            mean_rate, scores + load_vector(extra_noise, draw_index)
        )
        store_vector(extra_noise, draw_index, noisy_logits - load_vector(logits, draw_index))


@noinline_kernel
def _add_term_list(
    scorer: Scorer,
    terms: Terms,
    term_index: int,
    sums: Float32Array,
    fallback_terms: Int32Array,
    fallback_count: int,
) -> int:
    """Add the linked list that starts at the term with index `term_index` to `sums`.

    Append the indices of the terms that have a fallback level to `fallback_terms`, and return the
    new `fallback_count`.
    """
    while term_index != END_OF_LIST:
        unsigned_index = np.uint32(term_index)  # Numba omits the check for a negative index.
        level_id = np.uint32(terms.level_ids[unsigned_index])
        value = terms.values[unsigned_index]
        if sums.shape == (len(_DEFAULT_COORDINATE_AXIS), len(_DEFAULT_DRAW_AXIS)):
            _add_level(scorer, level_id, value, sums, _DEFAULT_COORDINATE_AXIS, _DEFAULT_DRAW_AXIS)
        else:  # `sums` and `sums[0]` have the lengths of the coordinate axis and the draw axis.
            _add_level(scorer, level_id, value, sums, sums, sums[0])
        # To avoid a branch, write every term and advance only past those with a fallback level.
        # `explained_variance_fraction` has one element per fallback level, and fallback levels have
        # the lowest ids.
        fallback_terms[np.uint32(fallback_count)] = term_index
        fallback_count += int(level_id < len(scorer.posterior.explained_variance_fraction))
        term_index = terms.next_term[unsigned_index]
    return fallback_count


@inline_kernel
def _add_level(
    scorer: Scorer,
    level_id: np.uint32,
    value: float,
    sums: Float32Array,
    coordinate_axis: Sized,
    draw_axis: Sized,
) -> None:
    """Update `sums` with s += x w + <x v, q> and q += x v.

    x is `value`, and w includes its online correction. Only the lengths of `coordinate_axis` and
    `draw_axis` are used. They equal the shape of `sums`.
    """
    parameters = scorer.posterior.parameters
    corrections = scorer.corrections
    coordinate_count = len(coordinate_axis)
    padded_draw_count = len(draw_axis)
    correction_row_index = level_id + np.uint64(1)  # Row 0 is the bias.
    assume(parameters.shape[1] == coordinate_count)
    assume(parameters.shape[2] == padded_draw_count)
    assume(sums.shape[1] == padded_draw_count)
    scale = value * scorer.posterior.quantization_steps[level_id]
    has_correction = corrections.row_state[correction_row_index, LEARNING_RATE] > 0
    for draw_index in range(0, padded_draw_count, LANE_COUNT):
        unscaled_increment = to_float32(load_vector(parameters, (level_id, 0, draw_index)))
        for coordinate in range(1, coordinate_count):
            factor = to_float32(load_vector(parameters, (level_id, coordinate, draw_index)))
            factor_sum = load_vector(sums, (coordinate, draw_index))
            unscaled_increment += factor * factor_sum
            store_vector(sums, (coordinate, draw_index), factor_sum + scale * factor)
        score = load_vector(sums, (0, draw_index)) + scale * unscaled_increment
        if has_correction:
            score += value * compute_correction(corrections, int(correction_row_index), draw_index)
        store_vector(sums, (0, draw_index), score)


@inline_kernel
def prefetch_level(scorer: Scorer, level_id: int) -> None:
    """Start loading the parameters of a level into the CPU cache.

    Args:
        scorer: The model's parameters.
        level_id: The id of a level that is about to be scored.
    """
    for coordinate in range(scorer.posterior.parameters.shape[1]):
        prefetch(scorer.posterior.parameters, (np.uint32(level_id), coordinate, 0))
    prefetch(scorer.posterior.quantization_steps, np.uint32(level_id))
    prefetch(scorer.corrections.row_state, (np.uint32(1 + level_id), 0))


@inline_kernel
def compute_score_derivative(
    posterior: Posterior,
    terms: Terms,
    term_index: int,
    workspace: ScoringWorkspace,
    coordinate: int,
    first_draw_index: int,
) -> SimdVector:
    """Compute h, the derivative of s with respect to one coordinate of a term's level.

    Args:
        posterior: The model's posterior.
        terms: The terms of all rows.
        term_index: The index of a term of the current row.
        workspace: Scratch memory in which `score_row` has left the row's sums.
        coordinate: 0 for the weight, or from 1 to rank for a factor.
        first_draw_index: The index of the draw in the first SIMD lane.

    Returns:
        x for the weight, or x (q - x v) for a factor, with one draw per lane.
    """
    level_id = terms.level_ids[term_index]
    value = terms.values[term_index]
    if coordinate == 0:
        return broadcast_scalar(value)
    quantized_factor = to_float32(
        load_vector(posterior.parameters, (level_id, coordinate, first_draw_index))
    )
    contribution = value * posterior.quantization_steps[level_id] * quantized_factor
    return value * (load_vector(workspace.row_sums, (coordinate, first_draw_index)) - contribution)


@inline_kernel
def _sample_value_effect(
    scorer: Scorer, terms: Terms, term_index: int, workspace: ScoringWorkspace
) -> float:
    """Sample how much a value changes s relative to its fallback level.

    The effect is a sample from the prior, plus any corrections in the value's online slot. Return
    the corrections' mean effect over the draws, and write the remaining zero-mean effect to
    `workspace.value_effect`.

    The value's hash selects the normal deviates. All replicas therefore use the same deviates for a
    value, while two new ads usually get different deviates.
    """
    posterior, corrections, deviates, _ = scorer
    value_effect = workspace.value_effect
    level_id = terms.level_ids[term_index]
    value_hash = hash_field_key(terms.fields[term_index], terms.keys[term_index])
    variances = posterior.fallback_variances[level_id]
    deviate_row_index = np.int64(value_hash % np.uint64(len(deviates)))
    slot_index = find_online_slot(posterior, corrections, level_id, value_hash)
    slot_first_row = get_slot_first_row(posterior, slot_index)
    # A positive learning rate means that a row of `corrections` has been updated. The slot's last
    # row is a factor, unless the rank is 0.
    has_factor_corrections = (
        slot_index != NO_SLOT
        and corrections.row_state[slot_first_row + len(variances) - 1, LEARNING_RATE] > 0
    )

    # The mean from `effect_sum` centers `value_effect`. Without factor corrections, `effect_sum`
    # omits `prior_effect`, which then uses one row of `deviates`, and each row has mean 0.
    online_effect_sum = effect_sum = broadcast_scalar(0)
    for draw_index in range(0, len(value_effect), LANE_COUNT):
        online_effect = prior_effect = broadcast_scalar(0)
        if has_factor_corrections:  # Each coordinate has a prior sample and a correction to it.
            for coordinate in range(len(variances)):
                derivative = compute_score_derivative(
                    posterior, terms, term_index, workspace, coordinate, draw_index
                )
                correction = compute_correction(
                    corrections, slot_first_row + coordinate, draw_index
                )
                online_effect += derivative * correction
                deviate = load_vector(
                    deviates, ((deviate_row_index + coordinate) % len(deviates), draw_index)
                )
                prior_effect += derivative * np.sqrt(variances[coordinate]) * deviate
            effect_sum += prior_effect
        else:  # The sum over the coordinates is normal, so one deviate is enough.
            prior_variance = broadcast_scalar(0)
            for coordinate in range(len(variances)):
                derivative = compute_score_derivative(
                    posterior, terms, term_index, workspace, coordinate, draw_index
                )
                prior_variance += variances[coordinate] * derivative * derivative
            prior_effect = sqrt(prior_variance) * load_vector(
                deviates, (deviate_row_index, draw_index)
            )
            if slot_index != NO_SLOT:
                online_effect = terms.values[term_index] * compute_correction(
                    corrections, slot_first_row, draw_index
                )
        store_vector(value_effect, draw_index, prior_effect + online_effect)
        online_effect_sum = online_effect_sum + online_effect
        effect_sum = effect_sum + online_effect

    draw_count = len(posterior.bias)
    for draw_index in range(0, len(value_effect), LANE_COUNT):
        centered_effect = load_vector(value_effect, draw_index) - sum_lanes(effect_sum) / draw_count
        store_vector(value_effect, draw_index, centered_effect)
    return float(sum_lanes(online_effect_sum) / draw_count)
