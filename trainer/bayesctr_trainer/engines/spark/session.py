"""Start a Spark session, and query its scheduler.

A *task slot* is the capacity to run one task: `spark.task.cpus` cores of an executor.

This is the only module that may use PySpark's private `_jsc` handle to the JVM.
"""

import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from bayesctr_common.errors import BayesctrError, InputError, quote_value

SPARK_ERRORS = (Py4JError, PySparkException)
"""The base classes of the exceptions that PySpark raises."""

REGISTRATION_TIMEOUT_KEY = "spark.scheduler.maxRegisteredResourcesWaitingTime"
"""The Spark setting for the *registration timeout*: how long training waits for task slots."""

_DEFAULT_REGISTRATION_TIMEOUT = "30s"
_STABLE_SLOT_COUNT_SECONDS = 3
"""Time without a change in the slot count after which the cluster is assumed to have started."""
_POLL_INTERVAL_SECONDS = 0.1
_MASTER_CONNECT_TIMEOUT_SECONDS = 10
_MILLISECONDS_PER_SECOND = 1000
_MAX_ROOT_CAUSE_LENGTH = 400
_INSTALL_JAVA_HINT = "Install Java 17 or later (on Debian, default-jre-headless), or set JAVA_HOME."

_MASTER_URL_PATTERN = re.compile(r"local(\[|-cluster\[|$)|spark://|k8s://|yarn$")
_STANDALONE_MASTER_PATTERN = re.compile(r"spark://(?P<host>[\w.-]+):(?P<port>\d+)")
_EXCEPTION_LINE_PATTERN = re.compile(
    r"^(?:: |Caused by: )?([\w.$]+(?:Error|Exception)(?: \w+=\d+)?: .*)", re.MULTILINE
)
"""Matches a line of a stack trace such as "Caused by: java.io.IOException: Broken pipe"."""


@contextmanager
def open_session(master: str | None) -> Iterator[SparkSession]:
    """Use the active Spark session, or start one that stops when the `with` block ends.

    Args:
        master: Master URL for a new session. None selects spark-submit's `--master`, or
            `local[*]` outside spark-submit.

    Yields:
        The session.

    Raises:
        InputError: If `master` is not a master URL.
        BayesctrError: If Java is missing, the master is unreachable, or Spark fails to start.
    """
    if active_session := SparkSession.getActiveSession():
        yield active_session
        return
    builder = SparkSession.builder.config("spark.ui.showConsoleProgress", "false")
    is_spark_submit = "PYSPARK_GATEWAY_PORT" in os.environ
    if not is_spark_submit:  # spark-submit has already started and configured the JVM.
        master = master or "local[*]"
        _check_java()
        _check_master(master)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        builder = builder.appName("bayesctr").config("spark.log.level", "FATAL")
        if master.startswith("local"):
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
            builder = builder.config("spark.ui.enabled", "false")
    try:
        if master:
            builder = builder.master(master)
        session = builder.getOrCreate()
    except SPARK_ERRORS as error:
        hint = "Check --master and Spark's settings."
        if "JAVA_GATEWAY" in str(error):  # The JVM exited during startup.
            hint = _INSTALL_JAVA_HINT
        raise BayesctrError(f"Spark did not start: {get_root_cause(error)}. {hint}") from error
    with session:
        yield session


def get_root_cause(error: BaseException) -> str:
    """Extract the root cause from an error whose message contains a Python or Java stack trace.

    Args:
        error: Exception that Spark raised.

    Returns:
        The last line that names an exception, or else the first line of the message. It has at most
        400 characters and no final period.
    """
    exception_lines: list[str] = _EXCEPTION_LINE_PATTERN.findall(str(error))
    root_cause = exception_lines[-1] if exception_lines else str(error).strip().partition("\n")[0]
    return root_cause[:_MAX_ROOT_CAUSE_LENGTH].rstrip(".")


def is_local_mode(session: SparkSession) -> bool:
    """Return whether the driver's JVM runs the tasks itself, as with the master `local[N]`.

    Args:
        session: Running session.
    """
    return bool(_get_jvm_context(session).isLocal())


