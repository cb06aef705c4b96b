"""Test the aggregate features against direct implementations of their definitions.

A row's group is the set of rows with the same source values, such as the same user. A `count` is
the number of other rows in the group, and a `distinct` is the number of distinct values in those
rows. A `likelihood` is the group's smoothed click rate in the earlier periods of time, as a log
odds ratio to the overall click rate in those periods, clipped to ±`MAX_LOG_ODDS_RATIO`.
"""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.kernels.hashing import hash_keys
from bayesctr_featurestore.encoding.derived_features import PRESENT_KEY
from bayesctr_featurestore.fitting.aggregate_features import PERIOD_COUNT, AggregateFeatureFitter
from bayesctr_featurestore.spec.execution_plan import COUNT, LIKELIHOOD, DerivationStep
from tests.support import reference_model

MAX_LOG_ODDS_RATIO = 3


def fit_feature(step_kind, groupings, clicks, sort_keys=None, alpha=None):
    """Fit one aggregate feature on unweighted rows, and return its keys and values.

    Args:
        step_kind: `COUNT` or `LIKELIHOOD`.
        groupings: Arrays with a group id for each row. For `LIKELIHOOD`, they go from the finest
            grouping to the coarsest. For `COUNT`, an optional second array identifies each row's
            (group, value) pair, and selects a distinct count.
        clicks: The label of each row.
        sort_keys: The time order of the rows. None selects the row order.
        alpha: The smoothing parameter of a likelihood. None selects the default.
    """
    if sort_keys is None:
        sort_keys = np.arange(len(clicks), dtype=np.uint64)
    sources = [hash_keys(np.asarray(groups, np.uint64)) for groups in groupings]
    weights = np.ones(len(clicks), np.float32)
    fitter = AggregateFeatureFitter(Communicator(), clicks, weights, sort_keys)
    return fitter.fit(DerivationStep(step_kind, field_index=0, sources=()), sources, alpha)


def test_count_and_distinct_count_exclude_the_row_itself():
    row_count = 200
    # There are 40 users and 5 ads, so `5 * users + ads` identifies a pair.
    users, ads = np.random.default_rng(0).integers([[40], [5]], size=(2, row_count))
    clicks = users > 0  # Counts do not depend on the labels.
    other_row_masks = [
        (users == users[row_index]) & (np.arange(row_count) != row_index)
        for row_index in range(row_count)
    ]

    # A count of n is encoded as the key `PRESENT_KEY + n`.
    counts = fit_feature(COUNT, [users], clicks).keys - PRESENT_KEY
    distinct_counts = fit_feature(COUNT, [users, 5 * users + ads], clicks).keys - PRESENT_KEY

    assert_array_equal(counts, np.sum(other_row_masks, axis=1))
    assert_array_equal(distinct_counts, [len(set(ads[mask])) for mask in other_row_masks])


def test_likelihood_matches_its_definition_and_uses_only_earlier_rows():
    rng = np.random.default_rng(0)
    rows_per_period = 40
    row_count = rows_per_period * PERIOD_COUNT
    alpha = 6  # The group size at which a group's own click rate has a smoothing weight of 1/2.
    sites, pages = rng.integers(4, size=(2, row_count))
    times = rng.permutation(row_count).astype(np.uint64)
    clicks = rng.random(row_count) < 0.2 + 0.1 * sites
    coarse_to_fine = [sites, 4 * sites + pages]  # Group by site, and then by (site, page).
    fine_to_coarse = coarse_to_fine[::-1]

    expected = []
    for row_index in range(row_count):
        is_earlier = times // rows_per_period < times[row_index] // rows_per_period
        # The overall click rate has a prior of half a click in one impression.
        rate = base_rate = (clicks[is_earlier].sum() + 0.5) / (is_earlier.sum() + 1)
        for groups in coarse_to_fine:
            group_clicks = clicks[is_earlier & (groups == groups[row_index])]
            if len(group_clicks):
                smoothing_weight = reference_model.sigmoid(len(group_clicks) - alpha)
                rate = (1 - smoothing_weight) * rate + smoothing_weight * group_clicks.mean()
        log_odds_ratio = np.log(rate / (1 - rate) * (1 - base_rate) / base_rate)
        expected.append(np.clip(log_odds_ratio, -MAX_LOG_ODDS_RATIO, MAX_LOG_ODDS_RATIO))
    actual = fit_feature(LIKELIHOOD, fine_to_coarse, clicks, times, alpha).values
    assert_allclose(actual, expected, atol=1e-5)

    # Flipping the labels from time 300 on must not change the values up to and including time 300.
    original_values = fit_feature(LIKELIHOOD, fine_to_coarse, clicks, times).values
    flipped_values = fit_feature(LIKELIHOOD, fine_to_coarse, clicks ^ (times >= 300), times).values
    assert_array_equal(original_values[times <= 300], flipped_values[times <= 300])
    assert (original_values != flipped_values).any()
