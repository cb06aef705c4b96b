"""Convert the text of a categorical or numeric value to its 64-bit key.

A category's key is a hash of its normalized text: `1`, `1.0` and `true` have one key, while `007`
and `12e45678` are ids with keys of their own. A numeric category is hashed by its decimal digits,
not as a float, so a long id is never rounded.

A number field's keys are not hashes: they sort in the order of the numbers.

Model files store keys, so any change to a key is a change to the file format.
"""

import numpy as np

from bayesctr_common.array_types import Float64Array, UInt8Array, UInt64Array
from bayesctr_common.kernels.hashing import (
    FNV_OFFSET_BASIS,
    GOLDEN_GAMMA,
    get_byte,
    hash_byte,
    hash_bytes,
    splitmix64,
)
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_featurestore.encoding.decimal_parser import parse_decimal, parse_number

MISSING_KEY = np.uint64(0)
"""The key of a missing value. Hashed keys have their lowest bit set, so they never equal it."""
ZERO_KEY = 1 << 32
"""The key of the number 0 in a number field."""

NULL_TOKENS = ("", "null", "NULL", "None", "nan", "NaN", "\\N", "<NA>", "NaT")
"""Texts that mean "missing" in every field."""
NOT_AVAILABLE_TOKENS = ("NA", "N/A", "n/a", "#N/A")
"""Texts that mean "missing" only in number and time fields. In a category field they are
ordinary values, because NA is also the country code of Namibia."""

_SPACE, _PLUS, _MINUS, _POINT, _COLON, _ZERO, _ONE, _NINE, _LETTER_T, _LETTER_Z = b" +-.:019TZ"
_DATE_LENGTH = len("2024-05-17")
_MIN_TIMESTAMP_LENGTH = len("2024-05-17 09:30")
_MAX_TOKEN_LENGTH = len("false")
"""The length of the longest missing-value or boolean token."""
NONZERO_BIT = np.uint64(1)
"""Set in every hashed key, so that none equals `MISSING_KEY`."""
_DISCARDED_MANTISSA_BITS = 32
"""The number of low float64 bits that a number's key omits. About six significant digits remain,
which suffices for binning and bounds the number of distinct keys that training must count."""


def _pack_tokens(*tokens: str) -> tuple[int, ...]:
    """Convert tokens to integers that a kernel can compare with the result of `_pack_text`."""
    return tuple(int.from_bytes(token.encode()) for token in tokens)


_PACKED_NULL = _pack_tokens(*NULL_TOKENS)
_PACKED_NOT_AVAILABLE = _pack_tokens(*NOT_AVAILABLE_TOKENS)
_PACKED_TRUE = _pack_tokens("true", "True", "TRUE")
_PACKED_FALSE = _pack_tokens("false", "False", "FALSE")


@inline_kernel
def trim_whitespace(data: UInt8Array, start: int, end: int) -> tuple[int, int]:
    """Skip spaces and control characters at both ends of `data[start:end]`.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the text.
        end: Offset after the last byte of the text.

    Returns:
        The start and end offsets of the trimmed text.
    """
    while start < end and get_byte(data, start) <= _SPACE:
        start += 1
    while start < end and get_byte(data, end - 1) <= _SPACE:
        end -= 1
    return start, end


@inline_kernel
def encode_category(data: UInt8Array, start: int, end: int) -> np.uint64:
    """Compute the key of a categorical value.

    Formats of one number, such as `7` and `7.0`, share a key. A number in an id format, such as
    `007`, is hashed as a string instead. `true` and `false` have the keys of 1 and 0, and a
    timestamp is normalized as `_hash_timestamp` describes.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the trimmed text.
        end: Offset after the last byte of the trimmed text.

    Returns:
        The key, which is `MISSING_KEY` for `NULL_TOKENS`.
    """
    # Most ids are positive integers. This fast path computes the same key as the general path
    # below, which calls `parse_decimal`.
    offset = start
    digits_hash = running_hash = FNV_OFFSET_BASIS
    while offset < end and _ZERO <= get_byte(data, offset) <= _NINE:
        running_hash = hash_byte(running_hash, get_byte(data, offset))
        digits_hash = digits_hash if get_byte(data, offset) == _ZERO else running_hash
        offset += 1
    if start < offset == end and get_byte(data, start) != _ZERO:
        return _hash_decimal(is_negative=False, digits_hash=digits_hash, exponent=end - start)

    packed_text = _pack_text(data, start, end)
    if packed_text in _PACKED_NULL:
        return MISSING_KEY
    if packed_text in _PACKED_TRUE:  # The key of the number 1.
        return _hash_decimal(
            is_negative=False, digits_hash=hash_byte(FNV_OFFSET_BASIS, _ONE), exponent=1
        )
    if packed_text in _PACKED_FALSE:  # The key of the number 0.
        return _hash_decimal(is_negative=False, digits_hash=FNV_OFFSET_BASIS, exponent=0)
    is_number, has_id_format, is_negative, digits_hash, exponent, _ = parse_decimal(
        data, start, end
    )
    if is_number and not has_id_format:
        return _hash_decimal(is_negative, digits_hash, exponent)
    if _has_timestamp_format(data, start, end):
        return splitmix64(_hash_timestamp(data, start, end)) | NONZERO_BIT
    return splitmix64(hash_bytes(FNV_OFFSET_BASIS, data, start, end)) | NONZERO_BIT


