"""Compute the accuracy metrics of click predictions: log-loss, AUC, RMSE and calibration."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesctr_common.array_types import BoolArray, Float32Array, Float64Array
from bayesctr_model.losses import log_loss_from_probabilities


class Metrics(NamedTuple):
    """The metrics of one set of predictions, with each row weighted by its impression count.

    Attributes:
        row_count: Number of impressions, not of array rows: the rounded sum of the row weights.
        click_count: Number of those impressions that were clicked.
        logloss: Mean log-loss per impression, in nats.
        baseline_logloss: The log-loss of predicting the rows' overall click rate for every row.
        auc: Area under the ROC curve. None unless there are both clicks and non-clicks.
        rmse: Root mean squared difference between prediction and label.
        calibration: Predicted clicks divided by actual clicks. None if there are no clicks.
    """

    row_count: int
    click_count: int
    logloss: float
    baseline_logloss: float
    auc: float | None
    rmse: float
    calibration: float | None

    def to_dict(self) -> dict[str, float | None]:
        """Return the metrics under their public keys, as in `evaluate --json`."""
        return {
            "rows": self.row_count,
            "clicks": self.click_count,
            "logloss": self.logloss,
            "baseline_logloss": self.baseline_logloss,
            "auc": self.auc,
            "rmse": self.rmse,
            "calibration": self.calibration,
        }


class PredictionGroups(NamedTuple):
    """Rows grouped by equal predictions, in ascending order, for the AUC and related curves.

    Attributes:
        predictions: The prediction of each group, shape (group_count,).
        group_indices: The group index of each row, shape (row_count,).
        click_weights: The total row weight of each group's clicks, shape (group_count,).
        non_click_weights: The total row weight of each group's non-clicks, shape (group_count,).
    """

    predictions: np.ndarray
    group_indices: NDArray[np.intp]
    click_weights: Float64Array
    non_click_weights: Float64Array


def compute_metrics(
    clicks: BoolArray, predictions: Float32Array | Float64Array, weights: Float32Array | None = None
) -> Metrics:
    """Compute all metrics of a set of predictions.

    Args:
        clicks: The labels, shape (row_count,).
        predictions: The predicted click probabilities, shape (row_count,).
        weights: The number of impressions that each row represents. None means 1 for each.
    """
    probabilities = predictions.astype(np.float64)
    row_weights = np.ones(len(clicks)) if weights is None else weights.astype(np.float64)
    total_weight = row_weights.sum()
    click_weight = row_weights[clicks].sum()

    def compute_mean_loss(click_probabilities: Float64Array | float) -> float:
        losses = log_loss_from_probabilities(clicks, click_probabilities)
        return abs(float(row_weights @ losses / total_weight))  # `abs` turns -0.0 into 0.0.

    has_both_classes = 0 < clicks.sum() < len(clicks)
    return Metrics(
        row_count=round(total_weight),
        click_count=round(click_weight),
        logloss=compute_mean_loss(probabilities),
        baseline_logloss=compute_mean_loss(click_weight / total_weight),
        auc=_compute_auc(clicks, predictions, row_weights) if has_both_classes else None,
        rmse=float(np.sqrt(row_weights @ (probabilities - clicks) ** 2 / total_weight)),
        calibration=float(row_weights @ probabilities / click_weight) if click_weight else None,
    )


def group_by_prediction(
    clicks: BoolArray,
    predictions: Float32Array | Float64Array,
    weights: Float32Array | Float64Array,
) -> PredictionGroups:
    """Sum the row weights of the clicks and of the non-clicks for each distinct prediction.

    Args:
        clicks: The labels, shape (row_count,).
        predictions: The predicted click probabilities, shape (row_count,).
        weights: The number of impressions that each row represents, shape (row_count,).
    """
    distinct_predictions, group_indices = np.unique(predictions, return_inverse=True)
    return PredictionGroups(
        predictions=distinct_predictions,
        group_indices=group_indices,
        click_weights=np.asarray(np.bincount(group_indices, weights * clicks), np.float64),
        non_click_weights=np.asarray(np.bincount(group_indices, weights * ~clicks), np.float64),
    )


def compute_midranks(group_weights: Float64Array) -> Float64Array:
    """Return each group's midrank: the row weight of all earlier groups plus half of its own.

    Args:
        group_weights: The total row weight of each group of tied rows, in sorted order.
    """
    return np.cumsum(group_weights) - group_weights / 2


def _compute_auc(
    clicks: BoolArray, predictions: Float32Array | Float64Array, weights: Float64Array
) -> float:
    """Return the probability that a click is ranked above a non-click, with ties counting half."""
    groups = group_by_prediction(clicks, predictions, weights)
    concordant_pair_weight = groups.click_weights @ compute_midranks(groups.non_click_weights)
    return float(
        concordant_pair_weight / (groups.click_weights.sum() * groups.non_click_weights.sum())
    )
