"""Test the statistical behavior of online learning on trained models."""

import numpy as np
import polars as pl

from tests.support.online.online_simulation import (
    append_predictions,
    apply_feedback,
    create_model_updater,
    simulate_online_learning,
)


def test_online_learning_narrows_new_ad_intervals_and_keeps_coverage():
    result = simulate_online_learning(training_row_count=1_000_000, seed=4, sweeps=200)
    # `std_ratio` is the new ads' `std` after online learning, divided by their `std` before.
    assert result.std_ratio <= 0.5
    # The nominal coverage of the intervals is 0.9.
    assert 0.87 <= result.coverage <= 0.95
    assert 0.87 <= result.new_ad_coverage <= 0.95


def test_ads_that_occur_once_do_not_evict_new_ad_from_online_slots(click_log):
    """An online slot stores the level of one unseen value. There are `max_new_levels` slots."""
    updater = create_model_updater(click_log, max_new_levels=256, sweeps=60)
    rng = np.random.default_rng(0)
    new_ad_rows = click_log.head(1000).with_columns(ad=pl.lit("new"), click=rng.random(1000) < 0.5)
    single_impression_ad_rows = pl.concat([click_log] * 4).with_columns(
        ad=pl.format("once-{}", pl.int_range(pl.len()))
    )

    apply_feedback(updater, rng, new_ad_rows)
    apply_feedback(updater, rng, single_impression_ad_rows)

    # If the new ad had been evicted, its predicted CTR would be that of an unseen ad.
    unseen_ad_rows = new_ad_rows.with_columns(ad=pl.lit("other"))
    unseen_ad_ctr = append_predictions(updater, unseen_ad_rows)["ctr"].mean()
    assert append_predictions(updater, new_ad_rows)["ctr"].mean() > 2.5 * unseen_ad_ctr


def test_online_learning_is_stable_for_large_feature_values(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 1e8, 4000)
    clicks = rng.random(4000) < values / 1e8
    libfm_features = [f"1:{value} 2:1" for value in values]
    libfm_lines = [
        f"{int(click)} {features}\n" for click, features in zip(clicks, libfm_features, strict=True)
    ]
    (tmp_path / "log").write_text("".join(libfm_lines))
    updater = create_model_updater(tmp_path / "log", sweeps=60)
    rows = pl.DataFrame({"click": clicks, "features": libfm_features})
    initial_ctr = append_predictions(updater, rows)["ctr"]

    apply_feedback(updater, rng, rows)
    assert (append_predictions(updater, rows)["ctr"] - initial_ctr).abs().max() < 0.05

    # Extreme values, of a trained feature and two unseen features, must not cause an overflow.
    apply_feedback(updater, rng, rows.with_columns(features=pl.lit("1:1e9 7:-1e9 8:1e9")))
    assert all(np.isfinite(array).all() for array in updater.model.scorer.corrections)
