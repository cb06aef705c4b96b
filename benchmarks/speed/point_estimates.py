"""Compare the presets that fit one parameter set, instead of a posterior, with other libraries.

The field-aware factorization machine (FFM) is compared with xLearn, and logistic regression with
the FTRL-Proximal optimizer is compared with Vowpal Wabbit. All train on 300,000 simulated rows.

For the log-loss, the baselines' hyperparameters are selected on the test rows, and bayesctr uses
its defaults. The timed runs use fixed hyperparameters.
"""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl

import bayesctr
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.metrics import compute_metrics
from bayesctr_trainer.data.csr_dataset import CsrDataset
from bayesctr_trainer.estimators.ffm.export import assign_ffm_fields
from bayesctr_trainer.estimators.ffm.optimizer import FfmOptimizer
from bayesctr_trainer.estimators.logistic_regression import fit_logistic_regression
from benchmarks.common.baseline_process import run_baseline
from benchmarks.common.design_matrix import build_design_matrix
from benchmarks.common.timing import measure_seconds
from tests.support.data.datasets import encode_training_data
from tests.support.data.wide_dataset import (
    INTERACTION_SCALE,
    WIDE_RESOLVED_SPEC,
    WIDE_SPEC,
    create_wide_log,
)

TRAINING_ROW_COUNT = 300_000
TEST_ROW_COUNT = 100_000
REPETITION_COUNT = 7

FFM_RANK = 4
FFM_THREAD_COUNT = 2
TIMED_EPOCH_COUNT = 4
XLEARN_L2_PENALTIES = (2e-5, 2e-4)
"""The L2 penalties to try. The table reports the lowest test log-loss."""
XLEARN_TIMED_L2_PENALTY = 2e-5

VOWPAL_WABBIT_LEARNING_RATES = (0.02, 0.05, 0.1)
"""The learning rates to try. The table reports the lowest test log-loss."""
VOWPAL_WABBIT_TIMED_LEARNING_RATE = 0.05
_LOGISTIC_ARGUMENTS = ["--loss_function", "logistic", "--link", "logistic"]


def run_benchmark():
    """Yield the rows of the result table."""
    train_log = create_wide_log(TRAINING_ROW_COUNT, seed=0, interaction_scale=INTERACTION_SCALE)
    test_log = create_wide_log(TEST_ROW_COUNT, seed=1, interaction_scale=INTERACTION_SCALE)
    yield (
        "Task",
        "Baseline",
        "Baseline's seconds",
        "bayesctr's seconds",
        "Ratio",
        "Baseline's log-loss",
        "bayesctr's log-loss",
    )
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        spec_path = directory / "spec.toml"
        spec_path.write_text(WIDE_SPEC.to_toml())
        yield _compare_ffm(train_log, test_log, spec_path, directory)
        yield from _compare_ftrl(train_log, test_log, spec_path, directory)


def _compare_ffm(train_log, test_log, spec_path, directory):
    """Return the table row that compares the `ffm` preset with xLearn's FFM."""
    encoded_dataset = encode_training_data(Dataset(train_log), WIDE_RESOLVED_SPEC)
    level_metadata = encoded_dataset.level_metadata
    train_path = directory / "train.ffm"
    test_path = directory / "test.ffm"
    for click_log, path in [(train_log, train_path), (test_log, test_path)]:
        build_design_matrix(Dataset(click_log), WIDE_SPEC, level_metadata).write_libffm(path)
    run_xlearn = partial(
        run_baseline,
        train_path=train_path,
        model_path=directory / "xlearn.model",
        rank=FFM_RANK,
        thread_count=FFM_THREAD_COUNT,
    )

    def measure_xlearn_logloss(l2_penalty):
        predictions_path = directory / "predictions.txt"
        run_xlearn(
            "xlearn_tasks.train_and_predict",
            test_path=test_path,
            output_path=predictions_path,
            l2_penalty=l2_penalty,
        )
        return _compute_logloss(test_log, predictions_path)

    def time_xlearn_epoch():
        return run_xlearn(
            "xlearn_tasks.time_epoch",
            l2_penalty=XLEARN_TIMED_L2_PENALTY,
            epoch_count=TIMED_EPOCH_COUNT,
        )

    csr_dataset = CsrDataset.from_training_set(encoded_dataset.training_set)
    ffm_fields = assign_ffm_fields(level_metadata, csr_dataset.level_ids)
    bias = encoded_dataset.training_set.compute_log_odds()

    def time_bayesctr_epoch():
        seed = 0
        with ThreadPool(FFM_THREAD_COUNT) as thread_pool:
            optimizer = FfmOptimizer(csr_dataset, ffm_fields, FFM_RANK, bias, seed, thread_pool)
            start_time = perf_counter()
            for _ in range(TIMED_EPOCH_COUNT):
                optimizer.run_epoch()
        return (perf_counter() - start_time) / TIMED_EPOCH_COUNT

    baseline_logloss = min(map(measure_xlearn_logloss, XLEARN_L2_PENALTIES))
    model = bayesctr.train(train_log, spec=spec_path, preset="ffm", progress=False)
    return (
        "One FFM epoch",
        "xLearn",
        *_compare_durations(time_xlearn_epoch, time_bayesctr_epoch),
        f"{baseline_logloss:.4f}",
        f"{model.evaluate(test_log)['logloss']:.4f}",
    )


