"""Test `evaluate` and `Model.evaluate` with comparisons (`--compare`) and slices (`--by`).

A slice, which the JSON result calls a group, is the rows with one value of the `--by` field. The
column `true_ctr` of the `click_log` fixture has the simulator's click probability for each row.
"""

import json
import re

import numpy as np
import polars as pl
import pytest
import typer.testing
from numpy.testing import assert_allclose

import bayesctr
from bayesctr.cli.main import app
from tests.support.data.datasets import AD_TABLE, create_all_field_kinds_log

METRIC_NAMES = ["logloss", "auc", "rmse", "calibration"]
POOLED_SLICE_KEY = "(pooled)"
"""Key in the result of `get_slices` for the slice of all values outside the 12 most frequent."""


def assert_metrics_close(actual, expected):
    assert_allclose(
        [actual[name] for name in METRIC_NAMES],
        [expected[name] for name in METRIC_NAMES],
        rtol=1e-5,
    )


def get_slices(result):
    """Return the slices of an evaluation result by their value of the `by` field."""
    return {
        POOLED_SLICE_KEY if group["pooled"] else group["value"]: group
        for group in result["by"]["groups"]
    }


def get_slice_row_counts(result):
    return {value: group["rows"] for value, group in get_slices(result).items()}


def get_interval_width(result):
    """Return the width of the confidence interval of the first comparison's log-loss difference."""
    difference = result["comparisons"][0]["differences"]["logloss"]
    return difference["high"] - difference["low"]


def train_small_model(data, **options):
    return bayesctr.train(data, sweeps=4, progress=False, **options)


def test_evaluate_compares_model_files_and_columns(model, model_path, click_log, cli, monkeypatch):
    other_model = train_small_model(click_log, ignore="site")
    other_model.save(cli.directory / "other")
    click_log.write_csv(cli.directory / "log.csv")
    options = "--compare", "true_ctr", "--by", "device"
    arguments = "evaluate", model_path, "other", "log.csv", *options

    result = json.loads(cli.run(*arguments, "--json"))

    expected_metrics = model.evaluate(click_log)
    assert {key: result[key] for key in expected_metrics} == pytest.approx(expected_metrics)
    model_comparison, column_comparison = result["comparisons"]
    assert_metrics_close(model_comparison, other_model.evaluate(click_log))
    likelihoods = np.where(click_log["click"], click_log["true_ctr"], 1 - click_log["true_ctr"])
    assert column_comparison["logloss"] == pytest.approx(-np.log(likelihoods).mean(), rel=1e-5)
    difference, low, high = model_comparison["differences"]["logloss"].values()
    assert 0 < low < difference < high  # `other_model` lacks `site`, so its log-loss is higher.
    assert difference == pytest.approx(model_comparison["logloss"] - result["logloss"])
    tv_metrics = other_model.evaluate(click_log.filter(device="tv"))
    assert get_slices(result)["tv"]["comparisons"][0]["auc"] == pytest.approx(tv_metrics["auc"])

    # Run the same command without --json, in this process.
    monkeypatch.chdir(cli.directory)
    text_output = typer.testing.CliRunner().invoke(app, [*map(str, arguments)]).stdout
    assert re.search(r"other +Log-loss +\+[\d.]+ +\+[\d.]+ to \+[\d.]+ +worse", text_output)
    tv_row_pattern = rf"tv +{tv_metrics['rows']} +{tv_metrics['clicks']} .* {tv_metrics['auc']:.4f}"
    assert re.search(tv_row_pattern, text_output)


