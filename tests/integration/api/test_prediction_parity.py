"""Test that a row gets the same prediction from a request, a feedback event and a click log file.

test_spark.py tests the parity of predictions on Spark.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer.batch_prediction import predict_dataset
from tests.support.prediction_paths import (
    COLUMN_STRATEGIES,
    LIST_COLUMN_SEPARATORS,
    ROW_STRATEGY,
    predict_via_feedback,
    predict_via_request,
    rows_to_table,
)


def write_click_log_files(rows, directory):
    """Write `rows` to `directory` as Parquet, as CSV and as JSON Lines."""
    frame = pl.DataFrame(rows_to_table(rows))
    frame.write_parquet(directory / "parquet")
    # CSV has no list type, so each list is joined into one string.
    frame.with_columns(
        pl.col(name).list.join(separator) for name, separator in LIST_COLUMN_SEPARATORS.items()
    ).write_csv(directory / "csv")
    # Each line has every column, with null for the values that the row lacks.
    lines = (json.dumps(dict.fromkeys(COLUMN_STRATEGIES) | row) for row in rows)
    (directory / "jsonl").write_text("\n".join(lines))


@settings(max_examples=100)
@given(context=ROW_STRATEGY, candidates=st.lists(ROW_STRATEGY, min_size=1, max_size=4))
def test_predictions_match_for_requests_feedback_and_files(
    context, candidates, all_field_kinds_model
):
    model = all_field_kinds_model
    rows = [context | candidate for candidate in candidates]
    expected = predict_via_request(model, context, candidates)

    assert_allclose(predict_via_request(model, context={}, candidates=rows), expected, rtol=1e-4)
    assert_allclose(predict_via_feedback(model, context, candidates), expected, rtol=1e-4)
    with tempfile.TemporaryDirectory() as directory:
        write_click_log_files(rows, Path(directory))
        file_predictions = pl.concat(predict_dataset(model, Dataset(directory)))
    # Each of the three files has all rows.
    assert_allclose(file_predictions, np.tile(expected, (3, 1)), rtol=1e-4)
