"""Train the field-aware factorization machine (FFM), and select its epoch count.

The epoch count is selected by early stopping, and the final model is trained for that many epochs.
"""

from collections.abc import Callable

import numpy as np

from bayesctr_common.array_types import Int64Array
from bayesctr_trainer.data.csr_dataset import CsrDataset
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.data.validation_split import create_validation_split, pool_rare_levels
from bayesctr_trainer.estimators.early_stopping import EarlyStopping, ValidationSet
from bayesctr_trainer.estimators.ffm.optimizer import FfmOptimizer

type EpochCallback = Callable[[int, int | None], None]
"""Receives the number of completed epochs, and the total epoch count (None in early stopping)."""

_DEFAULT_EPOCH_COUNT = 8
"""Early stopping adds a loss penalty proportional to |log2(epoch count / _DEFAULT_EPOCH_COUNT)|."""
_MAX_EPOCHS_WITHOUT_IMPROVEMENT = 2
_MAX_EPOCH_COUNT = 40


def select_epoch_count(
    training_set: TrainingSet,
    pooled_level_ids: Int64Array,
    create_optimizer: Callable[[CsrDataset], FfmOptimizer],
    report_progress: EpochCallback,
) -> int:
    """Select the number of epochs by training a temporary FFM without the validation rows.

    Args:
        training_set: All labeled rows. `create_validation_split` selects the validation rows.
        pooled_level_ids: Id of each field's pooled level, which replaces its rare values.
        create_optimizer: Creates an untrained FFM for a dataset.
        report_progress: Called after each epoch.

    Returns:
        The number of epochs that early stopping selected.
    """
    split = create_validation_split(training_set)
    optimizer = create_optimizer(
        CsrDataset.from_training_set(pool_rare_levels(split.training_set, pooled_level_ids))
    )
    validation_set = ValidationSet.from_rows(training_set, np.flatnonzero(split.is_validation))
    return train_with_early_stopping(optimizer, validation_set, report_progress).best_step_count


def train_with_early_stopping(
    optimizer: FfmOptimizer, validation_set: ValidationSet, report_progress: EpochCallback
) -> EarlyStopping:
    """Run epochs until the validation loss stops improving, or for `_MAX_EPOCH_COUNT` epochs.

    Args:
        optimizer: Model to train. It keeps the parameters of the last epoch, not of the best epoch.
        validation_set: Rows that have an impression count of 0 in the optimizer's dataset.
        report_progress: Called after each epoch.

    Returns:
        The early-stopping state, with the best epoch count and its validation logits.
    """
    early_stopping = EarlyStopping(
        validation_set,
        default_step_count=_DEFAULT_EPOCH_COUNT,
        max_steps_without_improvement=_MAX_EPOCHS_WITHOUT_IMPROVEMENT,
        max_step_count=_MAX_EPOCH_COUNT,
    )
    while early_stopping.should_continue:
        optimizer.run_epoch()
        logits = optimizer.score_rows(validation_set.row_indices)
        early_stopping.record_step(early_stopping.step_count + 1, logits)
        report_progress(early_stopping.step_count, None)
    return early_stopping


def fit_ffm(
    optimizer: FfmOptimizer,
    epoch_count: int,
    calibration_set: ValidationSet,
    report_progress: EpochCallback,
) -> list[float]:
    """Run a fixed number of epochs, and then calibrate the model's bias.

    Args:
        optimizer: Model to train in place.
        epoch_count: Number of epochs.
        calibration_set: Rows whose click rate the mean prediction must match, usually the latest.
        report_progress: Called after each epoch.

    Returns:
        The mean log-loss of each epoch, in nats per impression.
    """
    losses = []
    for epoch_number in range(1, epoch_count + 1):
        losses.append(optimizer.run_epoch())
        report_progress(epoch_number, epoch_count)
    logits = optimizer.score_rows(calibration_set.row_indices)
    optimizer.bias += calibration_set.fit_calibration_bias(logits)
    return losses
