"""Hold the labels and weights of a dataset's rows with each predictor's predictions.

A predictor is a model, or a column of existing predictions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from bayesctr_model.losses import log_loss_from_probabilities


class ScoredRows(NamedTuple):
    """Labeled rows with their predictions. Each array has shape (row_count,).

    A source row is a row of the click log. If it aggregates both clicks and non-clicks, it is
    stored as two adjacent rows: one for the clicks and one for the non-clicks.

    Attributes:
        clicks: Whether each row is a click.
        weights: The number of impressions that each row represents, already multiplied by
            `repeat_counts`. To correct for negative sampling, a non-click's weight is already
            divided by `negative_rate`, the fraction of non-clicks that the click log retained.
        repeat_counts: For each row, its source row's value in the `--weight` column, or 1 if there
            is no such column.
        is_continuation: Whether each row comes from the same source row as the previous one.
        predictions: The predicted click probabilities, as one array per predictor.
    """

    clicks: BoolArray
    weights: Float32Array
    repeat_counts: Float32Array
    is_continuation: BoolArray
    predictions: list[Float32Array | Float64Array]

    @classmethod
    def concatenate(cls, chunks: Sequence[ScoredRows]) -> ScoredRows:
        """Concatenate the rows of `chunks`, in order.

        Args:
            chunks: At least one set of rows. All must have the same predictors.
        """
        predictions_by_predictor = zip(*(chunk.predictions for chunk in chunks), strict=True)
        return cls(
            clicks=np.concatenate([chunk.clicks for chunk in chunks]),
            weights=np.concatenate([chunk.weights for chunk in chunks]),
            repeat_counts=np.concatenate([chunk.repeat_counts for chunk in chunks]),
            is_continuation=np.concatenate([chunk.is_continuation for chunk in chunks]),
            predictions=[np.concatenate(arrays) for arrays in predictions_by_predictor],
        )

    @property
    def click_rate(self) -> float:
        """The weighted fraction of impressions that were clicked."""
        return float(self.weights[self.clicks].sum(dtype=float) / self.weights.sum(dtype=float))

    def take_rows(self, row_indices: Int64Array) -> ScoredRows:
        """Return a subset of the rows.

        Args:
            row_indices: Ascending indices. They must include both rows of an aggregated source
                row, or neither.
        """
        return ScoredRows(
            clicks=self.clicks[row_indices],
            weights=self.weights[row_indices],
            repeat_counts=self.repeat_counts[row_indices],
            is_continuation=self.is_continuation[row_indices],
            predictions=[predictions[row_indices] for predictions in self.predictions],
        )

    def compute_losses(self, predictions: Float32Array | Float64Array | float) -> Float64Array:
        """Return the unweighted log-loss of each row.

        Args:
            predictions: The click probability of each row, or one probability for all rows.
        """
        return log_loss_from_probabilities(self.clicks, np.asarray(predictions, np.float64))
