"""Test that each supported file format gives the same rows, and that invalid files are rejected."""

import gzip

import polars as pl
import pytest
from xopen import xopen

import bayesctr
from bayesctr_common.errors import InputError
from bayesctr_featurestore.formats import text_chunks


@pytest.fixture(scope="module")
def rows(click_log):
    """Return the first 40 rows of the simulated click log."""
    return click_log.head(40)


def train_on_content(content, directory):
    """Write `content`, as text or bytes, to the file "log" in `directory`, and train on it."""
    (directory / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return bayesctr.train(directory / "log", sweeps=3, progress=False)


def transform_lines(transform):
    """Convert a function on a list of lines to a function on the text of a file."""
    return lambda text: "\n".join(transform(text.splitlines())) + "\n"


# Each function rewrites the text of a plain CSV file without changing the rows' field values.
CSV_VARIANTS = {
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final newline": str.rstrip,
    "spaces": lambda text: text.replace(",", ", "),
    "empty rows": transform_lines(
        lambda lines: ["", lines[0], "", *lines[1:9], ",,,,,,,,,", "  ", *lines[9:], ""]
    ),
    "title": transform_lines(lambda lines: ["Clicks, by site", "", *lines]),
    "padded title": transform_lines(lambda lines: ["Report,,,,,,,,,", *lines]),
    "uppercase header": transform_lines(lambda lines: [lines[0].upper(), *lines[1:]]),
    "no header": transform_lines(lambda lines: lines[1:]),
    # The first two characters of a data row are its label and a comma.
    "no header or label": transform_lines(lambda lines: [line[2:] for line in lines[1:]]),
    "reversed columns": transform_lines(
        lambda lines: [",".join(line.split(",")[::-1]) for line in lines]
    ),
    "quoted cells": transform_lines(
        lambda lines: ['"' + line.replace(",", '","') + '"' for line in lines]
    ),
    "index column": transform_lines(
        lambda lines: [f",{lines[0]}", *(f"{index},{line}" for index, line in enumerate(lines[1:]))]
    ),
    "multiline cell": transform_lines(
        lambda lines: [lines[0] + ",note", *(line + ',"a\nb"' for line in lines[1:])]
    ),
}


@pytest.mark.parametrize("chunk_characters", [700, 1 << 20], ids=["several chunks", "one chunk"])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_data_frame(
    variant, chunk_characters, rows, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(text_chunks, "CHUNK_CHARACTERS", chunk_characters)
    (tmp_path / "log.txt").write_bytes(CSV_VARIANTS[variant](rows.write_csv()).encode())
    assert model.predict(tmp_path / "log.txt").equals(model.predict(rows))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_csv_matches_data_frame(suffix, rows, model, tmp_path):
    path = tmp_path / f"log.csv.{suffix}"
    with xopen(path, "wt", threads=0) as file:
        file.write(rows.write_csv())
    assert model.predict(path).equals(model.predict(rows))


def test_directories_and_globs_may_mix_formats(rows, model, tmp_path):
    rows[:15].write_parquet(tmp_path / "part-1.parquet")
    rows[15:].write_csv(tmp_path / "part-2.csv")
    (tmp_path / "_SUCCESS").write_text("done")  # Spark's marker file, which must be skipped.
    for source in (tmp_path, tmp_path / "part-*", tmp_path.as_uri(), f"{tmp_path.as_uri()}/p*"):
        assert model.predict(source).equals(model.predict(rows))


def test_hive_partitions_become_columns(rows, model, tmp_path):
    rows.write_parquet(tmp_path, partition_by=["device", "position"])
    # Remove the partition columns from the files, so that only the directory names have them.
    for file in tmp_path.rglob("*.parquet"):
        pl.read_parquet(file).drop("device", "position").write_parquet(file)
    assert model.predict(tmp_path).sort("ctr").equals(model.predict(rows).sort("ctr"))


def test_json_lines_ignores_case_whitespace_and_byte_order_mark(rows, model, tmp_path):
    text = rows.rename(str.upper).write_ndjson().replace("\n", " \r\n\r\n")
    (tmp_path / "log").write_bytes(gzip.compress(f"\ufeff{text}".encode()))
    assert model.predict(tmp_path / "log").equals(model.predict(rows))


def test_json_lines_rejects_absent_field_that_was_present_in_every_training_row(
    rows, model, tmp_path
):
    rows.drop("site").write_ndjson(tmp_path / "log")
    with pytest.raises(InputError, match='has no "site", which the spec reads'):
        model.predict(tmp_path / "log")


def test_libffm_defines_one_field_per_field_number(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_CHARACTERS", 200)
    lines = [
        f"{int(index % 3 == 0)} 0:{index % 2}:1  1:7:0.5 1:{index % 3}:.5" for index in range(300)
    ]
    # Field 12 occurs only in the last chunk.
    libffm_model = train_on_content("\r\n".join([*lines, "0 12:1:1 0:1:1"]), tmp_path)
    assert libffm_model._model.spec.field_names == ["field_0", "field_1", "field_12"]

    expected = libffm_model.predict([{"field_0": "0:1", "field_1": "7:0.5 0:0.5"}]).row(0)
    assert libffm_model.predict(tmp_path / "log").row(0) == pytest.approx(expected, rel=1e-5)
    # `model` was trained on named columns, which a libffm file does not have.
    with pytest.raises(InputError, match="libffm's numbered fields"):
        model.predict(tmp_path / "log")


def test_libfm_ignores_comments_query_ids_and_whitespace(tmp_path):
    model = train_on_content("1 1:1 5:0.5\n-1 2:1\n-1 1:1 7:30\n", tmp_path)
    expected = model.predict(tmp_path / "log")
    variant_path = tmp_path / "variant"
    variant_path.write_bytes(b"# note\r\n+1 qid:3  5:.5\t1:1 \r\n\r\n-1 2:1 # b\r\n1:1 7:3e1")
    assert model.predict(variant_path).to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-5)
    assert model.predict([{"features": ["2:1"]}]).row(0) == expected.row(1)


@pytest.mark.parametrize(
    ("positive", "negative"), [("+1", "-1"), ("true", "FALSE"), ("1.0", "0.0")]
)
def test_train_accepts_alternative_label_spellings(positive, negative, tmp_path):
    model = train_on_content(f"click,ad\n{positive},a\n{negative},b\n{negative},a\n", tmp_path)
    assert (model.training["rows"], model.training["clicks"]) == (3, 1)


def test_header_detection_allows_numeric_column_name_and_value_equal_to_column_name(tmp_path):
    model = train_on_content("click,2024,site\n1,5,site\n0,6,app\n0,5,app\n", tmp_path)
    (tmp_path / "headerless").write_text("5,site\n6,app\n5,app\n")
    assert model.predict(tmp_path / "headerless").equals(model.predict(tmp_path / "log"))


VALID_CSV = "click,ad\n1,a\n0,b\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("click,ad\n", "has no rows"),
        ("mobile,ad\n1,a\n0,b\n", "has no label.*--label.*mobile"),
        ("click,ad\n0,a\n0,b\n", "one class only: none"),
        ("click,ad\n1,a\n1,b\n", "one class only: all"),
        ("click\n1\n0\n", "no column to learn from"),
        (VALID_CSV + "\n2,c\n", 'line 5: click is "2"'),
        (VALID_CSV + ",c\n", "line 4: click is empty"),
        # A file must not use both 0 and -1 for non-clicks.
        (VALID_CSV + "0,a\n-1,c\n", 'line 5: click is "-1"'),
        (VALID_CSV + "1,c,d\n", "line 4 has 3 columns, expected 2"),
        (VALID_CSV + "1\n", "line 4 has 1 columns, expected 2"),
        (VALID_CSV + '1,"c\n0,d\n0,e\n', "line 4 opens a quote"),
        ("click,ad,ad\n1,a,b\n", 'line 1 has 2 columns named "ad"'),
        ("0 1:1\n1 54:2 172:\n", 'line 2: features has "172:"'),
        ("click,a\0,b\n1,x,y\n0,z,y\n", "has a NUL character"),
        ("0 -3:1\n1 2:1\n", 'line 1: features has "-3:1"'),
        ("0 3:1\n1 2:1 4\n", 'line 2 has "4", expected index:value'),
        ("1 0:3:1 1:9:1\n0 0:4:1 9:1\n", 'line 2 has "9:1", expected field:index:value'),
        # The field number is a non-ASCII digit.
        ("1 0:3:1 1:9:1\n0 ٣:4:1\n", "line 2 has .*, expected field:index:value"),
        ('{"click": 1, "ad": 1}\n\n{"click": 0, "ad": \n', "line 3 is not a JSON object"),
        ('{"click": 1, "ad": 1}\n{"click": 2, "ad": 2}\n', 'line 2: click is "2"'),
        ('[{"click": 1, "ad": 1}]', "is a JSON array"),
        (
            "click\tprice\n" + "".join(f"{index % 2}\t{index},5\n" for index in range(99)),
            "decimal mark",
        ),
        ("x,,,\n1,a,b,c\n0,a,b,d\n", "line 1 could be a title or a row"),
        (
            "click,price\n1,?\n" + "".join(f"0,{index}.5\n" for index in range(200)),
            'line 2: price has "\\?"',
        ),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        (gzip.compress(VALID_CSV.encode() * 99, mtime=0)[:-12], "Cannot read"),  # Truncated.
        (b"PAR1 and nothing else", "Cannot read"),
    ],
)
def test_train_rejects_invalid_file_and_names_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_on_content(content, tmp_path)


