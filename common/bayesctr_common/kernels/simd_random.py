"""Generate counter-based random numbers in SIMD vectors.

Each random number is a pure function of a 64-bit *random key*. The Gibbs sampler derives a key for
each sweep, row and level, so the numbers do not depend on how rows are divided among threads.

Only kernels can call the `sample_*` functions. Each takes a vector with one random key in each lane
(element), and returns a float32 vector with one random sample in each lane.

Omega is a row's Polya-Gamma variable. Conditional on omega, the row's logistic likelihood is
Gaussian in its logit, which is called its `score`.
"""

import math

import numpy as np

from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, splitmix64
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_common.kernels.simd import (
    SimdVector,
    broadcast_scalar,
    is_any_lane_true,
    select,
    sqrt,
    to_float32,
    truncate_to_int32,
)
from bayesctr_common.kernels.simd_math import absolute, exp, log, maximum, sin

MAX_EXACT_COUNT = 8
"""Largest integer `count` for which `sample_polya_gamma_sum` is exact."""
MAX_REJECTION_ATTEMPTS = 200
"""Maximum number of rejection sampling attempts. In practice only a NaN score needs so many."""

_MIN_ACCEPTED_SAMPLE = 1e-30
"""Threshold that detects a rejected lane, whose sample is 0. Vectors support `<` but not `==`."""
_MAX_PROPOSAL = 14.0
"""Upper bound on the proposals of `try_sample_polya_gamma`, which samples x = 4 omega.

The probability of x > `_MAX_PROPOSAL` is about 4e-8 or less, which is below float32 resolution.
"""
_SERIES_TERM_COUNT = 12
"""Number of terms of the acceptance probability's series in `try_sample_polya_gamma`."""

# Lower bounds on the terms of that series and on their exponent. They prevent subnormal numbers,
# which are slow.
_MIN_SERIES_TERM = 1e-12
_MIN_SERIES_EXPONENT = -20.0

_INTEGER_TOLERANCE = 1e-4
"""`sample_polya_gamma_sum` treats a `count` within this distance of an integer as that integer."""
_TAYLOR_SERIES_THRESHOLD = 0.25
"""Below this |score|, omega's mean and variance use Taylor series, which are more precise there."""

# Lower bounds that prevent a division by zero in `_approximate_polya_gamma_sum`.
_MIN_ABSOLUTE_SCORE = 1e-3
_MIN_COUNT = 1e-6

# Counters that `sample_polya_gamma_sum` passes to `derive_key`. Rejection sampling uses the
# counters 1 to `MAX_REJECTION_ATTEMPTS`, so these are larger, and no key is used twice.
_APPROXIMATION_COUNTER = 999
_FIRST_SUMMAND_COUNTER = 1000


def generate_random_key(rng: np.random.Generator) -> np.uint64:
    """Generate a random key with a NumPy generator.

    Args:
        rng: Generator, which advances by one step.

    Returns:
        64 random bits.
    """
    return np.uint64(rng.bit_generator.random_raw())


@inline_kernel
def derive_key(key: SimdVector, counter: SimdVector | int) -> SimdVector:
    """Derive an independent random key for each value of a counter.

    Args:
        key: Parent key, as a uint64 vector or scalar.
        counter: Integer vector or scalar that distinguishes the keys derived from `key`.

    Returns:
        The new key, which is the `counter`-th output of a SplitMix64 generator seeded with `key`.
    """
    return splitmix64(key + counter * GOLDEN_GAMMA)


@inline_kernel
def sample_uniform(key: SimdVector) -> SimdVector:
    """Sample uniformly from the open interval (0, 1).

    Args:
        key: Random keys. Only the low 32 bits are used, so `key >> 32` gives a second sample.
    """
    # A float32 mantissa has 23 bits. On vectors, `>>` is a logical shift.
    random_23_bits = truncate_to_int32(key) >> 9
    return (to_float32(random_23_bits) + 0.5) * 2.0**-23


