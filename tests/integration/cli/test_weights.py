"""Test weighted and aggregated rows, downsampled non-clicks, and the skipping of bad rows."""

import json

import numpy as np
import polars as pl
import pytest

import bayesctr
from bayesctr_trainer.simulation import AdSimulator

FIELD_NAMES = ["device", "position", "country"]


def simulate_rows(click_rate, row_count):
    rows = AdSimulator(click_rate).simulate_impressions(np.random.default_rng(0), row_count)
    return rows.select("click", *FIELD_NAMES)


@pytest.mark.parametrize(("click_rate", "row_count"), [(0.1, 30_000), (0.005, 400_000)])
def test_repeated_weighted_and_aggregated_rows_give_same_posterior(click_rate, row_count):
    def train_model(frame, **options):
        return bayesctr.train(frame, rank=0, sweeps=1500, draws=200, progress=False, **options)

    rows = simulate_rows(click_rate, row_count)
    reference_model = train_model(rows)
    expected = reference_model.predict(rows)
    expected_metrics = reference_model.evaluate(rows)
    # The same impressions as weighted rows (one for each label and combination of field values),
    # and as aggregated rows (one for each combination, with a click count).
    for frame, options in [
        (rows.group_by("click", *FIELD_NAMES).len("repeats"), {"weight": "repeats"}),
        (
            rows.group_by(FIELD_NAMES).agg(pl.sum("click"), impressions=pl.len()),
            {"impressions": "impressions"},
        ),
    ]:
        model = train_model(frame, **options)
        actual = model.predict(rows)
        assert model.training["rows"] == row_count
        assert model.training["clicks"] == rows["click"].sum()
        standardized_errors = (actual["ctr"] - expected["ctr"]).abs() / expected["std"]
        assert standardized_errors.mean() < 0.35
        assert actual["std"].mean() == pytest.approx(expected["std"].mean(), rel=0.15)
        assert reference_model.evaluate(frame, **options) == pytest.approx(expected_metrics)


def test_negative_rate_corrects_predictions_to_full_traffic(cli):
    rows = simulate_rows(click_rate=0.01, row_count=300_000)
    # Retain every click, and a tenth of the non-clicks.
    row_mask = pl.col("click").cast(bool) | (np.random.default_rng(1).random(len(rows)) < 0.1)
    rows.filter(row_mask).write_csv(cli.directory / "downsampled.csv")
    output = cli.run("train", "downsampled.csv", "--negative-rate", 0.1, "--sweeps", 60)
    # The text continues with a percentage such as "1.003%". Parse its first four characters.
    click_rate_percent = float(output.split("a click rate of ")[1][:4])
    assert click_rate_percent == pytest.approx(1, rel=0.05)
    model = bayesctr.load(cli.directory / "model.safetensors")
    assert model.predict(rows)["ctr"].mean() == pytest.approx(rows["click"].mean(), rel=0.03)
    arguments = "evaluate", "model.safetensors", "downsampled.csv", "--negative-rate", 0.1, "--json"
    assert json.loads(cli.run(*arguments)) == pytest.approx(model.evaluate(rows), rel=0.03)


@pytest.mark.parametrize(
    ("line", "options", "expected_message"),
    [
        ("0,a,-1", {"weight": "n", "skip_bad_rows": True}, 'line 4: n is "-1", expected a count'),
        ("0,a,", {"weight": "n"}, "line 4: n is empty"),
        ("3,a,2", {"impressions": "n"}, 'line 4: click is "3", expected a number of clicks'),
        ("3,a,5", {}, 'line 4: click is "3".*--impressions'),
        ("0,a,1", {"negative_rate": 0}, "negative_rate is 0"),
    ],
)
def test_train_error_names_invalid_count(line, options, expected_message, tmp_path):
    # The column "n" has the row weight or the impression count. `line` is line 4 of the file.
    (tmp_path / "log").write_text(f"click,ad,n\n1,a,2\n0,b,2\n{line}\n")
    with pytest.raises(ValueError, match=expected_message):
        bayesctr.train(tmp_path / "log", progress=False, **options)


@pytest.mark.parametrize(
    ("file_format", "bad_lines"),
    [("csv", ["1,too,short", "7,a,b,c", "1,2,3,4,5"]), ("ndjson", ["{", '{"click": 7}', "[]"])],
)
def test_train_skips_and_counts_bad_rows_with_skip_bad_rows(file_format, bad_lines, click_log, cli):
    rows = click_log.head(500).select("click", *FIELD_NAMES)
    lines = getattr(rows, f"write_{file_format}")().splitlines()
    (cli.directory / "valid").write_text("\n".join(lines))
    (cli.directory / "malformed").write_text("\n".join([*lines[:99], *bad_lines, *lines[99:]]))
    assert "malformed line 100" in cli.run_expecting_failure("train", "malformed")
    assert "Skipped 3 bad rows" in cli.run("train", "malformed", "--skip-bad-rows", "--sweeps", 5)
    model = bayesctr.load(cli.directory / "model.safetensors")
    expected_model = bayesctr.train(cli.directory / "valid", sweeps=5, progress=False)
    assert model.predict(click_log).equals(expected_model.predict(click_log))


def test_weight_column_may_be_in_nested_json_object(tmp_path):
    rows = [
        {"outcome": {"click": index % 2, "count": 1 + 2 * (index % 2)}, "ad": index % 3}
        for index in range(40)
    ]
    log_path = tmp_path / "log"
    log_path.write_text("\n".join(map(json.dumps, rows)))
    model = bayesctr.train(
        log_path, label="outcome.click", weight="outcome.count", sweeps=2, progress=False
    )
    # There are 20 clicked rows, each with a count of 3.
    assert model.evaluate(log_path, weight="outcome.count")["clicks"] == 60


def test_train_rejects_count_with_thousands_separator(tmp_path):
    # The file has decimal commas, so "1.250" means 1250 and must not be read as 1.25.
    (tmp_path / "log").write_text("clicks;floor;impressions\n1;0,5;980\n0;0,7;1.250\n")
    with pytest.raises(ValueError, match=r'line 3: impressions is "1\.250"'):
        bayesctr.train(tmp_path / "log", impressions="impressions", progress=False)
