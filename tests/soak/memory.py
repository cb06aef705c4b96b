"""Detect memory leaks in Redis and in the longest-running replica and learner."""

import time
from collections import defaultdict

import numpy as np
import psutil

from tests.soak.check_results import CheckResult

MAX_GROWTH_MEGABYTES = {"replica": 10, "learner": 25, "Redis": 3}
"""The largest memory growth that passes the check, for each component."""
MIN_LIFETIME_SECONDS = 150
"""The minimum time that a process must have run for its memory growth to be checked."""

_RESAMPLED_POINT_COUNT = 300


class MemoryMonitor:
    """Record the memory use of the processes of a `ProcessGroup` over time.

    Args:
        process_group: Running `ProcessGroup`.
    """

    def __init__(self, process_group):
        self._process_group = process_group
        # `_measurements[component][process]` is a list of (monotonic seconds, megabytes) pairs.
        self._measurements = {component: defaultdict(list) for component in MAX_GROWTH_MEGABYTES}

    def record_measurements(self):
        """Record the current memory use of each replica, each learner and Redis."""
        timestamp = time.monotonic()
        processes_by_component = {
            "replica": self._process_group.replicas,
            "learner": self._process_group.learners,
        }
        for component, managed_processes in processes_by_component.items():
            for managed_process in managed_processes:
                process = managed_process.process
                self._measurements[component][process].append(
                    (timestamp, _get_private_megabytes(process))
                )
        # All Redis processes share the key None, because leaked data persists across a restart.
        redis_megabytes = _get_redis_megabytes(self._process_group.redis_server.client)
        self._measurements["Redis"][None].append((timestamp, redis_megabytes))

    def check_all_components(self):
        """Return a `CheckResult` for each component, from its most often measured process."""
        return [
            check_memory_growth(component, max(measurements_by_process.values(), key=len))
            for component, measurements_by_process in self._measurements.items()
        ]


def check_memory_growth(component, measurements):
    """Check the memory growth from the middle third of a process's lifetime to the last third.

    The first third is ignored as warm-up. Each third is summarized by its lower quartile, which a
    leak raises but temporary allocations do not. If the lifetime is less than
    `MIN_LIFETIME_SECONDS`, the result is only informational.

    Args:
        component: Key of `MAX_GROWTH_MEGABYTES`.
        measurements: (seconds, megabytes) pairs in chronological order.
    """
    name = f"Memory: {component}"
    timestamps, megabytes = np.transpose(measurements)
    lifetime_seconds = np.ptp(timestamps)
    if lifetime_seconds < MIN_LIFETIME_SECONDS:
        details = f"{megabytes[-1]:.1f} MB; {lifetime_seconds:.0f} s is too short to measure growth"
        return CheckResult(name, details)
    # Resample at equal intervals, so that each third covers the same duration.
    uniform_timestamps = np.linspace(timestamps[0], timestamps[-1], _RESAMPLED_POINT_COUNT)
    megabytes_by_third = np.interp(uniform_timestamps, timestamps, megabytes).reshape(3, -1)
    _, middle_megabytes, last_megabytes = np.percentile(megabytes_by_third, 25, axis=1)
    return CheckResult(
        name=name,
        details=(
            f"{middle_megabytes:.1f} MB in the middle third and {last_megabytes:.1f} MB in the "
            f"last third of {lifetime_seconds / 60:.1f} minutes"
        ),
        passed=bool(last_megabytes - middle_megabytes <= MAX_GROWTH_MEGABYTES[component]),
    )


def _get_private_megabytes(process):
    """Return the resident memory in MB, excluding mapped files, whose pages Linux may evict."""
    memory_info = psutil.Process(process.pid).memory_info()
    return (memory_info.rss - memory_info.shared) / 1e6


def _get_redis_megabytes(client):
    """Return Redis's `used_memory` in MB, excluding the model chunks that have a TTL.

    A publisher that is killed during an upload leaves such chunks, which expire after an hour.
    """
    expiring_keys = [key for key in client.keys("*:chunk:*") if client.ttl(key) > 0]
    used_bytes = client.info()["used_memory"]
    expiring_bytes = sum(client.memory_usage(key) or 0 for key in expiring_keys)
    return (used_bytes - expiring_bytes) / 1e6
