"""Implement the presets ftrl and ffm, the two models of Efimov (2015).

They are a logistic regression trained by FTRL-Proximal, and a field-aware factorization machine
(FFM). Each is trained by stochastic gradient descent and gives a point estimate, with no posterior.
"""

from functools import partial

import numpy as np

from bayesctr_common.array_types import Float32Array
from bayesctr_model.scoring.ensemble import FFM, INTERCEPT, SFM
from bayesctr_trainer.data.csr_dataset import CsrDataset, estimate_csr_bytes
from bayesctr_trainer.estimators.early_stopping import ValidationSet
from bayesctr_trainer.estimators.ffm.epochs import fit_ffm, select_epoch_count
from bayesctr_trainer.estimators.ffm.export import assign_ffm_fields
from bayesctr_trainer.estimators.ffm.optimizer import FfmOptimizer, estimate_ffm_bytes
from bayesctr_trainer.estimators.logistic_regression import fit_logistic_regression
from bayesctr_trainer.gibbs.draws import Draw
from bayesctr_trainer.presets.context import FitResult, PresetContext
from bayesctr_trainer.presets.ensemble_parameters import EnsembleParameters

_UNSEEN_VALUE_VARIANCE = 0.1
"""Prior variance of an unseen value's weight. It sets how far online learning moves that weight."""


def fit_ftrl(context: PresetContext, rank: int) -> FitResult:
    """Fit a logistic regression with FTRL, in the time order of the rows.

    `options.sweeps` is the number of passes over the rows, 1 by default.

    Args:
        context: Provides the options, the threads, and a training set that must have sort keys.
        rank: Always 0, because the model has no factors.

    Returns:
        A single draw, which is the point estimate.
    """
    training_set = context.training_set
    context.check_memory(estimate_csr_bytes(training_set), rank)
    dataset = CsrDataset.from_training_set(training_set)
    pass_count = context.options.sweeps or 1
    regression = fit_logistic_regression(
        dataset, training_set.compute_row_order(), training_set.compute_log_odds(), pass_count
    )
    context.progress("passes", pass_count, pass_count)
    return FitResult(
        draws=[_create_linear_draw(context, dataset, regression.bias, regression.weights)],
        loss_trace=regression.pass_losses,
        choices=(f"a learning rate of {regression.learning_rate:.2g}",),
    )


def fit_ffm_preset(context: PresetContext, rank: int) -> FitResult:
    """Fit an FFM to all rows.

    `options.sweeps` is the epoch count. If it is None, early stopping selects the epoch count.

    Args:
        context: Provides the options, the threads, and a training set that must have sort keys.
        rank: Number of factors per level and field.

    Returns:
        A result with the bias and the linear weights in its single draw, and with the factors in
        its `ensemble_parameters`.
    """
    training_set = context.training_set
    context.check_memory(estimate_csr_bytes(training_set), rank)
    choices = [f"rank {rank}"]
    epoch_count = context.options.sweeps
    if epoch_count is None:
        epoch_count = select_epoch_count(
            training_set,
            context.level_metadata.get_pooled_level_ids(),
            partial(create_ffm_optimizer, context, rank),
            partial(context.progress, "trials"),
        )
        choices.append(f"{epoch_count} epochs" if epoch_count > 1 else f"{epoch_count} epoch")

    dataset = CsrDataset.from_training_set(training_set)
    optimizer = create_ffm_optimizer(context, rank, dataset)
    # `fit_ffm` adjusts the bias so that the mean prediction matches the latest rows' click rate.
    calibration_set = ValidationSet.from_latest_rows(dataset, training_set.compute_row_order())
    losses = fit_ffm(optimizer, epoch_count, calibration_set, partial(context.progress, "passes"))

    # Move the linear weights into the draw, where online learning and `bayesctr inspect` read them.
    # In `ffm_parameters`, they are the column after the factors.
    ffm_parameters = optimizer.export_parameters()
    linear_weights = ffm_parameters[:, optimizer.factor_width]
    draw = _create_linear_draw(context, dataset, optimizer.bias, linear_weights)
    linear_weights[:] = 0

    # The model's logit is the draw's score plus the FFM's score, so both get the stacking weight 1.
    # The draw's stacking weight is in the column `SFM`. The first axis of `stacking_weights`
    # selects warm or cold-start rows, which this preset does not distinguish.
    stacking_weights = np.zeros((2, INTERCEPT + 1), np.float32)
    stacking_weights[:, [SFM, FFM]] = 1
    return FitResult(
        draws=[draw],
        loss_trace=losses,
        ensemble_parameters=EnsembleParameters(
            stacking_weights=stacking_weights,
            detects_cold_start=False,
            level_ids=dataset.level_ids,
            ftrl_weights=np.zeros(len(dataset.level_ids), np.float32),
            ffm_parameters=ffm_parameters,
        ),
        choices=tuple(choices),
    )


def create_ffm_optimizer(context: PresetContext, rank: int, dataset: CsrDataset) -> FfmOptimizer:
    """Check the memory for an FFM, and initialize it with the job's seed and threads.

    Args:
        context: Provides the level metadata, the memory budget, the seed and the threads.
        rank: Number of factors per level and field.
        dataset: The rows to train on.

    Returns:
        An optimizer that has run no epoch.

    Raises:
        LimitError: If the parameters do not fit in the memory budget.
    """
    # The FFM's field index for each level of `dataset`.
    ffm_fields = assign_ffm_fields(context.level_metadata, dataset.level_ids)
    ffm_field_count = int(ffm_fields.max()) + 1
    context.check_memory(estimate_ffm_bytes(len(ffm_fields), ffm_field_count, rank), rank)
    initial_bias = context.training_set.compute_log_odds()
    return FfmOptimizer(
        dataset, ffm_fields, rank, initial_bias, context.options.seed, context.thread_pool
    )


def _create_linear_draw(
    context: PresetContext, dataset: CsrDataset, bias: float, weights: Float32Array
) -> Draw:
    """Create a draw of rank 0 from a copy of `weights`, which is indexed by `dataset`'s levels."""
    parameters = np.zeros((context.level_metadata.level_count, 1), np.float32)
    parameters[dataset.level_ids[1:], 0] = weights[1:]  # Index 0 is UNSEEN_LEVEL, which has no id.
    return Draw(
        bias=bias,
        prior_means=np.zeros(1),
        prior_variances=np.full((len(context.training_set.blocks), 1), _UNSEEN_VALUE_VARIANCE),
        parameter_source=parameters,
    )
