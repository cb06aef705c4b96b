"""Apply online learning without Redis, to simulated traffic whose true click rates are known."""

from typing import NamedTuple

import numpy as np
import polars as pl

import bayesctr
from bayesctr_featurestore.archive_columns import ID_HASH_COLUMN, LATE_CLICK_COLUMN
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.corrections import Corrections
from bayesctr_trainer.batch_prediction import predict_dataset
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.model_updater import ModelUpdater
from bayesctr_trainer.simulation import AD_NUMBER, AdSimulator

NEW_AD_NUMBERS = np.arange(20, 601, 20)
"""The N in "ad-N" of the new ads: those that are removed from the training data."""
IMPRESSIONS_PER_NEW_AD = 3000

_MIN_EVALUATED_TRUE_CTR = 0.02


class OnlineLearningResult(NamedTuple):
    """The effect of online learning on the predictions.

    `std_ratio` and `new_ad_coverage` are computed over impressions of the new ads whose mean true
    CTR is at least `_MIN_EVALUATED_TRUE_CTR`.

    Attributes:
        std_ratio: Median `std` of the new ads after learning, divided by the median before.
        new_ad_coverage: Fraction of the new ads' true CTRs that are in the 90% interval.
        coverage: Fraction of the true CTRs of all traffic that are in the 90% interval.
        calibration: Sum of the predicted CTRs of all traffic, divided by the sum of true CTRs.
    """

    std_ratio: float
    new_ad_coverage: float
    coverage: float
    calibration: float


def create_updater_for_model(model, max_new_levels=4096):
    """Return a `ModelUpdater` that starts with no online corrections.

    Args:
        model: Trained `bayesctr_model.model.Model`, which is not modified.
        max_new_levels: Number of unseen values that can get their own parameters.
    """
    corrections = Corrections.create_empty(model.posterior, max_new_levels)
    return ModelUpdater(
        version=1,
        model=model.with_corrections(corrections),
        published_at_microseconds=0,
        ftrl=FtrlOptions(),
    )


def create_model_updater(click_log, max_new_levels=4096, **training_options):
    """Train a model, and return a `ModelUpdater` for it.

    Args:
        click_log: Training data, in any form that `bayesctr.train` accepts.
        max_new_levels: Number of unseen values that can get their own parameters.
        **training_options: Keyword arguments of `bayesctr.train`.
    """
    model = bayesctr.train(click_log, progress=False, **training_options)._model
    return create_updater_for_model(model, max_new_levels)


def apply_feedback(updater, rng, rows):
    """Learn the labeled `rows`. Return the CTR predicted for each row before it was learned.

    Args:
        updater: `ModelUpdater` whose model is updated in place.
        rng: NumPy generator for the hashes of the impression IDs.
        rows: DataFrame with the features and a "click" column.
    """
    id_hashes = rng.integers(2**64, size=len(rows), dtype=np.uint64)
    archive_rows = rows.with_columns(**{LATE_CLICK_COLUMN: False, ID_HASH_COLUMN: id_hashes})
    return updater.learn_rows(archive_rows)


def append_predictions(model_owner, rows):
    """Return `rows` with the prediction columns appended.

    Args:
        model_owner: Object with a `model` attribute, such as a `ModelUpdater` or an `ActiveModel`.
        rows: DataFrame with the features.
    """
    return rows.hstack(pl.concat(predict_dataset(model_owner.model, Dataset(rows))))


def compute_interval_coverage(predictions):
    """Return the fraction of rows in `predictions` with "true_ctr" between "low" and "high"."""
    return predictions.select(pl.col("true_ctr").is_between("low", "high").mean()).item()


def compute_calibration(predictions):
    """Return the sum of the column "ctr" in `predictions`, divided by the sum of "true_ctr"."""
    return predictions["ctr"].sum() / predictions["true_ctr"].sum()


def simulate_online_learning(training_row_count, seed, **training_options):
    """Train without the new ads, learn them online, and return an `OnlineLearningResult`.

    The new ads' impressions are shuffled with about as many impressions of the other ads.

    Args:
        training_row_count: Number of simulated rows, before the new ads' rows are removed.
        seed: Seed of the simulator and of its traffic.
        **training_options: Keyword arguments of `bayesctr.train`.
    """
    simulator = AdSimulator(click_rate=0.05, seed=seed)
    rng = np.random.default_rng(seed)

    def simulate_existing_ads(row_count):
        impressions = simulator.simulate_impressions(rng, row_count)
        return impressions.filter(~AD_NUMBER.is_in(NEW_AD_NUMBERS.tolist()))

    def simulate_new_ads(rows_per_ad):
        # Each auction has one candidate.
        return simulator.simulate_auctions(rng, NEW_AD_NUMBERS.repeat(rows_per_ad)[:, None])

    updater = create_model_updater(simulate_existing_ads(training_row_count), **training_options)
    mean_true_ctr_of_ad = pl.col("true_ctr").mean().over("ad")
    test_rows = simulate_new_ads(rows_per_ad=300).filter(
        mean_true_ctr_of_ad >= _MIN_EVALUATED_TRUE_CTR
    )
    predictions_before = append_predictions(updater, test_rows)

    new_ad_rows = simulate_new_ads(IMPRESSIONS_PER_NEW_AD)
    feedback_rows = pl.concat([new_ad_rows, simulate_existing_ads(len(new_ad_rows))])
    apply_feedback(updater, rng, feedback_rows.sample(fraction=1, shuffle=True, seed=seed))

    predictions_after = append_predictions(updater, test_rows)
    overall_predictions = append_predictions(updater, simulator.simulate_impressions(rng, 50_000))
    return OnlineLearningResult(
        std_ratio=predictions_after["std"].median() / predictions_before["std"].median(),
        new_ad_coverage=compute_interval_coverage(predictions_after),
        coverage=compute_interval_coverage(overall_predictions),
        calibration=compute_calibration(overall_predictions),
    )
