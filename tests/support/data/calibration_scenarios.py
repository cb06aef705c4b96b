"""Measure interval coverage and calibration on simulated click logs with known true CTRs."""

from typing import NamedTuple

import numpy as np
import polars as pl

import bayesctr
from bayesctr_trainer.simulation import AdSimulator
from tests.support.online.online_simulation import compute_calibration, compute_interval_coverage

_SITE_NUMBER = pl.col("site").str.strip_prefix("site-").cast(int)
# A lower site number means a more frequent site. Every third site after the top 20 is unseen.
_IS_UNSEEN_SITE = (_SITE_NUMBER > 20) & (_SITE_NUMBER % 3 == 0)
_TEST_ROW_COUNT = 100_000


class CalibrationScenario(NamedTuple):
    """The properties of a simulated training set, and the test rows to evaluate.

    Attributes:
        row_count: Number of simulated rows, before any are removed for `has_unseen_sites`.
        click_rate: Mean click probability.
        is_sorted_by_label: Whether all non-clicks precede the clicks.
        has_unseen_sites: Whether to remove a subset of the sites from the training rows, and
            evaluate only the test rows of the removed sites.
    """

    row_count: int
    click_rate: float
    is_sorted_by_label: bool = False
    has_unseen_sites: bool = False


class CalibrationResult(NamedTuple):
    """The quality of the predictions for the evaluated test rows.

    Attributes:
        coverage: Fraction of the true CTRs that are within the 90% credible interval.
        calibration: Ratio of predicted to expected clicks (the sum of the true CTRs), divided by
            the training set's ratio of observed to expected clicks. The division corrects for the
            sampling noise in the training set's click count.
        width_ratio: Median interval width, log(high / low), divided by the median over all test
            rows. It is 1 unless the scenario has unseen sites.
    """

    coverage: float
    calibration: float
    width_ratio: float


CALIBRATION_SCENARIOS = {
    "30,000 rows, 20% clicks": CalibrationScenario(30_000, 0.2),
    "100,000 rows, 5% clicks": CalibrationScenario(100_000, 0.05),
    "1M rows, 0.1% clicks": CalibrationScenario(1_000_000, 0.001),
    "1M rows, 0.1% clicks, sorted by label": CalibrationScenario(
        1_000_000, 0.001, is_sorted_by_label=True
    ),
    "150,000 rows, 5% clicks; tested on unseen sites": CalibrationScenario(
        150_000, 0.05, has_unseen_sites=True
    ),
}


def measure_calibration(scenario, seed):
    """Train with the default options on a simulated click log, and return a `CalibrationResult`.

    Args:
        scenario: `CalibrationScenario` that describes the training set.
        seed: Seed of the simulator and of its traffic.
    """
    simulator = AdSimulator(scenario.click_rate, seed)
    rng = np.random.default_rng(seed)
    training_rows = simulator.simulate_impressions(rng, scenario.row_count)
    test_rows = simulator.simulate_impressions(rng, _TEST_ROW_COUNT)
    if scenario.has_unseen_sites:
        training_rows = training_rows.filter(~_IS_UNSEEN_SITE)
    observed_click_ratio = training_rows["click"].sum() / training_rows["true_ctr"].sum()
    if scenario.is_sorted_by_label:
        training_rows = training_rows.sort("click")

    model = bayesctr.train(training_rows, progress=False)
    predictions = test_rows.hstack(model.predict(test_rows)).with_columns(
        width=(pl.col("high") / pl.col("low")).log()
    )
    evaluated_rows = (
        predictions.filter(_IS_UNSEEN_SITE) if scenario.has_unseen_sites else predictions
    )
    return CalibrationResult(
        coverage=compute_interval_coverage(evaluated_rows),
        calibration=compute_calibration(evaluated_rows) / observed_click_ratio,
        width_ratio=evaluated_rows["width"].median() / predictions["width"].median(),
    )
