"""Run Geweke's joint distribution test on each preset that samples a posterior.

The test alternates a Gibbs sweep with resampling the labels from the current parameters. If every
conditional distribution is correct, the parameters of that chain are distributed as the prior. So
the means of test statistics along the chain must equal their means under the prior. The hyperpriors
here have lighter tails than the defaults, so that the moments are finite.

Each test case class has three methods:

    create_chain(training_set)          Returns a chain for the model.
    resample_labels(rng, chain, scores) Replaces the labels; returns hyperparameter statistics.
    sample_prior(rng, block_sizes)      Samples the levels' weights and factors from the prior;
                                        returns them and the hyperparameter statistics.
"""

import inspect

import numpy as np
import pytest

from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_trainer.gibbs import chain as chain_module
from bayesctr_trainer.gibbs import paper_priors, priors
from bayesctr_trainer.gibbs.chain import Chain
from bayesctr_trainer.gibbs.likelihoods import GaussianLikelihood
from tests.support.data.training_sets import create_mixed_training_set, get_all_parameters
from tests.support.reference_model import build_design_matrix, compute_scores

RANK = 2
ROW_COUNT = 7
BIAS_STANDARD_DEVIATION = 1.0
INITIAL_SCALES = np.full(1 + RANK, 0.3)
BATCH_COUNT = 50
"""Number of batches whose means estimate the standard error of a chain's mean."""
MAX_Z_SCORE = 4
"""Maximum difference between a statistic's chain mean and prior mean, in standard errors."""


class SfmCase:
    """The default preset sfm, which has a logistic likelihood and `BlockLaplacePrior`."""

    hyperprior = priors.Hyperprior(
        weight_sigma=0.6, factor_sigma=0.6, block_shape=3.0, global_shape=4.0
    )

    def create_chain(self, training_set):
        prior = priors.BlockLaplacePrior(len(training_set.blocks), INITIAL_SCALES)
        prior.hyperprior = self.hyperprior
        prior.bias_standard_deviation = BIAS_STANDARD_DEVIATION
        return Chain(training_set, RANK, seed=(0,), thread_pool=ThreadPool(1), prior=prior)

    def resample_labels(self, rng, chain, scores):
        clicks = rng.logistic(size=ROW_COUNT) < scores
        chain.row_state.targets[:ROW_COUNT] = (
            clicks - 0.5
        )  # The chain stores a label as -0.5 or 0.5.
        return self.summarize_hyperparameters(chain.prior.multipliers, chain.prior.scales)

    def sample_prior(self, rng, block_sizes):
        weight_sigma, factor_sigma, block_shape, global_shape = self.hyperprior
        shapes = np.array([global_shape, *[block_shape] * len(block_sizes)])
        multipliers = shapes / rng.gamma(shapes)
        sigmas = [
            [weight_sigma] + [factor_sigma * (multipliers[0] * block_multiplier) ** 0.5] * RANK
            for block_multiplier in multipliers[1:]
        ]
        scales = np.abs(rng.normal(0, sigmas))
        parameters = rng.laplace(0, scales.repeat(block_sizes, axis=0))
        return parameters, self.summarize_hyperparameters(multipliers, scales)

    def summarize_hyperparameters(self, multipliers, scales):
        """Return test statistics of the hyperparameters.

        `multipliers` is the global multiplier followed by each block's. `scales` has the shape
        (blocks, 1 + RANK). The logarithm and the square root make their tails lighter.
        """
        log_multipliers = np.log(multipliers)
        square_root_scales = np.sqrt(scales)
        return [
            log_multipliers[0],
            log_multipliers[1:].mean(),
            *square_root_scales.mean(axis=0),
            square_root_scales[-1].mean(),
        ]


