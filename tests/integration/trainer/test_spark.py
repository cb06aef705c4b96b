"""Test the Spark engine on a local cluster of two executor processes."""

import gzip
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyspark import TaskContext

import bayesctr
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.errors import BayesctrError
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.redis_client.installer import find_or_install_program
from bayesctr_model.serialization import deserialize_model, serialize_model
from bayesctr_trainer.batch_prediction import predict_batch
from bayesctr_trainer.data.level_metadata import gather_level_values
from bayesctr_trainer.engines.spark.barrier_stage import run_barrier_stage
from bayesctr_trainer.engines.spark.dataset import SparkDataset, collect_results
from bayesctr_trainer.engines.spark.session import REGISTRATION_TIMEOUT_KEY, open_session
from bayesctr_trainer.gibbs.chain import Chain
from tests.support.data.datasets import (
    AD_TABLE,
    ALL_FIELD_KINDS_SPEC,
    assert_models_close,
    create_all_field_kinds_log,
    create_resolved_spec,
    encode_training_data,
)
from tests.support.data.public_datasets import DEFAULT_DATA_DIRECTORY, PUBLIC_DATASETS
from tests.support.polling import find_free_port, wait_until
from tests.support.prediction_paths import ROW_STRATEGY, predict_via_request, rows_to_table

TASK_COUNT = 2
SPARK_OPTIONS = {"engine": "spark", "tasks": TASK_COUNT}