@inline_kernel
def sample_normal(key: SimdVector) -> SimdVector:
    """Sample from the standard normal distribution with the Box-Muller transform.

    Args:
        key: Random keys. The low 32 bits give the radius and the high 32 bits give the angle.
    """
    radius = sqrt(-2 * log(sample_uniform(key)))
    # A half circle suffices: the sine has the same distribution on it as on the full circle.
    angle = math.pi * (sample_uniform(key >> 32) - 0.5)
    return radius * sin(angle)


@inline_kernel
def sample_inverse_gaussian(key: SimdVector, inverse_mean: SimdVector) -> SimdVector:
    """Sample from InverseGaussian(mean, shape = 1), by Michael, Schucany and Haas's method.

    The method solves a quadratic equation whose coefficients depend on a chi-squared sample, and
    selects one of the two roots at random. The smaller root is computed without a subtraction, so
    that it stays accurate as `inverse_mean` approaches 0.

    Args:
        key: Random keys.
        inverse_mean: 1 / mean, which may be 0.
    """
    normal_sample = sample_normal(derive_key(key, 1))
    half_chi_squared = 0.5 * normal_sample * normal_sample
    inverse_smaller_root = (
        inverse_mean
        + half_chi_squared
        + sqrt(half_chi_squared * (2 * inverse_mean + half_chi_squared))
    )
    is_smaller_root = (
        sample_uniform(key) * (inverse_smaller_root + inverse_mean) < inverse_smaller_root
    )
    # The larger root is mean^2 / smaller root. Selecting before dividing saves a division.
    numerator = select(is_smaller_root, 1, inverse_smaller_root)
    denominator = select(is_smaller_root, inverse_smaller_root, inverse_mean * inverse_mean)
    return numerator / denominator


@inline_kernel
def sample_polya_gamma(key: SimdVector, score: SimdVector) -> SimdVector:
    """Sample from PolyaGamma(1, score), repeating rejection sampling until every lane accepts.

    A lane that has not accepted after `MAX_REJECTION_ATTEMPTS` attempts returns 0.

    Args:
        key: Random keys.
        score: Logits of the rows.
    """
    samples = broadcast_scalar(0)
    attempt_count = 0
    while (
        is_any_lane_true(samples < _MIN_ACCEPTED_SAMPLE) and attempt_count < MAX_REJECTION_ATTEMPTS
    ):
        attempt_count += 1
        is_rejected = samples < _MIN_ACCEPTED_SAMPLE
        new_samples = try_sample_polya_gamma(derive_key(key, attempt_count), score)
        samples = select(is_rejected, new_samples, samples)
    return samples


@inline_kernel
def try_sample_polya_gamma(key: SimdVector, score: SimdVector) -> SimdVector:
    """Make one rejection sampling attempt for omega ~ PolyaGamma(1, score).

    The density of x = 4 omega is

        a(x) sum_n (-1)^n (2n + 1) exp(-2n(n + 1) / x)

    where a(x) is proportional to the density of InverseGaussian(2 / |score|, 1) and the series
    lies in [0, 1]. So a(x) is the proposal, and the series is the acceptance probability.

    The standard sampler, Devroye's method, switches to a second proposal distribution above
    x = 0.64. This function uses a(x) for all x, which needs no branches. An attempt is accepted
    with probability sigmoid(|score|), which is close to 1 at the click rates of real click logs.

    Args:
        key: Random keys.
        score: Logits of the rows.

    Returns:
        A sample in each lane that accepted its proposal, and 0 in each lane that rejected it.
    """
    proposal = sample_inverse_gaussian(key, 0.5 * absolute(score))
    base = exp(maximum(-4 / proposal, _MIN_SERIES_EXPONENT))  # exp(-4 / x)
    base_power = broadcast_scalar(1)  # base^n
    exponential = broadcast_scalar(1)  # base^(1 + 2 + ... + n) = exp(-2n(n + 1) / x)
    series_sum = broadcast_scalar(1)
    for n in range(1, _SERIES_TERM_COUNT):
        base_power = maximum(base_power * base, _MIN_SERIES_TERM)
        exponential = maximum(exponential * base_power, _MIN_SERIES_TERM)
        sign = 1 - 2 * (n % 2)  # (-1)^n
        series_sum += exponential * ((2 * n + 1) * sign)
    is_accepted = (sample_uniform(key >> 32) < series_sum) & (proposal < _MAX_PROPOSAL)
    return select(is_accepted, 0.25 * proposal, 0)  # omega = x / 4


