"""Implement the preset best: a stacked ensemble of the SFM, FTRL, the FFM and boosted trees.

The SFM is the sparse factorization machine, which the Gibbs sampler trains. FTRL is a logistic
regression, and the FFM is a field-aware factorization machine.

The base learners are trained in two phases. *Tuning* excludes the validation rows, which are the
latest rows, or random rows if there are no timestamps. Those rows then determine the SFM's rank,
the FFM's epoch count, the tree count and the stacking weights. The final training includes them.

`pipeline.fit_model` calls `sample_base_learner_rows`, `fit_stack` and `fit_ensemble_sfm` in that
order. They are separate functions so that `fit_model` can free data between the calls.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float64Array
from bayesctr_featurestore.fitting.column_builder import Column
from bayesctr_model.losses import logit, sigmoid
from bayesctr_model.scoring.ensemble import BASE_LEARNER_NAMES, FTRL, INTERCEPT, WARM
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.data.validation_split import (
    create_validation_split,
    pool_rare_levels,
    shuffle_sort_keys,
)
from bayesctr_trainer.estimators.early_stopping import ValidationSet
from bayesctr_trainer.estimators.gbdt.target_encoding import HashedBlocks, get_block_names
from bayesctr_trainer.estimators.stacking import fit_stacking_weights
from bayesctr_trainer.presets.base_learners import (
    TuningResult,
    fit_base_learners,
    tune_base_learners,
)
from bayesctr_trainer.presets.cold_start import find_cold_start_rows
from bayesctr_trainer.presets.context import FitResult, PresetContext
from bayesctr_trainer.presets.ensemble_parameters import EnsembleParameters
from bayesctr_trainer.presets.gibbs_presets import fit_sfm

TUNING_RANKS = (8, 16, 32)
"""The ranks of the SFM that tuning tries, in order."""
MAX_BASE_LEARNER_ROW_COUNT = 500_000
"""The approximate limit on the training rows of the base learners other than the SFM."""

_TUNING_SWEEP_COUNT = 60
_TUNING_WARMUP_SWEEP_COUNT = 25
_MIN_RANK_GAIN_STANDARD_ERRORS = 2
"""The reduction in validation loss, in standard errors, that a higher rank must exceed."""

# Limits of the final SFM's sampling schedule.
_MAX_CHAIN_COUNT = 2
_MAX_SWEEP_COUNT = 400

_MAX_LISTED_BLOCK_COUNT = 4
"""The block count of a cross above which `_describe_cross` may list the omitted blocks."""


class BaseLearnerSubset(NamedTuple):
    """The rows on which the base learners other than the SFM are trained.

    Attributes:
        row_mask: True for each row of the context's training set that is in the subset.
        training_set: The rows of the subset.
        hashed_blocks: The hashed values of those rows, from which the trees' inputs are computed.
            Unlike in `training_set`, each rare value is distinct.
    """

    row_mask: BoolArray
    training_set: TrainingSet
    hashed_blocks: HashedBlocks


class Stack(NamedTuple):
    """The whole ensemble, except for the final SFM.

    Attributes:
        sfm_rank: The rank with which to train the SFM.
        parameters: The stacking weights and the other base learners.
        choices: The tuned hyperparameters, as text for the training summary.
    """

    sfm_rank: int
    parameters: EnsembleParameters
    choices: tuple[str, ...]


class _EnsembleTuning(NamedTuple):
    """The results of tuning, and whether the validation rows were later than the other rows."""

    sfm_rank: int
    base_learner_tuning: TuningResult
    stacking_weights: Float64Array
    is_chronological: bool


def sample_base_learner_rows(
    context: PresetContext, columns: list[Column], is_selected_row: BoolArray
) -> BaseLearnerSubset:
    """Select at most about `MAX_BASE_LEARNER_ROW_COUNT` random rows of the training set.

    Args:
        context: Provides the training set, which must have sort keys, and the seed.
        columns: The values of each field in all rows of the dataset, before negative sampling.
        is_selected_row: True for each row of the dataset that negative sampling selected.

    Returns:
        The subset, which has all rows of a small training set.
    """
    sort_keys = context.training_set.sort_keys
    assert sort_keys is not None
    # Convert the random 64-bit keys to uniform numbers from 0 to 1. With `seed + 1`, they are
    # independent of the random order in `base_learners`, which uses `seed`.
    random_values = shuffle_sort_keys(sort_keys, context.options.seed + 1, by_time=False) / 2.0**64
    row_mask = random_values * len(random_values) < MAX_BASE_LEARNER_ROW_COUNT

    # `row_mask` indexes the rows after negative sampling. Convert it to a mask of all dataset rows.
    dataset_row_mask = is_selected_row.copy()
    dataset_row_mask[is_selected_row] = row_mask
    is_number_field = np.array([field.kind == "number" for field in context.spec.fields])
    return BaseLearnerSubset(
        row_mask=row_mask,
        training_set=context.training_set.select_rows(row_mask),
        hashed_blocks=HashedBlocks.from_columns(
            columns, context.level_metadata, is_number_field, dataset_row_mask
        ),
    )


def fit_stack(context: PresetContext, subset: BaseLearnerSubset) -> Stack:
    """Tune all base learners and the stacking weights, and then train all but the SFM.

    Args:
        context: Provides the training set, the options and the threads.
        subset: The result of `sample_base_learner_rows`.

    Returns:
        The ensemble's parameters, and the rank for `fit_ensemble_sfm`.
    """
    tuning = _tune_ensemble(context, subset)
    learners = fit_base_learners(
        context, subset.training_set, subset.hashed_blocks, tuning.base_learner_tuning
    )
    # The model does not store `learners.biases`, so add their weighted sum to the stacking
    # intercept. The columns `FTRL:INTERCEPT` are the weights of FTRL, the FFM and the trees.
    stacking_weights = tuning.stacking_weights.copy()
    stacking_weights[:, INTERCEPT] += stacking_weights[:, FTRL:INTERCEPT] @ learners.biases
    parameters = EnsembleParameters(
        stacking_weights=stacking_weights.astype(np.float32),
        detects_cold_start=True,
        level_ids=learners.level_ids,
        ftrl_weights=learners.weights,
        ffm_parameters=learners.ffm_parameters,
        target_statistics=learners.target_statistics,
        oblivious_forest=learners.oblivious_forest,
        depthwise_forest=learners.depthwise_forest,
    )
    return Stack(tuning.sfm_rank, parameters, _describe_choices(context, tuning))


def fit_ensemble_sfm(context: PresetContext, rank: int) -> FitResult:
    """Sample the ensemble's SFM on all rows, with lower limits on the chain count and length.

    Args:
        context: Provides the training set, the options and the threads.
        rank: Number of factors per level.

    Returns:
        The posterior draws.
    """
    schedule = context.create_schedule()._replace(
        max_chain_count=_MAX_CHAIN_COUNT, max_sweep_count=_MAX_SWEEP_COUNT
    )
    return fit_sfm(context, rank, schedule)


def _tune_ensemble(context: PresetContext, subset: BaseLearnerSubset) -> _EnsembleTuning:
    """Tune the base learners, and fit the stacking weights to the validation rows in `subset`."""
    level_metadata = context.level_metadata
    tuning_set, is_validation, is_chronological = create_validation_split(context.training_set)
    tuning_set = pool_rare_levels(tuning_set, level_metadata.get_pooled_level_ids())
    # Both validation sets have the same rows. `sfm_validation_set` has their indices in the whole
    # training set, and `validation_set` has their indices in `subset`.
    validation_indices = np.flatnonzero(is_validation & subset.row_mask)
    sfm_validation_set = ValidationSet.from_rows(context.training_set, validation_indices)
    validation_set = ValidationSet.from_rows(
        subset.training_set, np.flatnonzero(is_validation[subset.row_mask])
    )

    sfm_rank, sfm_logits = _select_sfm_rank(context, tuning_set, sfm_validation_set)
    tuning_result = tune_base_learners(
        context, tuning_set.select_rows(subset.row_mask), subset.hashed_blocks, validation_set
    )
    stacking_weights = fit_stacking_weights(
        validation_set,
        np.vstack([sfm_logits, tuning_result.validation_logits]),
        find_cold_start_rows(level_metadata, tuning_set)[validation_indices],
        context.training_set.compute_log_odds(),
        is_chronological,
    )
    return _EnsembleTuning(sfm_rank, tuning_result, stacking_weights, is_chronological)


def _select_sfm_rank(
    context: PresetContext, tuning_set: TrainingSet, validation_set: ValidationSet
) -> tuple[int, Float64Array]:
    """Try `TUNING_RANKS` in order, until a rank does not significantly lower the validation loss.

    Return the last rank that was accepted, and its validation logits. If `options.rank` is set, no
    other rank is tried.
    """
    ranks = TUNING_RANKS if context.options.rank is None else (context.options.rank,)
    best_rank = ranks[0]
    best_logits = _predict_with_sfm(context, tuning_set, best_rank, validation_set)
    for rank in ranks[1:]:
        logits = _predict_with_sfm(context, tuning_set, rank, validation_set)
        best_losses = validation_set.compute_row_losses(best_logits)
        loss_reductions = best_losses - validation_set.compute_row_losses(logits)
        # Each row's reduction is summed over its n impressions, so the row adds reduction^2 / n to
        # the variance of the total.
        standard_error = np.sqrt(
            loss_reductions @ (loss_reductions / validation_set.impression_counts.clip(1))
        )
        if loss_reductions.sum() <= _MIN_RANK_GAIN_STANDARD_ERRORS * standard_error:
            break
        best_rank, best_logits = rank, logits
    return best_rank, best_logits


def _predict_with_sfm(
    context: PresetContext, tuning_set: TrainingSet, rank: int, validation_set: ValidationSet
) -> Float64Array:
    """Run one short chain, and return the logit of each validation row's mean predicted CTR."""
    chain = context.create_chain(tuning_set, rank)
    click_rate_sums = np.zeros(len(validation_set.row_indices))
    for sweep_index in range(_TUNING_SWEEP_COUNT):
        chain.run_sweep()
        if sweep_index >= _TUNING_WARMUP_SWEEP_COUNT:
            scores = chain.row_state.scores[validation_set.row_indices]
            click_rate_sums += sigmoid(scores - validation_set.offsets)
        context.progress("trials", sweep_index + 1, None)
    return logit(click_rate_sums / (_TUNING_SWEEP_COUNT - _TUNING_WARMUP_SWEEP_COUNT))


