"""Define the interface between a chain and its prior, and the default prior.

Theta is a level's weight followed by its factors, and each of those 1 + rank values is a
*coordinate*. A *block* is a set of levels of one field that are sampled together. The default prior
has a scale rho for each block and each coordinate:

    theta ~ Laplace(0, rho)
    rho   ~ HalfNormal(1)                for the weight
    rho   ~ HalfNormal(0.1 sqrt(u t))    for each factor

There is one multiplier t for each block, and one u for the whole model. Both are sampled, so the
data determines how strong the interactions are (u), and which fields interact (t).

Each rho is sampled twice in a sweep, which is the interweaving strategy of Yu and Meng (2011).
Sampling rho given theta mixes well when levels have many rows. Sampling rho given theta / rho mixes
well when levels have few rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float64Array
from bayesctr_trainer.gibbs.conditionals import LAPLACE_PRIOR

INITIAL_SCALE = 0.05
"""The rho of every block and coordinate when a chain with the default prior starts."""
_MIN_SCALE = 1e-7
"""Lower bound of rho, which keeps 1 / rho^2 within the range of float32.

The prior probability of a smaller rho is about 1e-6.
"""


class ParameterMoments(NamedTuple):
    """Sums over all levels of the model. Each array has shape (coordinates,).

    Attributes:
        level_count: Number of levels.
        sums: Sum of theta.
        absolute_sums: Sum of |theta|.
        squared_sums: Sum of theta^2.
    """

    level_count: int
    sums: Float64Array
    absolute_sums: Float64Array
    squared_sums: Float64Array


class BlockSums(NamedTuple):
    """Sums over the levels of one block, at their newly sampled parameters theta.

    Below, * is the elementwise product. A and g are the negated Hessian and the gradient of the
    log-likelihood at a level's new theta. `scale_hessian` and `scale_gradient` are the same
    derivatives with respect to a vector c that multiplies every theta of the block, at c = 1.

    Attributes:
        level_count: Number of levels in the block.
        scale_hessian: Lower triangle of the sum of A * theta theta^T.
        scale_gradient: Sum of g * theta, shape (coordinates,).
        absolute_sums: Sum of |theta|, shape (coordinates,).
    """

    level_count: int
    scale_hessian: Float64Array
    scale_gradient: Float64Array
    absolute_sums: Float64Array

    @classmethod
    def from_array(cls, level_count: int, sums: Float64Array) -> BlockSums:
        """Unpack the result of `conditionals.sample_parameters`.

        Args:
            level_count: Number of levels in the block, over all processes.
            sums: The result, summed over lanes, threads and processes. Its last row is
                `absolute_sums`, preceded by `scale_gradient`. The other rows are `scale_hessian`.

        Returns:
            Views of `sums`.
        """
        return cls(level_count, sums[:-2], sums[-2], sums[-1])


class Prior:
    """The prior of theta in one chain. It is fixed, unless a subclass samples hyperparameters.

    Args:
        block_count: Number of blocks.
        scales: Initial rho of every block, shape (coordinates,).

    Attributes:
        kind: The distribution of theta: `LAPLACE_PRIOR`, `NORMAL_PRIOR` or `RIDGE_PRIOR`.
        bias_standard_deviation: Standard deviation of the bias's normal prior, whose mean is 0.
        scales: Rho, shape (blocks, coordinates). For a normal prior, the standard deviation.
        means: The prior mean of theta, shape (coordinates,).
        multipliers: The global multiplier u, followed by each block's multiplier t. Only
            `BlockLaplacePrior` uses them.
    """

    kind = LAPLACE_PRIOR
    bias_standard_deviation = 10.0

    def __init__(self, block_count: int, scales: Float64Array) -> None:
        self.scales = np.tile(scales, (block_count, 1))
        self.means = np.zeros(len(scales))
        self.multipliers = np.ones(1 + block_count)

    @property
    def variances(self) -> Float64Array:
        """The prior variance of theta, shape (blocks, coordinates)."""
        # The variance of Laplace(0, rho) is 2 rho^2.
        return self.scales**2 * (2 if self.kind == LAPLACE_PRIOR else 1)

    def sample_block_scales(
        self, rng: np.random.Generator, block_index: int, block_sums: BlockSums
    ) -> Float64Array:
        """Update the hyperparameters of one block, after its theta has been sampled.

        Args:
            rng: The sweep's random number generator.
            block_index: Index of the block that was sampled.
            block_sums: Sums over the block's levels.

        Returns:
            For each coordinate, the coefficient by which to multiply the block's new theta. The
            base class changes no hyperparameter, and returns ones.
        """
        return np.ones(len(self.means))

    def sample_shared_hyperparameters(
        self, rng: np.random.Generator, compute_moments: Callable[[], ParameterMoments]
    ) -> None:
        """Update the hyperparameters that all blocks share, at the end of a sweep.

        Args:
            rng: The sweep's random number generator.
            compute_moments: Sums theta over all levels. It is slow, so call it only if needed.
        """


class Hyperprior(NamedTuple):
    """The constants of the default prior.

    Attributes:
        weight_sigma: Scale of the half-normal prior of a weight's rho.
        factor_sigma: Scale of the half-normal prior of a factor's rho, when u t = 1.
        block_shape: Shape, and also scale, of the inverse gamma prior of each block's multiplier t.
        global_shape: Shape, and also scale, of the inverse gamma prior of the global multiplier u.
    """

    weight_sigma: float = 1.0
    factor_sigma: float = 0.1
    block_shape: float = 1.0
    global_shape: float = 0.5


class BlockLaplacePrior(Prior):
    """The default prior, which the module docstring defines.

    Attributes:
        hyperprior: The constants of the priors of rho, t and u.
    """

    hyperprior = Hyperprior()

    def sample_block_scales(
        self, rng: np.random.Generator, block_index: int, block_sums: BlockSums
    ) -> Float64Array:
        """Sample rho given theta, and then a rescaling of both theta and rho. See `Prior`."""
        multiplier = self.multipliers[0] * self.multipliers[1 + block_index]  # u t
        # The scale of the half-normal prior of each coordinate's rho. Coordinate 0 is the weight.
        sigmas = np.full(len(self.means), self.hyperprior.factor_sigma * np.sqrt(multiplier))
        sigmas[0] = self.hyperprior.weight_sigma

        def compute_log_prior(scales: Float64Array) -> Float64Array:
            return np.asarray(-((scales / sigmas) ** 2) / 2)

        scales = sample_scales(
            rng,
            self.scales[block_index],
            block_sums.level_count,
            block_sums.absolute_sums,
            compute_log_prior,
        )
        # Theta is float32, so round the coefficients, and multiply rho by the rounded values too.
        coefficients = sample_rescaling_coefficients(
            rng, scales, sigmas, block_sums.scale_hessian, block_sums.scale_gradient
        ).astype(np.float32)
        self.scales[block_index] = scales * np.abs(coefficients)
        return coefficients.astype(np.float64)

    def sample_shared_hyperparameters(
        self, rng: np.random.Generator, compute_moments: Callable[[], ParameterMoments]
    ) -> None:
        """Sample u and every t given the factors' rho. See `Prior`."""
        self.multipliers = sample_multipliers(
            rng, self.hyperprior, self.multipliers, self.scales[:, 1:]
        )


