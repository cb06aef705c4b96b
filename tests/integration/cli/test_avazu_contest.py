"""Test `bayesctr contest` and its features, on simulated click logs with Avazu's columns.

The command runs the ensemble of Efimov (2015), whose base learners are named "fm" and "ftrlb1" to
"ftrlb3". `feature_codes` holds an integer code for each row's value of each derived feature.
"""

from collections import Counter

import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import rankdata

from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.metrics import compute_metrics
from bayesctr_trainer.avazu_contest.ensemble import combine_predictions, predict_base_learners
from bayesctr_trainer.avazu_contest.features import AVAZU_SPEC, read_contest_data
from tests.support.data.wide_dataset import create_wide_log


def create_avazu_log(row_count, day_index):
    """Simulate `row_count` impressions with Avazu's columns, `day_index` days after 2014-10-21.

    The row ids have a leading zero, which is lost if they are read as numbers.
    """
    click_log = create_wide_log(row_count, seed=day_index).with_columns(pl.col("click").cast(int))
    click_log.columns = AVAZU_SPEC.columns[1:]  # All of Avazu's columns except "id".
    first_hour = 14102100 + 100 * day_index  # In the format YYMMDDHH.
    ids = pl.Series("id", [f"0{2**64 - row_index}" for row_index in range(row_count)])
    return click_log.with_columns(hour=first_hour + pl.col("hour") % 24).insert_column(0, ids)


TRAIN_LOG = create_avazu_log(20_000, day_index=0)
TEST_LOG = create_avazu_log(4000, day_index=1)


def ignore_progress(*_):
    pass


def read_click_logs(train_log, test_log):
    return read_contest_data(
        Dataset(train_log), Dataset(test_log), seed=0, progress=ignore_progress
    )


def test_contest_writes_weighted_geometric_mean_of_base_learners_for_each_id(cli):
    TRAIN_LOG.write_csv(cli.directory / "train.csv")
    TEST_LOG.drop("click").write_csv(cli.directory / "test.csv")
    cli.run("contest", "train.csv", "test.csv", "--out", "out.csv")
    submission = pl.read_csv(cli.directory / "out.csv", schema_overrides={"id": pl.String})
    assert submission.columns == ["id", "click"]
    assert submission["id"].to_list() == TEST_LOG["id"].to_list()

    # Unlike test.csv, `TEST_LOG` has labels, which must not affect the predictions.
    contest_data = read_click_logs(TRAIN_LOG, TEST_LOG)
    predictions = predict_base_learners(contest_data, seed=0, progress=ignore_progress)
    # The exponents are the ensemble weights of Efimov (2015).
    expected = (
        predictions["fm"] ** 0.6
        * predictions["ftrlb1"] ** 0.1
        * predictions["ftrlb2"] ** 0.2
        * predictions["ftrlb3"] ** 0.1
    )
    assert_allclose(submission["click"], expected, rtol=1e-6)
    for probabilities in (*predictions.values(), combine_predictions(predictions)):
        metrics = compute_metrics(TEST_LOG["click"].to_numpy() == 1, probabilities)
        assert metrics.logloss < metrics.baseline_logloss
        assert metrics.calibration == pytest.approx(1, abs=0.15)


def test_count_features_include_training_and_test_rows():
    feature_codes = read_click_logs(TRAIN_LOG, TEST_LOG).feature_codes
    all_rows = pl.concat([TRAIN_LOG, TEST_LOG])

    # "count1" is the number of the user's other rows, which has the same dense rank as the user's
    # row count. The most frequent `device_id` is a placeholder for unknown devices, whose user is
    # identified by IP address and device model instead.
    placeholder_id = all_rows["device_id"].mode()[0]
    devices = all_rows.select("device_id", "device_ip", "device_model").rows()
    users = [
        (device_ip, device_model) if device_id == placeholder_id else device_id
        for device_id, device_ip, device_model in devices
    ]
    row_count_by_user = Counter(users)
    expected_dense_ranks = rankdata([row_count_by_user[user] for user in users], "dense")
    # A count's code is its dense rank among all counts, but codes start at 0 and ranks at 1.
    assert_allclose(feature_codes["count1"] + 1, expected_dense_ranks)

    # "models_per_ip" is the number of distinct device models in the other rows with the same IP
    # address. So a row's own model is not counted if no other row has that address and model.
    distinct_model_counts = all_rows.select(
        pl.col("device_model").n_unique().over("device_ip")
    ).to_series()
    is_unique_ip_and_model = all_rows.select(
        pl.len().over("device_ip", "device_model") == 1
    ).to_series()
    expected_dense_ranks = rankdata(
        distinct_model_counts - is_unique_ip_and_model.cast(int), "dense"
    )
    assert_allclose(feature_codes["models_per_ip"] + 1, expected_dense_ranks)


def test_likelihood_features_exclude_label_of_same_row():
    # A likelihood feature, such as "ad_rate", is the click rate of earlier rows. So the labels of
    # the last training hour must affect only the test rows.
    is_last_hour = pl.col("hour") == TRAIN_LOG["hour"].max()
    flipped_log = TRAIN_LOG.with_columns(
        click=pl.when(is_last_hour).then(1 - pl.col("click")).otherwise("click")
    )
    original_codes = read_click_logs(TRAIN_LOG, TEST_LOG).feature_codes["ad_rate"]
    flipped_codes = read_click_logs(flipped_log, TEST_LOG).feature_codes["ad_rate"]

    # The training rows precede the test rows. Compare their dense ranks, because the codes are
    # numbered over the training and test rows, and so can shift when the test rows change.
    train_row_count = len(TRAIN_LOG)
    assert_allclose(
        rankdata(original_codes[:train_row_count], "dense"),
        rankdata(flipped_codes[:train_row_count], "dense"),
    )
    assert (original_codes[train_row_count:] != flipped_codes[train_row_count:]).any()


@pytest.mark.parametrize(
    ("train_log", "test_log", "message"),
    [
        (TRAIN_LOG, TEST_LOG.drop("id"), 'no column "id"'),
        (TRAIN_LOG.drop("site_id"), TEST_LOG, 'no column "site_id"'),
        (TRAIN_LOG, TEST_LOG.with_columns(hour=pl.lit("noon")), "hour needs a valid timestamp"),
        (TRAIN_LOG, TEST_LOG[:0], "no rows"),
        (TRAIN_LOG.with_columns(click=0), TEST_LOG, "one class only"),
    ],
)
def test_read_contest_data_rejects_invalid_click_logs(train_log, test_log, message):
    with pytest.raises(ValueError, match=message):
        read_click_logs(train_log, test_log)
