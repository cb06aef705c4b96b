"""Validate arrays that were loaded from files or Redis.

Kernels (functions that Numba compiles) do not check bounds, so they need validated arrays.
"""

import numpy as np
from numpy.typing import DTypeLike

from bayesctr_common.errors import InputError


def validate_layout(name: str, array: np.ndarray, dtype: DTypeLike, ndim: int) -> None:
    """Check that an array has the dtype, dimensions and memory order that a kernel expects.

    Args:
        name: Name of the array in the error message.
        array: The array to check.
        dtype: The expected dtype.
        ndim: The expected number of dimensions.

    Raises:
        InputError: The dtype or `ndim` differs, or the array is not C-contiguous.
    """
    if array.dtype != dtype:
        raise InputError(f"{name} has dtype {array.dtype}, expected {np.dtype(dtype)}")
    if array.ndim != ndim:
        raise InputError(f"{name} has {array.ndim} dimensions, expected {ndim}")
    if not array.flags.c_contiguous:
        raise InputError(f"{name} is not C-contiguous")


def validate_shape(name: str, array: np.ndarray, expected_shape: tuple[int, ...]) -> None:
    """Check the shape of an array.

    Args:
        name: Name of the array in the error message.
        array: The array to check.
        expected_shape: The expected length of each axis.

    Raises:
        InputError: The shape differs.
    """
    if array.shape != expected_shape:
        raise InputError(f"{name} has shape {array.shape}, expected {expected_shape}")


def validate_range(name: str, array: np.ndarray, minimum: float, maximum: float) -> None:
    """Check that all elements of an array are in a closed interval.

    Args:
        name: Name of the array in the error message.
        array: The array to check.
        minimum: The smallest valid value.
        maximum: The largest valid value.

    Raises:
        InputError: An element is outside the interval or is NaN.
    """
    is_in_range = (array >= minimum) & (array <= maximum)
    if not is_in_range.all():
        invalid_value = array[~is_in_range][0]
        raise InputError(f"{name} contains {invalid_value}, expected {minimum} to {maximum}")


def validate_finite(name: str, array: np.ndarray) -> None:
    """Check that all elements of an array are finite.

    Args:
        name: Name of the array in the error message.
        array: The array to check.

    Raises:
        InputError: An element is NaN or infinite.
    """
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinity")
