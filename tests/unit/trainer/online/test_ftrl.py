"""Test the FTRL kernel against a direct implementation of the published algorithm."""

from collections import defaultdict

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from bayesctr_common.kernels.hashing import splitmix64
from bayesctr_model.corrections import Corrections
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.model_updater import ModelUpdater
from tests.support import reference_model
from tests.support.data.planted_model import FIELD_NAMES, FIELD_VALUES, create_planted_model

ROW_COUNT = 150
NORMAL_DEVIATE_ROW_COUNT = 1024
"""The number of rows of `Scorer.normal_deviates`, the table from which label noise is taken."""


@pytest.mark.parametrize("draw_count", [5, 32])
def test_ftrl_matches_reference_algorithm_for_each_draw(draw_count):
    """Compare with Algorithm 1 of McMahan et al. (2013), per-coordinate FTRL-Proximal.

    `z` and `n` are that algorithm's accumulators of gradients and of squared gradients, and
    `corrections` are its weights w. The docstring of `bayesctr_trainer.online.ftrl` defines the
    gradient, the increment of `n` and the L2 penalty that bayesctr uses in Algorithm 1.
    """
    # `get_parameters` returns a level's draws. Each draw has the weight, and then the factors.
    model, get_parameters = create_planted_model(rank=2, draw_count=draw_count)
    options = FtrlOptions(alpha=0.3, beta=0.5, l1=0.2, l2=1.0, drift=0.05)
    rng = np.random.default_rng(0)
    columns = {
        name: [FIELD_VALUES[index] for index in rng.integers(4, size=ROW_COUNT)]
        for name in FIELD_NAMES
    }
    id_hashes = rng.integers(2**64, size=ROW_COUNT, dtype=np.uint64)
    rows = pl.DataFrame(columns).with_columns(
        click=rng.integers(2, size=ROW_COUNT), _late=False, _hash=id_hashes
    )
    # An ID hash selects a row of normal deviates for the label noise, and the sign of that noise.
    noise_row_indices = splitmix64.py_func(id_hashes) % NORMAL_DEVIATE_ROW_COUNT

    z = defaultdict(lambda: np.zeros(draw_count))
    n = defaultdict(float)
    expected_ctrs = []
    for row, noise_row_index in zip(rows.to_dicts(), noise_row_indices, strict=True):
        parameters = {(name, row[name]): get_parameters(name, row[name]) for name in FIELD_NAMES}
        weight_draws = {key: draws[:, 0] for key, draws in parameters.items()}
        weight_draws["bias"] = model.posterior.bias
        corrections = {}
        for key, draws in weight_draws.items():
            l2_penalty = 1 / (draws.var() + options.drift) + options.l2
            inverse_learning_rate = (options.beta + np.sqrt(n[key])) / options.alpha + l2_penalty
            corrections[key] = np.where(
                abs(z[key]) <= options.l1,
                0,
                -(z[key] - np.sign(z[key]) * options.l1) / inverse_learning_rate,
            )

        # Each feature value is 1, because all fields are categories.
        scores = [
            reference_model.compute_row_score(
                bias, [(1, draws[draw_index]) for draws in parameters.values()]
            )
            for draw_index, bias in enumerate(model.posterior.bias)
        ]
        ctr_by_draw = reference_model.sigmoid(np.array(scores) + sum(corrections.values()))
        expected_ctrs.append(ctr_by_draw.mean())

        label_variance = ctr_by_draw.mean() * (1 - ctr_by_draw.mean())
        label_noise = (
            np.sqrt(label_variance) * model.scorer.normal_deviates[noise_row_index, :draw_count]
        )
        label_noise *= 1 if row["_hash"] < 2**63 else -1
        for key, correction in corrections.items():
            sigma = (np.sqrt(n[key] + label_variance) - np.sqrt(n[key])) / options.alpha
            z[key] += ctr_by_draw - row["click"] + label_noise - sigma * correction
            n[key] += label_variance

    initial_corrections = Corrections.create_empty(model.posterior, l1_penalty=options.l1)
    updater = ModelUpdater(
        version=1,
        model=model.with_corrections(initial_corrections),
        published_at_microseconds=0,
        ftrl=options,
    )
    assert_allclose(updater.learn_rows(rows), expected_ctrs, rtol=1e-3)