def sample_multipliers(
    rng: np.random.Generator,
    hyperprior: Hyperprior,
    multipliers: Float64Array,
    factor_scales: Float64Array,
) -> Float64Array:
    """Sample u and then every t from their conjugate conditional distributions.

    With S_b = sum_k (rho_bk / factor_sigma)^2 / 2 for block b:

        u   ~ InverseGamma(global_shape + blocks * rank / 2, global_shape + sum_b S_b / t_b)
        t_b ~ InverseGamma(block_shape + rank / 2, block_shape + S_b / u)

    Args:
        rng: The sweep's random number generator.
        hyperprior: The constants of the prior.
        multipliers: The current u, followed by each block's t.
        factor_scales: Rho of the factors, shape (blocks, rank).

    Returns:
        The new u, followed by each block's new t.
    """
    block_count, rank = factor_scales.shape
    half_squared_sums = ((factor_scales / hyperprior.factor_sigma) ** 2).sum(axis=1) / 2

    # A sample of InverseGamma(shape, scale) is the scale divided by a sample of Gamma(shape, 1).
    global_gamma_scale = hyperprior.global_shape + (half_squared_sums / multipliers[1:]).sum()
    global_shape = hyperprior.global_shape + block_count * rank / 2
    global_multiplier = global_gamma_scale / rng.standard_gamma(global_shape)

    block_gamma_scales = hyperprior.block_shape + half_squared_sums / global_multiplier
    block_shape = hyperprior.block_shape + rank / 2
    block_multipliers = block_gamma_scales / rng.standard_gamma(block_shape, block_count)
    return np.append(global_multiplier, block_multipliers)


