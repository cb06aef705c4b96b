"""Create, lock and write to the directory that holds one training job's files."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from bayesctr_common.errors import BayesctrError
from bayesctr_common.files import write_atomically

_BYTES_PER_GB = 1e9


class JobDirectory:
    """A directory that `write_file` and `check_disk_space` create and lock if it does not exist.

    A job that calls neither method leaves nothing on disk. To use an existing directory, call
    `acquire_lock` first.

    The lock indicates to other jobs that this job is running. The operating system releases the
    lock if the process is killed.

    Args:
        path: Location of the directory, which need not exist.

    Attributes:
        path: Location of the directory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock_descriptor: int | None = None

    def acquire_lock(self) -> None:
        """Lock the existing directory, without waiting.

        Raises:
            OSError: If the directory cannot be opened, or another job holds its lock.
        """
        self.release_lock()
        self._lock_descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release_lock()
            raise

    def release_lock(self) -> None:
        """Release the lock, if this object holds it."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def check_disk_space(self, required_bytes: int) -> None:
        """Check that the directory's files can grow to a total size of `required_bytes`.

        Args:
            required_bytes: The total size, including the files that the directory already has.

        Raises:
            BayesctrError: If the disk has too little space, or the directory cannot be created.
        """
        with self._ensure_directory_and_convert_errors():
            used_bytes = sum(file.stat().st_size for file in self.path.iterdir())
            available_bytes = shutil.disk_usage(self.path).free + used_bytes
            if required_bytes > available_bytes:
                # The enclosing context manager converts this OSError to a BayesctrError.
                raise OSError(
                    f"the job requires {required_bytes / _BYTES_PER_GB:.1f} GB, "
                    f"but only {available_bytes / _BYTES_PER_GB:.1f} GB are available"
                )

    @contextmanager
    def write_file(self, name: str) -> Iterator[IO[bytes]]:
        """Write a file atomically and durably.

        Args:
            name: Name of the file in the directory.

        Yields:
            A binary file, which replaces any file named `name` if the `with` block succeeds.

        Raises:
            BayesctrError: If the directory cannot be created, or the file cannot be written.
        """
        with (
            self._ensure_directory_and_convert_errors(),
            write_atomically(self.path / name) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            yield file
            file.flush()
            os.fsync(file)

    @contextmanager
    def _ensure_directory_and_convert_errors(self) -> Iterator[None]:
        """Create and lock the directory if it is missing. Convert OSError to BayesctrError."""
        try:
            if not self.path.exists():
                self.path.mkdir(mode=0o700, parents=True)
                self.acquire_lock()
            yield
        except OSError as error:
            raise BayesctrError(
                f"Cannot write checkpoints to {self.path.parent}: {error.strerror or error}. "
                "Free disk space, or choose another directory with --checkpoints."
            ) from error
