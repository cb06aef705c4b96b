"""Test each estimator's update against a reference computation.

The field-aware factorization machine (FFM), FTRL-Proximal logistic regression and the factorization
machine (FM) with squared error are checked with numerical gradients of their loss functions. The
splits of boosted trees are checked with an exhaustive search.
"""

from functools import partial
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesctr_common.kernels.simd import LANE_COUNT, allocate_aligned_zeros
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_model.scoring.ffm import FACTOR_GROUP_SIZE
from bayesctr_trainer.data.csr_dataset import CsrDataset
from bayesctr_trainer.estimators import logistic_regression
from bayesctr_trainer.estimators.ffm.optimizer import MAX_L2_PENALTY, FfmOptimizer
from bayesctr_trainer.estimators.gbdt import boosting
from bayesctr_trainer.gibbs.chain import Chain
from bayesctr_trainer.gibbs.likelihoods import SquaredErrorLikelihood
from bayesctr_trainer.gibbs.paper_priors import RidgePrior
from tests.support import reference_model
from tests.support.data.training_sets import create_mixed_training_set, get_all_parameters

BIAS = -0.4


def compute_numerical_gradient(compute_loss, point, step=1e-5):
    """Differentiate `compute_loss` at the array `point`, by central differences."""
    gradient = np.empty(point.shape)
    for index in np.ndindex(point.shape):
        delta = np.zeros(point.shape)
        delta[index] = step
        gradient[index] = (compute_loss(point + delta) - compute_loss(point - delta)) / (2 * step)
    return gradient


def create_weighted_dataset(row_count, field_sizes=(2, 3)):
    """Create rows with two categorical fields, and a multi-valued field with real feature values.

    Each row has a random row weight. `field_sizes` has each categorical field's level count.

    Returns:
        The dataset, and the field index of each of its levels.
    """
    rng = np.random.default_rng(0)
    training_set = create_mixed_training_set(rng, row_count, list(field_sizes), tag_count=4)
    row_weights = rng.uniform(0.3, 1, row_count).astype(np.float32)
    dataset = CsrDataset.from_training_set(training_set._replace(weights=row_weights))
    field_index_by_level = np.searchsorted(np.cumsum(field_sizes), dataset.level_ids, "right")
    return dataset, field_index_by_level.astype(np.int32)


def get_row_entries(dataset, row_index):
    """Return the `(level_index, feature_value)` pairs of one row."""
    entry_slice = slice(dataset.row_starts[row_index], dataset.row_starts[row_index + 1])
    values = dataset.values[entry_slice].astype(float)
    return list(zip(dataset.level_indices[entry_slice], values, strict=True))


def compute_row_loss(dataset, row_index, score):
    """Return the weighted log-loss of one row, for a score that excludes the row's offset."""
    sign = 1 - 2 * dataset.clicks[row_index]
    return dataset.impression_counts[row_index] * np.logaddexp(
        0, sign * (score + dataset.offsets[row_index])
    )


def compute_ffm_score(optimizer, field_index_by_level, parameters, entries):
    """Compute a row's FFM score by summing over all pairs of its `entries`.

    Each row of `parameters` has one level's factors, followed by its weight.
    """

    def get_factors(level_index, other_level_index):
        factors = parameters[level_index, :-1].reshape(
            -1, optimizer.padded_field_count, FACTOR_GROUP_SIZE
        )
        return factors[:, field_index_by_level[other_level_index]].ravel()

    linear_term = sum(value * parameters[level_index, -1] for level_index, value in entries)
    pairwise_term = sum(
        first_value
        * second_value
        * get_factors(first_index, second_index)
        @ get_factors(second_index, first_index)
        for (first_index, first_value), (second_index, second_value) in combinations(entries, 2)
    )
    return optimizer.bias + linear_term + optimizer.interaction_scale * pairwise_term


def compute_penalized_ffm_loss(optimizer, field_index_by_level, dataset, row_index, parameters):
    entries = get_row_entries(dataset, row_index)
    level_indices = [level_index for level_index, _ in entries]
    # With one training row, the optimizer's L2 penalty is at its upper bound.
    penalty = MAX_L2_PENALTY / 2 * (parameters[level_indices, :-1] ** 2).sum()
    score = compute_ffm_score(optimizer, field_index_by_level, parameters, entries)
    return compute_row_loss(dataset, row_index, score) + penalty


def compute_linear_loss(dataset, row_index, weights):
    linear_term = sum(
        value * weights[level_index] for level_index, value in get_row_entries(dataset, row_index)
    )
    return compute_row_loss(dataset, row_index, linear_term + BIAS)


