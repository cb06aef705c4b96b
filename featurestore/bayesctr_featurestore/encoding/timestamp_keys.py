"""Convert between times and their keys, the 64-bit integers that encode a field's values.

The key of a time is `EPOCH_KEY` plus the microseconds since 1970.
"""

import numpy as np

from bayesctr_common.array_types import Int64Array, UInt8Array, UInt64Array
from bayesctr_common.kernels.jit import inline_kernel, noinline_kernel
from bayesctr_featurestore.encoding.timestamp_parser import (
    INVALID_TIMESTAMP,
    parse_timestamp_bytes,
)
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, is_missing_number

EPOCH_KEY = 1 << 62
"""The key of 1970-01-01T00:00:00Z. It is large, so that earlier times also have positive keys."""


@noinline_kernel
def encode_timestamp(data: UInt8Array, start: int, end: int) -> tuple[bool, np.uint64]:
    """Compute the key of a time.

    Args:
        data: UTF-8 bytes.
        start: Offset of the first byte of the trimmed text.
        end: Offset after the last byte of the trimmed text.

    Returns:
        Whether the text is valid (a time or a missing-value token), and its key. The key of an
        invalid text is meaningless.
    """
    if is_missing_number(data, start, end):
        return True, MISSING_KEY
    timestamp = parse_timestamp_bytes(data, start, end)
    return timestamp != INVALID_TIMESTAMP, np.uint64(timestamp + EPOCH_KEY)


@inline_kernel
def decode_timestamp(key: np.uint64) -> int:
    """Invert `encode_timestamp` for one key, inside a kernel.

    Args:
        key: The key of a time, other than `MISSING_KEY`.

    Returns:
        Microseconds since 1970.
    """
    return int(np.int64(key)) - EPOCH_KEY


def decode_timestamps(keys: UInt64Array) -> Int64Array:
    """Invert `encode_timestamp` for an array.

    Args:
        keys: Keys of times.

    Returns:
        Microseconds since 1970 for each key, and 0 for `MISSING_KEY`.
    """
    return np.where(keys == MISSING_KEY, 0, keys.view(np.int64) - EPOCH_KEY)
