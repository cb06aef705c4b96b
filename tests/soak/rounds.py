"""Run the phases of the soak test: an overload, rounds of faults in random order, and the audit."""

import random
import time
from collections import Counter

from bayesctr_service.warmup import compile_service_kernels
from bayesctr_trainer.online.warmup import compile_learner_kernels
from tests.soak.audit import run_audit
from tests.soak.check_results import CheckResult
from tests.soak.disk import create_small_disk
from tests.soak.faults import FaultInjector
from tests.soak.memory import MemoryMonitor
from tests.soak.overload import run_overload_test
from tests.soak.process_group import ProcessGroup
from tests.soak.traffic import TrafficGenerator

LAST_ROUND_SECONDS = 60
"""The time that is reserved for the last round of faults, out of the total duration."""

_VERSION_COMMAND_PROBABILITY = 0.4
"""The probability of starting a version command (`publish` or `rollback`) before a fault."""


def run_soak_test(directory, model_path, minutes, seed):
    """Run the soak test, and return a list of `CheckResult`s.

    Args:
        directory: Working directory, which receives the application logs.
        model_path: Model file to serve.
        minutes: Approximate duration. The last round always runs, even with 0.
        seed: Seed of the traffic and of the order, targets and durations of the faults.
    """
    compile_service_kernels()
    compile_learner_kernels()
    deadline = time.monotonic() + 60 * minutes
    disk_megabytes = round(16 + 4 * minutes)  # The archive grows with the duration.
    with (
        create_small_disk(directory / "disk", size_megabytes=disk_megabytes) as disk,
        ProcessGroup(directory, model_path, disk).run_processes() as process_group,
    ):
        traffic = TrafficGenerator(process_group.replicas, seed)
        scheduler = FaultScheduler(process_group, traffic, random.Random(seed))
        with traffic.send_in_background():
            process_group.wait_for_learning_progress()
            replica = process_group.replicas[0]
            with replica.allow_downtime():
                overload_seconds = min(2 + 2 * minutes, 20)
                overload_results = run_overload_test(replica.port, overload_seconds)
            scheduler.run_rounds(deadline - LAST_ROUND_SECONDS)
            scheduler.run_last_round()
        return [
            *scheduler.summarize_faults(),
            *traffic.check_responses(),
            *run_audit(process_group, traffic),
            *scheduler.memory_monitor.check_all_components(),
            *overload_results,
        ]


class FaultScheduler:
    """Inject faults in rounds. A round contains every fault once.

    Args:
        process_group: Running `ProcessGroup`.
        traffic: Running `TrafficGenerator`.
        rng: `random.Random` that chooses the order, targets and durations of the faults, the pauses
            between them, and the version commands.

    Attributes:
        memory_monitor: `MemoryMonitor` that records the memory use after each fault.
    """

    def __init__(self, process_group, traffic, rng):
        self._process_group = process_group
        self._rng = rng
        self._fault_counts = Counter()
        self._injector = FaultInjector(process_group, traffic, rng)
        self.memory_monitor = MemoryMonitor(process_group)

    def run_rounds(self, deadline):
        """Run rounds of faults, with concurrent `publish` and `rollback` commands.

        Args:
            deadline: Value of `time.monotonic()` after which no new fault starts.
        """
        faults = self._injector.list_publisher_faults() + self._injector.list_server_faults()
        while time.monotonic() < deadline:
            for fault in self._shuffle_faults(faults):
                if time.monotonic() >= deadline:
                    return
                if self._rng.random() < _VERSION_COMMAND_PROBABILITY:
                    self._start_random_version_command()
                self._inject_fault(fault)
                time.sleep(self._rng.uniform(0, 2))

    def run_last_round(self):
        """Inject each fault once.

        The publisher faults and a final `rollback` come first. The faults of the replicas, the
        learners, Redis and the disk therefore affect the version that the audit checks.
        """
        self._injector.is_last_round = True
        for fault in self._injector.list_publisher_faults():
            self._inject_fault(fault)
        self._process_group.wait_for_version_command_exit()
        self._process_group.version_command.start("rollback")
        for fault in self._shuffle_faults(self._injector.list_server_faults()):
            self._inject_fault(fault)
        self._process_group.wait_for_version_command_exit()

    def summarize_faults(self):
        """Yield informational `CheckResult`s on the faults, the disk and the version changes."""
        # A fault's name is `<action>_<target>`, such as `kill_redis`.
        for action in ("kill", "suspend", "restart", "fill"):
            target_counts = [
                f"{fault_name.removeprefix(f'{action}_')} {count}"
                for fault_name, count in sorted(self._fault_counts.items())
                if fault_name.startswith(f"{action}_")
            ]
            yield CheckResult(f"Faults: {action}", ", ".join(target_counts))
        yield CheckResult("Archive disk", self._process_group.disk.description)
        version_command = self._process_group.version_command
        # `publish` prints "Published version N". `rollback` prints "Version N is live" unless the
        # version must first catch up on feedback, and those rollbacks are not counted.
        publish_count = len(version_command.find_log_lines("Published"))
        rollback_count = len(version_command.find_log_lines(" is live"))
        yield CheckResult("Versions", f"{publish_count} published, {rollback_count} rolled back")

    def _shuffle_faults(self, faults):
        return self._rng.sample(faults, len(faults))

    def _start_random_version_command(self):
        """Start `publish` or `rollback`, unless the previous command is still running."""
        version_command = self._process_group.version_command
        publish_arguments = ("publish", self._process_group.model_path, "--force")
        arguments = self._rng.choice([publish_arguments, ("rollback",)])
        if not version_command.is_running:
            version_command.start(*arguments)
            time.sleep(self._rng.uniform(0, 2))

    def _inject_fault(self, fault):
        """Log and run the `FaultInjector` method `fault`, and wait until learning resumes."""
        with (self._process_group.directory / "faults.log").open("a") as log_file:
            print(time.strftime("%F %T"), fault.__name__, file=log_file)
        fault()
        self._process_group.wait_for_learning_progress()
        self._fault_counts[fault.__name__] += 1
        self.memory_monitor.record_measurements()