@pytest.mark.parametrize(("rank", "is_specialized"), [(4, False), (6, False), (6, True)])
def test_ffm_epoch_takes_adagrad_step(rank, is_specialized, monkeypatch):
    monkeypatch.setattr(
        "bayesctr_trainer.estimators.ffm.optimizer._MIN_UPDATE_COUNT_TO_SPECIALIZE",
        0 if is_specialized else np.inf,
    )
    all_row_indices = np.arange(12)
    dataset, field_index_by_level = create_weighted_dataset(len(all_row_indices))
    level_count = len(field_index_by_level)
    settings = FfmOptimizer.settings
    rng = np.random.default_rng(1)
    for training_row_index in range(6):
        # The optimizer trains only on rows with a positive impression count.
        impression_counts = dataset.impression_counts * (all_row_indices == training_row_index)
        one_row_dataset = dataset._replace(impression_counts=impression_counts)
        optimizer = FfmOptimizer(
            one_row_dataset, field_index_by_level, rank, BIAS, seed=0, thread_pool=ThreadPool(1)
        )
        parameters = optimizer.table[:level_count, : optimizer.factor_width + 1]  # A view.
        parameters *= 4  # Larger factors make the pairwise term significant.
        parameters[:, -1] = rng.normal(size=level_count)
        initial_parameters = parameters.astype(float)

        expected_scores = [
            compute_ffm_score(
                optimizer,
                field_index_by_level,
                initial_parameters,
                get_row_entries(dataset, row_index),
            )
            for row_index in all_row_indices
        ]
        assert_allclose(optimizer.score_rows(all_row_indices), expected_scores, atol=1e-5)

        gradient = compute_numerical_gradient(
            partial(
                compute_penalized_ffm_loss,
                optimizer,
                field_index_by_level,
                dataset,
                training_row_index,
            ),
            initial_parameters,
        )
        factor_gradient = gradient[:, :-1]
        weight_gradient = gradient[:, -1:]
        # AdaGrad's accumulators start at 1.
        factor_accumulator = 1 + (factor_gradient**2).mean(axis=1, keepdims=True)
        weight_accumulator = 1 + weight_gradient**2
        expected_steps = np.hstack(
            [
                settings.factor_learning_rate * factor_gradient / np.sqrt(factor_accumulator),
                settings.linear_learning_rate * weight_gradient / np.sqrt(weight_accumulator),
            ]
        )
        optimizer.run_epoch()
        assert_allclose(initial_parameters - parameters, expected_steps, atol=2e-6)

        # The padding factors beyond the rank must still be 0. Skip level index 0, which is the
        # untrained `UNSEEN_LEVEL`.
        factors = parameters[1:, :-1].reshape(
            level_count - 1, -1, optimizer.padded_field_count, FACTOR_GROUP_SIZE
        )
        assert factors.any(axis=(0, 2)).sum() == rank


def test_multithreaded_ffm_is_deterministic_and_converges():
    dataset, field_index_by_level = create_weighted_dataset(30_000, field_sizes=(5, 3000))
    # The level of the second field determines the label, so the loss can approach 0.
    second_field_level_indices = dataset.level_indices[dataset.row_starts[:-1] + 1]
    dataset = dataset._replace(clicks=second_field_level_indices % 3 == 0)

    def train_ffm(thread_count):
        with ThreadPool(thread_count) as thread_pool:
            optimizer = FfmOptimizer(
                dataset, field_index_by_level, rank=4, bias=0.0, seed=0, thread_pool=thread_pool
            )
            losses = [optimizer.run_epoch() for _ in range(3)]
            return losses, optimizer.export_parameters()

    single_thread_losses, _ = train_ffm(thread_count=1)
    multithreaded_losses, parameters = train_ffm(thread_count=3)
    _, repeated_parameters = train_ffm(thread_count=3)
    assert_array_equal(parameters, repeated_parameters)
    assert multithreaded_losses[-1] < 0.7 * multithreaded_losses[0]
    assert multithreaded_losses[-1] < 1.5 * single_thread_losses[-1]


def test_ftrl_pass_minimizes_objective_in_every_lane():
    """Each SIMD lane has its own learning rate. The symbols are those of `logistic_regression`.

    FTRL's objective is the sum of the L1 and L2 penalties and, for each past step, a linear term
    and a proximal term.
    """
    dataset, _ = create_weighted_dataset(40)
    level_count = len(dataset.level_ids)
    row_order = np.random.default_rng(0).permutation(40)
    learning_rates = logistic_regression.LEARNING_RATES
    state = allocate_aligned_zeros(level_count, 2 * LANE_COUNT)
    losses = logistic_regression.run_ftrl_pass(
        dataset, row_order, BIAS, learning_rates, state, scores=np.empty(0, np.float32)
    )

    for lane_index, learning_rate in enumerate(learning_rates.astype(float)):
        expected_weights = np.zeros(level_count)
        expected_loss = 0
        gradient_history = []
        weight_history = []
        for row_index in row_order:
            compute_loss = partial(compute_linear_loss, dataset, row_index)
            expected_loss += compute_loss(expected_weights)
            gradient_history.append(compute_numerical_gradient(compute_loss, expected_weights))
            weight_history.append(expected_weights)

            # Minimize z w + hessian w^2 / 2 + L1_PENALTY |w| for each weight w.
            gradient_norms = np.sqrt(np.cumsum(np.square(gradient_history), axis=0))
            sigmas = np.diff(gradient_norms, axis=0, prepend=0) / learning_rate
            z = np.sum(gradient_history, axis=0) - (sigmas * weight_history).sum(axis=0)
            hessian = (
                sigmas.sum(axis=0)
                + logistic_regression.BETA / learning_rate
                + logistic_regression.L2_PENALTY
            )
            thresholded_z = np.sign(z) * (abs(z) - logistic_regression.L1_PENALTY).clip(0)
            expected_weights = -thresholded_z / hessian

        weights = logistic_regression.compute_lane_weights(state, learning_rates, lane_index)
        assert_allclose(weights, expected_weights, atol=1e-5)
        assert losses[lane_index] == pytest.approx(expected_loss, rel=1e-5)


