"""Select the levels to omit from a large model. A pruned value is scored like an unseen one.

A level is *prunable* only if its rows provide less Fisher information than its prior, because
pruning replaces its posterior variance by the prior's. Prunable levels are removed in
ascending order of cost. If a level is in the fraction u of the rows, and pruning it shifts their
logit by d, its cost in log-loss is

    u p (1 - p) d^2 / 2

at the mean click rate p. The factors of two draws can differ by a rotation that changes no score,
so factors cannot be averaged over the draws. Instead, d is computed for each draw and then
averaged. It depends on the row's other levels, so it is computed in *synthetic rows*: random
combinations of the other fields' levels.

Theta is a level's weight followed by its factors, and each of those values is a *coordinate*.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int64Array
from bayesctr_featurestore.encoding.derived_features import PRESENT_KEY
from bayesctr_model.losses import binary_entropy
from bayesctr_trainer.gibbs.posterior_builder import PosteriorBuilder

MIN_LEVEL_COUNT = 50_000
"""The minimum number of levels that remain after pruning."""
_SYNTHETIC_ROW_COUNT = 64


def select_pruned_levels(builder: PosteriorBuilder, loss_budget: float) -> BoolArray:
    """Select as many of the lowest-cost prunable levels as `loss_budget` allows.

    Pruning stops at `MIN_LEVEL_COUNT` remaining levels, so a smaller model is not pruned.

    Args:
        builder: Provides the draws, the fallback levels and the level metadata.
        loss_budget: Log-loss that pruning may add, as a fraction of the log-loss of predicting the
            mean click rate. 0 disables pruning.

    Returns:
        True for each level id to omit.
    """
    metadata = builder.level_metadata
    is_pruned = np.zeros(metadata.level_count, bool)
    if metadata.level_count <= MIN_LEVEL_COUNT or not loss_budget:
        return is_pruned

    click_rate = builder.click_count / builder.impression_count
    # The Fisher information that one impression provides about its logit.
    information_per_impression = click_rate * (1 - click_rate)
    synthetic_row_parameters = _sample_synthetic_rows(builder)
    prunable_ids_by_field = []
    costs_by_field = []
    for field_index, field_slice in enumerate(metadata.get_field_slices()):
        # The derivative of the score in this field's theta is (1, the other fields' factor sums).
        derivatives = synthetic_row_parameters.sum(axis=0) - synthetic_row_parameters[field_index]
        derivatives[..., 0] = 1
        level_ids = _find_prunable_levels(
            builder, field_index, field_slice, derivatives, information_per_impression
        )
        fallback_parameters = builder.fallback_parameters[:, [field_index]]
        # Index 0 is each level's estimate of d^2, and index 1 is the Monte Carlo noise in it.
        squared_shifts = np.empty((2, len(level_ids)))
        for chunk_slice, parameters in builder.iterate_parameter_chunks(level_ids):
            squared_shifts[:, chunk_slice] = _estimate_squared_shifts(
                parameters - fallback_parameters, derivatives
            )
        impression_counts = metadata.impression_counts[level_ids]
        prunable_ids_by_field.append(level_ids)
        costs_by_field.append(
            squared_shifts
            * impression_counts
            * information_per_impression
            / (2 * builder.impression_count)
        )

    # Only the part of each cost that is not Monte Carlo noise counts toward `loss_budget`.
    costs, noise_costs = np.concatenate(costs_by_field, axis=1)
    order = np.argsort(costs)
    cumulative_costs = np.cumsum((costs - noise_costs)[order])
    # A cost minus its noise can be negative, so the sums are not monotonic. Use the last index
    # that is within the budget.
    within_budget_indices = np.flatnonzero(
        cumulative_costs <= loss_budget * binary_entropy(click_rate)
    )
    pruned_count = min(
        within_budget_indices.max(initial=-1) + 1, metadata.level_count - MIN_LEVEL_COUNT
    )
    is_pruned[np.concatenate(prunable_ids_by_field)[order[:pruned_count]]] = True
    return is_pruned


def _sample_synthetic_rows(builder: PosteriorBuilder) -> Float32Array:
    """Sample levels in proportion to their impressions, and sum theta within each field.

    In a synthetic row, each field has its rounded mean number of levels per training row. The
    result has the shape (fields, draws, synthetic rows, coordinates).
    """
    rng = np.random.default_rng(0)
    field_sums = []
    for field_slice in builder.level_metadata.get_field_slices():
        impression_counts = builder.level_metadata.impression_counts[field_slice]
        levels_per_row = max(1, round(impression_counts.sum() / builder.impression_count))
        sampled_level_ids = [
            field_slice.start
            + rng.choice(
                len(impression_counts),
                _SYNTHETIC_ROW_COUNT,
                p=impression_counts / impression_counts.sum(),
            )
            for _ in range(levels_per_row)
        ]
        field_sums.append(sum(map(builder.load_parameters, sampled_level_ids)))
    return np.array(field_sums)


def _find_prunable_levels(
    builder: PosteriorBuilder,
    field_index: int,
    field_slice: slice,
    derivatives: Float32Array,
    information_per_impression: float,
) -> Int64Array:
    """Return the ids of the field's levels whose rows provide less information than their prior.

    These levels are never prunable:

    - the field's last level, which is its pooled level;
    - the level of the missing value, and the one level of a `real` or `likelihood` field, which
      have the keys up to `PRESENT_KEY`;
    - the bins of a numeric field;
    - a level with a feature value outside [-1, 1], whose `value_scales` item is not 1.
    """
    metadata = builder.level_metadata
    field = metadata.fields[field_index]
    level_ids = np.arange(field_slice.start, field_slice.stop - 1)
    if len(field.bin_edges):
        return level_ids[:0]
    prior_logit_variance = np.mean(derivatives**2 @ builder.fallback_variances[field_index])
    information = metadata.impression_counts[level_ids] * information_per_impression
    is_prior_dominant = information * prior_logit_variance < 1
    is_eligible = (field.keys > PRESENT_KEY) & (metadata.value_scales[level_ids] == 1)
    return np.asarray(level_ids[is_prior_dominant & is_eligible])


def _estimate_squared_shifts(
    differences: Float32Array, derivatives: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Return each level's d^2 averaged over the synthetic rows, and its Monte Carlo noise.

    The noise is the variance of the mean of d over the draws, by which the estimate exceeds the
    true d^2 on average.

    `differences` is theta minus the theta of an unseen value, shape (draws, levels, coordinates).
    `derivatives` is the score's derivative in theta, shape (draws, synthetic rows, coordinates).
    """
    draw_count, level_count, _ = differences.shape
    differences_by_level = differences.transpose(1, 0, 2).reshape(level_count, -1)
    derivatives_by_coordinate = derivatives.transpose(0, 2, 1)
    mean_shifts = (
        differences_by_level
        @ derivatives_by_coordinate.reshape(-1, _SYNTHETIC_ROW_COUNT)
        / draw_count
    )
    square_of_mean = np.mean(mean_shifts**2, axis=1)
    # The mean of d^2 over the draws and the synthetic rows, computed as a quadratic form.
    second_moments = derivatives_by_coordinate @ derivatives / _SYNTHETIC_ROW_COUNT
    mean_of_squares = (
        np.einsum("dlc,dlc->l", differences @ second_moments, differences) / draw_count
    )
    return square_of_mean, (mean_of_squares - square_of_mean) / max(1, draw_count - 1)
