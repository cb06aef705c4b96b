"""Test spec inference from data, and the loading and validation of spec files."""

import numpy as np
import polars as pl
import pytest

from bayesctr_common.errors import InputError
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.datasets import sampling
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec.schema import read_spec
from bayesctr_featurestore.spec_inference.resolver import resolve_spec
from bayesctr_trainer.simulation import sample_zipf


def infer_spec(frame, options=None):
    """Return the `ResolvedSpec` that is inferred from `frame` with no `label` or `ignore`."""
    return resolve_spec(Dataset(frame, options), spec=None, label=None, ignore=[])


def test_inference_distinguishes_ids_from_numbers():
    rng = np.random.default_rng(0)
    row_count = 20_000
    shops = rng.integers(100, size=row_count)
    frame = pl.DataFrame(
        {
            "Unnamed: 0": np.arange(row_count),
            "request": rng.integers(2**62, size=row_count),
            "constant": ["x"] * row_count,
            "Is Click": rng.random(row_count) < rng.uniform(0.02, 0.4, 100)[shops],
            "converted": rng.random(row_count) < 0.01,
            "price": rng.lognormal(size=row_count),
            "age": rng.integers(18, 80, row_count),
            "visits": pl.Series(rng.geometric(0.03, row_count)).scatter([1, 2], None),
            # Adjacent values have unrelated frequencies.
            "campaign": rng.permutation(5000)[sample_zipf(rng, 5000, row_count)],
            "shop": shops,  # Uniform frequencies, but adjacent values have unrelated click rates.
            "user_id": rng.integers(3000, size=row_count),
            "postcode": [f"{code:05}" for code in rng.integers(3000, size=row_count)],
            "weekday": rng.integers(7, size=row_count),
            "tags": [["a", "b"], []] * (row_count // 2),
        }
    )

    spec, excluded_columns, _ = infer_spec(frame)

    assert spec.label == "Is Click"
    assert list(excluded_columns) == ["Unnamed: 0", "request", "constant", "converted"]
    number_fields = [field.name for field in spec.fields if field.kind == "number"]
    assert number_fields == ["price", "age", "visits"]
    assert len(spec.fields) == 9  # The 14 columns, minus the label and the 4 excluded columns.


def test_inference_excludes_columns_that_leak_label():
    rng = np.random.default_rng(0)
    row_count = 5000
    ads = rng.integers(3, size=row_count)
    clicks = rng.random(row_count) < np.array([0.01, 0.05, 0.6])[ads]
    frame = pl.DataFrame(
        {"click": clicks, "ad": ads, "noise": rng.random(row_count), "index": np.arange(row_count)}
    )
    click, noise, row_index = pl.col("click"), pl.col("noise"), pl.col("index")
    frame = frame.select(
        "click",
        "ad",
        # Each of these seven columns leaks the label in a different way.
        recorded=pl.when(click).then(1_700_000_000 + row_index),
        value=pl.when(click & (noise < 0.1)).then(noise).otherwise(0),
        state=pl.format("{}-{}", click, row_index % 3),
        seconds=noise + click,
        optional_seconds=pl.when(row_index % 50 > 0).then(noise + click),
        zero_or_empty=pl.when(click).then(noise).when(row_index % 2 > 0).then(0),
        pages=pl.when(click).then(pl.concat_list(row_index, "ad")),
        # These two do not depend on the label, and are excluded only by their names.
        PayingPrice=row_index % 7,
        **{"bid.win_price_usd": row_index % 7},
    )

    spec, excluded_columns, _ = infer_spec(frame)

    assert spec.field_names == ["ad"]
    is_leak = ["leaks the label" in reason for reason in excluded_columns.values()]
    assert is_leak == [True] * 7 + [False] * 2


def test_inference_excludes_outcome_metrics_of_aggregated_rows():
    frame = pl.DataFrame({"ad": np.arange(500) % 9, "clicks": np.arange(500) % 7, "views": 50})
    frame = frame.with_columns(CTR=pl.col("clicks") / 50, cost_usd=pl.col("clicks") * 0.3)
    assert infer_spec(frame, ReadOptions(impressions_column="views")).spec.field_names == ["ad"]


def test_inference_detects_times_and_lists():
    rng = np.random.default_rng(0)
    row_count = 2000
    seconds = pl.Series(rng.integers(1_700_000_000, 1_701_000_000, row_count))
    frame = pl.DataFrame({"click": rng.random(row_count) < 0.2, "ts": seconds}).with_columns(
        seen=pl.from_epoch("ts").cast(pl.String),
        # The Avazu dataset's format. All values are within one day, so there is no weekday field.
        hour=pl.from_epoch(pl.col("ts") % 80_000 + 1_699_920_000).dt.strftime("%y%m%d%H"),
        createdAt="ts",
        # The next three columns must be excluded: a price with a unit, and two non-ISO dates.
        floor=pl.format("${}.50", pl.col("ts") % 99),
        month_name=pl.from_epoch("ts").dt.strftime("%d %b %Y"),
        day_first=pl.from_epoch("ts").dt.strftime("%d/%m/%Y"),
        # The name contains "date" and the values are valid times, but the column is an id.
        candidate_id=pl.col("ts") // 10_000 * 10_000,
        tags=pl.Series(["|".join(rng.choice(list("abcdefg"), 3)) for _ in range(row_count)]),
    )

    spec, excluded_columns, _ = infer_spec(frame)

    assert spec.field_names == [
        "ts_hour",
        "ts_weekday",
        "seen_hour",
        "seen_weekday",
        "hour_hour",
        "createdAt_hour",
        "createdAt_weekday",
        "candidate_id",
        "tags",
    ]
    assert spec.fields[-1].separator == "|"
    assert '/11/2023": save them as ISO 8601' in excluded_columns["day_first"]
    assert "with a unit" in excluded_columns["floor"]


def test_inference_sample_includes_last_rows_of_sorted_dataset(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 2000)
    # `day` is constant in the first 140,000 rows, so a sample of the first rows would exclude it.
    frame = pl.DataFrame({"click": np.arange(150_000) % 2, "day": np.arange(150_000) // 140_000})
    assert infer_spec(frame).spec.field_names == ["day"]


def test_label_and_ignore_apply_to_inferred_spec(click_log):
    dataset = Dataset(click_log.rename({"click": "won"}))
    spec = resolve_spec(dataset, spec=None, label="WON", ignore=["Site"]).spec
    assert spec.label == "won"
    assert "site" not in spec.field_names


def test_label_and_ignore_apply_to_builtin_spec(click_log):
    spec = resolve_spec(Dataset(click_log), spec="criteo", label="click", ignore=["I1"]).spec
    assert spec.columns[:2] == ("click", "I1")
    assert spec.field_names[0] == "I2"


def test_ignore_rejects_unknown_column(click_log):
    with pytest.raises(InputError, match='no column "sight"'):
        resolve_spec(Dataset(click_log), spec=None, label=None, ignore=["sight"])


@pytest.mark.parametrize("name", ["avazu", "criteo", "ipinyou", "openrtb"])
def test_builtin_spec_round_trips_through_toml(name, tmp_path):
    (tmp_path / "spec.toml").write_text(read_spec(name).to_toml())
    assert read_spec(tmp_path / "spec.toml") == read_spec(name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('[{name = "a", kind = "numbr"}]', r"numbr.*fields\[0\].kind"),
        ('[{name = "a", kind = "number", bins = 3}]', "unknown field `bins`"),
        ('[{name = "click", kind = "number"}]', "used twice"),
        ('[{name = "a", kind = "cross", of = ["b"]}]', "needs at least 2 in `of`"),
        ('[{name = "a", kind = "distinct", of = ["b"]}]', "needs `values`"),
        ('[{name = "a", kind = "count", of = ["click"]}]', "derived from the label"),
        ('[{name = "a", kind = "category"}, {name = "h", kind = "hour", of = ["a"]}]', "read as a"),
        ('[{name = "a", kind = "real"}, {name = "n", kind = "count", of = ["a"]}]', "a real field"),
        (
            '[{name = "n", kind = "count", of = ["h"]}, {name = "h", kind = "day"}]',
            'declare "h" before',
        ),
        (r'[{name = "a\u0000", kind = "category"}]', "NUL character"),
        ("[", "spec.toml"),
    ],
)
def test_resolve_spec_rejects_invalid_file_and_names_cause(fields, message, tmp_path):
    (tmp_path / "spec.toml").write_text(f'label = "click"\nfields = {fields}')
    with pytest.raises(InputError, match=message):
        resolve_spec(Dataset([]), spec=tmp_path / "spec.toml", label=None, ignore=[])
