"""Implement the presets that run only the Gibbs sampler: sfm, sfm-paper, bfm and fm.

The default, sfm, is a sparse factorization machine (SFM). The other three are the models that Pan
et al. compare in *Sparse Factorization Machines for Click-through Rate Prediction*.
"""

from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from bayesctr_common.array_types import Float64Array
from bayesctr_model.scoring.linear_link import LinearizedLink
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.data.validation_split import create_validation_split
from bayesctr_trainer.gibbs.chain import Chain
from bayesctr_trainer.gibbs.likelihoods import GaussianLikelihood, SquaredErrorLikelihood
from bayesctr_trainer.gibbs.paper_priors import InverseGaussianPrior, NormalGammaPrior, RidgePrior
from bayesctr_trainer.gibbs.priors import Prior
from bayesctr_trainer.gibbs.runner import INITIAL_SWEEP_COUNT, SamplingSchedule
from bayesctr_trainer.options import DEFAULT_PAPER_A
from bayesctr_trainer.presets.context import FitResult, PresetContext

_INITIAL_GAUSSIAN_SCALE = 0.1
"""Initial prior scale of the models with a Gaussian likelihood, in logits."""
_RIDGE_SCALES = (0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
"""Prior standard deviations that the preset fm tries, in logits. A larger one penalizes less."""
_RIDGE_SWEEP_COUNT = 20
"""Number of sweeps for the preset fm, unless `options.sweeps` is set."""


def fit_sfm(
    context: PresetContext, rank: int, schedule: SamplingSchedule | None = None
) -> FitResult:
    """Sample the default model, which has a logistic likelihood and `BlockLaplacePrior`.

    Args:
        context: Provides the training set, the options and the threads.
        rank: Number of factors per level.
        schedule: The chain, sweep and draw limits, or None for `context.create_schedule()`.

    Returns:
        The posterior draws.
    """

    def create_chain(chain_index: int) -> Chain:
        return context.create_chain(context.training_set, rank, chain_index=chain_index)

    return context.sample_posterior(create_chain, rank, schedule or context.create_schedule())


def fit_sfm_paper(context: PresetContext, rank: int) -> FitResult:
    """Sample the SFM of Pan et al., which has a Gaussian likelihood and `InverseGaussianPrior`.

    Args:
        context: Provides the training set, the options and the threads.
        rank: Number of factors per level.

    Returns:
        The posterior draws.
    """
    eta_mean = context.options.paper_a or DEFAULT_PAPER_A
    return _sample_gaussian_model(context, rank, partial(InverseGaussianPrior, eta_mean=eta_mean))


def fit_bfm(context: PresetContext, rank: int) -> FitResult:
    """Sample a Bayesian factorization machine, with a Gaussian likelihood and `NormalGammaPrior`.

    Args:
        context: Provides the training set, the options and the threads.
        rank: Number of factors per level.

    Returns:
        The posterior draws.
    """
    return _sample_gaussian_model(context, rank, NormalGammaPrior)


def fit_fm(context: PresetContext, rank: int) -> FitResult:
    """Fit a non-Bayesian factorization machine by alternating least squares.

    The L2 penalties are tuned on the latest rows, or on random rows if there are no timestamps:
    first the weights' penalty, and then the factors'. Each is lowered, by trying `_RIDGE_SCALES` in
    order, until the validation error stops decreasing. The final model is trained on all rows.

    Args:
        context: Provides the options, the threads, and a training set that must have sort keys.
        rank: Number of factors per level.

    Returns:
        A single draw, which is the point estimate.
    """
    training_set, link = _prepare_gaussian_fit(context.training_set)
    split = create_validation_split(training_set)
    sweep_count = context.options.sweeps or _RIDGE_SWEEP_COUNT
    trial_numbers = count(1)

    def create_chain(rows: TrainingSet, weight_scale: float, factor_scale: float) -> Chain:
        scales = np.array([weight_scale, *[factor_scale] * rank]) * link.get_coordinate_scales(rank)
        prior = RidgePrior(len(rows.blocks), scales)
        return context.create_chain(rows, rank, prior, SquaredErrorLikelihood)

    def compute_validation_error(weight_scale: float, factor_scale: float) -> float:
        chain = create_chain(split.training_set, weight_scale, factor_scale)
        for _ in range(sweep_count):
            chain.run_sweep()
        context.progress("trials", next(trial_numbers), None)
        # With a Gaussian likelihood, the score is the predicted click rate, not its logit.
        predicted_rates = chain.row_state.scores[: len(training_set.clicks)].clip(0, 1)
        errors = (training_set.clicks - predicted_rates)[split.is_validation]
        row_weights = training_set.impression_counts[split.is_validation].astype(np.float64)
        (squared_error,) = training_set.communicator.all_reduce_sum(row_weights @ errors**2)
        return float(squared_error)

    weight_scale = _select_scale(lambda scale: compute_validation_error(scale, _RIDGE_SCALES[0]))
    factor_scale = _select_scale(lambda scale: compute_validation_error(weight_scale, scale))

    # For the training summary, convert each prior scale to the coefficient lambda in the objective
    # (sum of squared errors) + lambda * (sum of squared parameters).
    noise_variance = link.get_coordinate_scales(0)[0]  # p (1 - p), at the mean click rate p.
    weight_penalty = 1 / (noise_variance * weight_scale**2)
    factor_penalty = 1 / factor_scale**2
    description = (
        f"an L2 penalty of {weight_penalty:,.0f} for weights and {factor_penalty:,.0f} for factors"
    )
    result = context.sample_posterior(
        lambda _chain_index: create_chain(training_set, weight_scale, factor_scale),
        rank,
        context.create_schedule()._replace(sweep_count=sweep_count, draw_count=1),
        description,
    )
    return result._replace(link=link, choices=(description,))


def _sample_gaussian_model(
    context: PresetContext, rank: int, create_prior: Callable[[int, Float64Array], Prior]
) -> FitResult:
    """Sample with a Gaussian likelihood.

    `create_prior` takes the block count and the initial prior scale of each coordinate.
    """
    training_set, link = _prepare_gaussian_fit(context.training_set)

    def create_chain(chain_index: int) -> Chain:
        scales = _INITIAL_GAUSSIAN_SCALE * link.get_coordinate_scales(rank).astype(float)
        prior = create_prior(len(training_set.blocks), scales)
        return context.create_chain(training_set, rank, prior, GaussianLikelihood, chain_index)

    # Do not lengthen chains that have not converged. A Gaussian likelihood fits rare clicks poorly,
    # so the factors of a longer chain overfit the clicks.
    schedule = context.create_schedule()._replace(max_sweep_count=INITIAL_SWEEP_COUNT)
    return context.sample_posterior(create_chain, rank, schedule)._replace(link=link)


def _select_scale(compute_error: Callable[[float], float]) -> float:
    """Try `_RIDGE_SCALES` in order until the error stops decreasing, and return the best scale."""
    best_scale = _RIDGE_SCALES[0]
    best_error = np.inf
    for scale in _RIDGE_SCALES:
        error = compute_error(scale)
        if error >= best_error:
            break
        best_scale, best_error = scale, error
    return best_scale


def _prepare_gaussian_fit(training_set: TrainingSet) -> tuple[TrainingSet, LinearizedLink]:
    """Correct for negative sampling with row weights instead of score offsets.

    Offsets are valid only with a logistic likelihood. Here the row weights of clicks are multiplied
    by the fraction of non-clicks that was retained. Raising the row weights of non-clicks would
    give the same click rate, but would overstate the amount of data.

    Return the corrected training set, and the link that converts its scores to logits.
    """
    # A row's offset is -log(fraction of non-clicks retained), so it is 0 without negative sampling.
    (process_count_with_offsets,) = training_set.communicator.all_reduce_sum(
        int(training_set.offsets.any())
    )
    if process_count_with_offsets:
        row_weight_multipliers = np.where(
            training_set.clicks, np.exp(-training_set.offsets), np.float32(1)
        )
        row_weights = training_set.impression_counts * row_weight_multipliers
        training_set = training_set._replace(
            weights=row_weights, offsets=np.zeros_like(row_weights)
        )
    impression_count, click_count = training_set.compute_totals()
    return training_set, LinearizedLink(click_count / impression_count)
