"""Compute elementary functions of float32 SIMD vectors, to approximately float32 precision.

The math functions apply separately to every lane (element) of a vector. `load_column` and
`store_column` copy a vector from or to a matrix column. Only kernels can call these functions.
"""

import math

import numpy as np

from bayesctr_common.array_types import Float32Array
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    bitcast_to_float32,
    bitcast_to_int32,
    broadcast_scalar,
    get_lane,
    replace_lane,
    select,
    to_float32,
)

# Layout of an IEEE 754 float32.
_MANTISSA_BIT_COUNT = 23
_MANTISSA_MASK = 0x7FFFFF
_EXPONENT_BIAS = 127
_ALL_BUT_SIGN_MASK = 0x7FFFFFFF

_BITS_OF_ONE = _EXPONENT_BIAS << _MANTISSA_BIT_COUNT
_BITS_OF_SQRT_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))

_LOG_2 = math.log(2)
_LOG_2_HIGH = 355 / 512
"""The leading 9 bits of log(2), whose products with small integers are exact in float32."""
_ROUNDING_OFFSET = 1.5 * 2**23
"""For |x| < 2^22, the float32 sum `x + _ROUNDING_OFFSET` has round(x) in its low mantissa bits."""
_MAX_EXP_ARGUMENT = 80.0
"""Bound on |x| in `exp`. Float32 overflows above e^88 and is subnormal below e^-87."""

# Coefficients of Taylor series, highest power first. atanh and sin have only odd powers.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
_ATANH_COEFFICIENTS = tuple(1 / power for power in range(9, 0, -2))
_SIN_COEFFICIENTS = tuple(
    (-1) ** (power // 2) / math.factorial(power) for power in range(11, 0, -2)
)


@inline_kernel
def load_column(array: Float32Array, first_row_index: int, column_index: int) -> SimdVector:
    """Load one column of eight consecutive rows.

    Args:
        array: Two-dimensional array.
        first_row_index: Index of the row for lane 0.
        column_index: Index of the column.

    Returns:
        `array[first_row_index : first_row_index + 8, column_index]` as a vector.
    """
    vector = broadcast_scalar(0)
    for lane_index in range(LANE_COUNT):
        value = array[np.uint64(first_row_index + lane_index), np.uint64(column_index)]
        vector = replace_lane(vector, lane_index, value)
    return vector


@inline_kernel
def store_column(
    array: Float32Array, first_row_index: int, column_index: int, vector: SimdVector
) -> None:
    """Store a vector in one column of eight consecutive rows.

    Args:
        array: Two-dimensional array.
        first_row_index: Index of the row for lane 0.
        column_index: Index of the column.
        vector: Values for `array[first_row_index : first_row_index + 8, column_index]`.
    """
    for lane_index in range(LANE_COUNT):
        array[np.uint64(first_row_index + lane_index), np.uint64(column_index)] = get_lane(
            vector, lane_index
        )


@inline_kernel
def maximum(vector: SimdVector, lower_bound: SimdVector | float) -> SimdVector:
    """Clip a vector from below.

    Args:
        vector: Values to clip.
        lower_bound: Vector or scalar.

    Returns:
        The larger of `vector` and `lower_bound` in each lane.
        It is `lower_bound` where `vector` is NaN.
    """
    return select(vector > lower_bound, vector, lower_bound)


@inline_kernel
def minimum(vector: SimdVector, upper_bound: SimdVector | float) -> SimdVector:
    """Clip a vector from above.

    Args:
        vector: Values to clip.
        upper_bound: Vector or scalar.

    Returns:
        The smaller of `vector` and `upper_bound` in each lane.
        It is `upper_bound` where `vector` is NaN.
    """
    return select(vector < upper_bound, vector, upper_bound)


@inline_kernel
def absolute(x: SimdVector) -> SimdVector:
    """Compute |x| by clearing the sign bit.

    Args:
        x: Any float32 values.
    """
    return bitcast_to_float32(bitcast_to_int32(x) & _ALL_BUT_SIGN_MASK)


@inline_kernel
def exp(x: SimdVector) -> SimdVector:
    """Compute e^x as 2^n e^r, with an integer n and a remainder |r| <= log(2) / 2.

    Args:
        x: Exponents. They are clipped to [-80, 80], so that the result is finite and positive.
    """
    x = minimum(maximum(x, -_MAX_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    n_plus_offset = x * (1 / _LOG_2) + _ROUNDING_OFFSET
    n = n_plus_offset - _ROUNDING_OFFSET
    # Subtracting n log(2) in two parts avoids rounding error.
    remainder = x - n * _LOG_2_HIGH - n * (_LOG_2 - _LOG_2_HIGH)
    exp_remainder = _evaluate_polynomial(remainder, _EXP_COEFFICIENTS)
    # Construct 2^n by shifting n, the low bits of `n_plus_offset`, into the exponent bits.
    power_of_two_bits = (bitcast_to_int32(n_plus_offset) + _EXPONENT_BIAS) << _MANTISSA_BIT_COUNT
    return exp_remainder * bitcast_to_float32(power_of_two_bits)


@inline_kernel
def log(x: SimdVector) -> SimdVector:
    """Compute the natural logarithm of x = 2^n m, with a mantissa m between 1 / √2 and √2.

        log(x) = n log(2) + 2 atanh((m - 1) / (m + 1))

    Args:
        x: Positive values that are finite and not subnormal.
    """
    # After this addition, the exponent bits increase at m = √2 instead of at m = 2.
    shifted_bits = bitcast_to_int32(x) + (_BITS_OF_ONE - _BITS_OF_SQRT_HALF)
    mantissa = bitcast_to_float32((shifted_bits & _MANTISSA_MASK) + _BITS_OF_SQRT_HALF)
    ratio = (mantissa - 1) / (mantissa + 1)
    atanh_ratio = ratio * _evaluate_polynomial(ratio * ratio, _ATANH_COEFFICIENTS)
    n = to_float32((shifted_bits >> _MANTISSA_BIT_COUNT) - _EXPONENT_BIAS)
    return n * _LOG_2 + 2 * atanh_ratio


@inline_kernel
def sigmoid(logit: SimdVector) -> SimdVector:
    """Compute the probability 1 / (1 + e^-logit).

    Args:
        logit: Log odds.
    """
    return 1 / (1 + exp(0 - logit))  # Vectors have no unary minus.


@inline_kernel
def sin(x: SimdVector) -> SimdVector:
    """Compute sin(x) from its Taylor series.

    Args:
        x: Angles in radians, from -π / 2 to π / 2.
    """
    return x * _evaluate_polynomial(x * x, _SIN_COEFFICIENTS)


@inline_kernel
def _evaluate_polynomial(x: SimdVector, coefficients: tuple[float, ...]) -> SimdVector:
    """Evaluate a polynomial at `x` by Horner's rule. The highest power's coefficient is first."""
    result = broadcast_scalar(coefficients[0])
    for index in range(1, len(coefficients)):
        result = result * x + coefficients[index]
    return result
