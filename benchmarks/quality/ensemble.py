"""Compare the test log-loss and training time of the `best` preset with CatBoost's.

bayesctr's time includes reading the click log, and CatBoost's does not.
"""

import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl

import bayesctr
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec_inference.resolver import resolve_spec
from bayesctr_model.metrics import compute_metrics
from bayesctr_trainer.simulation import AdSimulator
from benchmarks.common.baseline_process import run_baseline
from tests.support.data.public_datasets import (
    PUBLIC_DATASETS,
    measure_test_logloss,
    train_on_public_dataset,
)

_LABEL_COLUMN = "click"


def run_benchmark(data_directory):
    """Yield the rows of the result table, for the public click logs in `data_directory`."""
    # Compile the kernels, so that no measurement includes compilation.
    warmup_log = AdSimulator(click_rate=0.2).simulate_impressions(np.random.default_rng(0), 500)
    bayesctr.train(warmup_log, preset="best", progress=False)

    yield (
        "Data",
        "CatBoost",
        "Preset `best`",
        "Seeds 1 and 2",
        "CatBoost's seconds",
        "bayesctr's seconds",
    )
    for dataset_name, public_dataset in PUBLIC_DATASETS.items():
        catboost_logloss, catboost_seconds = _measure_catboost(public_dataset, data_directory)
        start_time = perf_counter()
        model = train_on_public_dataset(public_dataset, data_directory, preset="best")
        bayesctr_seconds = perf_counter() - start_time
        bayesctr_metrics = model.evaluate(public_dataset.get_test_path(data_directory))
        other_seed_loglosses = [
            measure_test_logloss(public_dataset, data_directory, preset="best", seed=seed)
            for seed in (1, 2)
        ]
        yield (
            dataset_name,
            f"{catboost_logloss:.4f}",
            f"{bayesctr_metrics['logloss']:.4f}",
            ", ".join(f"{logloss:.4f}" for logloss in other_seed_loglosses),
            f"{catboost_seconds:.1f}",
            f"{bayesctr_seconds:.1f}",
        )


def _measure_catboost(public_dataset, data_directory):
    """Return CatBoost's test log-loss and training seconds, on the columns that bayesctr uses."""
    train_dataset = Dataset(public_dataset.get_train_paths(data_directory))
    spec = resolve_spec(train_dataset, spec=None, label=None, ignore=[]).spec
    train_table = _read_feature_table(train_dataset, spec)
    test_table = _read_feature_table(Dataset(public_dataset.get_test_path(data_directory)), spec)
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "train.parquet")
        test_path = Path(directory, "test.parquet")
        predictions_path = Path(directory, "predictions.npy")
        train_table.write_parquet(train_path)
        test_table.write_parquet(test_path)
        training_seconds = run_baseline(
            "catboost_tasks.train_and_predict",
            train_path=train_path,
            test_path=test_path,
            output_path=predictions_path,
            label_column=_LABEL_COLUMN,
            categorical_columns=train_table.select(pl.col(pl.String)).columns,
        )
        predictions = np.load(predictions_path)
    metrics = compute_metrics(test_table[_LABEL_COLUMN].cast(pl.Boolean).to_numpy(), predictions)
    return metrics.logloss, training_seconds


def _read_feature_table(dataset, spec):
    """Return a table of the 0/1 label and the first source column of each field in `spec`.

    The feature columns are named "0", "1" and so on. Fields of kind "number" or "real" are floats,
    and the others are strings. A sparse field, which holds a list of `index:value` pairs, becomes
    one column for each position in that list.
    """
    labeled_batches = list(dataset.map_labeled_batches(spec, lambda labeled_batch: labeled_batch))
    table = pl.concat(pl.from_arrow(labeled_batch.batch.table) for labeled_batch in labeled_batches)
    columns = []
    for field in spec.fields:
        column = table[field.sources[0]].cast(pl.String).fill_null("")
        if field.kind == "sparse":
            columns += np.array(column.str.split(" ").to_list()).T.tolist()
        elif field.kind in ("number", "real"):
            columns.append(column.cast(pl.Float64, strict=False))
        else:
            columns.append(column)
    clicks = np.concatenate([labeled_batch.clicks for labeled_batch in labeled_batches])
    feature_columns = {str(index): column for index, column in enumerate(columns)}
    return pl.DataFrame({**feature_columns, _LABEL_COLUMN: clicks.astype(int)})
