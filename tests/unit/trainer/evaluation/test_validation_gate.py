"""Test the false rejection rate of the validation gate's statistical tests."""

import numpy as np
import pytest

from bayesctr_trainer.evaluation.validation_gate import find_rejection_reasons

TRIAL_COUNT = 200
MAX_REJECTION_COUNT = 4
"""2% of `TRIAL_COUNT`: 1% for the log-loss test, and 1% for the calibration test."""


@pytest.mark.parametrize(("click_rate", "row_count"), [(0.1, 2000), (0.001, 500), (0.001, 50_000)])
def test_gate_rarely_rejects_model_as_accurate_as_baseline(click_rate, row_count):
    rng = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(TRIAL_COUNT):
        true_probabilities = rng.beta(4, 4 / click_rate - 4, row_count)  # The mean is `click_rate`.
        # Both models have independent log-normal noise. With `mean` = -`sigma`^2 / 2, the expected
        # value of each element of `noise_factors` is 1.
        noise_factors = rng.lognormal(mean=-0.005, sigma=0.1, size=(2, row_count))
        new_predictions, baseline_predictions = true_probabilities * noise_factors
        clicks = (rng.random(row_count) < true_probabilities).astype(float)
        if find_rejection_reasons(
            clicks, new_predictions, baseline_predictions, allow_loss_noise=True
        ):
            rejection_count += 1
    assert rejection_count <= MAX_REJECTION_COUNT
