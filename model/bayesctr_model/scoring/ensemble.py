"""Combine the Sparse Factorization Machine (SFM) with other base learners by stacking logits:

    logit(ctr) = c + sum_k a_k logit_k      over the base learners k

The base learners are the SFM, a logistic regression trained by FTRL, a field-aware factorization
machine (FFM), and gradient-boosted trees.

One logit offset is added to all of a row's SFM draws, so that their mean click rate is the stacked
ctr. The draws therefore keep their variation, and online corrections apply on top of the offset
without being scaled by a_k.

A cold-start row lacks a field that is rarely missing, or has an unseen value in a field where
unseen values are rare, such as a new ad. All other rows are warm. Each row type has its own
stacking weights a and intercept c, because the base learner that is most accurate on warm rows may
be inaccurate on cold-start rows.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int32Array
from bayesctr_common.array_validation import (
    validate_finite,
    validate_layout,
    validate_range,
    validate_shape,
)
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.jit import gil_kernel, inline_kernel, noinline_kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    load_vector,
    store_vector,
)
from bayesctr_common.kernels.simd_math import exp, load_column, log, maximum, minimum
from bayesctr_featurestore.encoding.encoder import SparseFeatures
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD, Vocabulary
from bayesctr_model.corrections import SLOT_COUNT_MULTIPLE, Corrections
from bayesctr_model.scoring.factorization_machine import (
    Scorer,
    Terms,
    list_row_terms,
    prepare_scoring,
    score_features,
)
from bayesctr_model.scoring.ffm import FACTOR_GROUP_SIZE, create_ffm_workspace, score_ffm_row
from bayesctr_model.scoring.posterior_summary import MAX_LOGIT
from bayesctr_model.scoring.target_statistics import (
    EMPTY_TARGET_STATISTICS,
    TargetStatistics,
    look_up_terms,
    write_tree_features,
)
from bayesctr_model.scoring.trees import (
    EMPTY_DEPTHWISE_FOREST,
    EMPTY_OBLIVIOUS_FOREST,
    Forest,
    add_depthwise_scores,
    add_oblivious_scores,
)

BASE_LEARNER_NAMES = "sfm", "ftrl", "ffm", "trees"
_BASE_LEARNER_COUNT = len(BASE_LEARNER_NAMES)
# The column indices of `StackingWeights.weights`.
SFM, FTRL, FFM, TREES, INTERCEPT = range(_BASE_LEARNER_COUNT + 1)
# The row types, which are the row indices of `StackingWeights.weights`.
_ROW_TYPE_COUNT = 2
WARM, COLD_START = range(_ROW_TYPE_COUNT)

_MAX_ABSOLUTE_LOGIT = 30.0
_NEWTON_ITERATION_COUNT = 5
_MIN_NEWTON_DERIVATIVE = 0.25
"""A lower bound on the divisor of a Newton step in `_solve_offsets`, which limits the step size."""


class Embeddings(NamedTuple):
    """The parameters of the FTRL and FFM base learners, in an embedding table.

    Attributes:
        row_indices: For each level, the index of its embedding in `ftrl_weights`, `ffm_fields` and
            `ffm_parameters`.
        ftrl_weights: The logistic regression weight of each embedding.
        ffm_fields: The FFM field index of each embedding.
        ffm_parameters: The FFM's parameter table, in the layout that `scoring.ffm` describes.
        ffm_field_count: The number of FFM fields, padded to an even number, with shape (1,).
    """

    row_indices: Int32Array
    ftrl_weights: Float32Array
    ffm_fields: Int32Array
    ffm_parameters: Float32Array
    ffm_field_count: Int32Array

    def validate(self, level_count: int) -> None:
        """Reject arrays with which scoring would read out of bounds.

        Args:
            level_count: The number of levels in the posterior.

        Raises:
            InputError: An array is inconsistent with the others or with `level_count`.
        """
        validate_shape("embeddings.ffm_field_count", self.ffm_field_count, (1,))
        field_count = int(self.ffm_field_count[0])
        if field_count <= 0 or field_count % 2:
            raise InputError(
                f"embeddings.ffm_field_count is {field_count}, expected a positive even number"
            )
        embedding_count, embedding_width = self.ffm_parameters.shape
        factor_width = embedding_width - LANE_COUNT  # The last SIMD vector holds the weight.
        group_width = field_count * FACTOR_GROUP_SIZE
        if factor_width <= 0 or factor_width % group_width:
            raise InputError(
                f"embeddings.ffm_parameters has {embedding_width} columns, "
                f"expected {LANE_COUNT} plus a positive multiple of {group_width}"
            )
        validate_shape("embeddings.row_indices", self.row_indices, (level_count,))
        validate_shape("embeddings.ftrl_weights", self.ftrl_weights, (embedding_count,))
        validate_shape("embeddings.ffm_fields", self.ffm_fields, (embedding_count,))
        validate_range("embeddings.row_indices", self.row_indices, 0, embedding_count - 1)
        validate_range("embeddings.ffm_fields", self.ffm_fields, 0, field_count - 1)


class StackingWeights(NamedTuple):
    """The coefficients that combine the base learners.

    Attributes:
        weights: For warm and for cold-start rows, each base learner's weight and then the
            intercept, with shape (2, 5). Empty if the model has no ensemble.
        is_cold_start: For each fallback level, whether it makes a row a cold-start row.
    """

    weights: Float32Array
    is_cold_start: BoolArray


class Ensemble(NamedTuple):
    """The base learners other than the SFM, and the weights that combine all of them.

    Attributes:
        stacking: The weights of the base learners.
        embeddings: The FTRL and FFM parameters.
        target_statistics: The statistics from which the trees' features are computed.
        oblivious_forest: The oblivious trees.
        depthwise_forest: The depthwise trees. The trees' logit is the sum over both forests.
    """

    stacking: StackingWeights
    embeddings: Embeddings
    target_statistics: TargetStatistics
    oblivious_forest: Forest
    depthwise_forest: Forest

    def validate(self, field_count: int, level_count: int) -> None:
        """Reject arrays with which scoring would read out of bounds or return NaN.

        Args:
            field_count: The number of fields in the spec.
            level_count: The number of levels in the posterior.

        Raises:
            InputError: An array has the wrong dtype, shape or range.
        """
        for component_name, component in self._asdict().items():
            empty_component = getattr(EMPTY_ENSEMBLE, component_name)
            for array_name, array in component._asdict().items():
                name = f"{component_name}.{array_name}"
                template = getattr(empty_component, array_name)
                validate_layout(name, array, template.dtype, template.ndim)
                validate_finite(name, array)
        if not len(self.stacking.weights):  # Scoring reads no other array.
            return

        fallback_count = FALLBACK_LEVELS_PER_FIELD * field_count
        validate_shape(
            "stacking.weights", self.stacking.weights, (_ROW_TYPE_COUNT, _BASE_LEARNER_COUNT + 1)
        )
        validate_shape("stacking.is_cold_start", self.stacking.is_cold_start, (fallback_count,))
        self.embeddings.validate(level_count)
        self.target_statistics.validate(field_count)
        feature_count = self.target_statistics.feature_count
        self.oblivious_forest.validate("oblivious_forest", EMPTY_OBLIVIOUS_FOREST, feature_count)
        self.depthwise_forest.validate("depthwise_forest", EMPTY_DEPTHWISE_FOREST, feature_count)


EMPTY_ENSEMBLE = Ensemble(
    stacking=StackingWeights(weights=np.zeros((0, 0), np.float32), is_cold_start=np.zeros(0, bool)),
    embeddings=Embeddings(
        row_indices=np.zeros(0, np.int32),
        ftrl_weights=np.zeros(0, np.float32),
        ffm_fields=np.zeros(0, np.int32),
        ffm_parameters=np.zeros((0, 0), np.float32),
        ffm_field_count=np.zeros(0, np.int32),
    ),
    target_statistics=EMPTY_TARGET_STATISTICS,
    oblivious_forest=EMPTY_OBLIVIOUS_FOREST,
    depthwise_forest=EMPTY_DEPTHWISE_FOREST,
)
"""The ensemble of a model that has only the SFM."""


@gil_kernel
def compute_ensemble_offsets(
    ensemble: Ensemble,
    scorer: Scorer,
    vocabulary: Vocabulary,
    features: SparseFeatures,
    row_count: int,
) -> Float32Array:
    """Compute the offset that makes each row's mean SFM click rate equal the stacked prediction.

    Args:
        ensemble: The model's ensemble.
        scorer: The SFM's parameters. The offsets do not depend on its online corrections.
        vocabulary: The model's vocabulary.
        features: The entries of the spec's fields. Row -1 is the context.
        row_count: The number of rows, excluding the context.

    Returns:
        One logit offset for each row. All are 0 for `EMPTY_ENSEMBLE`.
    """
    padded_row_count = -(-row_count // LANE_COUNT) * LANE_COUNT
    offsets = np.zeros(padded_row_count, np.float32)
    if len(ensemble.stacking.weights):
        # With no occupied online slots and an infinite L1 penalty, every correction is 0.
        zero_corrections = Corrections(
            z_sums=scorer.corrections.z_sums,
            row_state=scorer.corrections.row_state,
            slot_keys=np.zeros(SLOT_COUNT_MULTIPLE, np.uint64),
            l1_penalty=np.inf,
        )
        uncorrected_scorer = Scorer(
            posterior=scorer.posterior,
            corrections=zero_corrections,
            normal_deviates=scorer.normal_deviates,
            link_mean_rate=0.0,
        )
        # Element 0 of the result of `score_features` is the logits without extra noise.
        zero_offsets = offsets[:row_count]
        sfm_logits = score_features(uncorrected_scorer, vocabulary, features, zero_offsets)[0]
        terms, _ = prepare_scoring(scorer.posterior, vocabulary, features, row_count)
        scores, row_types = score_base_learners(ensemble, vocabulary, terms)
        draw_odds = np.empty((len(scorer.posterior.bias), LANE_COUNT), np.float32)
        _solve_offsets(ensemble.stacking.weights, row_types, scores, sfm_logits, draw_odds, offsets)
    return offsets[:row_count]


@gil_kernel
def score_base_learners(
    ensemble: Ensemble, vocabulary: Vocabulary, terms: Terms
) -> tuple[Float32Array, Int32Array]:
    """Compute the logits of the FTRL, FFM and tree base learners.

    Args:
        ensemble: The model's ensemble, which must not be empty.
        vocabulary: The model's vocabulary.
        terms: The entries of all rows with their levels, from `prepare_scoring`.

    Returns:
        scores: The logits, with shape (base learner count, padded row count). `scores[SFM]` is 0.
        row_types: The type of each row, `WARM` or `COLD_START`.
    """
    stacking, embeddings, statistics, oblivious_forest, depthwise_forest = ensemble
    row_count = len(terms.row_heads)
    padded_row_count = -(-row_count // LANE_COUNT) * LANE_COUNT
    scores = np.zeros((_BASE_LEARNER_COUNT, padded_row_count), np.float32)
    row_types = np.zeros(padded_row_count, np.int32)

    # Scratch arrays for the entries of one row.
    term_count = len(terms.keys)
    row_term_indices = np.empty(term_count, np.int32)
    embedding_indices = np.empty(term_count, np.int32)
    values = np.empty(term_count, np.float32)
    factor_width = embeddings.ffm_parameters.shape[1] - LANE_COUNT
    ffm_workspace = create_ffm_workspace(embeddings.ffm_field_count[0], factor_width)

    # Scratch arrays for the trees, which score a batch of `LANE_COUNT` rows at a time.
    has_trees = len(statistics.field_block_indices) > 0
    cross_count, block_count = statistics.crosses.shape
    term_hashes = np.empty(term_count, np.uint64)
    term_statistics = np.empty(term_count, np.uint64)
    group_hashes = np.empty(block_count + cross_count, np.uint64)
    # Each block and cross has a count code and a rate code. Each block also has a numeric value.
    row_features = np.empty(2 * len(group_hashes) + block_count, np.float32)
    batch_features = np.zeros((len(row_features), LANE_COUNT), np.float32)
    if has_trees:
        look_up_terms(statistics, vocabulary, terms, term_hashes, term_statistics)

    for row in range(row_count):
        entry_count = list_row_terms(terms, row, row_term_indices)
        for entry_index in range(entry_count):
            level_id = terms.level_ids[row_term_indices[entry_index]]
            values[entry_index] = terms.values[row_term_indices[entry_index]]
            embedding_indices[entry_index] = embeddings.row_indices[level_id]
            scores[FTRL, row] += (
                values[entry_index] * embeddings.ftrl_weights[embedding_indices[entry_index]]
            )
            # Fallback levels have the lowest ids, and `COLD_START` is 1.
            row_types[row] |= (
                level_id < len(stacking.is_cold_start) and stacking.is_cold_start[level_id]
            )

        linear_term, interaction_term = score_ffm_row(
            embeddings.ffm_parameters,
            embeddings.ffm_fields,
            embedding_indices[:entry_count],
            values,
            ffm_workspace,
        )
        scores[FFM, row] = linear_term + interaction_term

        if has_trees:
            write_tree_features(
                statistics,
                terms,
                row_term_indices[:entry_count],
                term_hashes,
                term_statistics,
                group_hashes,
                row_features,
            )
            lane = row % LANE_COUNT
            for feature_index in range(len(row_features)):
                batch_features[feature_index, lane] = row_features[feature_index]
            if lane == LANE_COUNT - 1 or row == row_count - 1:
                batch_scores = scores[TREES, row - lane :]
                add_oblivious_scores(oblivious_forest, batch_features, batch_scores)
                add_depthwise_scores(depthwise_forest, batch_features, batch_scores)
    return scores, row_types


@noinline_kernel
def _solve_offsets(
    weights: Float32Array,
    row_types: Int32Array,
    scores: Float32Array,
    sfm_logits: Float32Array,
    draw_odds: Float32Array,
    offsets: Float32Array,
) -> None:
    """Solve logit(mean(sigmoid(sfm_logits + offset))) = the stacked logit, by Newton's method.

    Write each row's approximate solution to `offsets`, and the logit of its mean SFM click rate
    without the offset to `scores[SFM]`. `draw_odds` is scratch memory.
    """
    for first_row_index in range(0, len(offsets), LANE_COUNT):
        for draw_index in range(len(draw_odds)):
            odds = exp(_clip_logits(load_column(sfm_logits, first_row_index, draw_index)))
            store_vector(draw_odds, (draw_index, 0), odds)
        offset = broadcast_scalar(0)
        logit, derivative = _compute_logit_of_mean(draw_odds, offset)
        store_vector(scores, (SFM, first_row_index), logit)

        # `offsets` temporarily holds the stacked logit of each row.
        for row in range(first_row_index, first_row_index + LANE_COUNT):
            offsets[row] = weights[row_types[row], INTERCEPT]
            for learner_index in range(_BASE_LEARNER_COUNT):
                offsets[row] += weights[row_types[row], learner_index] * scores[learner_index, row]
        target_logit = minimum(_clip_logits(load_vector(offsets, first_row_index)), MAX_LOGIT)

        for _ in range(_NEWTON_ITERATION_COUNT):
            step = (target_logit - logit) / maximum(derivative, _MIN_NEWTON_DERIVATIVE)
            offset = _clip_logits(offset + step)
            logit, derivative = _compute_logit_of_mean(draw_odds, offset)
        store_vector(offsets, first_row_index, offset)


@inline_kernel
def _clip_logits(logits: SimdVector) -> SimdVector:
    return minimum(maximum(logits, -_MAX_ABSOLUTE_LOGIT), _MAX_ABSOLUTE_LOGIT)


@inline_kernel
def _compute_logit_of_mean(
    draw_odds: Float32Array, offset: SimdVector
) -> tuple[SimdVector, SimdVector]:
    """Add `offset` to the logit of each draw, and average the click rates over the draws.

    Return the logit of that mean, and its derivative with respect to `offset`.
    """
    odds_scale = exp(offset)
    click_rate_sum = non_click_rate_sum = variance_sum = broadcast_scalar(0)
    for draw_index in range(len(draw_odds)):
        odds = odds_scale * load_vector(draw_odds, (draw_index, 0))
        non_click_rate = 1 / (1 + odds)
        click_rate_sum = click_rate_sum + odds * non_click_rate
        non_click_rate_sum = non_click_rate_sum + non_click_rate
        variance_sum = variance_sum + odds * non_click_rate * non_click_rate
    logit = log(click_rate_sum / non_click_rate_sum)
    return logit, len(draw_odds) * variance_sum / click_rate_sum / non_click_rate_sum
