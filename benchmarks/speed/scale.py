"""Measure training time, peak memory and the effect of pruning, on 4M and 40M Avazu-like rows.

Peak memory is a per-process maximum, so each measurement runs in a new process.
"""

import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import bayesctr
from bayesctr import defaults
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model import serialization
from bayesctr_trainer.engines.local import LocalEngine
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import TrainingOptions
from tests.support.cli_runner import CliRunner
from tests.support.data.wide_dataset import (
    WIDE_RESOLVED_SPEC,
    WIDE_SPEC,
    IdDistribution,
    create_wide_log,
    write_wide_log,
)

ROW_COUNTS = (4_000_000, 40_000_000)
FIXED_CARDINALITY_ROW_COUNTS = (4_000_000, 16_000_000)
"""The row counts of two click logs whose fields have the same sets of possible values.

Their models have about the same size, so the difference in peak memory is mainly due to the rows.
"""
TEST_ROW_COUNT = 1_000_000
SWEEP_COUNT = 100


def run_benchmark():
    """Yield the rows of two tables: the memory per row, and then complete training runs."""
    small_row_count, large_row_count = FIXED_CARDINALITY_ROW_COUNTS
    small_peak_bytes = _measure_peak_bytes_with_fixed_cardinality(small_row_count)
    large_peak_bytes = _measure_peak_bytes_with_fixed_cardinality(large_row_count)
    bytes_per_row = (large_peak_bytes - small_peak_bytes) / (large_row_count - small_row_count)
    yield (
        f"Peak GB with the same levels, {_format_millions(small_row_count)} rows",
        f"{_format_millions(large_row_count)} rows",
        "Bytes per additional row",
    )
    yield f"{small_peak_bytes / 1e9:.2f}", f"{large_peak_bytes / 1e9:.2f}", f"{bytes_per_row:.0f}"
    yield ()  # End the first table.

    yield "Rows", "Seconds", "Seconds per sweep", "Peak GB", "Levels", "Model MB", "Test log-loss"
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            parquet_path = Path(directory, "log.parquet")
            model_path = Path(directory, "model.safetensors")
            id_distributions = _create_id_distributions(row_count)
            _call_in_new_process(write_wide_log, parquet_path, row_count, id_distributions)
            table_cells = _call_in_new_process(
                _measure_training, parquet_path, model_path, id_distributions
            )
            _check_model_is_servable(model_path)
        yield _format_millions(row_count), *table_cells


def _create_id_distributions(row_count):
    """Return the distributions of the device id and the IP address, which resemble Avazu's.

    About 82% of the rows have no device id, and there is about one distinct IP address for every
    six rows.
    """
    return {
        "device": IdDistribution(cardinality=row_count // 10, skew=2, present_fraction=0.18),
        "address": IdDistribution(cardinality=row_count // 5, skew=4),
    }


def _measure_training(parquet_path, model_path, id_distributions):
    """Train as `bayesctr train` does, and return the table cells.

    The last three cells have the form "unpruned → pruned". The pruned model is the saved one, and
    both models have the same draws.
    """
    options = TrainingOptions(
        rank=None,
        sweeps=SWEEP_COUNT,
        draws=defaults.DRAW_COUNT,
        seed=defaults.SEED,
        prune=defaults.PRUNE_TOLERANCE,
    )
    sweep_end_times = {}

    def record_progress(stage, completed_count, _total_count):
        if stage == "sweeps":
            sweep_end_times[completed_count] = perf_counter()

    start_time = perf_counter()
    with Checkpoints(model_path.parent, defaults.CHECKPOINT_SECONDS) as checkpoints:
        engine = LocalEngine(Dataset(parquet_path), options)
        training_result = engine.fit_model(WIDE_RESOLVED_SPEC, checkpoints, record_progress)
        serialization.save_model(training_result.build_model(), model_path)
        total_seconds = perf_counter() - start_time
        peak_bytes = _get_peak_resident_bytes()
        unpruned_model = training_result._replace(pruning_budget=0).build_model()
    sweep_seconds = (sweep_end_times[SWEEP_COUNT] - sweep_end_times[1]) / (SWEEP_COUNT - 1)

    models = (unpruned_model, serialization.load_model(model_path))
    test_log = create_wide_log(TEST_ROW_COUNT, seed=0, id_distributions=id_distributions)
    loglosses = [bayesctr.Model(model).evaluate(test_log)["logloss"] for model in models]
    return (
        f"{total_seconds:.0f}",
        f"{sweep_seconds:.2f}",
        f"{peak_bytes / 1e9:.2f}",
        " → ".join(f"{model.level_count:,}" for model in models),
        " → ".join(f"{_count_model_bytes(model) / 1e6:,.0f}" for model in models),
        " → ".join(f"{logloss:.5f}" for logloss in loglosses),
    )


def _measure_peak_bytes_with_fixed_cardinality(row_count):
    """Return the peak RSS of training on `row_count` rows with 100,000 values per id field."""
    uniform_ids = IdDistribution(cardinality=100_000, skew=1)
    id_distributions = {"device": uniform_ids, "address": uniform_ids}
    with tempfile.TemporaryDirectory() as directory:
        parquet_path = Path(directory, "log.parquet")
        _call_in_new_process(write_wide_log, parquet_path, row_count, id_distributions)
        return _call_in_new_process(_train_and_get_peak_bytes, parquet_path)


def _train_and_get_peak_bytes(parquet_path):
    spec_path = parquet_path.with_name("spec.toml")
    spec_path.write_text(WIDE_SPEC.to_toml())
    bayesctr.train(parquet_path, spec=spec_path, sweeps=4, progress=False)
    return _get_peak_resident_bytes()


def _check_model_is_servable(model_path):
    """Serve the model file `model_path`, and raise an exception if a /predict request fails."""
    with CliRunner(model_path.parent).run_server("serve", "--model", model_path) as client:
        client.post("/predict", json={"context": {"hour": 1}}).raise_for_status()


def _call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _get_peak_resident_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux reports KiB.


def _count_model_bytes(model):
    """Return the total size of the arrays in the posterior and the vocabulary of `model`."""
    return sum(array.nbytes for array in (*model.posterior, *model.vocabulary))


def _format_millions(count):
    return f"{count / 1e6:g}M"