class GaussianCase:
    """The common part of the models with a Gaussian likelihood.

    A subclass defines the prior with `create_prior`, `sample_parameters` and `summarize_means`.
    `noise_shape` and `noise_rate` define the gamma prior of the noise precision.
    """

    noise_shape = 4.0
    noise_rate = 8.0

    def create_chain(self, training_set):
        prior = self.create_prior(len(training_set.blocks))
        prior.bias_standard_deviation = BIAS_STANDARD_DEVIATION
        chain = Chain(
            training_set,
            RANK,
            seed=(0,),
            thread_pool=ThreadPool(1),
            prior=prior,
            likelihood=GaussianLikelihood,
        )
        chain.likelihood.shape = self.noise_shape
        chain.likelihood.rate = self.noise_rate
        return chain

    def resample_labels(self, rng, chain, scores):
        noise_precision = chain.likelihood.noise_precision
        chain.likelihood.labels[:] = rng.normal(scores, noise_precision**-0.5)
        prior = chain.prior
        return [np.log(noise_precision), *prior.scales[-1], *self.summarize_means(prior.means)]

    def sample_prior(self, rng, block_sizes):
        parameters, scales, means = self.sample_parameters(rng, (sum(block_sizes), 1 + RANK))
        noise_precision = rng.gamma(self.noise_shape, 1 / self.noise_rate)
        return parameters, [np.log(noise_precision), *scales, *self.summarize_means(means)]


class SfmPaperCase(GaussianCase):
    """The preset sfm-paper: the sparse factorization machine as Pan et al. published it.

    The scale of its Laplace prior is eta^-1/2, where eta has an inverse Gaussian distribution.
    """

    eta_mean = 8.0
    eta_shape = 10.0

    def create_prior(self, block_count):
        prior = paper_priors.InverseGaussianPrior(block_count, INITIAL_SCALES, self.eta_mean)
        prior.eta_shape = self.eta_shape
        return prior

    def sample_parameters(self, rng, array_shape):
        """Sample the prior by eqs. 9, 12 and 14 of Pan et al. Return (parameters, scales, None).

        The last item would be the prior means, which this prior does not sample. This method is an
        independent check, because the Gibbs sampler uses a different form of these equations.
        """
        weight_eta, factor_eta = rng.wald(self.eta_mean, self.eta_shape, 2)
        etas = np.array([weight_eta, *[factor_eta] * RANK])
        variances = rng.exponential(2 / etas, array_shape)
        return rng.normal(0, np.sqrt(variances)), etas**-0.5, None

    def summarize_means(self, means):
        return []  # The prior means are fixed at 0.


class BfmCase(GaussianCase):
    """The preset bfm: a Bayesian factorization machine with a normal-gamma prior."""

    precision_shape = 5.0
    precision_rate = 0.7

    def create_prior(self, block_count):
        prior = paper_priors.NormalGammaPrior(block_count, INITIAL_SCALES)
        prior.shape = self.precision_shape
        prior.rate = self.precision_rate
        return prior

    def sample_parameters(self, rng, array_shape):
        """Sample the prior. Return the parameters, and each coordinate's scale and mean."""
        scales = rng.gamma(self.precision_shape, 1 / self.precision_rate, 1 + RANK) ** -0.5
        means = rng.normal(0, scales)
        return rng.normal(means, scales, array_shape), scales, means

    def summarize_means(self, means):
        return [*means, *np.abs(means)]


CASES = {"sfm": SfmCase(), "sfm-paper": SfmPaperCase(), "bfm": BfmCase()}


def summarize_parameters(bias, parameters, scores):
    """Return test statistics of the parameters. The tanh bounds those with heavy tails."""
    return [
        bias,
        bias**2,
        *np.tanh(np.abs(parameters)).mean(axis=0),
        np.tanh(parameters).mean(),
        np.tanh(scores).mean(),
        np.tanh(np.abs(scores) / 3).mean(),
    ]


