"""Pass 8-, 16- or 32-bit index arrays to a Numba kernel without compiling it for each dtype."""

import numpy as np

from bayesctr_common.kernels.jit import inline_kernel

IndexArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A uint8, a uint16 and a uint32 array. At most one holds indices, and the others are empty."""

EMPTY_INDEX_ARRAYS = np.empty(0, np.uint8), np.empty(0, np.uint16), np.empty(0, np.uint32)
"""An `IndexArrays` that holds no indices."""


def to_index_arrays(indices: np.ndarray) -> IndexArrays:
    """Wrap `indices` in a tuple whose Numba type does not depend on `indices.dtype`.

    Args:
        indices: One-dimensional array of uint8, uint16 or uint32. It is not copied.

    Returns:
        A tuple with `indices` in the position of its dtype, and two empty arrays.
    """
    uint8_indices, uint16_indices, uint32_indices = (
        indices if indices.dtype == empty.dtype else empty for empty in EMPTY_INDEX_ARRAYS
    )
    return uint8_indices, uint16_indices, uint32_indices


@inline_kernel
def copy_as_uint32(indices: IndexArrays, start: int, output: np.ndarray) -> int:
    """Copy consecutive indices into `output`, until `output` is full or `indices` is exhausted.

    Args:
        indices: Source indices, from `to_index_arrays`.
        start: Position in `indices` of the first index to copy.
        output: Destination array of uint32.

    Returns:
        The number of indices copied.
    """
    # At most one of the three arrays has items, so the other calls copy nothing.
    return (
        _copy_range(indices[0], start, output)
        + _copy_range(indices[1], start, output)
        + _copy_range(indices[2], start, output)
    )


@inline_kernel
def _copy_range(source: np.ndarray, start: int, output: np.ndarray) -> int:
    """Copy `source[start : start + len(output)]` into `output`, and return the number of items."""
    copy_count = max(0, min(len(output), len(source) - start))
    # With unsigned indices, Numba omits the check for negative ones, and the loop vectorizes.
    for output_index in range(np.uint64(copy_count)):
        output[output_index] = source[np.uint64(start) + output_index]
    return copy_count