def _describe_choices(context: PresetContext, tuning: _EnsembleTuning) -> tuple[str, ...]:
    """Format the stacking weights of warm (not cold-start) rows and the tuned hyperparameters."""
    learner_weights = tuning.stacking_weights[WARM, :INTERCEPT]
    weights_text = ", ".join(
        f"{name} {weight:.2f}"
        for name, weight in zip(BASE_LEARNER_NAMES, learner_weights, strict=True)
    )
    split_text = "the latest" if tuning.is_chronological else "random"
    tuning_result = tuning.base_learner_tuning
    block_names = get_block_names(context.level_metadata, context.spec.field_names)
    crosses_text = "; ".join(_describe_cross(block_names, cross) for cross in tuning_result.crosses)
    return (
        f"weights on {split_text} held-out rows: {weights_text}",
        f"rank {tuning.sfm_rank}; FFM epochs: {tuning_result.epoch_count}; "
        f"trees in each forest: {tuning_result.tree_count}",
        f"crosses: {crosses_text or 'none'}",
    )


def _describe_cross(block_names: list[str], block_mask: BoolArray) -> str:
    """Name the blocks that a cross combines. A block is a field, or a part of a multi-valued field.

    If the cross has more than `_MAX_LISTED_BLOCK_COUNT` blocks and more than half of all blocks,
    name the blocks that it omits instead.
    """
    if block_mask.sum() > _MAX_LISTED_BLOCK_COUNT and block_mask.mean() > 0.5:
        return f"all but {', '.join(np.compress(~block_mask, block_names)) or 'none'}"
    return " × ".join(np.compress(block_mask, block_names))
