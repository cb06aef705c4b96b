"""Test `train`, `load`, `Model` and the exports of the `bayesctr` package.

The fixture `click_log` is a Polars data frame of 5,000 simulated impressions. `model` is trained on
`click_log`, and is saved at `model_path`.
"""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.numpy

import bayesctr
from bayesctr_model import serialization


def test_predict_returns_same_table_type_as_input(model, click_log):
    expected = model.predict(click_log)
    pandas_frame = click_log.to_pandas().astype({"site": "category"})
    # Use a non-default index, which the predictions must preserve.
    pandas_frame = pandas_frame.set_axis(range(7, 7 + len(click_log)))
    pandas_predictions = model.predict(pandas_frame)
    arrow_predictions = model.predict(click_log.to_arrow())
    assert expected.columns == ["ctr", "std", "low", "high"]
    assert pandas_predictions.index.equals(pandas_frame.index)
    assert pl.from_pandas(pandas_predictions).equals(expected)
    assert isinstance(arrow_predictions, pa.Table)
    assert pl.from_arrow(arrow_predictions).equals(expected)
    empty_log = click_log.clear()
    assert model.predict(empty_log).shape == (0, 4)


def test_pandas_column_may_mix_numbers_strings_and_nulls():
    frame = pd.DataFrame({"click": [1, 0, 0, 1, 0, 0], "ad": [7, "7", 7.0, "x", None, np.nan]})
    ctr = bayesctr.train(frame, sweeps=30, progress=False).predict(frame)["ctr"]
    # 7, "7" and 7.0 are one value, and None and NaN are both the missing value.
    assert ctr[0] == ctr[1] == ctr[2] != ctr[3] != ctr[4] == ctr[5]


def test_polars_categorical_columns_train_like_string_columns(click_log):
    categorical_log = click_log.cast(
        {"site": pl.Categorical, "device": pl.Enum(click_log["device"].unique())}
    )
    categorical_model = bayesctr.train(categorical_log, sweeps=5, progress=False)
    string_model = bayesctr.train(click_log, sweeps=5, progress=False)
    assert categorical_model.predict(categorical_log).equals(string_model.predict(click_log))


def test_train_prints_spec_and_convergence_to_stderr(click_log, capsys):
    bayesctr.train(click_log, sweeps=50)
    output = capsys.readouterr()
    assert "true_ctr (the simulator's true click probability)" in output.err
    assert re.search(r"^Chain +(not )?converged \(R-hat", output.err, re.MULTILINE)
    assert output.out == ""


def test_train_prints_nothing_when_progress_is_false(click_log, capsys):
    bayesctr.train(click_log, sweeps=5, progress=False)
    assert tuple(capsys.readouterr()) == ("", "")


def test_predict_rejects_pandas_series(model, click_log):
    with pytest.raises(ValueError, match="Cannot read a Series"):
        model.predict(click_log.to_pandas().iloc[0])


def test_model_file_is_determined_by_seed(click_log, tmp_path):
    def train_and_serialize(seed):
        bayesctr.train(click_log, sweeps=10, seed=seed, progress=False).save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    assert train_and_serialize(1) == train_and_serialize(1) != train_and_serialize(2)


@pytest.mark.parametrize("rank", [0, 1, 9, 64])
def test_model_of_each_rank_has_lower_logloss_than_constant_prediction(rank, click_log):
    metrics = bayesctr.train(click_log, rank=rank, sweeps=30, progress=False).evaluate(click_log)
    assert metrics["logloss"] < metrics["baseline_logloss"] - 0.005


def test_predictions_are_valid_probabilities_for_large_real_values(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 1e8, 2000)
    clicks = rng.random(2000) < values / 1e8
    # A libFM line is "LABEL FEATURE:VALUE ...". The click probability is proportional to the value
    # of feature 1. One of the features 2 to 4 is also set, and has no effect on clicks.
    libfm_lines = [
        f"{int(click)} 1:{value} {2 + index % 3}:1\n"
        for index, (click, value) in enumerate(zip(clicks, values, strict=True))
    ]
    (tmp_path / "log").write_text("".join(libfm_lines))
    model = bayesctr.train(tmp_path / "log", sweeps=60, progress=False)
    # The last row is outside the training range, and also has the unseen feature 9.
    rows = [{"features": f"1:{value} 2:1"} for value in (1e7, 9e7, "1e9 9:-1e9")]
    small_value_prediction, large_value_prediction, extreme_prediction = model.predict(rows).rows(
        named=True
    )
    assert small_value_prediction["ctr"] < 0.2 < 0.8 < large_value_prediction["ctr"]
    assert all(0 <= value < 1 for value in extreme_prediction.values())


@pytest.mark.parametrize(
    ("name", "value"), [("rank", 65), ("rank", 2.5), ("draws", 1), ("sweeps", 0), ("seed", -1)]
)
def test_train_error_names_invalid_option(name, value, click_log):
    with pytest.raises(ValueError, match=f"{name} is .*, expected an integer"):
        bayesctr.train(click_log, **{name: value})


def test_evaluate_skips_invalid_rows_only_with_skip_bad_rows(model, click_log, tmp_path):
    log_path = tmp_path / "log.csv"
    log_path.write_text(click_log.write_csv() + "1,too,short\n")
    with pytest.raises(bayesctr.InputError, match="line 5002"):  # After the header and 5,000 rows.
        model.evaluate(log_path)
    assert model.evaluate(log_path, skip_bad_rows=True) == pytest.approx(model.evaluate(click_log))


def test_loaded_model_predicts_like_saved_model(model, model_path, click_log):
    assert bayesctr.load(model_path).predict(click_log).equals(model.predict(click_log))


def test_deserialize_model_detects_truncation_and_bit_flips(model_path):
    file_bytes = model_path.read_bytes()
    # Random offsets, and closely spaced offsets at the start and at the end of the file.
    offsets = [
        *np.random.default_rng(0).integers(len(file_bytes), size=40),
        *range(0, 600, 13),
        *range(len(file_bytes) - 900, len(file_bytes), 17),
    ]

    def flip_bit(offset):
        """Return `file_bytes` with one bit of the byte at `offset` inverted."""
        return file_bytes[:offset] + bytes([file_bytes[offset] ^ 0b100]) + file_bytes[offset + 1 :]

    for corrupt_bytes in [b"", file_bytes[:-1], *map(flip_bit, offsets)]:
        with pytest.raises(ValueError, match="is corrupt"):
            serialization.deserialize_model(corrupt_bytes, "model")


def test_deserialize_model_rejects_safetensors_file_from_other_program():
    with pytest.raises(ValueError, match="not a bayesctr model"):
        serialization.deserialize_model(safetensors.numpy.save({"weights": np.zeros(3)}), "model")


def test_load_rejects_newer_format_version(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 2)
        model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        bayesctr.load(tmp_path / "model")


def test_package_exports_exception_hierarchy():
    assert issubclass(bayesctr.LimitError, bayesctr.InputError)
    assert issubclass(bayesctr.InputError, bayesctr.BayesctrError)
    assert issubclass(bayesctr.InputError, ValueError)
    assert issubclass(bayesctr.ModelRejectedError, bayesctr.BayesctrError)


def test_importing_package_loads_no_internal_package():
    program = "import sys, bayesctr; print([name for name in sys.modules if 'bayesctr_' in name])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
