"""Represent a model that was fitted with a Gaussian likelihood in the units of a logistic model.

Such a model predicts the click rate directly. Its parameters are rescaled so that the rate, as a
function of the score s, is the tangent of the sigmoid at the mean click rate p:

    rate = p + p (1 - p) (s - logit(p))

The score s is then approximately a logit, as pruning, feature importance and online learning
assume. Scoring converts s to the exact logit of that rate, after clipping the rate into (0, 1).
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_common.kernels.simd import SimdVector
from bayesctr_common.kernels.simd_math import log, maximum, minimum

CLIP_FRACTION = 0.02
"""Clipping keeps rate >= CLIP_FRACTION * p and 1 - rate >= CLIP_FRACTION * (1 - p)."""


class LinearizedLink(NamedTuple):
    """Converts the parameters of a model with a Gaussian likelihood to logit units.

    Attributes:
        mean_rate: The mean click rate p, or 0 for a logistic model, which needs no conversion.
    """

    mean_rate: float = 0.0

    def get_coordinate_scales(self, rank: int) -> Float32Array:
        """Return the divisors that convert a level's weight and factors to logit units.

        The divisor is p (1 - p) for the weight, and sqrt(p (1 - p)) for each factor. All
        divisors are 1 for a logistic model.

        Args:
            rank: The number of factors of each level.
        """
        sigmoid_derivative = self.mean_rate * (1 - self.mean_rate) or 1
        return np.array([sigmoid_derivative, *[sigmoid_derivative**0.5] * rank], np.float32)

    def convert_bias_to_logit(self, bias: Float64Array) -> Float64Array:
        """Return the bias in logit units. The bias of a logistic model is returned unchanged.

        Args:
            bias: The fitted bias of each draw.
        """
        rate = self.mean_rate
        if not rate:
            return bias
        return np.asarray(np.log(rate / (1 - rate)) + (bias - rate) / (rate * (1 - rate)))


@inline_kernel
def convert_score_to_logit(mean_rate: float, scores: SimdVector) -> SimdVector:
    """Return the exact logit of the clipped rate that each score represents.

    Args:
        mean_rate: The mean click rate p.
        scores: The score s in each lane.
    """
    mean_logit = np.log(mean_rate / (1 - mean_rate))
    # The values of s - logit(p) at which the rate reaches its clipping bounds.
    min_deviation = (CLIP_FRACTION - 1) / (1 - mean_rate)
    max_deviation = (1 - CLIP_FRACTION) / mean_rate
    deviation = minimum(maximum(scores - mean_logit, min_deviation), max_deviation)
    return mean_logit + log((1 + (1 - mean_rate) * deviation) / (1 - mean_rate * deviation))
