"""Define the priors of the three models that Pan et al. compare.

Equation numbers refer to their paper, *Sparse Factorization Machines for Click-through Rate
Prediction*. Theta is a level's weight followed by its factors, and each of those 1 + rank values is
a *coordinate*. Rho is the scale of theta's prior. Unlike the default `priors.BlockLaplacePrior`,
each prior here has the same rho in every block (a set of levels that are sampled together).
"""

from collections.abc import Callable

import numpy as np

from bayesctr_common.array_types import Float64Array
from bayesctr_trainer.gibbs.conditionals import NORMAL_PRIOR, RIDGE_PRIOR
from bayesctr_trainer.gibbs.priors import ParameterMoments, Prior, sample_scales


class InverseGaussianPrior(Prior):
    """The sparse factorization machine's prior (eqs. 7-9), used by the preset sfm-paper.

        theta ~ Laplace(0, rho),  rho = eta^-1/2
        eta   ~ InverseGaussian(mean a, shape b)

    All weights share one eta, and all factors share another. Eq. 19, the published conditional
    distribution of eta, does not follow from these definitions. This class instead samples rho.
    By a change of variables, the prior density of rho is proportional to

        exp(-b (rho^2 + 1 / (a rho)^2) / 2)

    Args:
        block_count: Number of blocks.
        scales: Initial rho of every block, shape (coordinates,).
        eta_mean: Mean of eta's inverse Gaussian prior (a in Pan et al.).

    Attributes:
        eta_mean: Mean of eta's inverse Gaussian prior (a in Pan et al.).
        eta_shape: Shape parameter of eta's prior (b in Pan et al.), equal to `1 / eta_mean`.
    """

    def __init__(self, block_count: int, scales: Float64Array, eta_mean: float) -> None:
        super().__init__(block_count, scales)
        self.eta_mean = eta_mean
        self.eta_shape = 1 / eta_mean

    def sample_shared_hyperparameters(
        self, rng: np.random.Generator, compute_moments: Callable[[], ParameterMoments]
    ) -> None:
        """Sample the weights' rho and the factors' rho given theta. See `Prior`."""
        moments = compute_moments()
        # Coordinate 0, the weight, uses `shared_scales[0]`. The factors use `shared_scales[1]`.
        scale_indices = np.arange(len(moments.absolute_sums)).clip(max=1)
        parameter_counts = moments.level_count * np.bincount(scale_indices)
        absolute_sums = np.bincount(scale_indices, moments.absolute_sums).astype(float)
        current_scales = self.scales[0, :2]  # The rho of the weight and of the first factor.
        shared_scales = sample_scales(
            rng, current_scales, parameter_counts, absolute_sums, self._compute_log_prior
        )
        self.scales[:] = shared_scales[scale_indices]

    def _compute_log_prior(self, scales: Float64Array) -> Float64Array:
        """Return the log prior density of each rho in `scales`, up to a constant."""
        return -self.eta_shape * (scales**2 + (self.eta_mean * scales) ** -2) / 2


class NormalGammaPrior(Prior):
    """The Bayesian factorization machine's prior (Freudenthaler et al., 2011), for the preset bfm.

    Each coordinate has a mean mu and a precision lambda:

        theta  ~ Normal(mu, 1 / lambda)
        mu     ~ Normal(0, 1 / lambda)
        lambda ~ Gamma(shape, rate)

    Attributes:
        shape: Shape parameter of the gamma prior of lambda.
        rate: Rate of the gamma prior of lambda.
    """

    kind = NORMAL_PRIOR
    shape = 1.0
    rate = 1.0

    def sample_shared_hyperparameters(
        self, rng: np.random.Generator, compute_moments: Callable[[], ParameterMoments]
    ) -> None:
        """Sample lambda with mu integrated out, and then mu given lambda. See `Prior`.

        Over n levels, with S = sum theta^2 - (sum theta)^2 / (n + 1):

            lambda ~ Gamma(shape + n / 2, rate + S / 2)
            mu     ~ Normal(sum theta / (n + 1), 1 / (lambda (n + 1)))
        """
        level_count, sums, _, squared_sums = compute_moments()
        scatter = squared_sums - sums**2 / (level_count + 1)  # S in the formulas.
        precisions = rng.gamma(self.shape + level_count / 2, 1 / (self.rate + scatter / 2))
        self.means = rng.normal(sums / (level_count + 1), (precisions * (level_count + 1)) ** -0.5)
        self.scales[:] = precisions**-0.5


class RidgePrior(Prior):
    """A fixed normal prior for the preset fm, a non-Bayesian factorization machine.

    It is equivalent to an L2 penalty with the coefficient 1 / rho^2.

    The chain takes the mode of each conditional distribution instead of a sample, which makes a
    sweep one iteration of alternating least squares.
    """

    kind = RIDGE_PRIOR