def get_registration_timeout_seconds(session: SparkSession) -> float:
    """Return the value of the setting `REGISTRATION_TIMEOUT_KEY`, in seconds.

    Args:
        session: Running session.
    """
    settings = _get_jvm_context(session).conf()
    milliseconds = settings.getTimeAsMs(REGISTRATION_TIMEOUT_KEY, _DEFAULT_REGISTRATION_TIMEOUT)
    return float(milliseconds / _MILLISECONDS_PER_SECOND)


def wait_for_task_slots(
    session: SparkSession, min_task_count: int, target_task_count: int | None
) -> int:
    """Wait for executors to register, because a barrier stage runs all its tasks concurrently.

    Args:
        session: Running session.
        min_task_count: Smallest acceptable number of task slots at the registration timeout.
        target_task_count: Number of task slots at which to stop waiting. With None, wait until the
            slot count is positive and has been stable for `_STABLE_SLOT_COUNT_SECONDS`. Either
            wait ends at the registration timeout, or immediately in local mode.

    Returns:
        The number of tasks to run: the slot count, limited to `target_task_count` if not None.

    Raises:
        BayesctrError: If there are fewer than `min_task_count` slots, or if dynamic allocation is
            enabled.
    """
    if session.conf.get("spark.dynamicAllocation.enabled", "false").lower() == "true":
        raise BayesctrError(
            "Training runs all its tasks concurrently, which dynamic allocation cannot guarantee. "
            "Set spark.dynamicAllocation.enabled=false, and set spark.executor.instances."
        )
    slot_count = _poll_slot_count(session, target_task_count)
    if slot_count < min_task_count:
        noun = "task slots" if min_task_count > 1 else "task slot"
        hint = "Lower --tasks, or add executor cores." if slot_count else "Add executor cores."
        raise BayesctrError(
            f"Training needs {min_task_count} {noun}, and Spark has {slot_count}. {hint} "
            f"If executors are slow to start, increase {REGISTRATION_TIMEOUT_KEY}."
        )
    return min(slot_count, target_task_count) if target_task_count else slot_count


def _poll_slot_count(session: SparkSession, target_slot_count: int | None) -> int:
    """Poll the number of task slots, and return it once it reaches `target_slot_count`.

    If `target_slot_count` is None, return the count once it is positive and stable. At the
    registration timeout, return the current count. In local mode there are no executors to wait
    for, so the timeout is 0.
    """
    jvm_context = _get_jvm_context(session)
    resource_profile = jvm_context.resourceProfileManager().defaultResourceProfile()
    timeout_seconds = 0 if is_local_mode(session) else get_registration_timeout_seconds(session)
    last_change_time = time.monotonic()
    deadline = last_change_time + timeout_seconds
    previous_slot_count = 0
    while True:
        slot_count = int(jvm_context.maxNumConcurrentTasks(resource_profile))
        now = time.monotonic()
        if slot_count != previous_slot_count:
            previous_slot_count = slot_count
            last_change_time = now
        if target_slot_count:
            is_ready = slot_count >= target_slot_count
        else:
            is_ready = slot_count > 0 and now > last_change_time + _STABLE_SLOT_COUNT_SECONDS
        if is_ready or now >= deadline:
            return slot_count
        time.sleep(_POLL_INTERVAL_SECONDS)


def _get_jvm_context(session: SparkSession) -> Any:
    """Return a Py4J proxy of the Scala `SparkContext`, which has methods that PySpark lacks."""
    return session.sparkContext._jsc.sc()


def _check_java() -> None:
    """Raise a `BayesctrError` if Spark would not find a Java executable."""
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{java_home}/bin/java" if java_home else "java"):
        variable = "JAVA_HOME" if java_home else "PATH"
        raise BayesctrError(f"Spark needs Java, which is not in {variable}. {_INSTALL_JAVA_HINT}")


def _check_master(master: str) -> None:
    """Reject a malformed master URL, or a standalone master that accepts no connection."""
    if not _MASTER_URL_PATTERN.match(master):
        raise InputError(
            f"--master is {quote_value(master)}, "
            "expected local[N], spark://HOST:PORT, yarn or k8s://URL."
        )
    if match := _STANDALONE_MASTER_PATTERN.fullmatch(master):
        address = (match["host"], int(match["port"]))
        try:  # Spark itself would retry for a minute before failing.
            socket.create_connection(address, timeout=_MASTER_CONNECT_TIMEOUT_SECONDS).close()
        except OSError as error:
            raise BayesctrError(f"Cannot reach {master}: {error}. Check --master.") from error
