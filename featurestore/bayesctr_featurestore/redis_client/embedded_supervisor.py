"""Keep the embedded Redis server running until its last client exits.

`embedded_server` runs this file as a script in the server's directory, so it imports only the
standard library:

    python embedded_supervisor.py SUPERVISOR_LOCK_DESCRIPTOR REDIS_COMMAND...
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO

CLIENTS_LOCK_FILE_NAME = "users.lock"
"""The file on which every process that uses the server holds a shared lock."""

_POLL_SECONDS = 0.2


def try_lock(file: IO[str]) -> bool:
    """Try to lock the open `file` exclusively without blocking, and return whether it succeeded."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def supervise_process(lock_descriptor: int, command: list[str]) -> None:
    """Run the server until it fails, or no process holds a lock on `CLIENTS_LOCK_FILE_NAME`.

    The server is restarted if it exits with status 0 or is terminated by SIGKILL.

    Args:
        lock_descriptor: The descriptor of the lock that marks the server as running. The server
            inherits it, so the lock is released only when this process and the server have exited.
        command: The server's command line.
    """
    with Path(CLIENTS_LOCK_FILE_NAME).open("a") as clients_lock:
        server = subprocess.Popen(command, pass_fds=[lock_descriptor])
        try:
            # The exclusive lock becomes available when no client holds the shared lock.
            while not try_lock(clients_lock):
                time.sleep(_POLL_SECONDS)
                if server.poll() is None:
                    continue
                if server.returncode not in (0, -signal.SIGKILL):
                    return  # The server cannot run, and has logged the reason.
                server = subprocess.Popen(command, pass_fds=[lock_descriptor])
        finally:
            # Another SIGTERM must not interrupt the wait for the server.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            server.terminate()
            server.wait()
            os.close(lock_descriptor)


def main() -> None:
    """Write the process group ID to the lock file, then supervise the server as a daemon."""
    lock_descriptor = int(sys.argv[1])
    os.ftruncate(lock_descriptor, 0)
    os.write(lock_descriptor, str(os.getpgrp()).encode())
    # The parent process exits immediately, so the command that started it can continue.
    if os.fork() == 0:
        # Exit through `SystemExit`, so that `supervise_process` stops the server first.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        supervise_process(lock_descriptor, sys.argv[2:])


if __name__ == "__main__":
    main()
