"""Test the SIMD random number generators against their exact distributions."""

import numpy as np
import pytest
from numba import njit
from scipy import stats

from bayesctr_common.kernels import simd_random
from bayesctr_common.kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector
from bayesctr_common.kernels.simd_random import derive_key

SAMPLE_COUNT = 400_000
COUNTERS = np.arange(SAMPLE_COUNT, dtype=np.uint64)
"""One counter for each sample, from which `derive_key` computes that sample's random key."""
MIN_P_VALUE = 0.001
"""Significance level of the Kolmogorov-Smirnov tests."""
MAX_STANDARD_ERRORS = 4
"""Tolerance of a statistic, as a multiple of its standard error."""

# Arbitrary seeds: the parent keys for `derive_key`.
SYMMETRIC_DISTRIBUTION_SEED = 3
SKEWED_DISTRIBUTION_SEED = 7


@njit
def generate_uniform_samples(counters):
    samples = np.empty(len(counters), np.float32)
    for index in range(0, len(counters), LANE_COUNT):
        key = derive_key(np.uint64(SYMMETRIC_DISTRIBUTION_SEED), load_vector(counters, index))
        store_vector(samples, index, simd_random.sample_uniform(key))
    return samples


@njit
def generate_normal_samples(counters):
    samples = np.empty(len(counters), np.float32)
    for index in range(0, len(counters), LANE_COUNT):
        key = derive_key(np.uint64(SYMMETRIC_DISTRIBUTION_SEED), load_vector(counters, index))
        store_vector(samples, index, simd_random.sample_normal(key))
    return samples


@njit
def generate_inverse_gaussian_samples(counters, inverse_mean):
    samples = np.empty(len(counters), np.float32)
    for index in range(0, len(counters), LANE_COUNT):
        key = derive_key(np.uint64(SKEWED_DISTRIBUTION_SEED), load_vector(counters, index))
        vector = simd_random.sample_inverse_gaussian(key, broadcast_scalar(inverse_mean))
        store_vector(samples, index, vector)
    return samples.astype(np.float64)


@njit
def generate_polya_gamma_samples(counters, score):
    samples = np.empty(len(counters), np.float32)
    for index in range(0, len(counters), LANE_COUNT):
        key = derive_key(np.uint64(SKEWED_DISTRIBUTION_SEED), load_vector(counters, index))
        store_vector(samples, index, simd_random.sample_polya_gamma(key, broadcast_scalar(score)))
    return samples.astype(np.float64)


@njit
def generate_polya_gamma_sum_samples(counters, score, count):
    samples = np.empty(len(counters), np.float32)
    for index in range(0, len(counters), LANE_COUNT):
        key = derive_key(np.uint64(SKEWED_DISTRIBUTION_SEED), load_vector(counters, index))
        vector = simd_random.sample_polya_gamma_sum(
            key, broadcast_scalar(score), broadcast_scalar(count)
        )
        store_vector(samples, index, vector)
    return samples.astype(np.float64)


def compute_standard_error(samples):
    return samples.std() / np.sqrt(len(samples))


@pytest.mark.parametrize(
    ("generate_samples", "distribution_name"),
    [(generate_uniform_samples, "uniform"), (generate_normal_samples, "norm")],
)
def test_consecutive_counters_give_uncorrelated_samples_of_the_distribution(
    generate_samples, distribution_name
):
    samples = generate_samples(COUNTERS)
    assert stats.kstest(samples, distribution_name).pvalue > MIN_P_VALUE
    autocorrelation = np.corrcoef(samples[1:], samples[:-1])[0, 1]
    assert abs(autocorrelation) < MAX_STANDARD_ERRORS / np.sqrt(SAMPLE_COUNT)


@pytest.mark.parametrize("inverse_mean", [0.001, 1, 30])
def test_inverse_gaussian_matches_scipy_distribution(inverse_mean):
    samples = generate_inverse_gaussian_samples(COUNTERS, np.float32(inverse_mean))
    assert stats.kstest(samples, stats.invgauss(1 / inverse_mean).cdf).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("score", [0, -0.3, 2, -7, 40])
def test_polya_gamma_matches_laplace_transform(score):
    """Check that E[exp(-t omega)] = cosh(score / 2) / cosh(sqrt(score^2 / 4 + t / 2)).

    Omega is a sample of PolyaGamma(1, score), and t is the argument of the Laplace transform.
    """
    samples = generate_polya_gamma_samples(COUNTERS, np.float32(score))
    for t in (0.5, 4, 20, 80):
        expected = np.cosh(score / 2) / np.cosh(np.sqrt(score**2 / 4 + t / 2))
        transformed_samples = np.exp(-t * samples)
        tolerance = MAX_STANDARD_ERRORS * compute_standard_error(transformed_samples)
        assert abs(transformed_samples.mean() - expected) < tolerance


# The approximation switches from Taylor series to closed forms at |score| = 0.25. The counts 1, 3
# and 8 are sampled exactly, and the other counts use the approximation.
@pytest.mark.parametrize("score", [0, 0.24, 0.26, -2, 7])
@pytest.mark.parametrize("count", [1, 3, 8, 9, 2.5, 0.3, 1e5])
def test_polya_gamma_sum_matches_mean_and_variance(count, score):
    samples = generate_polya_gamma_sum_samples(COUNTERS, np.float32(score), np.float32(count))

    # By definition, the distribution is an infinite sum of Gamma(count, scale) variables.
    gamma_scales = 1 / (2 * np.pi**2 * (np.arange(100_000) + 0.5) ** 2 + score**2 / 2)
    expected_mean = count * gamma_scales.sum()
    expected_variance = count * (gamma_scales**2).sum()
    truncation_error = count / 1e6  # Bounds the mean of the terms that `gamma_scales` omits.

    mean_tolerance = MAX_STANDARD_ERRORS * compute_standard_error(samples) + truncation_error
    assert abs(samples.mean() - expected_mean) < mean_tolerance
    squared_deviations = (samples - expected_mean) ** 2
    variance_tolerance = MAX_STANDARD_ERRORS * compute_standard_error(squared_deviations)
    assert abs(squared_deviations.mean() - expected_variance) < variance_tolerance
