"""Start and stop the embedded Redis server that is used when BAYESCTR_REDIS_URL is not set.

The server listens only on a Unix socket that other users cannot open, and syncs each write to its
append-only file. Two file locks control its lifetime. The operating system releases both even after
`kill -9`:

- Every process that uses the server holds a shared lock on `CLIENTS_LOCK_FILE_NAME`.
- The supervisor (see `embedded_supervisor`) and the server hold an exclusive lock on
  `_SUPERVISOR_LOCK_FILE_NAME` while they run. That file contains their process group ID.
"""

import fcntl
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import redis

from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.redis_client import embedded_supervisor
from bayesctr_featurestore.redis_client.embedded_supervisor import CLIENTS_LOCK_FILE_NAME, try_lock
from bayesctr_featurestore.redis_client.installer import find_or_install_program

_SUPERVISOR_LOCK_FILE_NAME = "keeper.lock"
_LOG_FILE_NAME = "redis.log"
_STARTUP_TIMEOUT_SECONDS = 300
_STARTUP_POLL_SECONDS = 0.02
_PING_TIMEOUT_SECONDS = 5
_MAX_SOCKET_PATH_BYTES = 100
"""The maximum length of a socket path in the data directory.

The operating system's limit is 108 bytes on Linux, and 104 on macOS.
"""


@contextmanager
def run_embedded_redis(data_dir: Path) -> Iterator[str]:
    """Start the embedded Redis server unless it is running. The last client to exit stops it.

    Args:
        data_dir: The data directory. The server keeps its files in the `redis` subdirectory.

    Yields:
        The server's `unix://` URL.

    Raises:
        BayesctrError: If the server does not start, or its directory belongs to another user.
    """
    directory = _create_private_directory(data_dir.resolve() / "redis")
    socket_path = _choose_socket_path(directory)
    with (directory / CLIENTS_LOCK_FILE_NAME).open("a") as clients_lock:
        fcntl.flock(clients_lock, fcntl.LOCK_SH)
        try:
            _ensure_server_running(directory, socket_path)
            yield _format_url(socket_path)
        finally:
            # An exclusive lock is available only if no other process holds the shared lock.
            is_last_client = try_lock(clients_lock)
            if is_last_client:
                _stop_server(directory)


def find_redis_server() -> str:
    """Return the path of `redis-server`, installing it from conda-forge if it is not on PATH."""
    return find_or_install_program(
        name="redis-server", package="redis-server>=7", alternative="or set BAYESCTR_REDIS_URL"
    )


def _create_private_directory(path: Path) -> Path:
    """Create `path` with owner-only access if it is missing, check its owner, and return it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise BayesctrError(f"{path} belongs to another user. Remove it, or set BAYESCTR_DATA_DIR.")
    return path


def _choose_socket_path(directory: Path) -> Path:
    """Return a socket path in `directory`, unless it would exceed `_MAX_SOCKET_PATH_BYTES`.

    The fallback is a path in the system's temporary directory.
    """
    socket_path = directory / "redis.sock"
    if len(bytes(socket_path)) <= _MAX_SOCKET_PATH_BYTES:
        return socket_path
    temporary_directory = Path(tempfile.gettempdir()) / f"bayesctr-{os.getuid()}"
    directory_hash = hashlib.sha256(bytes(directory)).hexdigest()[:16]
    return _create_private_directory(temporary_directory) / f"{directory_hash}.sock"


def _format_url(socket_path: Path) -> str:
    return f"unix://{quote(str(socket_path))}"


def _ensure_server_running(directory: Path, socket_path: Path) -> None:
    """Wait until the server responds, starting it once if no supervisor is running."""
    startup_error = BayesctrError(
        f"The embedded Redis did not start. See {directory / _LOG_FILE_NAME} for the error."
    )
    has_started_supervisor = False
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not _is_reachable(socket_path):
        with (directory / _SUPERVISOR_LOCK_FILE_NAME).open("a") as supervisor_lock:
            if try_lock(supervisor_lock):
                if has_started_supervisor:  # The lock is free again, so the supervisor has exited.
                    raise startup_error
                _start_supervisor(directory, socket_path, supervisor_lock.fileno())
                has_started_supervisor = True
        if time.monotonic() > deadline:
            raise startup_error
        time.sleep(_STARTUP_POLL_SECONDS)


def _start_supervisor(directory: Path, socket_path: Path, lock_descriptor: int) -> None:
    """Start the supervisor as a daemon, which inherits the locked `lock_descriptor`."""
    server_options = {
        "--port": "0",  # Do not listen on TCP.
        "--unixsocket": str(socket_path),
        "--unixsocketperm": "600",
        "--appendonly": "yes",
        "--appendfsync": "always",
        "--save": "",  # Take no periodic snapshots.
        "--rdbcompression": "no",
        "--auto-aof-rewrite-min-size": "256mb",
        "--maxmemory-policy": "noeviction",
        "--loglevel": "warning",
    }
    server_command = [find_redis_server()]
    for option, value in server_options.items():
        server_command += [option, value]
    supervisor_command = [sys.executable, "-I", embedded_supervisor.__file__, str(lock_descriptor)]
    with (directory / _LOG_FILE_NAME).open("w") as log_file:
        subprocess.run(
            [*supervisor_command, *server_command],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[lock_descriptor],
            start_new_session=True,
            check=False,
        )


def _is_reachable(socket_path: Path) -> bool:
    url = _format_url(socket_path)
    try:
        with redis.Redis.from_url(url, socket_timeout=_PING_TIMEOUT_SECONDS) as client:
            return bool(client.ping())
    except redis.RedisError:
        return False


def _stop_server(directory: Path) -> None:
    """Terminate the supervisor and the server, if they are running, and wait until both exit.

    Do nothing if a new supervisor has not yet written its process group ID. That supervisor exits
    by itself when no process holds the lock on `CLIENTS_LOCK_FILE_NAME`.
    """
    with (directory / _SUPERVISOR_LOCK_FILE_NAME).open("r+") as supervisor_lock:
        if try_lock(supervisor_lock):  # Neither process is running.
            return
        # The processes may exit at any time, and a new supervisor may not have written its ID yet.
        with suppress(ProcessLookupError, ValueError):
            process_group_id = int(supervisor_lock.read())
            os.killpg(process_group_id, signal.SIGTERM)
            fcntl.flock(supervisor_lock, fcntl.LOCK_EX)  # This blocks until both have exited.
