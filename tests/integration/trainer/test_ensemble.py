"""Test the preset `best`, which stacks the SFM with FTRL, an FFM and boosted trees.

The SFM is the Bayesian sparse factorization machine, FTRL is a logistic regression, and the FFM is
a field-aware factorization machine. A *cold-start* row lacks a field, or has an unseen value in a
field where unseen values are rare. Every other row is *warm*. Each of the two kinds of row has its
own stacking weights: one coefficient for each base learner's logit, and an intercept.
"""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayesctr
from bayesctr_featurestore.spec.schema import Field, Spec
from bayesctr_model.losses import logit
from bayesctr_model.model import Model
from bayesctr_model.scoring.ensemble import COLD_START, FFM, FTRL, INTERCEPT, SFM, TREES, WARM
from bayesctr_trainer.data.csr_dataset import CsrDataset, compute_linear_scores
from bayesctr_trainer.estimators.early_stopping import ValidationSet
from bayesctr_trainer.estimators.stacking import fit_stacking_weights
from bayesctr_trainer.presets import base_learners
from bayesctr_trainer.presets import ensemble as ensemble_preset
from bayesctr_trainer.simulation import AdSimulator
from tests.support import reference_model

ENSEMBLE_OPTIONS = {"preset": "best", "sweeps": 40, "progress": False}


def simulate_three_way_interaction(row_count, seed):
    """Return a click log and its true CTRs, which no pairwise model can fit.

    The fields a, b, c and d have 9 values each. Each combination of a, b and c has an independent
    CTR of 0.05 or 0.6, which is the same for every `seed`. Field d has no effect.
    """
    ctr_table = np.random.default_rng(9).choice([0.05, 0.6], (9, 9, 9))
    rng = np.random.default_rng(seed)
    value_indices = rng.integers(9, size=(4, row_count))
    true_ctrs = ctr_table[*value_indices[:3]]
    columns = {
        name: [f"v{index}" for index in indices]
        for name, indices in zip("abcd", value_indices, strict=True)
    }
    return pl.DataFrame({"click": rng.random(row_count) < true_ctrs, **columns}), true_ctrs


@pytest.fixture(scope="module")
def ensemble_model():
    rows, _ = simulate_three_way_interaction(20_000, seed=0)
    return bayesctr.train(rows, **ENSEMBLE_OPTIONS)


def replace_ensemble_arrays(model, component_name, **arrays):
    """Return a copy of `model` in which `arrays` replace those of one ensemble component."""
    original_model = model._model
    component = getattr(original_model.ensemble, component_name)._replace(**arrays)
    modified_model = Model(
        spec=original_model.spec,
        vocabulary=original_model.vocabulary,
        posterior=original_model.posterior,
        training=original_model.training,
        statistics=original_model.statistics,
        tables=original_model.tables,
        importance=original_model.importance,
        ensemble=original_model.ensemble._replace(**{component_name: component}),
    )
    return bayesctr.Model(modified_model)


def replace_stacking_weights(model, warm_weights, cold_start_weights=None):
    """Return a copy of `model` with other stacking weights.

    Each dict maps a column index, such as `FFM` or `INTERCEPT`, to its weight. Omitted weights are
    0. `cold_start_weights` defaults to `warm_weights`.
    """
    weights = np.zeros((2, INTERCEPT + 1), np.float32)
    for column_index, weight in warm_weights.items():
        weights[WARM, column_index] = weight
    for column_index, weight in (cold_start_weights or warm_weights).items():
        weights[COLD_START, column_index] = weight
    return replace_ensemble_arrays(model, "stacking", weights=weights)


def predict_logits(model, rows):
    return logit(model.predict(rows)["ctr"].to_numpy())


def predict_interval_widths(model, rows):
    """Return the width of each row's 90% interval, in logits."""
    return np.diff(logit(model.predict(rows).select("low", "high").to_numpy()))


def test_ensemble_finds_three_way_cross_that_sfm_cannot_fit(ensemble_model):
    training_rows, _ = simulate_three_way_interaction(20_000, seed=0)
    test_rows, true_ctrs = simulate_three_way_interaction(5000, seed=1)
    sfm_model = bayesctr.train(training_rows, sweeps=100, progress=False)

    ensemble_error, sfm_error = (
        np.mean((model.predict(test_rows)["ctr"].to_numpy() - true_ctrs) ** 2)
        for model in (ensemble_model, sfm_model)
    )

    assert "a × b × c" in ensemble_model.training["choices"][-1]  # The selected crosses.
    assert ensemble_error < 0.2 * sfm_error