@inline_kernel
def encode_number(data: UInt8Array, start: int, end: int) -> tuple[bool, np.uint64]:
    """Compute the order-preserving key of a numeric value. `true` is 1 and `false` is 0.

    The key is `ZERO_KEY` plus or minus the upper 32 bits of the float64 absolute value.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the trimmed text.
        end: Offset after the last byte of the trimmed text.

    Returns:
        Whether the text is valid (a number, a boolean or a missing-value token), and its key.
    """
    if is_missing_number(data, start, end):
        return True, MISSING_KEY
    packed_text = _pack_text(data, start, end)
    if packed_text in _PACKED_TRUE:
        value = 1.0
    elif packed_text in _PACKED_FALSE:
        value = 0.0
    else:
        value = parse_number(data, start, end)
    magnitude_bits = np.float64(abs(value)).view(np.int64) >> _DISCARDED_MANTISSA_BITS
    signed_bits = magnitude_bits if value > 0 else -magnitude_bits
    return not np.isnan(value), np.uint64(ZERO_KEY + signed_bits)


@inline_kernel
def decode_number(key: np.uint64) -> float:
    """Approximately invert `encode_number`.

    Args:
        key: A key of a number field other than `MISSING_KEY`.

    Returns:
        The number, to about six significant digits.
    """
    signed_bits = np.int64(key) - ZERO_KEY
    magnitude = np.int64(abs(signed_bits) << _DISCARDED_MANTISSA_BITS).view(np.float64)
    return float(np.sign(signed_bits) * magnitude)


@kernel
def decode_numbers(keys: UInt64Array) -> Float64Array:
    """Apply `decode_number` to an array.

    Args:
        keys: Keys of a number field other than `MISSING_KEY`.

    Returns:
        One number for each key.
    """
    numbers = np.empty(len(keys), np.float64)
    for index, key in enumerate(keys):
        numbers[index] = decode_number(key)
    return numbers


@inline_kernel
def is_missing_number(data: UInt8Array, start: int, end: int) -> bool:
    """Return whether a text is one of `NULL_TOKENS` or `NOT_AVAILABLE_TOKENS`.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the trimmed text.
        end: Offset after the last byte of the trimmed text.
    """
    packed_text = _pack_text(data, start, end)
    return packed_text in _PACKED_NULL or packed_text in _PACKED_NOT_AVAILABLE


@inline_kernel
def _has_timestamp_format(data: UInt8Array, start: int, end: int) -> bool:
    """Return whether the text has the separators of `2024-05-17 09:30` at the same offsets."""
    return (
        end - start >= _MIN_TIMESTAMP_LENGTH
        and data[start + 4] == data[start + 7] == _MINUS
        and data[start + 10] in (_SPACE, _LETTER_T)
        and data[start + 13] == _COLON
    )


@inline_kernel
def _hash_timestamp(data: UInt8Array, start: int, end: int) -> np.uint64:
    """Hash the date, time and zone of a timestamp text.

    Libraries format one time differently, so the hash omits the `T` or space after the date, the
    colons, trailing zeros, and a zone of `Z` or `+00:00`.
    """
    running_hash = hash_bytes(FNV_OFFSET_BASIS, data, start, start + _DATE_LENGTH)
    time_start = start + _DATE_LENGTH + 1
    zone_start = time_start
    while zone_start < end and data[zone_start] not in (_PLUS, _MINUS, _LETTER_Z):
        zone_start += 1
    for part_start, part_end in ((time_start, zone_start), (zone_start, end)):
        while part_end > part_start and (
            data[part_end - 1] in (_ZERO, _COLON, _POINT, _PLUS, _LETTER_Z)
        ):
            part_end -= 1
        for offset in range(part_start, part_end):
            if data[offset] != _COLON:
                running_hash = hash_byte(running_hash, data[offset])
    return running_hash


@inline_kernel
def _hash_decimal(is_negative: bool, digits_hash: np.uint64, exponent: int) -> np.uint64:
    """Combine the parts that `parse_decimal` returns into a category key."""
    # Bit 0 is always set, bit 1 is the sign, and the higher bits are the exponent.
    exponent_and_sign = np.uint64(4 * exponent + 2 * is_negative + 1)
    return splitmix64(digits_hash + GOLDEN_GAMMA * exponent_and_sign) | NONZERO_BIT


@inline_kernel
def _pack_text(data: UInt8Array, start: int, end: int) -> int:
    """Return the text as a big-endian integer, or -1 if it is longer than every token."""
    if end - start > _MAX_TOKEN_LENGTH:
        return -1
    packed_text = 0
    for offset in range(start, end):
        packed_text = (packed_text << 8) | data[offset]
    return packed_text
