"""Test by simulation that the bootstrap's 95% intervals have their nominal coverage.

Each interval is for the difference in one metric between two predictors.
"""

import numpy as np
import pytest

from bayesctr_trainer.evaluation import bootstrap
from tests.support.bootstrap_reference import (
    compute_bootstrap_differences,
    compute_reference_differences,
    create_scored_rows,
    simulate_probabilities,
)

ROW_COUNT = 2000
IMPRESSIONS_PER_AGGREGATED_ROW = 30
NEGATIVE_SAMPLING_RATE = 0.2
SIMULATED_DATASET_COUNT = 200
POPULATION_ROW_COUNT = 500_000
"""Number of rows from which the true differences between two predictors' metrics are computed."""


def simulate_rows(rng, kind):
    """Simulate a dataset with two predictors' predictions, and return it as `ScoredRows`.

    `kind` is "unweighted", "sampled non-clicks" or "aggregated".
    """
    true_probabilities, *predictions = simulate_probabilities(rng, ROW_COUNT)
    if kind == "aggregated":
        click_counts = rng.binomial(IMPRESSIONS_PER_AGGREGATED_ROW, true_probabilities)
        # Each aggregated row becomes two rows: one for its clicks and one for its non-clicks.
        row_weights = np.c_[click_counts, IMPRESSIONS_PER_AGGREGATED_ROW - click_counts].ravel()
        clicks = np.tile([True, False], ROW_COUNT)
        predictions = np.repeat(predictions, 2, axis=1)
        return create_scored_rows(clicks, predictions, row_weights, is_continuation=~clicks)
    clicks = rng.random(ROW_COUNT) < true_probabilities
    # Retain a fraction `negative_rate` of the non-clicks, and weight them by its inverse.
    negative_rate = 1 if kind == "unweighted" else NEGATIVE_SAMPLING_RATE
    rows = create_scored_rows(clicks, predictions, np.where(clicks, 1, 1 / negative_rate))
    return rows.take_rows(np.flatnonzero(clicks | (rng.random(ROW_COUNT) < negative_rate)))


@pytest.mark.parametrize("kind", ["unweighted", "sampled non-clicks", "aggregated"])
def test_bootstrap_intervals_cover_true_difference(kind, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 400)
    rng = np.random.default_rng(0)
    true_probabilities, *predictions = simulate_probabilities(rng, POPULATION_ROW_COUNT)
    clicks = rng.random(len(true_probabilities)) < true_probabilities
    true_differences = compute_reference_differences(clicks, *predictions)

    results = np.array(
        [
            compute_bootstrap_differences(simulate_rows(rng, kind))
            for _ in range(SIMULATED_DATASET_COUNT)
        ]
    )

    # The last axis is (difference, low, high).
    low, high = results[..., 1], results[..., 2]
    coverage = ((low <= true_differences) & (true_differences <= high)).mean(axis=0)
    # With `SIMULATED_DATASET_COUNT` datasets, the standard error of a coverage is about 0.015.
    assert ((coverage >= 0.9) & (coverage <= 0.99)).all(), coverage
