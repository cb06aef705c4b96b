"""Hash bytes with FNV-1a, and 64-bit integers with SplitMix64's finalizer.

Model files store these hashes, so changing a function or a constant changes the file format.
"""

import numpy as np

from bayesctr_common.array_types import UInt8Array, UInt64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
"""SplitMix64's increment, 2^64 divided by the golden ratio.

Multiplying by `GOLDEN_GAMMA` distributes consecutive integers evenly over the 64-bit range.
"""

FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
"""The FNV-1a hash of an empty input, and the initial state for `hash_byte` and `hash_bytes`."""

_FNV_PRIME = np.uint64(0x100000001B3)


@inline_kernel
def splitmix64(bits: np.uint64) -> np.uint64:
    """Apply SplitMix64's finalizer, a bijection in which each input bit affects all output bits.

    Args:
        bits: A uint64 scalar or SIMD vector.

    Returns:
        The hash, of the same type as `bits`.
    """
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def hash_keys(keys: UInt64Array) -> UInt64Array:
    """Apply `splitmix64` to each item of an array.

    Args:
        keys: One-dimensional array.

    Returns:
        A new array of hashes. Distinct keys have distinct hashes.
    """
    hashes = np.empty_like(keys)
    for index in range(len(keys)):
        hashes[index] = splitmix64(keys[index])
    return hashes


@inline_kernel
def get_byte(data: UInt8Array, offset: int) -> int:
    """Return `data[offset]` without Numba's check for a negative index.

    Args:
        data: Bytes to read from.
        offset: Non-negative index.
    """
    return int(data[np.uint64(offset)])


@inline_kernel
def hash_byte(state: np.uint64, byte: int) -> np.uint64:
    """Extend an FNV-1a hash by one byte.

    Args:
        state: Hash of the preceding bytes, or `FNV_OFFSET_BASIS`.
        byte: Value from 0 to 255.

    Returns:
        The new hash.
    """
    return (state ^ np.uint64(byte)) * _FNV_PRIME


@inline_kernel
def hash_bytes(state: np.uint64, data: UInt8Array, start: int, end: int) -> np.uint64:
    """Extend an FNV-1a hash by the bytes `data[start:end]`.

    Args:
        state: Hash of the preceding bytes, or `FNV_OFFSET_BASIS`.
        data: Bytes to read from.
        start: Offset of the first byte.
        end: Offset after the last byte.

    Returns:
        The new hash.
    """
    for offset in range(start, end):
        state = hash_byte(state, get_byte(data, offset))
    return state