def compute_geweke_z_scores(case, sweep_count):
    """Return, for each statistic, |chain mean - prior mean| in standard errors."""
    rng = np.random.default_rng(0)
    training_set = create_mixed_training_set(rng, ROW_COUNT, field_sizes=[2, 3], tag_count=2)
    design_matrix = build_design_matrix(training_set.blocks, ROW_COUNT)
    block_sizes = [block.total_level_count for block in training_set.blocks]
    chain = case.create_chain(training_set)
    chain_statistics = []
    prior_statistics = []
    for _ in range(sweep_count):
        chain.run_sweep()
        parameters = get_all_parameters(chain)
        scores = compute_scores(chain.bias, parameters, design_matrix)
        hyperparameter_statistics = case.resample_labels(rng, chain, scores + training_set.offsets)
        chain_statistics.append(
            [*summarize_parameters(chain.bias, parameters, scores), *hyperparameter_statistics]
        )

        parameters, hyperparameter_statistics = case.sample_prior(rng, block_sizes)
        bias = rng.normal(0, BIAS_STANDARD_DEVIATION)
        scores = compute_scores(bias, parameters, design_matrix)
        prior_statistics.append(
            [*summarize_parameters(bias, parameters, scores), *hyperparameter_statistics]
        )

    batches = np.reshape(chain_statistics, (BATCH_COUNT, sweep_count // BATCH_COUNT, -1))
    batch_means = batches.mean(axis=1)
    standard_errors = np.sqrt(
        batch_means.var(axis=0, ddof=1) / BATCH_COUNT
        + np.var(prior_statistics, axis=0) / sweep_count
    )
    return np.abs(batch_means.mean(axis=0) - np.mean(prior_statistics, axis=0)) / standard_errors


@pytest.mark.parametrize(
    ("preset", "sweep_count"), [("sfm", 25_000), ("sfm-paper", 20_000), ("bfm", 20_000)]
)
def test_sweep_leaves_joint_distribution_invariant(preset, sweep_count):
    assert compute_geweke_z_scores(CASES[preset], sweep_count).max() < MAX_Z_SCORE


def create_mutation(target, function_name, parameter_name, transform):
    """Return `monkeypatch.setattr` arguments that inject a bug into `target.<function_name>`.

    The patched function receives `transform(argument)` for its parameter `parameter_name`.
    """
    function = getattr(target, function_name)
    index = list(inspect.signature(function).parameters).index(parameter_name)

    def call_with_mutation(*arguments):
        return function(*arguments[:index], transform(arguments[index]), *arguments[index + 1 :])

    return target, function_name, call_with_mutation


def compute_log_prior_without_eta_mean(scales):
    return -SfmPaperCase.eta_shape * scales**2 / 2


MUTATIONS = {
    "sfm: parameter count is off by one": create_mutation(
        priors, "sample_scales", "parameter_count", lambda parameter_count: parameter_count + 1
    ),
    "sfm: scale factors ignore the gradient": create_mutation(
        priors, "sample_rescaling_coefficients", "gradient", lambda gradient: 0 * gradient
    ),
    "sfm: prior scales are too large": create_mutation(
        chain_module, "sample_parameters", "prior_scales", lambda scales: 1.3 * scales
    ),
    "sfm: Hessians and gradients are doubled": create_mutation(
        chain_module, "sample_parameters", "statistics", lambda statistics: 2 * statistics
    ),
    "sfm: factor scales passed to sample_multipliers are too small": create_mutation(
        priors, "sample_multipliers", "factor_scales", lambda scales: 0.8 * scales
    ),
    "sfm-paper: hyperprior ignores eta_mean": create_mutation(
        paper_priors,
        "sample_scales",
        "compute_log_prior",
        lambda _: compute_log_prior_without_eta_mean,
    ),
    "bfm: prior means are ignored": create_mutation(
        chain_module, "sample_parameters", "prior_means", lambda means: 0 * means
    ),
    "bfm: squared error is too small": create_mutation(
        GaussianLikelihood, "_sample_noise_precision", "squared_error", lambda error: 0.7 * error
    ),
}
"""Injected bugs that the Geweke test must detect. Each name starts with the affected preset."""
FAST_MUTATION_NAMES = (
    "sfm: parameter count is off by one",
    "sfm-paper: hyperprior ignores eta_mean",
    "bfm: prior means are ignored",
)
"""The mutations that are not marked as slow: one for each preset."""


@pytest.mark.parametrize(
    "mutation_name",
    [
        name if name in FAST_MUTATION_NAMES else pytest.param(name, marks=pytest.mark.slow)
        for name in MUTATIONS
    ],
)
def test_geweke_test_detects_incorrect_conditional(mutation_name, monkeypatch):
    monkeypatch.setattr(*MUTATIONS[mutation_name])
    preset, _, _ = mutation_name.partition(":")
    assert compute_geweke_z_scores(CASES[preset], sweep_count=6000).max() > MAX_Z_SCORE
