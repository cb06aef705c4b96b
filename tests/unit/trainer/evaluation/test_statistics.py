"""Test the evaluation statistics against their definitions.

They are the bootstrap intervals, the ROC, lift and calibration curves, the weighted quantiles, the
loss breakdowns and the effective sample size.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

from bayesctr_common.timestamps import MICROSECONDS_PER_HOUR
from bayesctr_trainer.evaluation.curves import Ranking
from bayesctr_trainer.evaluation.loss_breakdown import compute_loss_by_value, compute_loss_over_time
from bayesctr_trainer.evaluation.quantile_bins import compute_weighted_quantiles
from bayesctr_trainer.evaluation.slices import Slicing
from bayesctr_trainer.gibbs.diagnostics import compute_effective_sample_size
from tests.support.bootstrap_reference import (
    compute_bootstrap_differences,
    compute_reference_differences,
    create_scored_rows,
    simulate_probabilities,
)


@pytest.mark.parametrize("max_repeat_count", [1, 6])
def test_bootstrap_intervals_match_resampling_of_impressions(max_repeat_count):
    rng = np.random.default_rng(0)
    true_probabilities, *predictions = simulate_probabilities(rng, row_count=800)
    clicks = rng.random(800) < true_probabilities
    repeat_counts = rng.integers(1, 1 + max_repeat_count, 800)
    # The reference expands each row into its impressions, and resamples those directly.
    impression_columns = [column.repeat(repeat_counts) for column in (clicks, *predictions)]
    impression_count = repeat_counts.sum()
    resample_count = 1500
    resample_indices = rng.integers(impression_count, size=(resample_count, impression_count))
    rows = create_scored_rows(
        clicks, predictions, weights=repeat_counts, repeat_counts=repeat_counts
    )

    result = compute_bootstrap_differences(rows)

    # The columns of `result` are the difference, its lower bound and its upper bound.
    assert_allclose(result[:, 0], compute_reference_differences(*impression_columns), atol=1e-12)
    resampled_differences = [
        compute_reference_differences(*(column[indices] for column in impression_columns))
        for indices in resample_indices
    ]
    low, high = np.quantile(resampled_differences, [0.025, 0.975], axis=0)
    # Both intervals have a Monte Carlo error of a few percent of their width.
    assert (np.abs(result[:, 1:].T - [low, high]) < 0.1 * (high - low)).all()


def test_bootstrap_intervals_are_determined_by_seed():
    rng = np.random.default_rng(0)
    true_probabilities, *predictions = simulate_probabilities(rng, row_count=300)
    rows = create_scored_rows(rng.random(300) < true_probabilities, predictions)
    result = compute_bootstrap_differences(rows, seed=1)
    assert (result == compute_bootstrap_differences(rows, seed=1)).all()
    # Columns 1 and 2 are the interval's bounds, which must all change with the seed.
    assert (result != compute_bootstrap_differences(rows, seed=2))[:, 1:].all()


def test_weighted_curves_and_quantiles_match_repeated_rows():
    rng = np.random.default_rng(0)
    true_probabilities, predictions, _ = simulate_probabilities(rng, row_count=600)
    clicks = rng.random(600) < true_probabilities
    weights = rng.integers(1, 6, 600)
    ranking = Ranking.from_rows(create_scored_rows(clicks, [predictions], weights), predictions)
    repeated_clicks = clicks.repeat(weights)
    repeated_predictions = predictions.repeat(weights)

    roc_points = np.array(ranking.compute_roc_curve())
    for threshold in (0.1, 0.25, 0.5):
        is_above = repeated_predictions >= threshold
        expected_point = [[is_above[~repeated_clicks].mean()], [is_above[repeated_clicks].mean()]]
        # The tolerance is about half of the distance between adjacent points.
        assert np.abs(roc_points - expected_point).sum(axis=0).min() < 0.003
        expected_lift = repeated_clicks[is_above].mean() / repeated_clicks.mean()
        assert ranking.compute_lift(np.array([is_above.mean()])) == pytest.approx(expected_lift)
    fractions = np.array([0.013, 0.501, 0.907])
    expected_quantiles = np.quantile(repeated_predictions, fractions, method="inverted_cdf")
    assert_allclose(compute_weighted_quantiles(predictions, weights, fractions), expected_quantiles)


@pytest.mark.parametrize("dtype", [np.float32, np.uint64])
def test_weighted_quantiles_keep_dtype_and_allow_empty_input(dtype):
    values = np.array([30, 10, 20], dtype)
    weights = np.array([1, 2, 1], np.float32)
    fractions = np.array([0.5, 0.51, 1.0])

    quantiles = compute_weighted_quantiles(values, weights, fractions)

    assert quantiles.dtype == dtype
    assert quantiles.tolist() == [10, 20, 30]
    assert len(compute_weighted_quantiles(values[:0], weights[:0], fractions)) == 0


@pytest.mark.parametrize("negative_rate", [1, 0.1])
def test_calibration_bounds_are_wilson_intervals_of_retained_rows(negative_rate):
    bin_predictions = [0.3, 0.2, 0.1]
    click_counts = [12, 8, 0]
    bin_size = 100
    predictions = np.repeat(bin_predictions, bin_size)
    # The first `click_counts[i]` rows of bin i are clicks.
    clicks = np.tile(np.arange(bin_size), len(click_counts)) < np.repeat(click_counts, bin_size)
    rows = create_scored_rows(clicks, [predictions], weights=np.where(clicks, 1, 1 / negative_rate))

    curve = Ranking.from_rows(rows, predictions).compute_calibration_curve(negative_rate)

    rates_with_bounds = np.array(
        [
            (
                click_count / bin_size,
                *stats.binomtest(click_count, bin_size).proportion_ci(method="wilson"),
            )
            for click_count in click_counts
        ]
    )
    corrected_odds = rates_with_bounds / (1 - rates_with_bounds) * negative_rate
    # Each row has one bin's predicted rate, actual rate, lower bound and upper bound.
    assert_allclose(
        np.transpose(curve),
        np.c_[bin_predictions, corrected_odds / (1 + corrected_odds)],
        atol=1e-9,
    )


def test_loss_breakdowns_match_weighted_means():
    rng = np.random.default_rng(0)
    true_probabilities, predictions, _ = simulate_probabilities(rng, row_count=500)
    clicks = rng.random(500) < true_probabilities
    weights = rng.integers(1, 6, 500)
    rows = create_scored_rows(clicks, [predictions], weights)
    row_groups = rng.integers(4, size=500)

    def compute_mean_loss(groups, probabilities=predictions):
        """Return the weighted mean log-loss of the rows that are in any of `groups`."""
        is_member = np.isin(row_groups, groups)
        losses = -stats.bernoulli.logpmf(clicks, probabilities)
        return np.average(losses[is_member], weights=weights[is_member])

    # Use each row's group as its bit mask of slices: 1 is "a", 2 is "b", 3 is both, and 0 is
    # neither. The last group of the breakdown has the rows with neither value.
    slicing = Slicing("tags", ["a", "b"], row_groups.astype(np.uint16))
    (breakdown,) = compute_loss_by_value(rows, [slicing])
    expected_losses = [compute_mean_loss(groups) for groups in ([1, 3], [2, 3], [0])]
    assert_allclose(breakdown.predictor_losses[0], expected_losses)
    click_rate = np.average(clicks, weights=weights)
    assert breakdown.baseline_losses[2] == pytest.approx(compute_mean_loss([0], click_rate))

    # Groups 1 to 3 are consecutive hours (hour 480,000 is in 2024), and group 0 has no time.
    timestamps = np.where(row_groups, (480_000 + row_groups) * MICROSECONDS_PER_HOUR, 0)
    timeline = compute_loss_over_time(rows, timestamps)
    assert timeline.period_name == "hour"
    assert timeline.untimed_impression_count == weights[row_groups == 0].sum()
    expected_losses = [compute_mean_loss([group]) for group in (1, 2, 3)]
    assert_allclose(timeline.losses.predictor_losses[0], expected_losses)


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_effective_sample_size_matches_autoregression_formula(correlation):
    # An AR(1) process, whose lag-1 autocorrelation is `correlation`.
    series = signal.lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=200_000))
    expected = len(series) * (1 - correlation) / (1 + correlation)
    # The added constant must not affect the result.
    assert compute_effective_sample_size(5 + series) == pytest.approx(expected, rel=0.07)


def test_effective_sample_size_is_none_for_short_or_constant_trace():
    assert compute_effective_sample_size(np.arange(5.0)) is None
    assert compute_effective_sample_size(np.full(100, 0.1)) is None
