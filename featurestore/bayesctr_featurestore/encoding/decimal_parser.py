"""Parse decimal numbers from UTF-8 bytes inside kernels."""

import numpy as np

from bayesctr_common.array_types import UInt8Array
from bayesctr_common.kernels.hashing import FNV_OFFSET_BASIS, hash_byte
from bayesctr_common.kernels.jit import inline_kernel

LOWERCASE_BIT = 32
"""`letter | LOWERCASE_BIT` is the lowercase form of an ASCII letter."""

_PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWERCASE_E = b"+-.09e"
_MANTISSA_DIGIT_COUNT = 18
"""The number of decimal digits that always fit in an int64."""
_DIGIT_MULTIPLIERS = 10 ** np.arange(_MANTISSA_DIGIT_COUNT - 1, -1, -1)
"""The power of ten of each mantissa digit, from left to right."""
_MIN_SCALE_EXPONENT = -300
_MAX_SCALE_EXPONENT = 280
"""Clamping `scale_exponent` to the range from `_MIN_SCALE_EXPONENT` to `_MAX_SCALE_EXPONENT`
prevents `mantissa * 10**scale_exponent` from overflowing or underflowing in float64."""
_MAX_EXPLICIT_EXPONENT = 10**15
"""The value of the digits after `e` at which parsing stops, to prevent an int64 overflow. If more
digits follow, the text is invalid."""


@inline_kernel
def parse_number(data: UInt8Array, start: int, end: int) -> float:
    """Parse `data[start:end]` as a float.

    The exponent is clamped, so that a nonzero result has an absolute value from 1e-283 to 1e298.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the text.
        end: Offset after the last byte of the text.

    Returns:
        The value, or NaN if the text is not a decimal number.
    """
    is_valid, _, is_negative, _, exponent, mantissa = parse_decimal(data, start, end)
    if not is_valid:
        return np.nan
    scale_exponent = exponent - _MANTISSA_DIGIT_COUNT
    value = mantissa * 10.0 ** min(max(scale_exponent, _MIN_SCALE_EXPONENT), _MAX_SCALE_EXPONENT)
    return -value if is_negative else value


@inline_kernel
def parse_decimal(
    data: UInt8Array, start: int, end: int
) -> tuple[bool, bool, bool, np.uint64, int, int]:
    """Normalize a decimal number to ±0.DIGITS × 10^exponent, without rounding.

    DIGITS has no leading or trailing zeros, so all formats of one number, such as `7`, `007` and
    `7.0`, have the same results except for `has_id_format`.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the text.
        end: Offset after the last byte of the text.

    Returns:
        is_valid: Whether the text is a decimal number.
        has_id_format: Whether the format is typical of an id, such as `007`, `+44` or `12e45`.
        is_negative: Whether the number is below zero.
        digits_hash: The FNV-1a hash of DIGITS.
        exponent: The power of ten by which 0.DIGITS is multiplied.
        mantissa: The first 18 digits of DIGITS as an integer, padded with zeros on the right.
    """
    is_negative = start < end and data[start] == _MINUS
    has_id_format = start < end and data[start] == _PLUS
    offset = start + (is_negative or has_id_format)  # Skip the sign.
    # A leading zero before another digit, as in 007, indicates an id.
    has_id_format |= (
        offset + 1 < end and data[offset] == _ZERO and _ZERO <= data[offset + 1] <= _NINE
    )

    # `digits_hash` is `running_hash` at the last nonzero digit, so it omits trailing zeros.
    digits_hash = running_hash = FNV_OFFSET_BASIS
    exponent = mantissa = significant_digit_count = 0
    has_digit = has_point = False
    while offset < end:
        char = data[offset]
        if _ZERO <= char <= _NINE:
            has_digit = True
            if char == _ZERO and significant_digit_count == 0:
                exponent -= has_point  # A leading zero after the point lowers the exponent.
            else:
                running_hash = hash_byte(running_hash, char)
                digits_hash = digits_hash if char == _ZERO else running_hash
                if significant_digit_count < _MANTISSA_DIGIT_COUNT:
                    mantissa += (char - _ZERO) * _DIGIT_MULTIPLIERS[significant_digit_count]
                significant_digit_count += 1
                exponent += not has_point  # A digit before the point raises the exponent.
        elif char == _POINT and not has_point:
            has_point = True
        else:
            break
        offset += 1

    # Parse the optional explicit exponent, such as `e-5`.
    if offset + 1 < end and data[offset] | LOWERCASE_BIT == _LOWERCASE_E:
        sign = data[offset + 1]
        has_sign = (sign in (_MINUS, _PLUS)) and offset + 2 < end
        has_id_format |= not (has_sign or has_point)  # 12e45 may be a hexadecimal id.
        offset += 1 + has_sign
        explicit_exponent = 0
        while (
            offset < end
            and _ZERO <= data[offset] <= _NINE
            and explicit_exponent < _MAX_EXPLICIT_EXPONENT
        ):
            explicit_exponent = 10 * explicit_exponent + (data[offset] - _ZERO)
            offset += 1
        exponent += -explicit_exponent if sign == _MINUS else explicit_exponent
    if significant_digit_count == 0:  # All formats of zero, including -0.0, are equal.
        is_negative = False
        exponent = 0
    is_valid = has_digit and offset == end
    return is_valid, has_id_format, is_negative, digits_hash, exponent, mantissa
