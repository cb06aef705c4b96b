"""Test predictions and metrics against their definitions, and the handling of unseen values."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_model.metrics import compute_metrics
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS
from tests.support import reference_model
from tests.support.data.model_fixtures import load_fixture_model
from tests.support.data.planted_model import FIELD_NAMES, create_planted_model

SAMPLE_COLUMN_INDEX = PREDICTION_COLUMNS.index("sample")


def predict_request(model, context, candidates, sample_draw_index=0):
    """Return ctr, std, low, high and sample, with shape (5, candidate count)."""
    request_json = serialize_request(context, candidates)
    predictions, _ = model.predict_json(request_json, len(candidates), sample_draw_index)
    return predictions


def compute_reference_rates(row, biases, get_parameters):
    """Return the click rate of `row` under each draw, from the sum over all pairs of levels.

    `get_parameters` maps a field name and a value to the level's parameters in each draw.
    """
    terms = []
    for name in FIELD_NAMES:
        values = row.get(name)
        distinct_values = set(values) if isinstance(values, list) else {values}
        # Each of n distinct values has the feature value 1 / sqrt(n).
        feature_value = len(distinct_values) ** -0.5
        terms += [(feature_value, get_parameters(name, value)) for value in distinct_values]
    scores = [
        reference_model.compute_row_score(
            bias, [(feature_value, parameters[draw_index]) for feature_value, parameters in terms]
        )
        for draw_index, bias in enumerate(biases)
    ]
    return reference_model.sigmoid(np.array(scores))


@pytest.mark.parametrize(("rank", "draw_count"), [(0, 32), (8, 32), (5, 3), (64, 19), (2, 100)])
def test_predict_equals_sum_over_all_pairs(rank, draw_count):
    # A planted model has known parameters, for the values x, y, z and None of fields a, b and c.
    model, get_parameters = create_planted_model(rank, draw_count)
    sample_draw_index = 2
    context = {"a": "x", "b": ["y", "z", "y"]}
    # The repeated candidates make the row count exceed the lanes of one SIMD vector.
    candidates = [{}, {"c": "x"}, {"a": "y", "c": ["x", "z"]}, {"b": None}, *[{"b": "x"}] * 7]

    predictions = predict_request(model, context, candidates, sample_draw_index)

    for candidate, actual in zip(candidates, predictions.T, strict=True):
        rates = compute_reference_rates(context | candidate, model.posterior.bias, get_parameters)
        low, high = np.quantile(rates, [0.05, 0.95], method="weibull")
        expected = [rates.mean(), rates.std(ddof=1), low, high, rates[sample_draw_index]]
        assert_allclose(actual, expected, rtol=5e-4)


# The stored model "varied" has every field kind, and "blend" has an ensemble.
@pytest.mark.parametrize("fixture_name", ["varied", "blend"])
def test_encode_request_then_predict_features_equals_predict_json(fixture_name):
    model = load_fixture_model(fixture_name)
    context = {"site": "site-1", "time": 1_700_000_000, "tags": ["0", "1"]}
    candidates = [{}, {"ad": "ad-1", "floor_price": 0.5}, {"ad": "new", "user": 3}]

    features, row_count = model.encode_request(serialize_request(context, candidates), max_rows=3)

    assert row_count == len(candidates)
    assert_array_equal(
        model.predict_features(features, row_count), predict_request(model, context, candidates)
    )


def test_unseen_values_get_different_samples_with_the_fallback_mean():
    # With an explained fraction of 1, an unseen value's variance does not shift the mean.
    model, _ = create_planted_model(rank=4, draw_count=32, explained_variance_fraction=1)
    context = {"a": "x"}
    candidates = [{"c": f"new-{index}"} for index in range(200)]
    samples = np.array(
        [
            predict_request(model, context, candidates, draw_index)[SAMPLE_COLUMN_INDEX]
            for draw_index in range(32)
        ]
    )
    ctr, std, *_ = predict_request(model, context, candidates)

    # With zero variance, an unseen value has exactly the parameters of its fallback level.
    model.posterior.fallback_variances[:] = 0
    fallback_ctr, fallback_std, *_ = predict_request(model, context, [{"c": "new"}])[:, 0]

    assert_allclose(ctr, fallback_ctr, rtol=1e-6)
    assert_allclose(samples.mean(axis=0), ctr, rtol=0.005)
    assert np.median(std) > 1.2 * fallback_std
    assert len(set(samples[0])) > 150  # Within one draw, the 200 values rarely share a sample.


@pytest.mark.parametrize("site", ["z", None], ids=["unseen", "null"])
def test_unseen_or_null_value_has_higher_uncertainty(site, model, click_log):
    frequent_site_means = model.predict(click_log.with_columns(site=pl.lit("site-1"))).mean()
    fallback_site_means = model.predict(click_log.with_columns(site=pl.lit(site))).mean()

    frequent_site_relative_std = frequent_site_means["std"][0] / frequent_site_means["ctr"][0]
    assert (
        fallback_site_means["std"][0] / fallback_site_means["ctr"][0] > frequent_site_relative_std
    )
    assert fallback_site_means["ctr"][0] == pytest.approx(click_log["click"].mean(), rel=0.2)


def test_compute_metrics_matches_definitions():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.05, 0.6, 500).round(1).astype(np.float32)  # Rounding creates ties.
    clicks = rng.random(500) < rates

    metrics = compute_metrics(clicks, rates)

    u_statistic = stats.mannwhitneyu(rates[clicks], rates[~clicks]).statistic
    assert metrics.auc == pytest.approx(u_statistic / clicks.sum() / (~clicks).sum())
    assert metrics.logloss == pytest.approx(-stats.bernoulli(rates).logpmf(clicks).mean(), rel=1e-6)
    assert metrics.baseline_logloss == pytest.approx(stats.bernoulli(clicks.mean()).entropy())
    assert metrics.calibration == pytest.approx(rates.mean() / clicks.mean())
    no_click_metrics = compute_metrics(clicks[~clicks], rates[~clicks])
    assert no_click_metrics.auc is None
    assert no_click_metrics.calibration is None
