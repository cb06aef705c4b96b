"""Convert between logits and probabilities, and compute the log-loss, on NumPy arrays."""

import numpy as np

from bayesctr_common.array_types import BoolArray, Float64Array

_MAX_LOGIT = 30
_MIN_PROBABILITY = 1e-13


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-logits)).

    Args:
        logits: Log-odds of any shape. They are clipped to ±30, so that `exp` cannot overflow.
    """
    return np.asarray(1 / (1 + np.exp(-logits.clip(-_MAX_LOGIT, _MAX_LOGIT))))


def logit(probabilities: np.ndarray) -> np.ndarray:
    """Return log(p / (1 - p)) for each probability p.

    Args:
        probabilities: Values of any shape. They are clipped to [1e-13, 1 - 1e-13].
    """
    probabilities = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.asarray(np.log(probabilities / (1 - probabilities)))


def log_loss_from_logits(clicks: BoolArray, logits: np.ndarray) -> Float64Array:
    """Return the log-loss of each row, in nats.

    Args:
        clicks: The labels, shape (row_count,).
        logits: The predicted log-odds of a click, shape (row_count,).
    """
    return np.asarray(np.logaddexp(0, np.where(clicks, -logits, logits), dtype=np.float64))


def log_loss_from_probabilities(
    clicks: BoolArray | Float64Array, probabilities: Float64Array | float
) -> Float64Array:
    """Return the log-loss of each row, in nats.

    Args:
        clicks: The labels, as booleans or as 0 and 1, shape (row_count,).
        probabilities: The predicted click probability of each row, or a scalar for all rows. They
            are not clipped, so a probability of 0 for the actual label gives an infinite loss.
    """
    return -np.log(np.where(clicks, probabilities, 1 - probabilities))


def binary_entropy(click_rate: float) -> float:
    """Return the mean log-loss, in nats, of predicting the overall click rate for every row.

    Args:
        click_rate: The fraction of rows that are clicks, strictly between 0 and 1.
    """
    return float(-click_rate * np.log(click_rate) - (1 - click_rate) * np.log1p(-click_rate))