def test_weighted_rows_give_same_metrics_as_expanded_rows(model, click_log, monkeypatch):
    def evaluate_rows(rows, **options):
        return model.evaluate(rows, compare="true_ctr", by="device", **options)

    monkeypatch.setattr("bayesctr_trainer.evaluation.bootstrap.RESAMPLE_COUNT", 500)
    weighted_rows = click_log.head(1500).with_columns(
        repeats=1 + pl.int_range(pl.len()) % 7, impressions=2
    )
    expanded_rows = weighted_rows[np.arange(1500).repeat(weighted_rows["repeats"])]

    weighted_result = evaluate_rows(weighted_rows, weight="repeats")
    results_and_equivalent_rows = [
        (weighted_result, expanded_rows),
        # At a negative rate of 0.5, each non-click represents two non-clicks.
        (
            evaluate_rows(expanded_rows, negative_rate=0.5),
            pl.concat([expanded_rows, expanded_rows.filter(click=0)]),
        ),
        # Each row has 2 impressions and at most 1 click, so its second impression is a non-click.
        (
            evaluate_rows(weighted_rows, impressions="impressions", weight="repeats"),
            pl.concat([expanded_rows, expanded_rows.with_columns(pl.col("click") * 0)]),
        ),
    ]

    for result, equivalent_rows in results_and_equivalent_rows:
        expected_result = evaluate_rows(equivalent_rows)
        assert get_slice_row_counts(result) == get_slice_row_counts(expected_result)
        for actual, expected in [
            (result, expected_result),
            (get_slices(result)["tv"], get_slices(expected_result)["tv"]),
        ]:
            assert_metrics_close(actual, expected)
            assert_metrics_close(actual["comparisons"][0], expected["comparisons"][0])
    expected_width = get_interval_width(evaluate_rows(expanded_rows))
    assert get_interval_width(weighted_result) == pytest.approx(expected_width, rel=0.15)


def test_bootstrap_resamples_aggregated_row_as_one_unit(model, click_log):
    # All rows are identical, so resamples differ only if a row's clicks and non-clicks are split.
    rows = click_log[[0] * 50].with_columns(click=3, impressions=10)
    result = model.evaluate(rows, impressions="impressions", compare="true_ctr")
    assert get_interval_width(result) < 1e-9


def test_models_with_different_columns_are_compared_on_json_lines(model, click_log, tmp_path):
    log_path = tmp_path / "log.jsonl"
    nested_rows = click_log.with_columns(extra=pl.struct(site="site", rate="true_ctr"))
    nested_rows.write_ndjson(log_path)
    other_model = train_small_model(nested_rows.select("click", "extra"), ignore="extra.rate")

    result = model.evaluate(log_path, compare=[other_model, "extra.rate"], by="extra.site")

    expected_logloss = other_model.evaluate(log_path)["logloss"]
    assert result["comparisons"][0]["logloss"] == pytest.approx(expected_logloss)
    expected_row_counts = get_slice_row_counts(model.evaluate(click_log, by="site"))
    assert get_slice_row_counts(result) == expected_row_counts


def test_models_with_different_column_names_are_compared_on_headerless_file(click_log, tmp_path):
    log_path = tmp_path / "log"
    click_log.select("click", "ad", "device").write_csv(log_path, include_header=False)
    spec_path = tmp_path / "spec.toml"
    spec_path.write_text(
        'label = "y"\ncolumns = ["y", "a", "d"]\nfields = [{name = "a", kind = "category"}]'
    )
    inferred_spec_model = train_small_model(log_path)
    explicit_spec_model = train_small_model(log_path, spec=spec_path)
    result = explicit_spec_model.evaluate(log_path, compare={"inferred": inferred_spec_model})
    (comparison,) = result["comparisons"]
    assert comparison["auc"] == pytest.approx(inferred_spec_model.evaluate(log_path)["auc"])


@pytest.mark.parametrize("value", ["1.5", "-0.1", "", "high", "nan", "3%"])
def test_compare_error_names_invalid_probability(value, model, click_log, tmp_path):
    log_path = tmp_path / "log.csv"
    probabilities = pl.Series(["0.1", "0.2", value, "0.3"])
    click_log.head(4).with_columns(served_ctr=probabilities).write_csv(log_path)
    expected_message = rf"log.csv line 4: served_ctr is .?{value or 'empty'}.*0 to 1"
    with pytest.raises(ValueError, match=expected_message):
        model.evaluate(log_path, compare="served_ctr")


