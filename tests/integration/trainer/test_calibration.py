"""Test predictions and their intervals on simulated click logs, whose true CTRs are known."""

import numpy as np
import pytest

import bayesctr
from bayesctr_trainer.simulation import AdSimulator
from tests.support.data.calibration_scenarios import CALIBRATION_SCENARIOS, measure_calibration


@pytest.mark.parametrize("scenario_name", CALIBRATION_SCENARIOS)
def test_model_is_calibrated_and_intervals_cover_true_ctrs(scenario_name):
    scenario = CALIBRATION_SCENARIOS[scenario_name]
    result = measure_calibration(scenario, seed=4)
    # The coverage is the fraction of true CTRs that are in the predicted 90% interval.
    assert 0.87 <= result.coverage <= 0.95
    # The calibration is predicted / expected clicks in the test rows, divided by observed /
    # expected clicks in the training rows. The tolerance is wider for unseen sites: they are few,
    # so their mean CTR differs from the prior mean by several percent.
    assert result.calibration == pytest.approx(1, abs=0.08 if scenario.has_unseen_sites else 0.03)
    if scenario.has_unseen_sites:
        # Rows with an unseen site have wider intervals than the median test row.
        assert result.width_ratio > 1.1


def test_factors_reduce_error_compared_to_linear_model():
    simulator = AdSimulator(click_rate=0.2, seed=5)
    rng = np.random.default_rng(5)
    training_log = simulator.simulate_impressions(rng, 60_000)
    test_log = simulator.simulate_impressions(rng, 20_000)

    def measure_error_standard_deviation(rank):
        model = bayesctr.train(training_log, rank=rank, sweeps=200, progress=False)
        return (model.predict(test_log)["ctr"] - test_log["true_ctr"]).std()

    factorization_machine_error = measure_error_standard_deviation(rank=8)
    linear_model_error = measure_error_standard_deviation(rank=0)
    assert factorization_machine_error < 0.85 * linear_model_error


def test_train_subsamples_non_clicks_when_clicks_are_rare():
    click_log = AdSimulator(click_rate=0.001).simulate_impressions(
        np.random.default_rng(0), 200_000
    )
    model = bayesctr.train(click_log, sweeps=3, progress=False)
    # There are about 200 clicks, and training selects about 30 non-clicks for each.
    assert model.training["sampled_rows"] < 15_000
