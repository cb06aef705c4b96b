"""Test the training, prediction and serving of the presets other than the default, sfm."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayesctr
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.scoring.factorization_machine import prepare_scoring
from bayesctr_model.scoring.linear_link import CLIP_FRACTION, LinearizedLink
from bayesctr_model.serialization import serialize_model
from bayesctr_trainer.batch_prediction import iter_feature_chunks
from bayesctr_trainer.presets.registry import PRESETS
from bayesctr_trainer.simulation import AdSimulator
from tests.support.data.datasets import AD_TABLE, ALL_FIELD_KINDS_SPEC, create_all_field_kinds_log
from tests.support.online.online_simulation import (
    append_predictions,
    apply_feedback,
    create_updater_for_model,
)
from tests.support.polling import wait_until
from tests.support.reference_model import compute_scores

SIMULATOR = AdSimulator(click_rate=0.1)
TRAINING_LOG = SIMULATOR.simulate_impressions(np.random.default_rng(0), 20_000)
TEST_LOG = SIMULATOR.simulate_impressions(np.random.default_rng(1), 20_000)
POINT_ESTIMATE_PRESETS = ("fm", "ffm", "ftrl")

parametrize_presets = pytest.mark.parametrize("preset", [name for name in PRESETS if name != "sfm"])


def train_preset(click_log, preset, **options):
    """Train a model. By default, a preset with a posterior runs one chain of only 60 sweeps."""
    options.setdefault("sweeps", None if preset in POINT_ESTIMATE_PRESETS else 60)
    return bayesctr.train(click_log, preset=preset, progress=False, **options)


@cache
def get_trained_model(preset):
    """Return the model that `preset` trains on `TRAINING_LOG`. It is cached for all tests."""
    if preset == "best":  # Its interval coverage is tested strictly, so it runs full-length chains.
        return train_preset(TRAINING_LOG, preset, sweeps=None)
    return train_preset(TRAINING_LOG, preset)


def compute_relative_error(predicted_ctrs):
    """Return the mean squared error on `TEST_LOG`, divided by the variance of its true CTRs.

    Predicting the mean CTR for every row gives 1.
    """
    return ((predicted_ctrs - TEST_LOG["true_ctr"]) ** 2).mean() / TEST_LOG["true_ctr"].var()


def assert_valid_ctrs(predicted_ctrs):
    assert predicted_ctrs.is_between(0, 1, closed="none").all()


@parametrize_presets
def test_preset_learns_ctrs_and_reports_intervals_only_with_posterior(preset):
    predictions = get_trained_model(preset).predict(TEST_LOG)
    predicted_ctrs = predictions["ctr"]
    true_ctrs = TEST_LOG["true_ctr"]
    # The hyperprior of bfm is so wide that the model overfits a dataset of this size.
    assert compute_relative_error(predicted_ctrs) < (1.3 if preset == "bfm" else 0.7)
    assert np.corrcoef(predicted_ctrs, true_ctrs)[0, 1] > 0.4
    assert predicted_ctrs.mean() == pytest.approx(
        true_ctrs.mean(), rel=0.2 if preset == "bfm" else 0.1
    )
    assert_valid_ctrs(predicted_ctrs)
    if preset in POINT_ESTIMATE_PRESETS:
        row_count = len(TEST_LOG)
        # Only `ctr` has values. `std`, `low` and `high` are null.
        assert predictions.null_count().row(0) == (0, row_count, row_count, row_count)
    else:
        coverage = true_ctrs.is_between(predictions["low"], predictions["high"]).mean()
        assert (0.87 if preset == "best" else 0.6) < coverage < 0.97


@parametrize_presets
def test_preset_is_reproducible_and_consistent_across_input_formats(preset, tmp_path):
    spec_path = tmp_path / "spec.toml"
    spec_path.write_text(ALL_FIELD_KINDS_SPEC.to_toml())
    click_log = create_all_field_kinds_log(3000)
    options = {"spec": spec_path, "tables": {"ad": AD_TABLE}}
    model = train_preset(click_log[:2500], preset, **options)
    model_path = tmp_path / "model"
    model.save(model_path)
    retrained_model = train_preset(click_log[:2500], preset, **options)
    assert model_path.read_bytes() == serialize_model(retrained_model._model)

    loaded_model = bayesctr.load(model_path)
    rows = pl.concat([click_log[:21], click_log[2500:2550]])  # Training rows, and new rows.
    assert_allclose(loaded_model.predict(rows.to_dicts()), model.predict(rows), rtol=1e-4)

    context = rows.row(3, named=True)
    candidates = [{}, *rows.select("ad", "tags").to_dicts()]
    # `predict_json` takes the context and then the candidates as comma-separated objects, without
    # the brackets of a JSON array.
    json_rows = json.dumps([context, *candidates])[1:-1].encode()
    max_row_count = 100
    request_predictions, _ = loaded_model._model.predict_json(json_rows, max_row_count)
    expected = model.predict([context | candidate for candidate in candidates])
    # Compare `ctr`, `std`, `low` and `high`. The fifth output, `sample`, is random.
    assert_allclose(request_predictions[:4].T, expected, rtol=1e-4)


@parametrize_presets
def test_preset_adapts_online_to_halved_click_rate(preset):
    updater = create_updater_for_model(get_trained_model(preset)._model)
    rng = np.random.default_rng(0)
    # Halve the true CTR of the top position, so that the model initially predicts twice its clicks.
    is_top_position = pl.col("position") == "top"
    true_ctrs = pl.when(is_top_position).then(0.5 * pl.col("true_ctr")).otherwise("true_ctr")
    feedback_log = SIMULATOR.simulate_impressions(rng, 100_000).with_columns(true_ctr=true_ctrs)
    feedback_log = feedback_log.with_columns(
        click=pl.col("true_ctr") > rng.random(len(feedback_log))
    )

    def measure_top_position_calibration():
        rows = append_predictions(updater, feedback_log[-20_000:].filter(is_top_position))
        return rows["ctr"].sum() / rows["true_ctr"].sum()

    assert measure_top_position_calibration() > 1.7
    # `apply_feedback` returns the CTR that it predicted for each row before learning from it. For
    # the first row, that must equal the prediction of the unchanged model.
    (expected_first_ctr,) = append_predictions(updater, feedback_log[:1])["ctr"]
    assert apply_feedback(updater, rng, feedback_log)[0] == pytest.approx(
        expected_first_ctr, rel=1e-3
    )
    assert 1 < measure_top_position_calibration() < 1.35


@parametrize_presets
@pytest.mark.parametrize("variant", ["sorted by label", "sampled non-clicks", "aggregated"])
def test_preset_stays_calibrated_on_sorted_sampled_or_aggregated_rows(preset, variant):
    click_log = TRAINING_LOG.select("click", "device", "position", "advertiser")
    baseline_ctrs = train_preset(click_log, preset).predict(TEST_LOG)["ctr"]

    options = {}
    error_tolerance = 0.06
    if variant == "sampled non-clicks":
        click_log = click_log.filter((pl.col("click") == 1) | (pl.int_range(pl.len()) % 4 == 0))
        options = {"negative_rate": 0.25}
        error_tolerance = 0.1
    elif variant == "aggregated":
        groups = click_log.group_by(pl.exclude("click"), maintain_order=True)
        click_log = groups.agg(pl.col("click").sum(), impression_count=pl.len())
        options = {"impressions": "impression_count"}

    model = train_preset(click_log.sort("click"), preset, **options)
    predicted_ctrs = model.predict(TEST_LOG)["ctr"]
    assert predicted_ctrs.mean() == pytest.approx(TRAINING_LOG["click"].mean(), rel=0.07)
    assert (
        compute_relative_error(predicted_ctrs)
        < compute_relative_error(baseline_ctrs) + error_tolerance
    )


@parametrize_presets
@pytest.mark.parametrize("row_count", [2, 9])
def test_preset_predicts_valid_ctrs_after_tiny_dataset(preset, row_count, tmp_path):
    path = tmp_path / "log.libfm"
    path.write_text("".join(f"{index % 2} {index % 3}:1\n" for index in range(row_count)))
    # A trained feature, an unseen feature together with extreme values, and no features.
    rows = [{"features": text} for text in ("0:1", "7:1 1:1e9 0:-1e9", "")]
    assert_valid_ctrs(train_preset(path, preset).predict(rows)["ctr"])


@parametrize_presets
def test_preset_predicts_valid_ctrs_when_all_clicks_come_last(preset):
    row_index = pl.int_range(pl.len())
    click_log = TRAINING_LOG[:500].select(
        "device", "ad", click=row_index > 480, timestamp=1_700_000_000 + row_index
    )
    assert_valid_ctrs(train_preset(click_log, preset).predict(click_log)["ctr"])


def test_service_serves_published_model_of_each_kind(cli):
    context = TEST_LOG.row(0, named=True)
    candidates = [{}, {"ad": "new"}]
    with cli.run_server("up", probe_path="/healthz") as client:

        def request_predictions():
            body = {"context": context, "candidates": candidates}
            return client.post("/predict", json=body).json()

        for version, preset in enumerate(["best", "ffm", "sfm-paper"], 1):
            model = get_trained_model(preset)
            model.save(cli.directory / "model")
            cli.run("publish", "model")
            wait_until(lambda version=version: request_predictions().get("model") == str(version))

            predictions = pl.DataFrame(request_predictions()["predictions"])
            expected = model.predict([context | candidate for candidate in candidates])
            assert_allclose(predictions.drop("sample").cast(pl.Float64), expected, rtol=1e-5)
            # Only the point estimate, "ffm", has a `sample` that equals `ctr` for every candidate.
            assert (predictions["sample"] == predictions["ctr"]).all() == (preset == "ffm")


def test_predict_command_leaves_uncertainty_empty_for_point_estimate(cli):
    TRAINING_LOG[:2000].write_csv(cli.directory / "log.csv")
    assert "ftrl" in cli.run("train", "log.csv", "--preset", "ftrl")
    # In the first row after the CSV header, `std`, `low` and `high` are empty.
    assert cli.run("predict", "model.safetensors", "log.csv").splitlines()[1].endswith(",,,")


def test_gaussian_model_predicts_its_clipped_score():
    """With a Gaussian likelihood, the score is the CTR itself, clipped to lie within (0, 1)."""
    row_count = 500
    rows = TRAINING_LOG[:row_count]
    model = get_trained_model("fm")._model
    posterior = model.posterior

    # Convert the stored parameters from the logit scale back to the scale of click rates.
    mean_click_rate = model.scorer.link_mean_rate
    parameters = (
        posterior.parameters[..., 0]  # A point estimate has only draw 0.
        * posterior.quantization_steps[:, None]
        * LinearizedLink(mean_click_rate).get_coordinate_scales(posterior.rank)
    )
    mean_logit = np.log(mean_click_rate / (1 - mean_click_rate))
    bias = mean_click_rate + mean_click_rate * (1 - mean_click_rate) * (
        posterior.bias[0] - mean_logit
    )

    features, _ = next(iter_feature_chunks(model, next(Dataset(rows).read_batches())))
    # `terms.level_ids` starts with the level id of each entry of `features`.
    terms, _ = prepare_scoring(posterior, model.vocabulary, features, row_count)
    design_matrix = np.zeros((row_count, len(parameters)))
    design_matrix[features.rows, terms.level_ids[: len(features.rows)]] = features.values
    expected = compute_scores(bias, parameters, design_matrix).clip(
        CLIP_FRACTION * mean_click_rate, 1 - CLIP_FRACTION * (1 - mean_click_rate)
    )
    assert_allclose(get_trained_model("fm").predict(rows)["ctr"], expected, atol=1e-5)
