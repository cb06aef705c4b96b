"""Test a Gibbs chain's scores and sufficient statistics, its threading and its loss check.

A level's *sufficient statistics* are the negated Hessian and the gradient of the log-likelihood in
its parameters: its weight and its factors.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesctr_common.errors import BayesctrError
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_trainer.gibbs.chain import Chain
from tests.support.data.training_sets import create_mixed_training_set, get_all_parameters
from tests.support.reference_model import build_design_matrix, compute_scores


@pytest.mark.parametrize("rank", [0, 3, 8, 13, 64])
def test_chain_scores_and_statistics_match_reference_model(rank):
    row_count = 2501  # Not a multiple of the SIMD lane count, so the rows are padded.
    training_set = create_mixed_training_set(
        np.random.default_rng(rank), row_count, field_sizes=[2, 11], tag_count=3
    )
    chain = Chain(training_set, rank, seed=(0,), thread_pool=ThreadPool(1))
    for _ in range(5):
        chain.run_sweep()
    design_matrix = build_design_matrix(training_set.blocks, row_count)
    parameters = get_all_parameters(chain)

    def compute_row_scores(parameters):
        return compute_scores(chain.bias, parameters, design_matrix) + training_set.offsets

    scores = compute_row_scores(parameters)
    assert_allclose(chain.row_state.scores[:row_count], scores, atol=2e-5)

    # Given its Polya-Gamma variable omega, a row with the score s has the log-likelihood
    # (click - 0.5) s - omega s^2 / 2.
    omegas = chain.row_state.precisions[:row_count]

    # Check the first level of each block. `level_index` is that level's index in `parameters`.
    level_index = 0
    for block_state in chain.block_states:
        # The score is linear in one level's parameters, so a unit step gives the exact derivative.
        derivatives = np.empty((1 + rank, row_count))
        for coordinate_index in range(1 + rank):
            shifted_parameters = parameters.copy()
            shifted_parameters[level_index, coordinate_index] += 1
            derivatives[coordinate_index] = compute_row_scores(shifted_parameters) - scores
        expected_hessian = (derivatives * omegas) @ derivatives.T
        expected_gradient = derivatives @ (training_set.clicks - 0.5 - omegas * scores)

        statistics = chain.run_row_pass(previous_state=None, next_state=block_state)[0]
        hessian = statistics[chain.layout.hessian_columns]
        gradient = statistics[chain.layout.gradient_columns]
        assert_allclose(hessian, expected_hessian, rtol=1e-4, atol=1e-4)
        assert_allclose(gradient, expected_gradient, rtol=1e-4, atol=1e-3)
        level_index += block_state.block.total_level_count


def test_run_sweep_differs_between_thread_counts_only_by_rounding():
    training_set = create_mixed_training_set(
        np.random.default_rng(0), row_count=50_003, field_sizes=[3, 4000], tag_count=2
    )

    def sample_one_sweep(thread_count):
        with ThreadPool(thread_count) as thread_pool:
            chain = Chain(training_set, rank=8, seed=(1,), thread_pool=thread_pool)
            chain.run_sweep()
        return get_all_parameters(chain)

    assert_allclose(sample_one_sweep(thread_count=1), sample_one_sweep(thread_count=3), atol=2e-3)


def test_run_sweep_rejects_non_finite_score():
    training_set = create_mixed_training_set(
        np.random.default_rng(0), row_count=20, field_sizes=[2], tag_count=2
    )
    chain = Chain(training_set, rank=2, seed=(0,), thread_pool=ThreadPool(1))
    chain.bias = np.nan
    with pytest.raises(BayesctrError, match="not finite"):
        chain.run_sweep()
