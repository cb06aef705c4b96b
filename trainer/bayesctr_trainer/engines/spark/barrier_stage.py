"""Run one function on all tasks of a Spark barrier stage and another on the driver.

A barrier stage runs all its tasks concurrently. The tasks and the driver exchange arrays through a
`TcpCommunicator`, in which the driver is the root process (`process_rank` 0).
"""

import re
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from pyspark import SparkContext, TaskContext, inheritable_thread_target
from pyspark.sql import DataFrame, SparkSession

from bayesctr_common.distributed.communicator import ROOT_RANK
from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer.engines.spark.dataset import SparkDataset, collect_results
from bayesctr_trainer.engines.spark.session import (
    SPARK_ERRORS,
    get_registration_timeout_seconds,
    get_root_cause,
    is_local_mode,
)
from bayesctr_trainer.engines.spark.tcp_communicator import RendezvousInfo, TcpCommunicator

_FAILURE_REPORT_TIMEOUT_SECONDS = 15
"""Time to wait for Spark to report why a task disconnected."""
_CANCEL_GRACE_SECONDS = 2
"""Time to wait for the tasks to finish before their job is canceled."""

_PERMANENT_FAILURE_PATTERN = re.compile("Traceback|Cannot run")
"""Matches a Python exception in a task, or an executor that cannot start Python."""
_LOST_TASK_PATTERN = re.compile(r"ExecutorLostFailure [^)]*\)|Python worker exited \w+")
"""Matches the part of Spark's message that reports a terminated executor or Python process."""


def run_barrier_stage[Result](
    spark_dataset: SparkDataset,
    task_count: int,
    task_function: Callable[[Dataset, TcpCommunicator], object],
    driver_function: Callable[[Dataset, TcpCommunicator], Result],
) -> Result:
    """Run all tasks at the same time, with a communicator whose root is the driver.

    Args:
        spark_dataset: Rows to partition among the tasks.
        task_count: Number of tasks.
        task_function: Called on each task with its partition and its communicator. It must be
            picklable, and its result is discarded.
        driver_function: Called on the driver with an empty dataset and the root's communicator.

    Returns:
        The result of `driver_function`.

    Raises:
        ConnectionError: If a task was lost. Running the stage again may succeed.
        BayesctrError: If a task raised a `BayesctrError`, or if the tasks could not start or
            connect.
    """
    advertised_host, bind_host = _get_driver_hosts(spark_dataset.session)
    with closing(TcpCommunicator(ROOT_RANK, task_count, bind_host)) as communicator:
        rendezvous = communicator.create_rendezvous(advertised_host)
        stage = spark_dataset.map_partitions(
            task_count, partial(_run_task, rendezvous, task_function), barrier=True
        )
        full_dataset = spark_dataset.full_dataset
        with _run_in_background(stage, communicator, full_dataset) as check_job:
            communicator.accept_tasks(rendezvous, check_job)
            empty_dataset = full_dataset.with_batch_loaders(lambda _: [])
            return driver_function(empty_dataset, communicator)


def _get_driver_hosts(session: SparkSession) -> tuple[str, str]:
    """Return the host at which the tasks reach the driver, and the host that it listens on."""
    if is_local_mode(session):
        return "127.0.0.1", "127.0.0.1"
    # Spark puts IPv6 addresses in brackets.
    advertised_host = session.conf.get("spark.driver.host").strip("[]")
    bind_host = session.conf.get("spark.driver.bindAddress", advertised_host).strip("[]")
    return advertised_host, bind_host


def _run_task(
    rendezvous: RendezvousInfo,
    task_function: Callable[[Dataset, TcpCommunicator], object],
    partition: Dataset,
) -> None:
    """On an executor, connect to the other processes and call `task_function`."""
    process_rank = TaskContext.get().partitionId() + 1  # The driver has rank 0.
    try:
        communicator = TcpCommunicator.connect_task(rendezvous, process_rank)
    except OSError as error:
        driver_host, _ = rendezvous.root_address
        raise BayesctrError(
            f"A Spark task could not connect: {error}. Allow executors to reach each other and "
            f"{driver_host} (spark.driver.host) on any TCP port."
        ) from error
    # A ConnectionError means that another process failed. That process reports the cause.
    with closing(communicator), suppress(ConnectionError):
        task_function(partition, communicator)


