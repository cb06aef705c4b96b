"""Run the `bayesctr` command as a subprocess."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.polling import find_free_port, wait_until

EXECUTABLE_PATH = Path(sys.executable).with_name("bayesctr")

# Both timeouts leave time for the process to compile its kernels.
_COMMAND_TIMEOUT_SECONDS = 300
_STARTUP_TIMEOUT_SECONDS = 400


class CliRunner:
    """Run `bayesctr` commands without inheriting any BAYESCTR_* environment variable.

    Args:
        directory: Working directory of the commands.
        executable_path: Path of the `bayesctr` script.

    Attributes:
        environment: Dictionary of the commands' environment variables. Tests may modify it.
    """

    def __init__(self, directory, executable_path=EXECUTABLE_PATH):
        self.directory = directory
        self.executable_path = executable_path
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("BAYESCTR_")
        }
        # Make servers exit immediately on SIGTERM.
        self.environment["BAYESCTR_DRAIN_SECONDS"] = "0"

    def run(self, *arguments):
        """Run a command, assert that it succeeds, and return its standard output.

        Args:
            *arguments: Command-line arguments, each converted with `str`.
        """
        result = self._run_to_completion(arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run_expecting_failure(self, *arguments):
        """Run a command, assert that it fails without a traceback, and return its standard error.

        Args:
            *arguments: Command-line arguments, each converted with `str`.
        """
        result = self._run_to_completion(arguments)
        assert result.returncode != 0
        assert "Traceback" not in result.stderr
        return result.stderr

    def start_process(self, *arguments, **popen_options):
        """Start a command in the background and return its `subprocess.Popen`.

        Args:
            *arguments: Command-line arguments, each converted with `str`.
            **popen_options: Additional arguments of `subprocess.Popen`.
        """
        command = [self.executable_path, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.directory, env=self.environment, **popen_options)

    @contextmanager
    def run_server(self, *arguments, probe_path="/readyz"):
        """Run a server command on a free loopback port for the duration of a `with` block.

        Args:
            *arguments: Command-line arguments, without `--port`.
            probe_path: Route that must respond with a 2xx status before the block starts.

        Yields:
            An `httpx.Client` for the server. Its `process` attribute is the server's process.
        """
        port = find_free_port()
        with (
            self.start_process(*arguments, "--port", port) as process,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30
            ) as client,
        ):
            try:
                wait_until(
                    lambda: process.poll() is not None or client.get(probe_path).is_success,
                    _STARTUP_TIMEOUT_SECONDS,
                )
                assert process.poll() is None, f"The server exited with code {process.returncode}."
                client.process = process
                yield client
            finally:
                process.terminate()

    def _run_to_completion(self, arguments):
        return subprocess.run(
            [self.executable_path, *map(str, arguments)],
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
