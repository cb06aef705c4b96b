"""Test the SIMD elementary functions against NumPy's implementations."""

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose

from bayesctr_common.kernels import simd_math
from bayesctr_common.kernels.simd import LANE_COUNT, load_vector, store_vector

# Row indices in the result of `compute_elementary_functions`.
EXP_INDEX, LOG_INDEX, SIN_INDEX = range(3)


@njit
def compute_elementary_functions(arguments):
    """Return exp, log and sin of `arguments`, as the rows of one array."""
    results = np.empty((3, len(arguments)), np.float32)
    for index in range(0, len(arguments), LANE_COUNT):
        vector = load_vector(arguments, index)
        store_vector(results, (EXP_INDEX, index), simd_math.exp(vector))
        store_vector(results, (LOG_INDEX, index), simd_math.log(vector))
        store_vector(results, (SIN_INDEX, index), simd_math.sin(vector))
    return results


@pytest.mark.parametrize(
    ("result_index", "reference_function", "arguments"),
    [
        (EXP_INDEX, np.exp, np.linspace(-79, 79, 8000)),  # `exp` clips its argument at ±80.
        (LOG_INDEX, np.log, np.geomspace(1e-30, 1e30, 8000)),
        (SIN_INDEX, np.sin, np.linspace(-np.pi / 2, np.pi / 2, 8000)),
    ],
    ids=["exp", "log", "sin"],
)
def test_elementary_function_matches_numpy_within_relative_tolerance(
    result_index, reference_function, arguments
):
    arguments = arguments.astype(np.float32)
    actual = compute_elementary_functions(arguments)[result_index]
    assert_allclose(actual, reference_function(arguments.astype(np.float64)), rtol=5e-7)
