"""Save the progress of a training job periodically, so that an interrupted job can resume.

A job writes to the directory `job-FINGERPRINT-RANDOM`, and locks it while it runs. The directory
holds the job's *snapshots*, each the state of one chain after one sweep, and `progress.json`, which
lists the snapshots of the latest checkpoint. The fingerprint is a hash of the data and the options.
A new job resumes from an unlocked directory that has the same fingerprint. In distributed training,
only the root process, which collects the result, uses checkpoints.
"""

import secrets
import shutil
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec

from bayesctr_common.timestamps import SECONDS_PER_DAY
from bayesctr_trainer.gibbs.job_directory import JobDirectory
from bayesctr_trainer.gibbs.snapshots import Hyperparameters, SnapshotStore

FORMAT_VERSION = 2
"""Part of the fingerprint. Increment it when the files or the sampler's random numbers change."""
FINGERPRINT_LENGTH = 32
"""Number of hexadecimal digits in a fingerprint."""

_JOB_DIRECTORY_PATTERN = f"job-{'[0-9a-f]' * FINGERPRINT_LENGTH}-*"
_PROGRESS_FILE_NAME = "progress.json"
_MAX_IDLE_SECONDS = 7 * SECONDS_PER_DAY
"""Time since its last modification after which `open_job` deletes an unlocked job directory."""


class _Progress(msgspec.Struct):
    """The content of `progress.json`. The attribute names are its keys.

    Attributes:
        losses: The training loss of each sweep up to the checkpoint.
        snapshots: The hyperparameters of each snapshot that resuming needs, by snapshot name.
    """

    losses: list[float] = []
    snapshots: dict[str, Hyperparameters] = {}


class Checkpoints:
    """The checkpoints of one training job, as a context manager.

    If the `with` block raises an exception and the job has a checkpoint, the job's files are
    retained. Any other exit deletes them, so save the model inside the block.

    Args:
        root_directory: Directory that contains the directories of all jobs.
        interval_seconds: Minimum time between checkpoints.

    Attributes:
        losses: The training loss of each sweep up to the latest checkpoint.
        resumed_sweep_count: Number of sweeps that `open_job` recovered from an earlier job.
    """

    def __init__(self, root_directory: Path, interval_seconds: float) -> None:
        self._root_directory = root_directory
        self._interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()
        self._fingerprint: str | None = None
        self._directory: JobDirectory | None = None
        self._snapshots: SnapshotStore | None = None
        self.losses: list[float] = []
        self.resumed_sweep_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if self._directory is None:
            return
        is_resumable = exception_type is not None and bool(self.losses)
        if not is_resumable:
            shutil.rmtree(self._directory.path, ignore_errors=True)
        self._directory.release_lock()

    @property
    def snapshots(self) -> SnapshotStore:
        """The job's snapshots. They are available after `open_job`."""
        assert self._snapshots is not None
        return self._snapshots

    def open_job(self, fingerprint: str) -> None:
        """Resume an interrupted job that has `fingerprint`, if any, and delete expired directories.

        A second call with the same fingerprint, as when Spark restarts after a lost task, only
        resets the checkpoint timer, so the job retains its progress.

        Args:
            fingerprint: Hash of everything that determines the job's chains.
        """
        self._last_save_time = time.monotonic()
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        # Start with a new directory, which is not created until the first write.
        new_path = self._root_directory / f"job-{fingerprint}-{secrets.token_hex(4)}"
        self._switch_directory(JobDirectory(new_path), _Progress())

        for path in self._root_directory.glob(_JOB_DIRECTORY_PATTERN):
            # Skip a directory that is locked, or whose progress file is missing or corrupt.
            with suppress(OSError, msgspec.DecodeError), ExitStack() as cleanup:
                directory = JobDirectory(path)
                directory.acquire_lock()
                cleanup.callback(directory.release_lock)
                if time.time() - path.stat().st_mtime > _MAX_IDLE_SECONDS:
                    shutil.rmtree(path)
                elif fingerprint in path.name and not self.losses:  # Resume from the first match.
                    content = (path / _PROGRESS_FILE_NAME).read_bytes()
                    self._switch_directory(directory, msgspec.json.decode(content, type=_Progress))
                    cleanup.pop_all()  # This job holds the lock until it exits.
        self.resumed_sweep_count = len(self.losses)

    def is_due(self) -> bool:
        """Return whether `interval_seconds` have passed since the last save or `open_job`."""
        return time.monotonic() - self._last_save_time >= self._interval_seconds

    def save_progress(self, losses: list[float], snapshot_names: Collection[str]) -> None:
        """Make a checkpoint. If saving is interrupted, the previous checkpoint stays valid.

        Args:
            losses: The training loss of each completed sweep.
            snapshot_names: Names of the snapshots that resuming needs. All others are deleted.

        Raises:
            BayesctrError: If the files cannot be written.
        """
        assert self._directory is not None
        progress = _Progress(list(losses), self.snapshots.persist_snapshots(snapshot_names))
        with self._directory.write_file(_PROGRESS_FILE_NAME) as file:
            file.write(msgspec.json.encode(progress))
        self.losses = progress.losses
        self._last_save_time = time.monotonic()
        self.snapshots.delete_unused_files()

    def _switch_directory(self, directory: JobDirectory, progress: _Progress) -> None:
        if self._directory is not None:
            self._directory.release_lock()
        self._directory = directory
        self._snapshots = SnapshotStore(directory, progress.snapshots)
        self.losses = progress.losses
