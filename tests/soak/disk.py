"""Provide archive storage on which the soak test can simulate a full disk."""

import errno
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

# The tmpfs exists while `cat` runs. `cat` exits when its standard input closes, so the tmpfs is
# released even if the soak test is killed. $0 is the mount point, and $1 is the size.
_MOUNT_SCRIPT = 'mount -t tmpfs -o size="$1" soak "$0" && echo mounted && exec cat'


@contextmanager
def create_small_disk(directory, size_megabytes):
    """Mount a tmpfs in a private mount namespace for the duration of a `with` block.

    Args:
        directory: Mount point, which must not exist yet.
        size_megabytes: Capacity of the tmpfs.

    Yields:
        A `TmpfsDisk`, or a `FileSizeLimitDisk` if the system does not allow the mount.
    """
    directory.mkdir()
    command = [
        *("unshare", "--map-root-user", "--mount"),
        *("sh", "-c", _MOUNT_SCRIPT, directory, f"{size_megabytes}m"),
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as mount_process:
        is_mounted = bool(mount_process.stdout.readline())
        if is_mounted:
            # Processes outside the mount namespace reach the tmpfs through /proc.
            yield TmpfsDisk(Path(f"/proc/{mount_process.pid}/root{directory}"))
        else:
            yield FileSizeLimitDisk(directory)


class TmpfsDisk:
    """A tmpfs that is filled by allocating all of its free space.

    Args:
        directory: Root directory of the tmpfs.

    Attributes:
        archive_uri: URI of the archive directory.
        description: Text that identifies this kind of disk in the soak test's report.
    """

    description = "a tmpfs, filled completely"

    def __init__(self, directory):
        self.archive_uri = (directory / "archive").as_uri()
        self._filler_path = directory / "filler"

    @contextmanager
    def block_writes(self, writer_pids):
        """Fill the tmpfs, so that writes to it fail for the duration of a `with` block.

        `writer_pids` is not used. It matches the signature of `FileSizeLimitDisk.block_writes`.
        """
        with self._filler_path.open("wb") as filler_file:
            while free_bytes := shutil.disk_usage(self._filler_path).free:
                file_size = self._filler_path.stat().st_size
                try:
                    os.posix_fallocate(filler_file.fileno(), file_size, free_bytes)
                except OSError as error:
                    # ENOSPC means that a learner wrote since `free_bytes` was read, so retry.
                    if error.errno != errno.ENOSPC:
                        raise
        yield
        self._filler_path.unlink()


class FileSizeLimitDisk:
    """A directory in which a file size limit of 0 simulates a full disk.

    Writes fail with "File too large" instead of "No space left on device".

    Args:
        directory: Directory for the archive.

    Attributes:
        archive_uri: URI of the archive directory.
        description: Text that identifies this kind of disk in the soak test's report.
    """

    description = "no tmpfs could be mounted, so a file size limit of 0 simulates a full disk"

    def __init__(self, directory):
        self.archive_uri = directory.as_uri()

    @contextmanager
    def block_writes(self, writer_pids):
        """Make writes by the processes `writer_pids` fail for the duration of a `with` block."""
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        for pid in writer_pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard_limit))
        yield
        for pid in writer_pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
