"""Measure a chain's convergence and autocorrelation from a *trace*: one value for each sweep."""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float64Array

R_HAT_THRESHOLD = 1.2
"""The split R-hat of the training loss below which the chains are considered converged."""
MIN_TRACE_LENGTH = 20
"""Minimum number of sweeps from which a diagnostic is computed."""

_MIN_VARIANCE = 1e-300
"""Prevents a division by zero for a constant trace."""


class ChainDiagnostics(NamedTuple):
    """The number, the warm-up length and the convergence of the chains of one training job.

    Attributes:
        chain_count: Number of chains.
        warmup_sweep_count: Number of initial sweeps of each chain from which no draws were taken.
        r_hat: Split R-hat of the chains' mean training loss after the warm-up, or None if fewer
            than `MIN_TRACE_LENGTH` sweeps follow the warm-up.
    """

    chain_count: int
    warmup_sweep_count: int
    r_hat: float | None

    @property
    def has_converged(self) -> bool:
        """Whether `r_hat` is known and below `R_HAT_THRESHOLD`."""
        return self.r_hat is not None and self.r_hat < R_HAT_THRESHOLD


def compute_split_r_hat(trace: Float64Array) -> float | None:
    """Compute Gelman and Rubin's R-hat between the two halves of a trace.

    For halves of length n:

        R-hat^2 = (n - 1) / n + (variance of the two means) / (mean of the two variances)

    >>> compute_split_r_hat(np.sin(np.arange(100))) < 1.01
    True
    >>> compute_split_r_hat(np.arange(100.0)) > 2
    True

    Args:
        trace: One value for each sweep.

    Returns:
        R-hat, which is near 1 if the halves have the same distribution. None if the trace is
        shorter than `MIN_TRACE_LENGTH`.
    """
    if len(trace) < MIN_TRACE_LENGTH:
        return None
    half_length = len(trace) // 2
    halves = trace[-2 * half_length :].reshape(2, half_length)
    within_variance = max(halves.var(axis=1, ddof=1).mean(), _MIN_VARIANCE)
    between_variance = halves.mean(axis=1).var(ddof=1)
    return float(np.sqrt((half_length - 1) / half_length + between_variance / within_variance))


def compute_effective_sample_size(trace: Float64Array) -> float | None:
    """Estimate the number of independent samples that is equivalent to a trace of length n.

    The estimate is n / (1 + 2 sum_k r_k), where r_k is the autocorrelation at lag k. The sum is
    Geyer's initial monotone sequence (1992): autocorrelations are added in pairs while a pair's sum
    is positive, and each pair's sum is capped at that of the previous pair.

    Args:
        trace: One value for each sweep.

    Returns:
        The estimate, at most n. None if the trace is constant or shorter than `MIN_TRACE_LENGTH`.
    """
    length = len(trace)
    if length < MIN_TRACE_LENGTH or not np.ptp(trace) > 0:
        return None
    # Zero-padding to twice the length prevents the FFT's autocorrelation from wrapping around.
    power_spectrum = np.abs(np.fft.rfft(trace - trace.mean(), 2 * length)) ** 2
    autocovariances = np.fft.irfft(power_spectrum)[:length]
    autocorrelations = autocovariances / autocovariances[0]
    pair_sums = autocorrelations[: length - length % 2].reshape(-1, 2).sum(axis=1)
    monotone_pair_sums = np.minimum.accumulate(pair_sums).clip(0)
    # The first pair includes r_0 = 1, so 2 * sum - 1 equals 1 + 2 sum_k r_k over the lags k >= 1.
    return float(length / max(2 * monotone_pair_sums.sum() - 1, 1))