def test_ensemble_has_stacked_mean_and_sfm_interval_width(ensemble_model):
    rows, _ = simulate_three_way_interaction(50, seed=2)
    weights = {SFM: 0.3, FTRL: 0.1, FFM: 0.2, TREES: 0.5, INTERCEPT: -0.7}
    # A stacking weight of 1 in a single column gives that base learner's logit. In the column
    # `INTERCEPT`, it gives the constant 1.
    column_logits = {
        column_index: predict_logits(
            replace_stacking_weights(ensemble_model, {column_index: 1}), rows
        )
        for column_index in weights
    }
    stacked_model = replace_stacking_weights(ensemble_model, weights)
    # A model with empty stacking weights scores with the SFM alone.
    sfm_model = replace_ensemble_arrays(
        ensemble_model, "stacking", weights=np.zeros((0, 0), np.float32)
    )

    expected_logits = sum(
        weight * column_logits[column_index] for column_index, weight in weights.items()
    )
    assert_allclose(predict_logits(stacked_model, rows), expected_logits, atol=1e-4)
    assert_allclose(column_logits[SFM], predict_logits(sfm_model, rows), atol=1e-4)
    assert_allclose(
        predict_interval_widths(stacked_model, rows),
        predict_interval_widths(sfm_model, rows),
        rtol=0.01,
    )


def test_unseen_or_missing_value_selects_cold_start_weights(ensemble_model):
    training_rows, _ = simulate_three_way_interaction(1, seed=0)
    warm_row = training_rows.row(0, named=True)
    model = replace_stacking_weights(
        ensemble_model, warm_weights={INTERCEPT: -1}, cold_start_weights={INTERCEPT: 1}
    )
    rows = [warm_row, warm_row | {"d": "new"}, warm_row | {"a": None}]
    assert_allclose(predict_logits(model, rows), [-1, 1, 1], atol=1e-4)


def test_base_learner_scores_are_equal_in_training_and_serving(monkeypatch, tmp_path):
    # The first `holdout_count` rows get a row weight of 0, so they do not affect the base learners.
    # Their scores during training must then equal the scores that the finished model computes.
    row_indices = np.arange(6000)
    holdout_count = 300
    holdout_indices = row_indices[:holdout_count]
    impressions = AdSimulator(click_rate=0.2).simulate_impressions(
        np.random.default_rng(0), len(row_indices)
    )
    click_log = impressions.select(
        "click", "device", "position", "advertiser", "floor_price"
    ).with_columns(
        # Two multi-valued fields: "index:value" pairs, and "+"-separated tags that may be empty.
        pairs=pl.Series(
            [
                f"{row_index % 3}:{row_index % 7 + 1} {3 + row_index % 2}:0.5"
                for row_index in row_indices
            ]
        ),
        tags=pl.Series(
            ["+".join("wxyz"[row_index % 4 : row_index % 5]) for row_index in row_indices]
        ),
    )
    fields = (
        *(Field(name, "category") for name in ("device", "position", "advertiser")),
        Field("floor_price", "number"),
        Field("pairs", "sparse", separator=" "),
        Field("tags", "category", separator="+"),
    )
    spec_path = tmp_path / "spec.toml"
    spec_path.write_text(Spec("click", fields).to_toml())

    last_instance_by_factory = {}
    training_scores = {}

    def record_instances(factory_name):
        """Patch `base_learners.<factory_name>` to save results in `last_instance_by_factory`."""
        factory = getattr(base_learners, factory_name)

        def create_and_record(*arguments):
            last_instance_by_factory[factory_name] = factory(*arguments)
            return last_instance_by_factory[factory_name]

        monkeypatch.setattr(base_learners, factory_name, create_and_record)

    def fit_without_holdout(context, training_set, hashed_blocks, tuning_result):
        training_set = training_set._replace(
            weights=(row_indices >= holdout_count).astype(np.float32)
        )
        # Use 4 random crosses and 50 trees, regardless of what tuning selected.
        cross_masks = np.random.default_rng(0).random((4, len(hashed_blocks.hashes))) < 0.3
        tuning_result = tuning_result._replace(crosses=cross_masks, tree_count=50)
        learners = base_learners.fit_base_learners(
            context, training_set, hashed_blocks, tuning_result
        )
        training_scores[FTRL] = compute_linear_scores(
            CsrDataset.from_training_set(training_set), learners.weights, holdout_indices
        )
        return learners

    record_instances("create_ffm_optimizer")
    record_instances("_ForestTrainer")
    monkeypatch.setattr(ensemble_preset, "fit_base_learners", fit_without_holdout)

    model = bayesctr.train(click_log, spec=spec_path, **ENSEMBLE_OPTIONS)

    training_scores[FFM] = last_instance_by_factory["create_ffm_optimizer"].score_rows(
        holdout_indices
    )
    training_scores[TREES] = (
        last_instance_by_factory["_ForestTrainer"].scores[:, :holdout_count].mean(axis=0)
    )
    for learner_index in (FTRL, FFM, TREES):
        single_learner_model = replace_stacking_weights(model, {learner_index: 1})
        serving_scores = predict_logits(single_learner_model, click_log[:holdout_count])
        assert serving_scores.std() > 0.1  # Constant scores would pass the next check trivially.
        # The scores differ only by a constant, the base learner's bias.
        assert np.ptp(serving_scores - training_scores[learner_index]) < 1e-3