def test_fm_converges_to_stationary_point_of_penalized_squared_error():
    row_count = 60
    training_set = create_mixed_training_set(
        np.random.default_rng(0), row_count, field_sizes=[3, 4], tag_count=3
    )
    design_matrix = reference_model.build_design_matrix(training_set.blocks, row_count)
    prior_scales = np.array([0.3, 0.6, 0.6])  # For a level's weight and its two factors.
    prior = RidgePrior(len(training_set.blocks), prior_scales)
    chain = Chain(
        training_set,
        rank=2,
        seed=(0,),
        thread_pool=ThreadPool(1),
        prior=prior,
        likelihood=SquaredErrorLikelihood,
    )

    def compute_loss(parameters):
        scores = reference_model.compute_scores(chain.bias, parameters, design_matrix)
        residuals = training_set.clicks - training_set.offsets - scores
        penalty = ((parameters / prior_scales) ** 2).sum()
        return (residuals @ residuals / training_set.clicks.var() + penalty) / 2

    def compute_max_gradient():
        return np.abs(compute_numerical_gradient(compute_loss, get_all_parameters(chain))).max()

    chain.run_sweep()
    assert compute_max_gradient() > 1
    for _ in range(1500):
        chain.run_sweep()
    assert compute_max_gradient() < 1e-2
    # All-zero factors would be a trivial stationary point.
    assert np.abs(get_all_parameters(chain)[:, 1:]).max() > 0.1


@pytest.mark.parametrize("is_oblivious", [True, False])
def test_grow_tree_selects_best_split_at_each_depth(is_oblivious):
    row_count = 3000
    feature_count = 5
    tree_depth = 4
    rng = np.random.default_rng(0)
    bins = rng.integers(boosting.BIN_COUNT, size=(feature_count, row_count), dtype=np.uint8)
    # Noise, plus an interaction of features 0 and 3 and an effect of feature 1.
    gradients = rng.normal(size=row_count) + (bins[0] > 20) * (bins[3] > 50) - (bins[1] > 9)
    hessians = rng.uniform(0.1, 1, row_count)
    # `grow_tree` takes each row's gradient and Hessian as one complex number.
    derivatives = (gradients + 1j * hessians).astype(np.complex64)
    sampled_feature_indices = np.tile(np.arange(feature_count), (tree_depth, 1))
    leaf_indices = np.empty(row_count, np.uint8)

    split_features, split_bins, leaf_values = boosting.grow_tree(
        bins, derivatives, sampled_feature_indices, is_oblivious, leaf_indices
    )

    def sum_by_node(node_indices):
        gradient_sums = np.bincount(node_indices, gradients, minlength=2**tree_depth)
        hessian_sums = np.bincount(node_indices, hessians, minlength=2**tree_depth)
        return gradient_sums, hessian_sums + boosting.L2_PENALTY

    def compute_gain(node_indices):
        gradient_sums, penalized_hessians = sum_by_node(node_indices)
        return (gradient_sums**2 / penalized_hessians).sum()

    splits = zip(split_features, split_bins, strict=True)
    node_indices = np.zeros(row_count, int)
    for depth in range(tree_depth):
        node_indices *= 2  # Every row starts in the left child of its node.
        for node_index in range(1 if is_oblivious else 2**depth):
            # The rows that this split applies to. An oblivious tree's split applies to all rows.
            is_affected = is_oblivious | (node_indices == 2 * node_index)
            best_gain = max(
                compute_gain(node_indices + is_affected * (feature_bins > threshold))
                for feature_bins in bins
                for threshold in range(boosting.BIN_COUNT)
            )
            feature_index, split_bin = next(splits)
            node_indices += is_affected * (bins[feature_index] > split_bin)
            assert compute_gain(node_indices) == pytest.approx(best_gain, rel=1e-5)

    assert_array_equal(leaf_indices, node_indices)
    gradient_sums, penalized_hessians = sum_by_node(node_indices)
    expected_leaf_values = boosting.LEARNING_RATE * gradient_sums / penalized_hessians
    assert_allclose(leaf_values, expected_leaf_values, atol=1e-5)
