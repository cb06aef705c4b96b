"""Test derived and required fields by training models that use them."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import bayesctr
from bayesctr_common.errors import InputError
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_featurestore.spec.schema import Field, Spec
from tests.support import reference_model


def train_with_fields(rows, fields, directory, sweeps=60, **options):
    """Write a spec with `fields` to `directory`, and return a model that is trained with it."""
    spec_path = directory / "spec.toml"
    spec_path.write_text(Spec("click", tuple(fields)).to_toml())
    return bayesctr.train(rows, spec=spec_path, sweeps=sweeps, progress=False, **options)


def predict_request(model, context, candidates):
    """Return the prediction array of `model` for a request with `context` and `candidates`."""
    request_json = serialize_request(context, candidates)
    predictions, _ = model._model.predict_json(request_json, max_rows=10_000)
    return predictions


def test_model_learns_hour_weekday_cross_and_real_fields(tmp_path):
    rng = np.random.default_rng(0)
    row_count = 30_000
    epoch_seconds = rng.integers(1.7e9, 1.71e9, row_count)
    sites, ads = rng.integers(3, size=(2, row_count))
    sizes = rng.normal(2000, 10, row_count)
    times = pl.from_epoch(pl.Series(epoch_seconds))
    # The logit is 1 higher from 09:00 to 09:59, and 1 lower on Sundays.
    time_effects = (times.dt.hour() == 9).to_numpy() - 1.0 * (times.dt.weekday() == 7).to_numpy()
    true_ctrs = reference_model.sigmoid(time_effects + (sites == ads) + (sizes - 2000) / 20 - 1.5)
    is_clicked = rng.random(row_count) < true_ctrs
    rows = pl.DataFrame(
        {"click": is_clicked, "at": epoch_seconds, "a": sites, "b": ads, "size": sizes}
    )
    fields = [
        Field("hour", "hour", of=("at",)),
        Field("weekday", "weekday", of=("at",)),
        Field("pair", "cross", of=("a", "b")),
        Field("size", "real"),
    ]

    model = train_with_fields(rows, fields, tmp_path, rank=0, sweeps=150)

    predicted_ctrs = model.predict(rows.with_columns(at=times))["ctr"]
    assert (predicted_ctrs - true_ctrs).abs().mean() < 0.015
    # A real field clips large values. Both sizes are clipped to the same upper bound.
    huge_size_prediction, large_size_prediction = model.predict(
        [{"size": 1e30}, {"size": 2100}]
    ).rows()
    assert huge_size_prediction == large_size_prediction


@pytest.mark.parametrize("row_layout", ["original", "sorted by label", "aggregated"])
def test_aggregate_features_reduce_logloss_without_leaking_labels(row_layout, tmp_path):
    rng = np.random.default_rng(0)
    row_count = 60_000
    shop_count = 150
    shops = rng.integers(shop_count, size=row_count)
    users = rng.integers(4, size=row_count)
    # Each shop has its own true CTR. The user has no effect.
    is_clicked = rng.random(row_count) < rng.uniform(0.05, 0.5, shop_count)[shops]
    fields = [
        Field("rate", "likelihood", of=("shop", "user"), alpha=20),
        Field("rows", "count", of=("shop", "user")),
        Field("users", "distinct", of=("shop",), values=("user",)),
    ]

    def measure_logloss_gain(labels):
        """Train on the even rows, and return `baseline_logloss - logloss` of the odd rows."""
        rows = pl.DataFrame({"click": labels, "shop": shops, "user": users})
        training_rows = rows[::2]
        options = {}
        if row_layout == "sorted by label":
            training_rows = training_rows.sort("click")
        elif row_layout == "aggregated":
            training_rows = training_rows.group_by("shop", "user").agg(
                pl.sum("click"), impression_count=pl.len()
            )
            options = {"impressions": "impression_count"}
        model = train_with_fields(training_rows, fields, tmp_path, rank=0, **options)
        metrics = model.evaluate(rows[1::2])
        return metrics["baseline_logloss"] - metrics["logloss"]

    assert measure_logloss_gain(is_clicked) > 0.015
    # With shuffled labels, a feature that leaked a row's own label would make the gain negative.
    assert -0.002 < measure_logloss_gain(rng.permutation(is_clicked)) < 0.0003


def test_required_value_may_come_from_context_or_candidate(click_log, tmp_path):
    fields = [Field("site", "category"), Field("ad", "category", required=True)]
    model = train_with_fields(click_log, fields, tmp_path)

    assert_array_equal(
        predict_request(model, {"ad": "ad-1"}, [{}]), predict_request(model, {}, [{"ad": "ad-1"}])
    )
    with pytest.raises(InputError, match=r"candidates\[1\]: ad is missing, and the spec requires"):
        predict_request(model, {"ad": "ad-1"}, [{}, {"ad": None}])
    with pytest.raises(InputError, match="row 1: ad is missing"):
        model.predict(click_log.with_columns(ad=pl.lit("")))


def test_predict_rejects_cross_with_too_many_values(click_log, tmp_path):
    fields = [Field("pair", "cross", of=("site", "ad"))]
    model = train_with_fields(click_log, fields, tmp_path, sweeps=2)

    # One row has 40 × 40 = 1,600 combinations.
    with pytest.raises(InputError, match="pair crosses more than 1,000 values"):
        predict_request(model, {"site": [*range(40)], "ad": [*range(40)]}, [])
    # Each row is within the limit of 1,000, but the request has 3,000 × 1,000 combinations.
    with pytest.raises(InputError, match="more than 2,000,000 derived values"):
        predict_request(model, {"site": [*range(1000)]}, [{"ad": 1}] * 3000)


def test_unseen_value_of_constant_field_preserves_mean_ctr_and_raises_std(click_log, tmp_path):
    fields = [Field(name, "category") for name in ("site", "ad", "device", "day")]
    model = train_with_fields(click_log.with_columns(day=1), fields, tmp_path)

    training_day_means = model.predict(click_log.with_columns(day=1)).mean()
    new_day_means = model.predict(click_log.with_columns(day=2)).mean()

    assert new_day_means["ctr"][0] == pytest.approx(training_day_means["ctr"][0], rel=0.05)
    assert new_day_means["std"][0] > training_day_means["std"][0]


def test_inspect_ranks_the_influential_field_and_pair_first(cli):
    rng = np.random.default_rng(0)
    row_count = 40_000
    columns = dict(zip("abcd", rng.integers(2, size=(4, row_count)), strict=True))
    true_logits = 2 * columns["a"] + (columns["b"] == columns["c"]) - 2
    rows = pl.DataFrame({"click": rng.logistic(size=row_count) < true_logits, **columns})
    bayesctr.train(rows, sweeps=300, progress=False).save(cli.directory / "model")

    importance = json.loads(cli.run("inspect", "model", "--json"))

    top_field, second_field, *_ = importance["fields"]
    top_pair, second_pair, *_ = importance["pairs"]
    assert top_field["name"] == "a"
    assert top_pair["names"] == ["b", "c"]
    # An effect is the standard deviation of a term of the logit: 1 for 2 * a, and 0.5 for b == c.
    assert [top_field["effect"], top_pair["effect"]] == pytest.approx([1, 0.5], abs=0.04)
    assert top_pair["low"] < top_pair["effect"] < top_pair["high"] < top_pair["low"] + 0.1
    assert max(second_field["high"], second_pair["high"]) < 0.06
    assert "b × c" in cli.run("inspect", "model")