@pytest.mark.parametrize("is_chronological", [False, True])
def test_stacking_recovers_weights_and_drops_intercept_if_split_is_chronological(is_chronological):
    rng = np.random.default_rng(0)
    row_count = 400_000
    true_weights = np.array([0.6, 0, 0.1, 0.3])
    # The four base learners' logits are a shared term plus independent noise.
    logits = rng.normal(-2, 0.5, row_count) + rng.normal(0, 0.4, (4, row_count))
    clicks = rng.random(row_count) < reference_model.sigmoid(true_weights @ logits + 0.3)
    row_indices = np.arange(row_count)
    validation_set = ValidationSet(
        row_indices, clicks, impression_counts=np.ones(row_count), offsets=np.zeros(row_count)
    )

    weights = fit_stacking_weights(
        validation_set,
        logits,
        is_cold_start=row_indices < 20,
        base_log_odds=-2.0,
        is_chronological=is_chronological,
    )

    assert_allclose(weights[WARM, :INTERCEPT], true_weights, atol=0.03)
    # The true intercept is 0.3. After a chronological split, stacking treats it as drift in the
    # click rate and removes most of it.
    assert weights[WARM, INTERCEPT] == pytest.approx(0.03 if is_chronological else 0.3, abs=0.05)
    assert weights[:, :INTERCEPT].min() >= 0
    # With only 20 rows, the cold-start stacking weights stay close to `stacking.PRIOR_WEIGHTS`.
    assert_allclose(weights[COLD_START, :INTERCEPT], [0.25, 0.25, 0.25, 0.15], atol=0.02)


def test_validation_split_uses_latest_rows_if_rows_have_timestamps():
    rows_without_timestamps, _ = simulate_three_way_interaction(3000, seed=0)
    rows_with_timestamps = rows_without_timestamps.with_columns(
        timestamp=1_700_000_000 + 60 * pl.int_range(pl.len())
    )
    # The first line of `choices` states which rows were used for validation.
    assert (
        "the latest"
        in bayesctr.train(rows_with_timestamps, **ENSEMBLE_OPTIONS).training["choices"][0]
    )
    assert (
        "random"
        in bayesctr.train(rows_without_timestamps, **ENSEMBLE_OPTIONS).training["choices"][0]
    )


def corrupt_block_indices(table):
    """Return a copy of `table` in which each occupied bucket has the invalid block index 127."""
    block_index_shift = 12
    return np.where(table > 0, table | np.uint64(127 << block_index_shift), table)


@pytest.mark.parametrize(
    ("component_name", "array_name", "transform_array", "expected_cause"),
    [
        ("oblivious_forest", "features", lambda array: array + 1000, "features contains"),
        ("depthwise_forest", "leaves", lambda array: array[:, :8].copy(), "leaves has shape"),
        ("target_statistics", "table", lambda array: array | np.uint64(1), "table has no empty"),
        ("target_statistics", "table", corrupt_block_indices, "table block index contains 127"),
        (
            "target_statistics",
            "field_block_indices",
            lambda array: array + 1,
            "field_block_indices contains",
        ),
        ("embeddings", "row_indices", lambda array: array + 1, "row_indices contains"),
        ("embeddings", "ffm_fields", lambda array: array + 4, "ffm_fields contains"),
        ("embeddings", "ffm_field_count", lambda array: array + 2, r"ffm_parameters has \d+ col"),
        ("embeddings", "ffm_parameters", lambda array: array * np.nan, "ffm_parameters contains"),
        ("stacking", "weights", lambda array: array[:1], "weights has shape"),
    ],
)
def test_model_rejects_inconsistent_ensemble_array(
    ensemble_model, component_name, array_name, transform_array, expected_cause
):
    array = getattr(getattr(ensemble_model._model.ensemble, component_name), array_name)
    with pytest.raises(ValueError, match=rf"{component_name}\.{expected_cause}"):
        replace_ensemble_arrays(
            ensemble_model, component_name, **{array_name: transform_array(array)}
        )


def test_inspect_and_html_report_support_ensemble(ensemble_model, cli):
    rows, _ = simulate_three_way_interaction(500, seed=3)
    rows.write_csv(cli.directory / "log.csv")
    ensemble_model.save(cli.directory / "model")

    assert "a × b × c" in cli.run("inspect", "model")
    output = cli.run("evaluate", "model", "log.csv", "--json", "--report", "report.html")
    assert json.loads(output)["auc"] > 0.75
    assert "<svg" in (cli.directory / "report.html").read_text()
