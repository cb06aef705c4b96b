"""Serialize predictions to JSON in a compiled kernel, without a Python object for each number.

Numbers are written without an exponent and with nine significant digits, which identify a float32
exactly. Numbers below 1e-21 get fewer significant digits.

Compared with encoding `Prediction` structs with msgspec, this serves 22% more /predict requests
per second with 100 candidates, and 3% more with 1 candidate. Each result is the median of 14
interleaved one-second measurements. They use the serving benchmark's `avazu` model and requests,
with the server on one core and the load generator wrk (16 loopback connections) on another.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from bayesctr_common.array_types import Float32Array, UInt8Array
from bayesctr_common.kernels.jit import compile_for_signature, gil_kernel, inline_kernel
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS

# The text before each number of a prediction: `{"ctr":`, `,"std":` and so on. All are padded to
# the same size, so that copying one takes a single move instruction.
_KEY_PREFIXES = [
    f'{"{" if index == 0 else ","}"{name}":'.encode()
    for index, name in enumerate(PREDICTION_COLUMNS)
]
_PADDED_PREFIX_BYTES = 16
_PREFIX_LENGTHS = np.array([len(prefix) for prefix in _KEY_PREFIXES])
_PADDED_PREFIXES = np.frombuffer(
    b"".join(prefix.ljust(_PADDED_PREFIX_BYTES) for prefix in _KEY_PREFIXES), np.uint8
)

# The text of every three-digit group, "000 " to "999 ", padded to four bytes for one move.
_DIGITS_PER_GROUP = 3
_PADDED_GROUP_BYTES = 4
_DIGIT_GROUPS = np.frombuffer(b"".join(b"%03d " % value for value in range(1000)), np.uint8)

_NULL = np.frombuffer(b"null", np.uint8)
_OPEN_BRACKET, _CLOSE_BRACKET, _CLOSE_BRACE, _COMMA, _ZERO, _DECIMAL_POINT = b"[]},0."

_SIGNIFICANT_DIGITS = 9
_MAX_LEADING_ZEROS = 20
"""Maximum number of zeros between the decimal point and the final nine digits.

A number below 1e-21 has further leading zeros among those nine digits, and so loses precision.
"""
_MAX_NUMBER_BYTES = len("0.") + _MAX_LEADING_ZEROS + _SIGNIFICANT_DIGITS
_MAX_PREDICTION_BYTES = len(PREDICTION_COLUMNS) * (_PADDED_PREFIX_BYTES + _MAX_NUMBER_BYTES)
"""Upper bound on the size of one candidate's JSON object, including the comma that follows it."""


@cache
def get_prediction_serializer() -> Callable[[Float32Array], UInt8Array]:
    """Return the serializer, compiling it or loading it from Numba's cache on the first call.

    Returns:
        A function from predictions to the bytes of a JSON array with an object per candidate. Its
        argument is float32, with shape (len(PREDICTION_COLUMNS), candidate_count) and any memory
        layout. Each value must be in [0, 1), or NaN, which is written as null.
    """
    # Code compiled for a non-contiguous array handles all layouts, so no request recompiles it.
    non_contiguous_example = np.empty((2, 3), np.float32)[:, :2]
    return compile_for_signature(_serialize_predictions, non_contiguous_example)


@gil_kernel
def _serialize_predictions(predictions: Float32Array) -> UInt8Array:
    """Write the JSON array that `get_prediction_serializer` describes."""
    candidate_count = predictions.shape[1]
    output = np.empty(2 + candidate_count * _MAX_PREDICTION_BYTES, np.uint8)  # 2 for the brackets.
    output[0] = _OPEN_BRACKET
    offset = 1
    for candidate_index in range(candidate_count):
        for column_index in range(len(_PREFIX_LENGTHS)):
            prefix_offset = _PADDED_PREFIX_BYTES * column_index
            _copy_bytes(_PADDED_PREFIXES, prefix_offset, output, offset, _PADDED_PREFIX_BYTES)
            offset += _PREFIX_LENGTHS[column_index]
            offset = _write_number(predictions[column_index, candidate_index], output, offset)
        output[offset] = _CLOSE_BRACE
        output[offset + 1] = _COMMA
        offset += 2
    # The closing bracket replaces the last comma, or follows the opening bracket of an empty array.
    length = max(offset, 2)
    output[length - 1] = _CLOSE_BRACKET
    return output[:length]


@inline_kernel
def _write_number(value: float, output: UInt8Array, offset: int) -> int:
    """Write `value`, which is in [0, 1) or NaN, at `offset`. Return the offset after the text."""
    if np.isnan(value):
        _copy_bytes(_NULL, 0, output, offset, len(_NULL))
        return offset + len(_NULL)
    output[offset] = _ZERO
    output[offset + 1] = _DECIMAL_POINT
    offset += 2

    # Write leading zeros until the integer part of `scaled_value` has nine digits (1e8 or more).
    scaled_value = 1e9 * np.float64(value)
    zero_count = 0
    while scaled_value < 1e8 and zero_count < _MAX_LEADING_ZEROS:
        output[offset + zero_count] = _ZERO
        scaled_value *= 10
        zero_count += 1
    offset += zero_count

    # Round to an integer of at most nine digits, and write it as three groups of three digits.
    digits = np.uint32(min(max(scaled_value, 0) + 0.5, 1e9 - 1))
    for divisor in (1_000_000, 1000, 1):
        group = int(digits // np.uint32(divisor) % np.uint32(1000))
        _copy_bytes(_DIGIT_GROUPS, _PADDED_GROUP_BYTES * group, output, offset, _PADDED_GROUP_BYTES)
        offset += _DIGITS_PER_GROUP
    return offset


@inline_kernel
def _copy_bytes(
    source: UInt8Array, source_offset: int, output: UInt8Array, output_offset: int, byte_count: int
) -> None:
    """Copy `byte_count` bytes. With a constant count, this compiles to one move instruction.

    Callers also copy padding, which their next write overwrites. The indices are unsigned so that
    Numba omits its handling of negative indices.
    """
    for index in range(byte_count):
        output[np.uint64(output_offset + index)] = source[np.uint64(source_offset + index)]