@pytest.fixture(scope="module", autouse=True)
def java_installation():
    """Install Java and set JAVA_HOME, unless Java is already available."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
            java_path = Path(
                find_or_install_program("java", "openjdk=17", alternative="or set JAVA_HOME")
            )
            monkeypatch.setenv("JAVA_HOME", str(java_path.resolve().parents[1]))
        yield


@pytest.fixture(scope="module")
def spark(java_installation):
    """A session with two executors, each with one core and 1024 MB."""
    with open_session("local-cluster[2,1,1024]") as session:
        yield session


@pytest.fixture
def train_model(tmp_path):
    """A function that calls `bayesctr.train`, by default for two sweeps with a fixed spec."""
    spec_path = tmp_path / "spec.toml"
    spec_path.write_text(ALL_FIELD_KINDS_SPEC.to_toml())
    default_options = {
        "spec": spec_path,
        "tables": {"ad": AD_TABLE},
        "sweeps": 2,
        "draws": 2,
        "progress": False,
    }
    return lambda source, **options: bayesctr.train(source, **(default_options | options))._model


def compute_sufficient_statistics(dataset, communicator):
    """Run two sweeps. On the root, return every level's sufficient statistics, by level id.

    A level's sufficient statistics are the Hessian and gradient of the log-likelihood in its
    parameters. The root is the driver on Spark, or the only process without Spark.
    """
    training_set = encode_training_data(dataset, create_resolved_spec(), communicator).training_set
    chain = Chain(training_set, rank=8, seed=(0,), thread_pool=ThreadPool(1))
    chain.run_sweep()
    chain.run_sweep()
    level_ids = [
        gather_level_values(state.block, state.block.level_ids) for state in chain.block_states
    ]
    statistics = [
        gather_level_values(state.block, chain.run_row_pass(previous_state=None, next_state=state))
        for state in chain.block_states
    ]
    return np.concatenate(statistics)[np.concatenate(level_ids).argsort()]


def collect_from_tasks(spark, source, read_frames):
    """Concatenate the lists of Polars frames that `read_frames(partition)` returns on each task."""
    results = SparkDataset(spark, source).map_partitions(TASK_COUNT, read_frames, barrier=False)
    return pl.concat(frame for frames in collect_results(results) for frame in frames)


def kill_one_executor():
    """Kill one executor JVM that this process started, together with its Python workers."""
    for process in psutil.Process().children(recursive=True):
        command_line = " ".join(process.as_dict(["cmdline"])["cmdline"] or ())
        if "CoarseGrainedExecutor" in command_line:
            for executor_process in [process, *process.children(recursive=True)]:
                executor_process.kill()
            return
    raise AssertionError("No executor process is running.")


@pytest.mark.parametrize("first_file_row_count", [0, 30, 4000], ids=["empty", "skewed", "even"])
def test_sufficient_statistics_match_single_process(first_file_row_count, spark, tmp_path):
    click_log = create_all_field_kinds_log(8000)
    click_log[:first_file_row_count].write_csv(tmp_path / "a.csv")
    click_log[first_file_row_count:].write_parquet(tmp_path / "b.parquet")

    actual = run_barrier_stage(
        SparkDataset(spark, tmp_path),
        TASK_COUNT,
        task_function=compute_sufficient_statistics,
        driver_function=compute_sufficient_statistics,
    )

    expected = compute_sufficient_statistics(Dataset(click_log), Communicator())
    # Rounding can change the outcome of rejection sampling in a few rows, so allow 0.1% outliers.
    assert np.isclose(actual, expected, rtol=1e-3, atol=1e-3).mean() > 0.999
    # Column 0 is the Hessian with respect to the level's weight.
    assert_allclose(actual[:, 0].sum(), expected[:, 0].sum(), rtol=1e-4)


def test_spark_frame_with_rare_clicks_matches_local_engine(spark, train_model):
    click_log = create_all_field_kinds_log(60_000, click_rate=0.004)
    frame = spark.createDataFrame(click_log.to_arrow(compat_level=pl.CompatLevel.oldest()))
    # Spark rejects a barrier stage that directly follows a union or a coalesce.
    frame = frame.repartition(5, "device").union(frame.limit(0)).coalesce(3)
    model = train_model(frame, tasks=TASK_COUNT)
    assert model.training.sampled_row_count < len(click_log) / 2  # Negative sampling was applied.
    assert_models_close(model, train_model(click_log))


@pytest.mark.parametrize("preset", ["sfm-paper", "bfm", "fm"])
def test_paper_preset_matches_local_engine(preset, spark, train_model):
    click_log = create_all_field_kinds_log(6000)
    model = train_model(click_log, preset=preset, negative_rate=0.5, **SPARK_OPTIONS)
    assert model.training.preset == preset
    assert_models_close(model, train_model(click_log, preset=preset, negative_rate=0.5))


def test_tasks_receive_column_names_and_types_unchanged(spark):
    def read_frames(partition):
        return [pl.DataFrame(batch.table) for batch in partition.read_batches()]

    # Spark has no unsigned integers, and treats a dot in a column name as struct member access.
    polars_frame = pl.select(pl.int_range(25_000, dtype=pl.UInt16).alias("user.id"))
    polars_frame = polars_frame.with_columns(time=pl.from_epoch(pl.col("user.id").cast(pl.Int64)))
    rows = collect_from_tasks(spark, polars_frame, read_frames)
    assert rows.sort("user.id").equals(polars_frame)

    rows = collect_from_tasks(spark, spark.range(3).toDF("user.id"), read_frames)
    assert rows["user.id"].sort().to_list() == [0, 1, 2]


@pytest.mark.parametrize("file_format", ["parquet", "csv", "jsonl"])
def test_uri_with_inferred_spec_matches_local_engine(file_format, spark, train_model, tmp_path):
    root_directory = tmp_path / "log"
    for index, rows in enumerate(create_all_field_kinds_log(3000).iter_slices(1000)):
        # A Hive partition directory whose value needs percent-decoding and contains a space.
        directory = root_directory / f"zone=a%2F {index}"
        directory.mkdir(parents=True)
        if file_format == "csv":
            # A byte order mark, a title line and CRLF line endings test the dialect detection.
            text = "\ufeffA title\r\n\r\n" + rows.write_csv(separator=";", line_terminator="\r\n")
            (directory / f"{index}.csv.gz").write_bytes(gzip.compress(text.encode()))
        elif file_format == "jsonl":
            rows.write_ndjson(directory / f"{index}.jsonl")
        else:
            rows.write_parquet(directory / f"{index}.parquet")
    # An empty file that sorts first, which format detection must skip.
    (root_directory / "zone=a%2F 0" / "0-empty").touch()

    model = train_model(root_directory.as_uri(), spec=None, **SPARK_OPTIONS)

    assert "zone" in model.spec.field_names
    assert_models_close(model, train_model(root_directory, spec=None))


@settings(max_examples=4)
@given(rows=st.lists(ROW_STRATEGY, min_size=40, max_size=60))
def test_spark_batch_predictions_match_request_predictions(rows, spark, all_field_kinds_model):
    model_bytes = serialize_model(all_field_kinds_model)

    def predict_partition(partition):
        model = deserialize_model(model_bytes, source="model")
        return [
            predict_batch(model, batch).with_columns(row=pl.Series(batch.get_column("row")))
            for batch in partition.read_batches(ALL_FIELD_KINDS_SPEC)
        ]

    # The column "row" holds the row index, to restore the order after Spark's shuffle.
    frame = spark.createDataFrame(rows_to_table(rows).append_column("row", [range(len(rows))]))
    predictions = collect_from_tasks(spark, frame, predict_partition).sort("row").drop("row")
    expected = predict_via_request(all_field_kinds_model, context={}, candidates=rows)
    assert_allclose(predictions, expected, rtol=1e-4)


def test_invalid_label_is_reported_with_its_line(spark, train_model, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(create_all_field_kinds_log(100).write_csv() + "maybe,,,,,,,,\n")
    with pytest.raises(ValueError, match=r'log\.csv line 102: click is "maybe"'):
        train_model(path, **SPARK_OPTIONS)
    # When Spark reads the file, lines have no numbers, so the message quotes the line instead.
    with pytest.raises(ValueError, match=r'log\.csv line "maybe,,,,,,,,": click is "maybe"'):
        train_model(path.as_uri(), **SPARK_OPTIONS)


def test_uri_with_invalid_utf8_is_rejected(spark, train_model, tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes(b"click,site\n1,caf\xe9\n")
    with pytest.raises(ValueError, match=r"log\.csv has a line that is not UTF-8"):
        train_model(path.as_uri(), spec=None, **SPARK_OPTIONS)


def test_uris_with_different_headers_are_rejected(spark, train_model, tmp_path):
    click_log = create_all_field_kinds_log(100)
    click_log.write_csv(tmp_path / "log.csv")
    # Swap the second and third columns.
    click_log.select(pl.nth(0, 2, 1), pl.nth(range(3, 9))).write_csv(tmp_path / "other.csv")
    uris = [(tmp_path / name).as_uri() for name in ("log.csv", "other.csv")]
    with pytest.raises(ValueError, match="files with different headers"):
        train_model(uris, skip_bad_rows=True, **SPARK_OPTIONS)


def test_missing_uri_is_reported(spark, train_model, tmp_path):
    with pytest.raises(BayesctrError, match=r"Spark failed: .*missing-file"):
        train_model((tmp_path / "missing-file").as_uri(), **SPARK_OPTIONS)


@pytest.mark.parametrize("options", [{}, {"spec": None}], ids=["fixed spec", "inferred spec"])
def test_empty_frame_is_rejected(options, spark, train_model):
    with pytest.raises(ValueError, match="the data frame has no rows"):
        train_model(create_all_field_kinds_log(10)[:0], **options, **SPARK_OPTIONS)


def test_file_missing_on_one_executor_is_reported(spark, tmp_path):
    class DatasetMissingOnSecondTask(Dataset):
        @property
        def local_paths(self):
            is_first_task = TaskContext.get().partitionId() == 0
            return [] if is_first_task else [tmp_path / "missing.csv"]

    def read_all_rows(dataset, communicator):
        with communicator.propagate_errors():
            list(dataset.read_batches())

    create_all_field_kinds_log(100).write_csv(tmp_path / "log.csv")
    spark_dataset = SparkDataset(spark, tmp_path / "log.csv")
    spark_dataset.full_dataset.__class__ = DatasetMissingOnSecondTask
    with pytest.raises(ValueError, match=r"The executor on .* has no .*missing\.csv"):
        run_barrier_stage(
            spark_dataset, TASK_COUNT, task_function=read_all_rows, driver_function=read_all_rows
        )


def test_insufficient_or_busy_task_slots_are_reported(spark, train_model, click_log):
    # PySpark has no public way to change this setting in a running session.
    spark_settings = spark.sparkContext._jsc.sc().conf()
    spark_settings.set(REGISTRATION_TIMEOUT_KEY, "2s")
    try:
        message = r"needs 3 task slots, and Spark has 2\. Lower"
        with pytest.raises(BayesctrError, match=message):
            train_model(click_log, tasks=3)
        with ThreadPoolExecutor() as executor:
            # Occupy one task slot for 6 seconds.
            executor.submit(spark.sparkContext.parallelize([6], numSlices=1).foreach, time.sleep)
            wait_until(spark.sparkContext.statusTracker().getActiveJobsIds)
            with pytest.raises(BayesctrError, match="not had 2 free task slots"):
                train_model(click_log, tasks=2)
    finally:
        spark_settings.remove(REGISTRATION_TIMEOUT_KEY)


@pytest.mark.skipif(not DEFAULT_DATA_DIRECTORY.is_dir(), reason="no samples of public click logs")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["avazu", "ipinyou"])
def test_logloss_on_public_dataset_matches_local_engine(name, spark):
    dataset = PUBLIC_DATASETS[name]
    (train_file,) = dataset.train_files

    def measure_logloss(**options):
        train_path = DEFAULT_DATA_DIRECTORY / train_file
        model = bayesctr.train(train_path, sweeps=300, progress=False, **options)
        return model.evaluate(DEFAULT_DATA_DIRECTORY / dataset.test_file)["logloss"]

    assert measure_logloss(**SPARK_OPTIONS) == pytest.approx(measure_logloss(), abs=0.001)


@pytest.mark.slow
def test_training_resumes_to_same_model_after_executor_loss(spark, train_model, tmp_path, capsys):
    path = tmp_path / "log.csv"
    create_all_field_kinds_log(5000).write_csv(path)
    options = {"sweeps": 150, "draws": 32, **SPARK_OPTIONS}

    def kill_executor_after_checkpoints():
        # Each `.npy` file belongs to a checkpoint of the running job.
        wait_until(lambda: len(list(tmp_path.glob("job-*/*.npy"))) > 3)
        kill_one_executor()

    expected_model = train_model(path, **options)
    with ThreadPoolExecutor() as thread_executor:
        kill_future = thread_executor.submit(kill_executor_after_checkpoints)
        model = train_model(path, checkpoints=tmp_path, checkpoint_seconds=0, **options)
        kill_future.result()
    assert "Spark lost a task" in capsys.readouterr().err
    assert serialize_model(model) == serialize_model(expected_model)


@pytest.mark.slow
def test_spark_submit_trains_and_publishes(cli):
    cli.run("simulate", "--rows", 3000, "--out", "log.csv")
    (cli.directory / "run.py").write_text("from bayesctr.cli import main; main()")
    submit_command = [Path(sys.executable).with_name("spark-submit"), "--master", "local[2]"]
    train_arguments = ["train", "log.csv", "--engine", "spark", "--sweeps", "20", "--publish"]
    process = subprocess.run(
        [*submit_command, "run.py", *train_arguments],
        cwd=cli.directory,
        env=cli.environment | {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert "Published version 1" in process.stdout
    assert "Spark runs 2 tasks" in process.stdout
    assert "20/20 sweeps" in process.stdout


def test_train_reports_missing_prerequisites(cli):
    command = ("train", "log.csv", "--engine", "spark")
    unreachable_master = f"spark://127.0.0.1:{find_free_port()}"
    assert "Cannot reach" in cli.run_expecting_failure(*command, "--master", unreachable_master)
    assert "expected local[N]" in cli.run_expecting_failure(*command, "--master", "cluster")

    cli.environment["JAVA_HOME"] = str(cli.directory)  # A directory without bin/java.
    assert "Install Java 17" in cli.run_expecting_failure(*command)

    # Make `import pyspark` fail in the subprocess.
    (cli.directory / "sitecustomize.py").write_text("import sys; sys.modules['pyspark'] = None")
    cli.environment["PYTHONPATH"] = str(cli.directory)
    assert "pip install '.[spark]'" in cli.run_expecting_failure(*command)