@inline_kernel
def sample_polya_gamma_sum(key: SimdVector, score: SimdVector, count: SimdVector) -> SimdVector:
    """Sample from PolyaGamma(count, score), for rows that represent several impressions.

    For an integer count up to `MAX_EXACT_COUNT`, the sample is exact: it is the sum of `count`
    samples of PolyaGamma(1, score). Any other count uses an inverse Gaussian approximation.

    Args:
        key: Random keys.
        score: Logits of the rows.
        count: Number of impressions that each row represents, which may be fractional.
    """
    exact_count = broadcast_scalar(0)  # Stays 0 in the lanes that use the approximation.
    for integer_count in range(1, MAX_EXACT_COUNT + 1):
        exact_count = select(
            absolute(count - integer_count) < _INTEGER_TOLERANCE, integer_count, exact_count
        )

    exact_samples = broadcast_scalar(0)
    summand_index = 0
    while is_any_lane_true(exact_count > summand_index):
        needs_summand = exact_count > summand_index
        # The first summand uses `key`, so a count of 1 gives the result of `sample_polya_gamma`.
        summand_key = (
            derive_key(key, _FIRST_SUMMAND_COUNTER + summand_index) if summand_index else key
        )
        exact_samples += select(needs_summand, sample_polya_gamma(summand_key, score), 0)
        summand_index += 1

    approximate_samples = _approximate_polya_gamma_sum(key, score, count)
    return select(exact_count > 0, exact_samples, approximate_samples)


@inline_kernel
def _approximate_polya_gamma_sum(
    key: SimdVector, score: SimdVector, count: SimdVector
) -> SimdVector:
    """Sample from the inverse Gaussian with the mean and variance of PolyaGamma(count, score).

    The approximation becomes more accurate as `count` or |score| grows. With z = |score|, the
    moments of PolyaGamma(1, score) are

        mean     = tanh(z / 2) / (2z)
        variance = (2 tanh(z / 2) - z (1 - tanh(z / 2)^2)) / (4z^3)
    """
    z = maximum(absolute(score), _MIN_ABSOLUTE_SCORE)
    z_squared = z * z
    tanh_half_z = 2 / (1 + exp(0 - z)) - 1
    uses_taylor_series = z < _TAYLOR_SERIES_THRESHOLD

    taylor_mean = (1 - z_squared / 12 + z_squared * z_squared / 120) / 4
    mean = select(uses_taylor_series, taylor_mean, tanh_half_z / (2 * z))
    taylor_variance = (1 - z_squared / 5 + z_squared * z_squared * (17 / 560)) / 24
    closed_form_variance = (2 * tanh_half_z - z * (1 - tanh_half_z * tanh_half_z)) / (
        4 * z * z_squared
    )
    variance = select(uses_taylor_series, taylor_variance, closed_form_variance)

    # InverseGaussian(m, shape) is shape * InverseGaussian(m / shape, 1), with m = count * mean.
    # `inverse_mean` is shape / m, and the variance m^3 / shape equals count * variance.
    inverse_mean = maximum(count, _MIN_COUNT) * mean * mean / variance
    shape = count * mean * inverse_mean
    return shape * sample_inverse_gaussian(derive_key(key, _APPROXIMATION_COUNTER), inverse_mean)
