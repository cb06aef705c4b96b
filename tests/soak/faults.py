"""Inject faults into the processes under test."""

import itertools
import signal
import time
from contextlib import suppress

import redis

from tests.soak.process_group import REDIS_ARGUMENTS, STARTUP_TIMEOUT_SECONDS, suspend_process
from tests.support.polling import wait_until

LONG_FAULT_SECONDS = 7
"""A fault duration that exceeds both the learner's lease duration and the Redis client timeout."""

_LONG_FAULT_PROBABILITY = 0.25
_FILLER_VALUE_BYTES = 1024**2
_ARCHIVE_WRITE_ERROR = "cannot be written"
"""A substring of `FeedbackStatus.reason` while the learner cannot write to the archive."""


class FaultInjector:
    """The faults of the soak test, as methods that are named `<action>_<target>`.

    Each method injects its fault and then restores normal operation, except that a killed publisher
    is not restarted. A `suspend_*` method sends SIGSTOP to a process, and SIGCONT later. A standby
    is the learner that does not hold the lease.

    Args:
        process_group: Running `ProcessGroup`.
        traffic: Running `TrafficGenerator`.
        rng: `random.Random` that chooses targets and durations.

    Attributes:
        is_last_round: Whether the last round of faults has started. In earlier rounds, the first
            replica and the first learner are never killed, so that a memory leak can grow to a
            measurable size.
    """

    def __init__(self, process_group, traffic, rng):
        self._process_group = process_group
        self._traffic = traffic
        self._rng = rng
        self.is_last_round = False

    def list_publisher_faults(self):
        """Return the methods that interrupt a `bayesctr publish` command."""
        return [self.kill_publisher, self.suspend_publisher]

    def list_server_faults(self):
        """Return the methods that affect a replica, a learner, Redis or the archive's disk."""
        return [
            self.kill_replica,
            self.kill_learner,
            self.kill_standby,
            self.kill_redis,
            self.suspend_replica,
            self.suspend_learner,
            self.suspend_standby,
            self.suspend_redis,
            self.restart_redis,
            self.fill_redis,
            self.fill_disk,
        ]

    def kill_replica(self):
        """Kill and restart the second replica, or the first replica in the last round."""
        replica = self._process_group.replicas[0 if self.is_last_round else 1]
        with replica.allow_downtime():
            replica.kill()
            replica.start()

    def suspend_replica(self):
        """Suspend a random replica."""
        replica = self._rng.choice(self._process_group.replicas)
        with replica.allow_downtime(), suspend_process(replica.process):
            self._sleep_for_fault_duration()

    def kill_learner(self):
        """Kill the active learner, which holds the lease, and restart it."""
        self._kill_and_restart_learner(self._get_active_learner)

    def kill_standby(self):
        """Kill the standby learner, and restart it."""
        self._kill_and_restart_learner(self._get_standby)

    def suspend_learner(self):
        """Suspend the active learner until the standby has acquired the lease and is learning."""
        with suspend_process(self._get_active_learner().process):
            time.sleep(0.1)  # Wait for an in-flight commit to reach Redis.
            self._process_group.wait_for_learning_progress()
            time.sleep(self._rng.random())

    def suspend_standby(self):
        """Suspend the standby learner."""
        with suspend_process(self._get_standby().process):
            self._sleep_for_fault_duration()

    def kill_redis(self):
        """Kill Redis with SIGKILL, and restart it."""
        self._stop_and_restart_redis(signal.SIGKILL)

    def restart_redis(self):
        """Shut down Redis with SIGTERM, and restart it."""
        self._stop_and_restart_redis(signal.SIGTERM)

    def suspend_redis(self):
        """Suspend Redis."""
        with suspend_process(self._process_group.redis_server.process):
            self._sleep_for_fault_duration()

    def fill_redis(self):
        """Fill Redis to `maxmemory`, wait until the service rejects feedback, and free it later."""
        client = self._process_group.redis_server.client
        initial_rejection_count = self._traffic.rejection_count
        with suppress(redis.OutOfMemoryError):
            for key_index in itertools.count():
                # Writing at offset `_FILLER_VALUE_BYTES` makes Redis allocate about as many bytes.
                client.setrange(f"filler:{key_index}", _FILLER_VALUE_BYTES, "x")
        wait_until(lambda: self._traffic.rejection_count > initial_rejection_count)
        self._sleep_for_fault_duration()
        client.delete(*client.keys("filler:*"))

    def fill_disk(self):
        """Fill the archive's disk, wait for the learner's write error, and free it later."""
        process_group = self._process_group
        learner_pids = [learner.process.pid for learner in process_group.learners]
        with process_group.disk.block_writes(learner_pids):
            # A pause in the feedback makes the learner flush its archive buffer.
            with self._traffic.pause_feedback():
                wait_until(
                    lambda: _ARCHIVE_WRITE_ERROR in (process_group.get_status().reason or "")
                )
            self._sleep_for_fault_duration()

    def kill_publisher(self):
        """Kill a `bayesctr publish` command during its upload."""
        self._start_model_upload()
        self._process_group.version_command.kill()

    def suspend_publisher(self):
        """Suspend a `bayesctr publish` command during its upload."""
        self._start_model_upload()
        with suspend_process(self._process_group.version_command.process):
            self._sleep_for_fault_duration()

    def _get_active_learner(self):
        active_learner, _ = self._process_group.get_active_and_standby_learners()
        return active_learner

    def _get_standby(self):
        _, standby = self._process_group.get_active_and_standby_learners()
        return standby

    def _kill_and_restart_learner(self, get_target):
        """Kill and restart the `LearnerProcess` that `get_target()` returns.

        Before the last round, a target that is the first learner swaps roles with the second.
        """
        if get_target() is self._process_group.learners[0] and not self.is_last_round:
            self.suspend_learner()  # Swap the roles, so that the second learner is the target.
        learner = get_target()
        learner.kill()
        learner.start()
        learner.wait_until_started()

    def _stop_and_restart_redis(self, signal_number):
        server = self._process_group.redis_server
        server.process.send_signal(signal_number)
        server.process.wait(timeout=60)
        self._sleep_for_fault_duration()
        server.start(*REDIS_ARGUMENTS)

    def _start_model_upload(self):
        """Start `bayesctr publish`, and return when Redis has stored the model's first chunk."""
        process_group = self._process_group
        process_group.wait_for_version_command_exit()
        client = process_group.redis_server.client
        # "K$" makes Redis publish a notification for each write to a string key.
        client.config_set("notify-keyspace-events", "K$")
        with client.pubsub(ignore_subscribe_messages=True) as subscription:
            subscription.psubscribe("__keyspace@0__:*:chunk:*")
            process_group.version_command.start("publish", process_group.model_path, "--force")
            wait_until(lambda: subscription.get_message(timeout=5), STARTUP_TIMEOUT_SECONDS)

    def _sleep_for_fault_duration(self):
        """Sleep for 0.2 to 1 s, or before the last round sometimes for `LONG_FAULT_SECONDS`."""
        is_long = self._rng.random() < _LONG_FAULT_PROBABILITY and not self.is_last_round
        time.sleep(LONG_FAULT_SECONDS if is_long else self._rng.uniform(0.2, 1))