@contextmanager
def _run_in_background(
    stage: DataFrame, communicator: TcpCommunicator, full_dataset: Dataset
) -> Iterator[Callable[[], None]]:
    """Run `stage` as a Spark job on another thread, and cancel it when the `with` block ends.

    Yield a function to call periodically while the tasks connect. It raises if the job has ended,
    or if the job has had no running task for `spark.scheduler.maxRegisteredResourcesWaitingTime`.
    A `ConnectionError` in the `with` block is replaced by the result of `_diagnose_disconnection`.
    `full_dataset` is used only to report an empty input.
    """
    session = stage.sparkSession
    spark_context = session.sparkContext
    job_group = f"bayesctr-{secrets.token_hex(4)}"
    timeout_seconds = get_registration_timeout_seconds(session)
    last_active_time = time.monotonic()

    def run_job() -> list[Any]:
        spark_context.setJobGroup(job_group, "bayesctr train", interruptOnCancel=True)
        try:
            return collect_results(stage)
        except BaseException:
            communicator.shutdown_sockets()  # Unblocks the driver if it is waiting for a task.
            raise

    def check_job() -> None:
        nonlocal last_active_time
        if job_future.done():
            if not job_future.exception() and not job_future.result():
                # Spark runs no tasks for a data frame that it knows to be empty.
                raise full_dataset.create_empty_error()
            raise ConnectionError("the tasks exited before they connected to the driver")
        if _has_active_tasks(spark_context, job_group):
            last_active_time = time.monotonic()
        elif time.monotonic() > last_active_time + timeout_seconds:
            raise BayesctrError(
                f"Spark has not had {len(communicator.worker_ranks)} free task slots "
                f"simultaneously for {timeout_seconds:g} s. "
                "Stop the session's other jobs, or lower --tasks."
            )

    with ThreadPoolExecutor(1) as thread_executor:
        job_future = thread_executor.submit(inheritable_thread_target(session)(run_job))
        try:
            yield check_job
        except ConnectionError as error:
            communicator.shutdown_sockets()
            raise _diagnose_disconnection(job_future, error) from error
        finally:
            communicator.shutdown_sockets()
            wait([job_future], timeout=_CANCEL_GRACE_SECONDS)
            with suppress(*SPARK_ERRORS, ConnectionError):  # Ctrl-C may have stopped Spark too.
                spark_context.cancelJobGroup(job_group)


def _has_active_tasks(spark_context: SparkContext, job_group: str) -> bool:
    """Return whether any task of the jobs in `job_group` is running."""
    tracker = spark_context.statusTracker()
    for job_id in tracker.getJobIdsForGroup(job_group):
        if job_info := tracker.getJobInfo(job_id):
            for stage_id in job_info.stageIds:
                stage_info = tracker.getStageInfo(stage_id)
                if stage_info and stage_info.numActiveTasks:
                    return True
    return False


def _diagnose_disconnection(job_future: Future[list[Any]], error: ConnectionError) -> BaseException:
    """Return the exception to raise for a disconnected task, based on the Spark job's error.

    The result is a `ConnectionError` if running the stage again may succeed.
    """
    try:
        failure = job_future.exception(_FAILURE_REPORT_TIMEOUT_SECONDS) or error
    except TimeoutError:
        return ConnectionError(error)
    if isinstance(failure, BayesctrError) or _PERMANENT_FAILURE_PATTERN.search(str(failure)):
        return failure
    if match := _LOST_TASK_PATTERN.search(str(failure)):
        return ConnectionError(match[0])
    return ConnectionError(get_root_cause(failure))
