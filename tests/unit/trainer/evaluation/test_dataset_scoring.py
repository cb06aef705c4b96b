"""Test `score_dataset` on click logs with invalid rows.

A model's metrics must not depend on the other predictors or on the scoring options.
"""

import numpy as np
import polars as pl
import pytest

from bayesctr_common.errors import InputError
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.metrics import compute_metrics
from bayesctr_trainer.evaluation.comparison import compare_predictors
from bayesctr_trainer.evaluation.dataset_scoring import score_dataset
from bayesctr_trainer.evaluation.predictors import Predictor

INVALID_LABEL = 7


@pytest.mark.parametrize(
    ("other_predictors", "options"),
    [
        ([], {}),
        ([Predictor("true_ctr")], {}),
        ([], {"slice_field": "device"}),
        ([], {"for_report": True}),
    ],
    ids=["alone", "compared", "sliced", "for report"],
)
def test_model_metrics_and_skipped_count_are_independent_of_options(
    other_predictors, options, model, click_log
):
    rows = click_log.head(500).with_columns(
        pl.col("click").cast(pl.Int64), repeats=1 + pl.int_range(pl.len()) % 3
    )
    invalid_rows = rows.head(2).with_columns(click=pl.lit(INVALID_LABEL, pl.Int64))
    read_options = ReadOptions(weight_column="repeats", negative_rate=0.5, skip_bad_rows=True)
    dataset = Dataset(pl.concat([rows, invalid_rows]), read_options)
    predictors = [Predictor("model", model._model), *other_predictors]

    comparison = compare_predictors(score_dataset(predictors, dataset, **options), seed=0)

    clicks = rows["click"].to_numpy() == 1
    # With `negative_rate` 0.5, each non-click has twice the weight.
    weights = (rows["repeats"].to_numpy() * np.where(clicks, 1, 2)).astype(np.float32)
    expected = compute_metrics(clicks, model.predict(rows)["ctr"].to_numpy(), weights)
    assert comparison.overall.metrics[0] == expected
    assert comparison.skipped_row_count == len(invalid_rows)


@pytest.mark.parametrize("slice_field", [None, "device"])
def test_score_dataset_rejects_dataset_with_only_bad_rows(slice_field, model, click_log):
    invalid_rows = click_log.head(5).with_columns(click=INVALID_LABEL)
    dataset = Dataset(invalid_rows, ReadOptions(skip_bad_rows=True))
    with pytest.raises(InputError, match="has only bad rows"):
        score_dataset([Predictor("model", model._model)], dataset, slice_field)
