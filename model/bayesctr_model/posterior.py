"""Store the posterior of the Sparse Factorization Machine (SFM) as quantized draws.

A draw is one sample of all parameters. Theta is the vector of one level's rank + 1 parameters: its
weight, followed by its factors.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array
from bayesctr_common.array_validation import validate_layout, validate_range, validate_shape
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.simd import allocate_aligned_zeros, round_up_to_lanes
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD

MAX_RANK = 64
MAX_DRAWS = 1024
_MAX_PARAMETER = 1e9
"""The bound on the absolute value of a parameter. Products of much larger values overflow."""
_MAX_QUANTIZATION_STEP = _MAX_PARAMETER / 2**15
"""The largest step with which no int16 value exceeds `_MAX_PARAMETER`."""
_MIN_QUANTIZATION_STEP = 1e-30
"""Prevents division by zero for a level whose parameters are all 0."""
_CHUNK_LEVEL_COUNT = 512
"""The number of levels that `quantize_draws` converts at a time, which bounds temporary memory."""


class Posterior(NamedTuple):
    """The posterior draws of the SFM's parameters.

    The factors can rotate between draws without changing any score, so average predictions over
    the draws, never factors.

    Attributes:
        bias: The global intercept in each draw, with shape (draw_count,).
        parameters: Quantized theta as int16, with shape (level_count, rank + 1, padded draw count).
            The last axis is padded to whole SIMD vectors. Each level is contiguous in memory.
        quantization_steps: The multiplier that converts each level's `parameters` to theta.
        fallback_variances: The variance of an unseen value's theta around the theta of its fallback
            level, with shape (fallback level count, rank + 1).
        explained_variance_fraction: For each fallback level, the fraction of `fallback_variances`
            whose effect on the mean click rate is already in the level's parameters, because they
            were fitted on rows with rare values. In scoring, this fraction widens the interval but
            does not change the mean.
    """

    bias: Float32Array
    parameters: np.ndarray
    quantization_steps: Float32Array
    fallback_variances: Float32Array
    explained_variance_fraction: Float32Array

    @property
    def draw_count(self) -> int:
        """The number of draws, without padding."""
        return len(self.bias)

    @property
    def rank(self) -> int:
        """The length of each level's factor vector."""
        return int(self.parameters.shape[1]) - 1

    def validate(self, field_count: int) -> None:
        """Reject arrays with which scoring would read out of bounds or return NaN.

        Args:
            field_count: The number of fields in the spec.

        Raises:
            InputError: An array has the wrong dtype, shape or range.
        """
        steps = self.quantization_steps
        variances = self.fallback_variances
        fractions = self.explained_variance_fraction
        validate_layout("posterior.bias", self.bias, np.float32, ndim=1)
        validate_layout("posterior.parameters", self.parameters, np.int16, ndim=3)
        validate_layout("posterior.quantization_steps", steps, np.float32, ndim=1)
        validate_layout("posterior.fallback_variances", variances, np.float32, ndim=2)
        validate_layout("posterior.explained_variance_fraction", fractions, np.float32, ndim=1)

        level_count = len(steps)
        fallback_count = FALLBACK_LEVELS_PER_FIELD * field_count
        if not 1 <= self.draw_count <= MAX_DRAWS:
            raise InputError(f"posterior has {self.draw_count} draws, expected 1 to {MAX_DRAWS}")
        if not 0 <= self.rank <= MAX_RANK:
            raise InputError(f"posterior has rank {self.rank}, expected 0 to {MAX_RANK}")
        if level_count < fallback_count:
            raise InputError(
                f"posterior has {level_count} levels, expected at least {fallback_count}"
            )
        parameter_shape = (level_count, self.rank + 1, round_up_to_lanes(self.draw_count))
        validate_shape("posterior.parameters", self.parameters, parameter_shape)
        validate_shape("posterior.fallback_variances", variances, (fallback_count, self.rank + 1))
        validate_shape("posterior.explained_variance_fraction", fractions, (fallback_count,))

        validate_range("posterior.bias", self.bias, -_MAX_PARAMETER, _MAX_PARAMETER)
        validate_range("posterior.quantization_steps", steps, 0, _MAX_QUANTIZATION_STEP)
        validate_range("posterior.fallback_variances", variances, 0, _MAX_PARAMETER**2)
        validate_range("posterior.explained_variance_fraction", fractions, 0, 1)


def quantize_draws(draws: np.ndarray) -> tuple[np.ndarray, Float32Array]:
    """Quantize draws to int16, with one quantization step per level.

    An int16 needs half the memory of a float32. The error is at most 0.002% of each level's largest
    absolute parameter value.

    Args:
        draws: Theta, with shape (draw_count, level_count, rank + 1).

    Returns:
        `Posterior.parameters` and `Posterior.quantization_steps`.
    """
    draw_count, level_count, coordinate_count = draws.shape
    parameters = allocate_aligned_zeros(
        level_count, coordinate_count, round_up_to_lanes(draw_count), dtype=np.int16
    )
    steps = np.empty(level_count, np.float32)
    for start in range(0, level_count, _CHUNK_LEVEL_COUNT):
        chunk = slice(start, start + _CHUNK_LEVEL_COUNT)
        chunk_draws = draws[:, chunk].transpose(1, 2, 0).copy()
        max_absolute_values = np.abs(chunk_draws).max(axis=(1, 2))
        steps[chunk] = np.maximum(
            max_absolute_values / np.iinfo(np.int16).max, _MIN_QUANTIZATION_STEP
        )
        parameters[chunk, :, :draw_count] = np.rint(chunk_draws / steps[chunk, None, None])
    return parameters, steps
