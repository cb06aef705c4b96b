"""Measure how much each field and each pair of fields contributes to the variance of the logit.

If the fields are treated as independent, the variance of the logit is a sum of one term for each
field and one for each pair. In a row, a field contributes the vector x theta: its feature value x
times its level's parameters theta, which are a weight followed by factors. With C_f the covariance
of that vector for field f over the training rows, the terms are:

    field f:     h^T C_f h, where h = (1, the sum of the other fields' mean factors)
    pair f, g:   trace(C_f C_g), without the weight's row and column of each matrix

An effect is the square root of such a term: a standard deviation of the logit.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array, Int64Array
from bayesctr_common.array_validation import validate_finite, validate_shape
from bayesctr_common.errors import InputError
from bayesctr_model.scoring.posterior_summary import TAIL_PROBABILITY


class FeatureImportance(NamedTuple):
    """The statistics that `bayesctr inspect` reports.

    Attributes:
        effects: The posterior mean, 5% quantile and 95% quantile of each effect, with shape
            (3, field_count, field_count). The effects of single fields are on the diagonal.
        level_counts: The number of retained levels and of pruned levels, with shape
            (2, field_count).
    """

    effects: Float32Array
    level_counts: Int64Array

    @classmethod
    def create_empty(cls, field_count: int) -> FeatureImportance:
        """Create all-zero statistics.

        Args:
            field_count: The number of fields in the spec.
        """
        return cls(
            effects=np.zeros((3, field_count, field_count), np.float32),
            level_counts=np.zeros((2, field_count), np.int64),
        )

    def validate(self, field_count: int) -> None:
        """Reject arrays that do not match the spec.

        Args:
            field_count: The number of fields in the spec.

        Raises:
            InputError: An array has the wrong shape or dtype, or an effect is not finite.
        """
        validate_shape("importance.effects", self.effects, (3, field_count, field_count))
        validate_shape("importance.level_counts", self.level_counts, (2, field_count))
        if self.effects.dtype.kind != "f":
            raise InputError(f"importance.effects has dtype {self.effects.dtype}, expected floats")
        if self.level_counts.dtype.kind != "i":
            raise InputError(
                f"importance.level_counts has dtype {self.level_counts.dtype}, "
                "expected signed integers"
            )
        validate_finite("importance.effects", self.effects)


def compute_draw_effects(means: Float64Array, covariances: Float64Array) -> Float32Array:
    """Compute the effects in one posterior draw.

    Args:
        means: The mean of each field's x theta over the rows, with shape (field_count, rank + 1).
        covariances: The covariance of x theta, with shape (field_count, rank + 1, rank + 1).

    Returns:
        The effects, with shape (field_count, field_count).
    """
    derivatives = means.sum(axis=0) - means  # h in the module docstring, for each field.
    derivatives[:, 0] = 1  # Index 0 is the weight.
    factor_covariances = covariances[:, 1:, 1:].reshape(len(means), -1)
    variances = factor_covariances @ factor_covariances.T  # trace(C_f C_g) for each pair.
    np.fill_diagonal(variances, np.einsum("fi,fij,fj->f", derivatives, covariances, derivatives))
    return np.asarray(np.sqrt(variances.clip(0)), np.float32)


def summarize_effects(draw_effects: list[Float32Array]) -> Float32Array:
    """Reduce the effects of all draws to their mean and 90% interval.

    Args:
        draw_effects: The result of `compute_draw_effects` for each draw.

    Returns:
        `FeatureImportance.effects`.
    """
    # The "weibull" method selects the same positions in the sorted draws as `summarize_draws`.
    quantile_probabilities = [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]
    low, high = np.quantile(draw_effects, quantile_probabilities, axis=0, method="weibull")
    return np.array([np.mean(draw_effects, axis=0), low, high], np.float32)
