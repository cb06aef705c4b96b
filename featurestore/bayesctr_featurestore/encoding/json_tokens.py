"""Copy one scalar token out of valid JSON as the plain UTF-8 text that the encoder expects."""

import numpy as np

from bayesctr_common.array_types import UInt8Array
from bayesctr_common.kernels.hashing import get_byte
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_featurestore.encoding.decimal_parser import LOWERCASE_BIT

_QUOTE, _BACKSLASH, _SPACE, _PLUS, _ZERO, _NINE, _LOWERCASE_E, _LOWERCASE_U = b'"\\ +09eu'
_TOKEN_TERMINATORS = tuple(b",]}")
_ESCAPE_LETTERS = tuple(b"bfnrt")
_ESCAPED_BYTES = tuple(b"\b\f\n\r\t")
_UNICODE_ESCAPE_LENGTH = len(r"\u0000")
_FIRST_HIGH_SURROGATE = 0xD800
_SURROGATE_PAYLOAD_BITS = 10
"""The number of code point bits in each half of a UTF-16 surrogate pair."""
_SURROGATE_PAYLOAD_MASK = (1 << _SURROGATE_PAYLOAD_BITS) - 1
_FIRST_SUPPLEMENTARY_CODE_POINT = 0x10000


@inline_kernel
def copy_token(
    json: UInt8Array, offset: int, output: UInt8Array, output_offset: int
) -> tuple[int, int]:
    """Copy a number, boolean or null, or copy a string without quotes and with escapes decoded.

    Args:
        json: Valid JSON.
        offset: Offset of the token in `json`.
        output: The output buffer. The copy is at most one byte longer than the token.
        output_offset: Offset in `output` at which to write.

    Returns:
        The offset after the token in `json`, and the offset after the copy in `output`.
    """
    if get_byte(json, offset) == _QUOTE:
        offset += 1
        while offset < len(json) and get_byte(json, offset) != _QUOTE:
            if get_byte(json, offset) == _BACKSLASH:
                offset, output_offset = _decode_escape(json, offset, output, output_offset)
            else:
                output[np.uint64(output_offset)] = get_byte(json, offset)
                offset += 1
                output_offset += 1
        return offset + 1, output_offset

    # The token is a number, boolean or null.
    previous_char = 0
    while offset < len(json):
        char = get_byte(json, offset)
        if not _ZERO <= char <= _NINE:
            if char <= _SPACE or char in _TOKEN_TERMINATORS:
                break
        elif previous_char | LOWERCASE_BIT == _LOWERCASE_E:
            # `encode_category` treats the text 1e5 as an id, so write the JSON number as 1e+5.
            output[output_offset] = _PLUS
            output_offset += 1
        output[np.uint64(output_offset)] = char
        offset += 1
        output_offset += 1
        previous_char = char
    return offset, output_offset


@inline_kernel
def _decode_escape(
    json: UInt8Array, offset: int, output: UInt8Array, output_offset: int
) -> tuple[int, int]:
    """Write the character of the escape sequence at `offset` to `output`, as UTF-8.

    Return the offset after the sequence in `json`, and the offset after the character in `output`.
    """
    letter = int(json[offset + 1])
    if letter != _LOWERCASE_U:
        output[output_offset] = letter  # An escaped quote, backslash or slash is copied unchanged.
        for index in range(len(_ESCAPE_LETTERS)):
            if letter == _ESCAPE_LETTERS[index]:
                output[output_offset] = _ESCAPED_BYTES[index]
        return offset + 2, output_offset + 1

    code_point = _parse_hex_digits(json, offset + 2)
    offset += _UNICODE_ESCAPE_LENGTH
    is_high_surrogate = (
        code_point >> _SURROGATE_PAYLOAD_BITS == _FIRST_HIGH_SURROGATE >> _SURROGATE_PAYLOAD_BITS
    )
    if is_high_surrogate and json[offset] == _BACKSLASH and json[offset + 1] == _LOWERCASE_U:
        low_surrogate = _parse_hex_digits(json, offset + 2)
        code_point = _FIRST_SUPPLEMENTARY_CODE_POINT + (
            (code_point & _SURROGATE_PAYLOAD_MASK) << _SURROGATE_PAYLOAD_BITS
            | low_surrogate & _SURROGATE_PAYLOAD_MASK
        )
        offset += _UNICODE_ESCAPE_LENGTH

    # UTF-8 has a leading byte, and then up to three continuation bytes with six bits each.
    continuation_count = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
    # The leading byte of a multi-byte sequence starts with 110, 1110 or 11110. A continuation
    # byte starts with 10.
    length_prefix = 0xFF80 >> continuation_count & 0xFF if continuation_count else 0
    output[output_offset] = code_point >> 6 * continuation_count | length_prefix
    for index in range(1, 1 + continuation_count):
        output[output_offset + index] = 0x80 | code_point >> 6 * (continuation_count - index) & 0x3F
    return offset, output_offset + 1 + continuation_count


@inline_kernel
def _parse_hex_digits(json: UInt8Array, offset: int) -> int:
    """Return the value of four hexadecimal digits in either letter case."""
    value = 0
    for digit in json[offset : offset + 4]:
        # The low four bits of "0" to "9" are 0 to 9, and those of "a" to "f" are 1 to 6.
        value = 16 * value + (digit & 15) + 9 * (digit > _NINE)
    return value
