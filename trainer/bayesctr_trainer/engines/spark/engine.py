"""Train on Spark's tasks, and resume from the last checkpoint when a task is lost."""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.datasets.sampling import RowSample, merge_samples, sample_rows
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec, resolve_spec
from bayesctr_trainer import pipeline
from bayesctr_trainer.engines.spark.barrier_stage import run_barrier_stage
from bayesctr_trainer.engines.spark.dataset import SparkDataset, collect_results, reduce_on_one_task
from bayesctr_trainer.engines.spark.session import (
    SPARK_ERRORS,
    get_root_cause,
    open_session,
    wait_for_task_slots,
)
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import ProgressCallback, TrainingOptions

MAX_CONSECUTIVE_FAILURES = 4
"""Training fails after this many lost tasks without a new checkpoint in between."""

_MISSING_INSTALLATION_PATTERN = re.compile("ModuleNotFoundError|Cannot run program")


class SparkEngine:
    """The training engine in which each Spark task holds a partition of the rows.

    A *task slot* is Spark's capacity to run one task. The constructor waits for `options.tasks`
    slots or, if that is None, until the number of slots is stable.

    Args:
        session: Running Spark session.
        source: Paths or URIs of the click log, or a data frame.
        read_options: How to read the rows.
        options: The training options.

    Attributes:
        dataset: The driver's view of the training data. To exclude the newest archived rows, assign
            `dataset.with_archive_end_offset(...)` to it before calling `fit_model`.
    """

    def __init__(
        self,
        session: SparkSession,
        source: Any,
        read_options: ReadOptions,
        options: TrainingOptions,
    ) -> None:
        self._session = session
        self._options = options
        self._spark_dataset = SparkDataset(session, source, read_options)
        self.dataset = self._spark_dataset.full_dataset
        self._min_task_count = options.tasks or 1
        self._task_count = wait_for_task_slots(session, self._min_task_count, options.tasks)

    def resolve_spec(
        self, spec: str | Path | None, label: str | None, ignore: Sequence[str]
    ) -> ResolvedSpec:
        """Load a feature spec, or infer one from a sample of the rows.

        For inference, every task samples its partition, and then one task merges the samples.

        Args:
            spec: Path of a spec file or name of a built-in spec, or None to infer the spec.
            label: Name of the label column, or None to take it from the spec or detect it.
            ignore: Names of the columns to exclude.

        Returns:
            The spec to pass to `fit_model`.
        """
        if spec is not None:
            return resolve_spec(self.dataset, spec, label, ignore)
        row_samples_frame = self._get_spark_dataset().map_partitions(
            self._task_count, partial(sample_rows, partition_count=self._task_count), barrier=False
        )
        spec_frame = reduce_on_one_task(
            row_samples_frame, partial(_infer_spec, self.dataset, label, ignore)
        )
        resolved_spec: ResolvedSpec = collect_results(spec_frame)[0]
        return resolved_spec

    def fit_model(
        self, resolved_spec: ResolvedSpec, checkpoints: Checkpoints, progress: ProgressCallback
    ) -> pipeline.TrainingResult:
        """Run the training pipeline in a barrier stage, restarting the stage if a task is lost.

        The number of tasks and each restart are reported on standard error.

        Args:
            resolved_spec: The fields to train on.
            checkpoints: The driver's checkpoint store. It must stay open until the result's
                `build_model` returns.
            progress: Receives the number of rows read, and then the number of sweeps completed.

        Returns:
            The result, whose `build_model` method creates the model.

        Raises:
            BayesctrError: If a task is lost `MAX_CONSECUTIVE_FAILURES` times with no new checkpoint
                in between, or if too few task slots remain to restart the stage.
        """
        fit_on_task = partial(_fit_on_task, resolved_spec, self._options)

        def fit_on_driver(dataset: Dataset, communicator: Communicator) -> pipeline.TrainingResult:
            options = replace(self._options, threads=1)  # The driver holds no rows.
            result = pipeline.fit_model(
                dataset, resolved_spec, options, communicator, checkpoints, progress
            )
            assert result is not None  # The result is None only on non-root processes.
            return result

        failure_count = 0
        while True:
            checkpointed_sweep_count = len(checkpoints.losses)  # One loss value per sweep.
            noun = "tasks" if self._task_count > 1 else "task"
            print(f"Spark runs {self._task_count} {noun}.", file=sys.stderr)
            try:
                return run_barrier_stage(
                    self._get_spark_dataset(), self._task_count, fit_on_task, fit_on_driver
                )
            except ConnectionError as error:
                has_new_checkpoint = len(checkpoints.losses) != checkpointed_sweep_count
                failure_count = 1 if has_new_checkpoint else failure_count + 1
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    raise BayesctrError(
                        f"Spark lost a task {failure_count} consecutive times: {error}. If the "
                        "task ran out of memory, increase spark.executor.memoryOverhead or add "
                        "executors. The same command resumes from the last checkpoint."
                    ) from error
                print(f"Spark lost a task: {error}. Restarting all tasks.", file=sys.stderr)
            self._task_count = wait_for_task_slots(
                self._session, self._min_task_count, self._task_count
            )

    def _get_spark_dataset(self) -> SparkDataset:
        """Return the rows for the tasks, limited to the archive end offset of `dataset`."""
        return self._spark_dataset.with_archive_end_offset(self.dataset.archive_end_offset)


@contextmanager
def open_spark_engine(
    source: Any, read_options: ReadOptions, options: TrainingOptions, master: str | None
) -> Iterator[SparkEngine]:
    """Create a Spark engine, starting a session for the `with` block if none is running.

    Args:
        source: Paths or URIs of the click log, or a data frame. A Spark data frame's own session is
            used.
        read_options: How to read the rows.
        options: The training options.
        master: Master URL for a new session, or None for the default.

    Yields:
        The engine.

    Raises:
        BayesctrError: Wraps any exception that Spark raises, including in the `with` block.
    """
    # PySpark requires pandas and warns about its version, but this engine uses only Arrow.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    session_context: AbstractContextManager[SparkSession] = (
        nullcontext(source.sparkSession) if isinstance(source, DataFrame) else open_session(master)
    )
    try:
        with session_context as session:
            yield SparkEngine(session, source, read_options, options)
    except SPARK_ERRORS as error:
        message = f"Spark failed: {get_root_cause(error)}."
        if _MISSING_INSTALLATION_PATTERN.search(str(error)):
            message += " Executors need Python with bayesctr[spark]: see docs/guides/spark.md."
        raise BayesctrError(message) from error


# These functions run on executors. They are not methods, because an engine cannot be pickled.


def _infer_spec(
    dataset: Dataset, label: str | None, ignore: Sequence[str], row_samples: list[RowSample]
) -> ResolvedSpec:
    """Infer the spec of `dataset` from `row_samples`, which has one item for each partition."""
    if not row_samples:  # Spark runs no tasks for a data frame that it knows to be empty.
        raise dataset.create_empty_error()
    return resolve_spec(merge_samples(dataset, row_samples), None, label, ignore)


def _fit_on_task(
    resolved_spec: ResolvedSpec,
    options: TrainingOptions,
    partition: Dataset,
    communicator: Communicator,
) -> None:
    """Run the training pipeline on one partition, by default with `spark.task.cpus` threads."""
    task_options = replace(options, threads=options.threads or int(TaskContext.get().cpus()))
    # Only the driver reads and writes checkpoints.
    unused_checkpoints = Checkpoints(Path(), interval_seconds=0)
    pipeline.fit_model(
        partition, resolved_spec, task_options, communicator, unused_checkpoints, lambda *_: None
    )
