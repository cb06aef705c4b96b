"""Manage the processes under test: Redis, two replicas, two learners and version commands.

A version command is `bayesctr publish` or `bayesctr rollback`.
"""

import signal
import subprocess
from contextlib import ExitStack, contextmanager

import bayesctr
from bayesctr_featurestore.online_store.feedback_status import read_feedback_status
from bayesctr_featurestore.online_store.model_registry import RETAINED_VERSION_COUNT, ModelRegistry
from bayesctr_featurestore.redis_client.client import RedisStore
from tests.support.cli_runner import CliRunner
from tests.support.polling import find_free_port, wait_until
from tests.support.redis_server import RedisServer

STARTUP_TIMEOUT_SECONDS = 180
REDIS_ARGUMENTS = ("--appendfsync", "always", "--save", "", "--maxmemory", "64mb")

_REDIS_TIMEOUT_SECONDS = 5
_MAX_STREAM_BYTES = 10**9
"""The stream size limit for `read_feedback_status`. It exceeds Redis's `maxmemory`."""
# A learner logs the first message when it starts, and the second whenever it acquires the lease.
_LEARNER_STARTED_MESSAGE = "Waiting for the learner lease"
_LEASE_ACQUIRED_MESSAGE = "Learning from"


@contextmanager
def suspend_process(process):
    """Suspend `process`, a `subprocess.Popen`, for the duration of a `with` block."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class ManagedProcess:
    """A `bayesctr` command that can be restarted, with one log file for all of its runs.

    Args:
        cli: `CliRunner` that starts the command.
        name: Name of the log file, without its extension.

    Attributes:
        log_path: File that receives the standard output and standard error.
        process: Most recently started process, or None before `start`.
    """

    def __init__(self, cli, name):
        self._cli = cli
        self.log_path = cli.directory / f"{name}.log"
        self.process = None

    @property
    def is_running(self):
        """Whether the process has started and has not exited."""
        return self.process is not None and self.process.poll() is None

    def start(self, *arguments):
        """Start `bayesctr` with `arguments` in the background."""
        with self.log_path.open("a") as log_file:
            self.process = self._cli.start_process(
                *arguments, stdout=log_file, stderr=subprocess.STDOUT
            )

    def kill(self):
        """Kill the process, if there is one, and wait until it exits."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def find_log_lines(self, text):
        """Return the lines of the log file that contain `text`."""
        return [line for line in self.log_path.read_text().splitlines() if text in line]


class ReplicaProcess(ManagedProcess):
    """A `bayesctr serve` process. The arguments are those of `ManagedProcess`.

    Attributes:
        port: TCP port on 127.0.0.1, which is the same after a restart.
        url: Base URL of the replica.
        uptime_token: Object that identifies the current period in which the replica must respond,
            or None while downtime is allowed. A failed request is an error only if the token was
            the same object before and after the request.
    """

    def __init__(self, cli, name):
        super().__init__(cli, name)
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.uptime_token = None

    def start(self):
        """Start the replica in the background."""
        super().start("serve", "--port", self.port)

    @contextmanager
    def allow_downtime(self):
        """Ignore failed requests during a `with` block, and then wait until a request succeeds."""
        self.uptime_token = None
        yield
        with bayesctr.Client(self.url) as client:
            wait_until(lambda: client.predict({"ad": "ad-1"}), STARTUP_TIMEOUT_SECONDS)
        self.uptime_token = object()


class LearnerProcess(ManagedProcess):
    """A `bayesctr update` process. The arguments are those of `ManagedProcess`."""

    def __init__(self, cli, name):
        super().__init__(cli, name)
        self._start_count = 0

    def start(self):
        """Start the learner in the background."""
        self._start_count += 1
        super().start("update")

    def wait_until_started(self):
        """Wait until the most recently started process is ready to acquire the lease."""
        wait_until(
            lambda: len(self.find_log_lines(_LEARNER_STARTED_MESSAGE)) == self._start_count,
            STARTUP_TIMEOUT_SECONDS,
        )


class ProcessGroup:
    """All processes of one deployment, on loopback.

    Args:
        directory: Working directory, which receives Redis's data and the application logs.
        model_path: Model file to publish.
        disk: Storage for the archive, from `create_small_disk`.

    Attributes:
        redis_server: The Redis server.
        registry: Registry of model versions.
        replicas: The two `ReplicaProcess` objects.
        learners: The two `LearnerProcess` objects.
        version_command: `ManagedProcess` for `publish` and `rollback`, which run one at a time.
        processes: The replicas, the learners and `version_command`.
    """

    def __init__(self, directory, model_path, disk):
        self.directory = directory
        self.model_path = model_path
        self.disk = disk
        self.redis_server = RedisServer(directory)
        self._store = RedisStore(
            self.redis_server.url, namespace="default", timeout_seconds=_REDIS_TIMEOUT_SECONDS
        )
        self.registry = ModelRegistry(self._store)
        cli = CliRunner(directory)
        cli.environment |= {
            "BAYESCTR_REDIS_URL": self.redis_server.url,
            "BAYESCTR_ARCHIVE": disk.archive_uri,
            "BAYESCTR_JOIN_WINDOW_SECONDS": "0.5",
            "BAYESCTR_RETENTION_SECONDS": "120",
        }
        self.replicas = [ReplicaProcess(cli, name) for name in ("replica-1", "replica-2")]
        self.learners = [LearnerProcess(cli, name) for name in ("learner-1", "learner-2")]
        self.version_command = ManagedProcess(cli, "version-command")
        self.processes = [*self.replicas, *self.learners, self.version_command]

    @contextmanager
    def run_processes(self):
        """Start all servers, and yield this group once they are ready. Kill them on exit."""
        with ExitStack() as stack:
            self.redis_server.start(*REDIS_ARGUMENTS)
            for process in (self.redis_server, *self.processes):
                stack.callback(process.kill)
            stack.callback(self._store.close)
            # Publish as many versions as the registry retains. Each later version then replaces an
            # old one, and does not increase Redis's memory use.
            for _ in range(RETAINED_VERSION_COUNT):
                self.registry.publish_model(self.model_path.read_bytes(), note="")
            # Leaving `allow_downtime` waits until the replica responds.
            with self.replicas[0].allow_downtime(), self.replicas[1].allow_downtime():
                for process in self.replicas + self.learners:
                    process.start()
            for learner in self.learners:
                learner.wait_until_started()
            yield self

    def get_status(self):
        """Return the current `FeedbackStatus`."""
        return read_feedback_status(self._store, _MAX_STREAM_BYTES)

    def get_active_and_standby_learners(self):
        """Return the active learner, which acquired the lease most recently, and the standby."""
        # Log lines start with a timestamp, so they sort chronologically. A learner that has never
        # held the lease has an empty list as its key, which is the lowest.
        return sorted(
            self.learners,
            key=lambda learner: learner.find_log_lines(_LEASE_ACQUIRED_MESSAGE)[-1:],
            reverse=True,
        )

    def wait_for_version_command_exit(self):
        """Wait until no `publish` or `rollback` command is running."""
        wait_until(lambda: not self.version_command.is_running, STARTUP_TIMEOUT_SECONDS)

    def wait_for_learning_progress(self):
        """Wait until the number of learned impressions increases."""
        initial_count = self.get_status().learned_impressions
        wait_until(lambda: self.get_status().learned_impressions > initial_count)