def test_predict_rejects_missing_column(rows, model):
    with pytest.raises(InputError, match='no column "site"'):
        model.predict(rows.drop("site"))


def test_predict_names_row_of_invalid_number(rows, model):
    invalid_rows = rows.with_columns(floor_price=pl.Series(["1"] * 39 + ["free"]))
    with pytest.raises(InputError, match='row 40: floor_price has "free"'):
        model.predict(invalid_rows)


def test_train_rejects_field_whose_name_differs_from_label_only_in_case(rows, tmp_path):
    spec_path = tmp_path / "spec"
    spec_path.write_text('label = "CLICK"\nfields = [{ name = "click", kind = "category" }]')
    with pytest.raises(InputError, match="is the label"):
        bayesctr.train(rows, spec=spec_path, progress=False)


def test_json_lines_reader_rejects_a_chunk_that_is_one_scalar(tmp_path, monkeypatch):
    objects = '{"click": 1, "ad": 1}\n{"click": 0, "ad": 2}\n'
    # The first chunk ends with the last object, so the scalar is alone in the second.
    monkeypatch.setattr(text_chunks, "CHUNK_CHARACTERS", len(objects) - 1)
    with pytest.raises(InputError, match="line 3 is not a JSON object"):
        train_on_content(objects + "5\n", tmp_path)
