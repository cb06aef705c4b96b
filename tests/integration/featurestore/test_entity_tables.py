"""Test training with entity tables, and updating them while the service runs."""

import numpy as np
import polars as pl
import pytest

import bayesctr
from bayesctr.workflows.replay import predict_at_revision, wait_until_learned
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec.schema import Field, Spec, Table
from bayesctr_featurestore.spec_inference.entity_tables import read_table_update
from tests.support.online.feedback_harness import create_impression, read_archive
from tests.support.polling import wait_until

AD_TABLE = pl.DataFrame({"ad": range(400)}).with_columns(
    name=pl.format("Ad number {}", "ad"), format=pl.format("format-{}", pl.col("ad") % 2)
)
CLICK_RATE_BY_FORMAT = (0.05, 0.4)
"""The true CTRs of "format-0" (the even ad IDs) and of "format-1" (the odd ad IDs)."""


def simulate_click_log(ad_ids, row_count):
    """Return `row_count` impressions of `ad_ids`, whose CTR depends only on the ad's format."""
    rng = np.random.default_rng(row_count)
    sampled_ad_ids = rng.choice(ad_ids, row_count)
    is_clicked = rng.random(row_count) < np.take(CLICK_RATE_BY_FORMAT, sampled_ad_ids % 2)
    return pl.DataFrame(
        {"click": is_clicked, "ad": sampled_ad_ids, "site": rng.integers(3, size=row_count)}
    )


def test_entity_table_improves_predictions_for_new_ads(tmp_path):
    training_rows = simulate_click_log(range(300), 10_000)
    new_ad_rows = simulate_click_log(range(300, 400), 5000)
    model = bayesctr.train(training_rows, tables={"ad": AD_TABLE}, sweeps=100, progress=False)
    model.save(tmp_path / "model")
    model = bayesctr.load(tmp_path / "model")
    model_without_table = bayesctr.train(training_rows, sweeps=100, progress=False)

    logloss_without_table = model_without_table.evaluate(new_ad_rows)["logloss"]
    assert model.evaluate(new_ad_rows)["logloss"] < logloss_without_table - 0.07
    # "301.0" matches the table's key 301, which has "format-1".
    ad_in_table, ad_not_in_table = model.predict(
        [{"ad": "301.0", "site": 1}, {"ad": 999, "site": 1}]
    ).to_dicts()
    assert ad_in_table["ctr"] == pytest.approx(CLICK_RATE_BY_FORMAT[1], abs=0.04)
    assert ad_not_in_table["std"] > 2 * ad_in_table["std"]


def test_table_update_reaches_replicas_and_learner(cli):
    simulate_click_log(range(300), 10_000).write_csv(cli.directory / "log.csv")
    AD_TABLE.write_csv(cli.directory / "ads.csv")
    (cli.directory / "spec.toml").write_text(cli.run("spec", "log.csv", "--table", "ads.csv"))
    error_output = cli.run_expecting_failure("train", "log.csv", "--spec", "spec.toml")
    assert "Pass the table with --table" in error_output
    cli.run("train", "log.csv", "--spec", "spec.toml", "--table", "ad=ads.csv", "--sweeps", 60)

    def update_table(csv_text, *options):
        (cli.directory / "update.csv").write_text(csv_text)
        assert "into the table of ad" in cli.run("table", "update.csv", *options)

    with (
        cli.run_server("up", "--model", "model.safetensors") as http_client,
        bayesctr.Client(str(http_client.base_url)) as client,
    ):

        def find_high_ctr_ads():
            # In `AD_TABLE`, 398 has the low-CTR format, 399 the high-CTR one, and 1000 is absent.
            ad_ids = [1000, 398, 399]
            rows = [{"ad": ad_id, "site": 1} for ad_id in ad_ids]
            predictions = predict_at_revision(client, wait_until_learned(client), rows)
            return [
                ad_id
                for ad_id, prediction in zip(ad_ids, predictions, strict=True)
                if prediction["ctr"] > 0.3
            ]

        assert find_high_ctr_ads() == [399]
        # This file has semicolons, a decimal comma, an extra column and capitalized column names.
        update_table("FORMAT;Ad;note\nformat-1;1000,0;x\nformat-1;398;y\n")
        wait_until(lambda: find_high_ctr_ads() == [1000, 398, 399])
        # `--replace` discards the first update, so ad 398 has its original format again.
        update_table("ad,format\n1000,format-1\n", "--replace")
        wait_until(lambda: find_high_ctr_ads() == [1000, 399])

        # The learner must take the format from the table, not from the event.
        client.feedback([create_impression("a", clicked=True, ad=1000, site=1, format="format-0")])
        wait_until_learned(client)
        # With one clicked impression, the calibration equals the impression's predicted CTR.
        calibration = client.status()["feedback"]["calibration"]
        assert calibration == pytest.approx(CLICK_RATE_BY_FORMAT[1], abs=0.05)
    assert "format" not in read_archive(cli.directory / ".bayesctr/archive").columns


@pytest.mark.parametrize(
    ("csv_text", "expected_message"),
    [
        ("ad,format\n1,a\n2,b\n1.0,b\n", "line 4: ad duplicates the key of an earlier row"),
        ("ad,format\n1,a\n,b\n", "line 3: ad is empty"),
        ("creative,format\n1,a\n2,b\n", "needs exactly one key column among"),
        ("ad,format\nad-1,a\nad-2,b\n", "shares no ad value with the data frame"),
        ("ad,format\n1,a\n2,a\n", "no column to learn from"),
    ],
)
def test_train_rejects_invalid_table(csv_text, expected_message, tmp_path):
    table_path = tmp_path / "ads"
    table_path.write_text(csv_text)
    with pytest.raises(ValueError, match=expected_message):
        bayesctr.train(simulate_click_log(range(9), 100), tables={"ad": table_path}, progress=False)


def test_table_update_rejects_rows_without_any_attribute(tmp_path):
    """Accepting the misspelled column "fromat" would erase the `format` of the existing ad 1."""
    table_path = tmp_path / "ads"
    table_path.write_text('{"ad": 1, "fromat": "a"}\n')
    spec = Spec("click", (Field("format", "category"),), tables=(Table("ad", ("format",)),))
    with pytest.raises(ValueError, match='has none of "format"'):
        read_table_update(spec, None, Dataset(table_path))
