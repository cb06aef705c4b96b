"""Test that pruning makes a model smaller, with a negligible change in its predictions.

A level is prunable only if it has so few rows that its prior dominates its posterior. A frequent
level is therefore retained even if it has no effect on the click rate.
"""

import numpy as np
import polars as pl
import pytest

import bayesctr
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer.engines.local import LocalEngine
from bayesctr_trainer.gibbs import pruning
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import TrainingOptions
from tests.support.data.wide_dataset import create_wide_log

PRUNING_BUDGET = 0.0003
"""The log-loss that pruning may add, as a fraction of the log-loss of predicting the mean CTR."""
MAX_LOGLOSS_INCREASE = 0.0003
"""The absolute increase in test log-loss that the test tolerates."""


@pytest.fixture(autouse=True)
def enable_pruning_of_small_models(monkeypatch):
    monkeypatch.setattr(pruning, "MIN_LEVEL_COUNT", 0)


def train_full_and_pruned_models(click_log, checkpoint_directory):
    """Return an unpruned model and a pruned model that are built from the same draws."""
    options = TrainingOptions(rank=8, sweeps=100, draws=32, seed=0, prune=PRUNING_BUDGET)
    engine = LocalEngine(Dataset(click_log), options)
    resolved_spec = engine.resolve_spec(spec=None, label=None, ignore=[])
    with Checkpoints(checkpoint_directory, interval_seconds=1e9) as checkpoints:
        result = engine.fit_model(resolved_spec, checkpoints, lambda *_: None)
        full_model = result._replace(pruning_budget=0).build_model()
        return bayesctr.Model(full_model), bayesctr.Model(result.build_model())


def test_pruning_halves_high_cardinality_model_with_little_added_loss(tmp_path):
    full_model, pruned_model = train_full_and_pruned_models(
        create_wide_log(200_000, seed=0), tmp_path
    )
    full_level_count = full_model._model.level_count
    retained_level_count = pruned_model._model.level_count
    assert retained_level_count + pruned_model.training["pruned_levels"] == full_level_count
    assert retained_level_count < full_level_count / 2

    test_log = create_wide_log(200_000, seed=1)
    full_metrics = full_model.evaluate(test_log)
    pruned_metrics = pruned_model.evaluate(test_log)
    assert pruned_metrics["logloss"] < full_metrics["logloss"] + MAX_LOGLOSS_INCREASE
    assert pruned_metrics["calibration"] == pytest.approx(full_metrics["calibration"], rel=0.01)


def test_pruning_retains_interaction_only_levels_and_frequent_levels_without_effect(tmp_path):
    """Both kinds of level have a weight near 0, but pruning them would change the predictions.

    Users with an odd id click more on ad 0, and users with an even id on ad 1. So a user has an
    effect only through its factors, and pruning it would change `ctr`. Site 0 has about half of the
    rows and no effect, and pruning it would increase `std`.
    """
    rng = np.random.default_rng(0)
    row_count = 60_000
    user_ids = rng.integers(3000, size=row_count)
    ad_ids = rng.integers(2, size=row_count)
    site_ids = rng.integers(1, 200, size=row_count) * rng.integers(2, size=row_count)
    logits = 4 * ((user_ids + ad_ids) % 2) - 2 + rng.normal(size=200)[site_ids] * (site_ids > 0)
    clicks = rng.logistic(size=row_count) < logits
    click_log = pl.DataFrame(
        {"click": clicks, "user_id": user_ids, "ad": ad_ids, "site_id": site_ids}
    )

    full_model, pruned_model = train_full_and_pruned_models(click_log, tmp_path)
    full_predictions = full_model.predict(click_log)
    pruned_predictions = pruned_model.predict(click_log)
    assert full_predictions["ctr"].std() > 0.25  # The model has learned the interaction.
    assert (full_predictions["ctr"] - pruned_predictions["ctr"]).abs().mean() < 0.002
    assert pruned_predictions["std"].mean() < 1.02 * full_predictions["std"].mean()
