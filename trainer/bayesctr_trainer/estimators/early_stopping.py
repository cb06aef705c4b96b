"""Evaluate a model's logits on validation rows, to calibrate it and to decide when to stop."""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from bayesctr_model.losses import log_loss_from_logits, sigmoid
from bayesctr_trainer.data.csr_dataset import CsrDataset
from bayesctr_trainer.data.training_set import TrainingSet

_PENALTY_NATS_PER_DOUBLING = 1.0
"""Coefficient of |log2(`step_count` / `default_step_count`)| in the penalized loss."""

# Target size of a calibration set, to estimate the click rate with about 1% relative error.
_MIN_CALIBRATION_CLICK_COUNT = 5000
_MIN_CALIBRATION_ROW_COUNT = 50_000

_CALIBRATION_L2_PENALTY = 0.01
"""Keeps the calibration bias finite when all rows have the same label."""
_MAX_NEWTON_ITERATIONS = 30
_MAX_BIAS_UPDATE = 2
_NEWTON_TOLERANCE = 1e-3


class ValidationSet(NamedTuple):
    """The labels and row weights of a subset of the rows, for evaluating or calibrating logits.

    Attributes:
        row_indices: Index of each row in the dataset that it was taken from.
        clicks: Label of each row.
        impression_counts: Number of impressions that each row represents.
        offsets: Constant that is added to each row's logit, to correct for negative sampling.
    """

    row_indices: Int64Array
    clicks: BoolArray
    impression_counts: Float64Array
    offsets: Float64Array

    @classmethod
    def from_rows(cls, dataset: TrainingSet | CsrDataset, row_indices: Int64Array) -> ValidationSet:
        """Create a validation set from specific rows.

        Args:
            dataset: Source of the labels, impression counts and offsets.
            row_indices: Indices of the rows in `dataset`.
        """
        return cls(
            row_indices=row_indices,
            clicks=dataset.clicks[row_indices],
            impression_counts=dataset.impression_counts[row_indices].astype(np.float64),
            offsets=dataset.offsets[row_indices].astype(np.float64),
        )

    @classmethod
    def from_latest_rows(cls, dataset: CsrDataset, row_order: Int64Array) -> ValidationSet:
        """Create a *calibration set*, which is the data for `fit_calibration_bias`.

        The set has the latest `_MIN_CALIBRATION_ROW_COUNT` rows, or more if needed to contain about
        `_MIN_CALIBRATION_CLICK_COUNT` clicks. A smaller dataset is used in full.

        Args:
            dataset: Source of the labels, impression counts and offsets.
            row_order: Indices of the rows of `dataset`, oldest first.
        """
        click_counts = dataset.impression_counts * dataset.clicks
        cumulative_click_counts = np.cumsum(click_counts[row_order[::-1]], dtype=np.float64)
        row_count = int(np.searchsorted(cumulative_click_counts, _MIN_CALIBRATION_CLICK_COUNT))
        row_count = max(row_count, _MIN_CALIBRATION_ROW_COUNT)
        return cls.from_rows(dataset, np.sort(row_order[-row_count:]))

    def select_rows(self, row_mask: BoolArray) -> ValidationSet:
        """Return a subset of this set.

        Args:
            row_mask: True for each row of this set to include.
        """
        return ValidationSet._make(array[row_mask] for array in self)

    def compute_row_losses(self, logits: Float32Array | Float64Array) -> Float64Array:
        """Compute the log-loss of each row in nats, multiplied by its impression count.

        Args:
            logits: Predicted logit of each row of this set, without its offset.
        """
        return self.impression_counts * log_loss_from_logits(self.clicks, logits + self.offsets)

    def compute_total_loss(self, logits: Float32Array | Float64Array) -> float:
        """Compute the log-loss in nats, summed over all impressions.

        Args:
            logits: Predicted logit of each row of this set, without its offset.
        """
        return float(self.compute_row_losses(logits).sum())

    def fit_calibration_bias(self, logits: Float32Array | Float64Array) -> float:
        """Find the constant that makes the predicted number of clicks match the observed number.

        The last few updates of stochastic gradient descent leave an error of several percent in a
        model's mean prediction. Newton's method fits a bias that removes the error, except for the
        small effect of `_CALIBRATION_L2_PENALTY`.

        Args:
            logits: Predicted logit of each row of this set, without its offset.

        Returns:
            The constant to add to every logit.
        """
        bias = 0.0
        for _ in range(_MAX_NEWTON_ITERATIONS):
            probabilities = sigmoid(logits + self.offsets + bias)
            gradient = (
                self.impression_counts @ (self.clicks - probabilities)
                - _CALIBRATION_L2_PENALTY * bias
            )
            hessian = (
                self.impression_counts @ (probabilities * (1 - probabilities))
                + _CALIBRATION_L2_PENALTY
            )
            bias_update = gradient / hessian
            bias += float(np.clip(bias_update, -_MAX_BIAS_UPDATE, _MAX_BIAS_UPDATE))
            if abs(bias_update) < _NEWTON_TOLERANCE:
                break
        return bias


class EarlyStopping:
    """Early stopping on the calibrated validation loss. A *step* is an epoch or a tree.

    The loss is the log-loss summed over the impressions, after `fit_calibration_bias`.
    It has a penalty of 1 nat for each doubling or halving away from `default_step_count`,
    so that noise in a small validation set does not determine the step count.

    Args:
        validation_set: Rows on which the loss is computed.
        default_step_count: Step count at which the penalty is 0.
        max_steps_without_improvement: Training stops this many steps after `best_step_count`.
        max_step_count: Training stops at this step count, even if the loss is still improving.

    Attributes:
        step_count: Step count of the latest call to `record_step`.
        best_step_count: Step count with the lowest recorded penalized loss.
        best_logits: Uncalibrated logits of the validation rows at `best_step_count`.
    """

    def __init__(
        self,
        validation_set: ValidationSet,
        default_step_count: int,
        max_steps_without_improvement: int,
        max_step_count: int,
    ) -> None:
        self._validation_set = validation_set
        self._default_step_count = default_step_count
        self._max_steps_without_improvement = max_steps_without_improvement
        self._max_step_count = max_step_count
        self._best_loss = np.inf
        self.step_count = 0
        self.best_step_count = 0
        self.best_logits = np.zeros(len(validation_set.row_indices))

    @property
    def should_continue(self) -> bool:
        """Whether neither stopping criterion has been met."""
        steps_without_improvement = self.step_count - self.best_step_count
        return (
            self.step_count < self._max_step_count
            and steps_without_improvement < self._max_steps_without_improvement
        )

    def record_step(self, step_count: int, logits: Float32Array) -> None:
        """Compute the penalized loss of `logits`, and store them if that loss is a new minimum.

        Args:
            step_count: Total number of steps that the model has been trained for, at least 1.
            logits: Predicted logit of each validation row, without its negative sampling offset.
        """
        self.step_count = step_count
        calibration_bias = self._validation_set.fit_calibration_bias(logits)
        loss = self._validation_set.compute_total_loss(logits + calibration_bias)
        loss += _PENALTY_NATS_PER_DOUBLING * abs(np.log2(step_count / self._default_step_count))
        if loss < self._best_loss:
            self._best_loss = loss
            self.best_step_count = step_count
            self.best_logits = logits.astype(np.float64)