def _compare_ftrl(train_log, test_log, spec_path, directory):
    """Yield the table rows that compare the `ftrl` preset with Vowpal Wabbit and with Polars."""
    _write_vowpal_wabbit_file(train_log, directory / "train.vw")
    _write_vowpal_wabbit_file(test_log, directory / "test.vw")
    baseline_logloss = min(
        _measure_vowpal_wabbit_logloss(test_log, directory, learning_rate)
        for learning_rate in VOWPAL_WABBIT_LEARNING_RATES
    )
    training_arguments = _build_ftrl_arguments(directory, VOWPAL_WABBIT_TIMED_LEARNING_RATE)

    def time_vowpal_wabbit(*extra_arguments):
        arguments = [*training_arguments, *extra_arguments]
        return run_baseline("vowpal_wabbit_tasks.time_command", arguments=arguments)

    csv_path = directory / "train.csv"
    train_log.write_csv(csv_path)
    model_path = directory / "model.safetensors"

    def train_and_save_model():
        bayesctr.train(csv_path, spec=spec_path, preset="ftrl", progress=False).save(model_path)

    train_and_save_model()
    bayesctr_logloss = bayesctr.load(model_path).evaluate(test_log)["logloss"]
    time_bayesctr_training = partial(measure_seconds, train_and_save_model)
    yield (
        "FTRL, from text to a saved model",
        "Vowpal Wabbit",
        *_compare_durations(time_vowpal_wabbit, time_bayesctr_training),
        f"{baseline_logloss:.4f}",
        f"{bayesctr_logloss:.4f}",
    )

    duration_cells = _compare_durations(
        partial(measure_seconds, pl.read_csv, csv_path), time_bayesctr_training
    )
    yield (
        "FTRL, from text to a saved model",
        "Polars, only reading the CSV",
        *duration_cells,
        "",
        "",
    )

    training_set = encode_training_data(
        Dataset(train_log), WIDE_RESOLVED_SPEC, keep_sort_keys=True
    ).training_set
    fit_parsed_rows = partial(
        fit_logistic_regression,
        CsrDataset.from_training_set(training_set),
        training_set.compute_row_order(),
        training_set.compute_log_odds(),
    )
    duration_cells = _compare_durations(
        partial(time_vowpal_wabbit, "--cache_file", directory / "train.cache"),
        partial(measure_seconds, fit_parsed_rows),
    )
    yield "FTRL, on parsed rows", "Vowpal Wabbit, from its cache file", *duration_cells, "", ""


def _write_vowpal_wabbit_file(click_log, path):
    """Write each row as `LABEL | FIELD_INDEX=VALUE ...`, with a label of 1 or -1."""
    features = [
        pl.format(f"{field_index}={{}}", field_name).alias(field_name)
        for field_index, field_name in enumerate(WIDE_SPEC.field_names)
    ]
    label = 2 * pl.col("click").cast(int) - 1
    table = click_log.select(label.alias("label"), pl.lit("|").alias("namespace"), *features)
    table.write_csv(path, separator=" ", include_header=False)


def _build_ftrl_arguments(directory, learning_rate):
    """Return Vowpal Wabbit's arguments to train on `train.vw` with FTRL."""
    return [
        *_LOGISTIC_ARGUMENTS,
        *("--data", directory / "train.vw"),
        "--ftrl",
        *("--ftrl_alpha", str(learning_rate)),
        *("--ftrl_beta", "1"),
        *("--l2", "1"),
        *("--bit_precision", "20"),
        *("--final_regressor", directory / "baseline.model"),
    ]


def _measure_vowpal_wabbit_logloss(test_log, directory, learning_rate):
    """Train Vowpal Wabbit on `train.vw`, and return its log-loss on `test.vw`."""
    predictions_path = directory / "predictions.txt"
    prediction_arguments = [
        *_LOGISTIC_ARGUMENTS,
        *("--data", directory / "test.vw"),
        *("--initial_regressor", directory / "baseline.model"),
        "--testonly",
        *("--predictions", predictions_path),
    ]
    for arguments in (_build_ftrl_arguments(directory, learning_rate), prediction_arguments):
        run_baseline("vowpal_wabbit_tasks.run_command", arguments=arguments)
    return _compute_logloss(test_log, predictions_path)


def _compute_logloss(test_log, predictions_path):
    """Return the log-loss of a text file with one click probability for each row of `test_log`."""
    clicks = test_log["click"].cast(pl.Boolean).to_numpy()
    return compute_metrics(clicks, np.loadtxt(predictions_path)).logloss


def _compare_durations(time_baseline, time_bayesctr):
    """Call two functions that each return a duration in seconds, alternately and repeatedly.

    Returns:
        Three table cells: the baseline's median seconds, bayesctr's median seconds, and the ratio
        baseline ÷ bayesctr.
    """
    durations = [(time_baseline(), time_bayesctr()) for _ in range(REPETITION_COUNT)]
    baseline_seconds, bayesctr_seconds = np.median(durations, axis=0)
    return (
        f"{baseline_seconds:.3f}",
        f"{bayesctr_seconds:.3f}",
        f"{baseline_seconds / bayesctr_seconds:.1f}",
    )