def test_compare_error_names_unsupported_column_type(model, click_log):
    with pytest.raises(ValueError, match="served_ctr has type large_binary"):
        model.evaluate(click_log.with_columns(served_ctr=b"\xff"), compare="served_ctr")


def test_probabilities_of_zero_and_one_are_clipped_and_counted(model, click_log):
    rows = click_log.head(2).with_columns(click=pl.Series([1, 1]), served_ctr=pl.Series([0, 1]))
    (comparison,) = model.evaluate(rows, compare="served_ctr")["comparisons"]
    # The probability 0 is clipped to 1e-15. The loss of the row with probability 1 is negligible.
    assert comparison["logloss"] == pytest.approx(-np.log(1e-15) / 2)
    # "rough" means that there are too few rows for a reliable interval.
    assert (comparison["clipped_rows"], comparison["rough"]) == (2, True)
    assert comparison["differences"]["auc"] == {"difference": None, "low": None, "high": None}


@pytest.mark.parametrize("file_format", ["csv", "ndjson"])
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"compare": "nothing"}, "neither a model file nor a column"),
        ({"compare": "nothing.safetensors"}, "no model at"),
        ({"compare": ["true_ctr", "true_ctr"]}, "listed 2 times"),
        ({"compare": [0.1]}, "compare has an item of type float"),
        ({"by": "nothing"}, "neither a field of a model nor a column"),
    ],
)
def test_evaluate_error_names_invalid_argument(
    options, expected_message, file_format, model, click_log, tmp_path
):
    getattr(click_log.head(5), f"write_{file_format}")(tmp_path / "log")
    with pytest.raises(ValueError, match=expected_message):
        model.evaluate(tmp_path / "log", **options)


def test_slices_merge_equivalent_representations_of_value(model, click_log, tmp_path):
    rows = click_log.head(6).with_columns(variant=pl.Series(["1.0", "1", " 1", "01", "", "null"]))
    rows[:1].write_csv(tmp_path / "a.csv")
    rows[1:].write_csv(tmp_path / "b.csv")
    row_counts = get_slice_row_counts(model.evaluate(tmp_path, by="variant"))
    # "1.0", "1" and " 1" are one number. "" and "null" are missing. "01" is an id, not a number.
    assert row_counts == {"1": 3, None: 2, "01": 1}


def test_slices_pool_all_values_except_top_twelve_by_row_count(model, click_log):
    row_counts = get_slice_row_counts(model.evaluate(click_log, by="site"))
    pooled_row_count = row_counts.pop(POOLED_SLICE_KEY)
    site_counts = dict(click_log["site"].value_counts().rows())
    assert pooled_row_count == len(click_log) - sum(row_counts.values())
    assert list(row_counts.values()) == sorted(site_counts.values(), reverse=True)[:12]
    assert row_counts.items() <= site_counts.items()


def test_evaluate_slices_by_time_multivalued_and_entity_table_fields(all_field_kinds_model):
    model = bayesctr.Model(all_field_kinds_model)
    rows = create_all_field_kinds_log(1000)

    weekday_counts = rows.select(pl.from_epoch("time").dt.strftime("%A"))["time"].value_counts()
    assert get_slice_row_counts(model.evaluate(rows, by="weekday")) == dict(weekday_counts.rows())

    tag_counts = rows["tags"].str.split("+").list.unique().explode().value_counts()
    assert get_slice_row_counts(model.evaluate(rows, by="tags")) == dict(tag_counts.rows())

    # A model does not store the text of an entity table's attributes, such as the brand. So the
    # slice of each brand is named after one ad that has that brand.
    brand_counts = dict(rows.join(AD_TABLE, on="ad", how="left")["brand"].value_counts().rows())
    brand_by_slice_name = {f"as for ad {ad}": brand for ad, brand, _ in AD_TABLE.rows()}
    row_counts = get_slice_row_counts(model.evaluate(rows, by="brand"))
    row_count_by_brand = {
        brand_by_slice_name.get(name): row_count for name, row_count in row_counts.items()
    }
    assert row_count_by_brand == brand_counts