def sample_scales(
    rng: np.random.Generator,
    scales: Float64Array,
    parameter_count: int | np.ndarray,
    absolute_sums: Float64Array,
    compute_log_prior: Callable[[Float64Array], Float64Array],
) -> Float64Array:
    """Update each Laplace scale rho given theta.

    The Laplace prior's latent variance, phi in `conditionals`, is integrated out.

    The target density is rho^-n exp(-sum |theta| / rho) prior(rho). A Metropolis-Hastings step
    proposes rho' from InverseGamma(n, sum |theta|), so the acceptance ratio is
    rho' prior(rho') / (rho prior(rho)).

    Args:
        rng: The sweep's random number generator.
        scales: The current values of rho.
        parameter_count: The number n of parameters that have each scale.
        absolute_sums: The sum of |theta| over those parameters, for each scale.
        compute_log_prior: Returns log prior(rho) for each scale, up to a constant.

    Returns:
        The proposal for each scale if it was accepted, and otherwise the current value.
    """
    gamma_samples = rng.standard_gamma(parameter_count, len(absolute_sums))
    proposals = np.maximum(absolute_sums / gamma_samples, _MIN_SCALE)
    log_ratios = (
        np.log(proposals / scales) + compute_log_prior(proposals) - compute_log_prior(scales)
    )
    # An exponential sample is -log(uniform sample), so this tests uniform sample < ratio.
    is_accepted = rng.standard_exponential(len(absolute_sums)) > -log_ratios
    return np.where(is_accepted, proposals, scales)


def sample_rescaling_coefficients(
    rng: np.random.Generator,
    scales: Float64Array,
    sigmas: Float64Array,
    hessian: Float64Array,
    gradient: Float64Array,
) -> Float64Array:
    """Sample, for each coordinate, a coefficient c that multiplies a block's theta and rho.

    The likelihood is Gaussian in c. The Laplace distribution is symmetric, so c may be negative,
    and the half-normal prior of rho becomes a normal prior of c with the precision
    lambda = (rho / sigma)^2:

        c ~ Normal(1 + P^-1 (gradient - lambda), P^-1),  P = hessian + diag(lambda)

    Args:
        rng: The sweep's random number generator.
        scales: Rho, shape (coordinates,).
        sigmas: Scale of the half-normal prior of each rho.
        hessian: Lower triangle of the Hessian of the negative log-likelihood in c.
        gradient: Gradient of the log-likelihood at c = 1.

    Returns:
        The coefficients c, with magnitudes large enough to keep rho at or above `_MIN_SCALE`.
    """
    prior_precisions = (scales / sigmas) ** 2
    inverse_cholesky = np.linalg.inv(np.linalg.cholesky(hessian + np.diag(prior_precisions)))
    whitened_mean = inverse_cholesky @ (gradient - prior_precisions)
    coefficients = 1 + (whitened_mean + rng.standard_normal(len(scales))) @ inverse_cholesky
    return np.copysign(np.maximum(np.abs(coefficients), _MIN_SCALE / scales), coefficients)
