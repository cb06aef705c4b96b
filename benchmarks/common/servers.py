"""Run HTTP servers on one CPU, and measure their throughput with wrk from another CPU."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.common import PROJECT_DIRECTORY
from tests.support.polling import find_free_port, wait_until

# These are indices into the sorted list of CPUs that this process may use.
SERVER_CPU_INDEX = 0
CLIENT_CPU_INDEX = 1

ECHO_SERVER_MODULE = "benchmarks.speed.echo_server"
WRK_DURATION_SECONDS = 2

_WRK_CONNECTION_COUNT = 16
_WRK_SCRIPT_PATH = Path(__file__).with_name("requests.lua")


def get_cpu_id(cpu_index):
    """Return the operating system's id of the usable CPU at `cpu_index`."""
    return sorted(os.sched_getaffinity(0))[cpu_index]


def pin_command(command, cpu_index):
    """Return the argument list `command`, prefixed to run only on the CPU at `cpu_index`."""
    return ["taskset", "--cpu-list", str(get_cpu_id(cpu_index)), *command]


@contextmanager
def run_pinned_server(module, *arguments, environment=None, python_path=sys.executable):
    """Run a server for the duration of a `with` block.

    The server is pinned to the CPU at `SERVER_CPU_INDEX`, and listens on a free loopback port.

    Args:
        module: Python module to run. It must accept `--port` and listen on 127.0.0.1.
        *arguments: Other command-line arguments of the module.
        environment: Environment variables to add.
        python_path: Interpreter that runs the module.

    Yields:
        The server's base URL, once the server responds to HTTP requests.
    """
    port = find_free_port()
    base_url = f"http://127.0.0.1:{port}"
    command = [python_path, "-m", module, *arguments, "--port", str(port)]
    with subprocess.Popen(
        pin_command(command, SERVER_CPU_INDEX),
        cwd=PROJECT_DIRECTORY,
        env=os.environ | (environment or {}),
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            # A response with any status code shows that the server is listening.
            wait_until(lambda: httpx.get(f"{base_url}/openapi.json", trust_env=False))
            yield base_url
        finally:
            process.terminate()


def require_wrk():
    """Exit with installation instructions if `wrk` is not on PATH."""
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk. On Debian, install it with: apt-get install wrk")


def measure_requests_per_second(base_url, bodies_path):
    """Return the requests per second of POST /predict when wrk saturates the server.

    Args:
        base_url: Base URL from `run_pinned_server`.
        bodies_path: File with one JSON request body per line.

    Raises:
        RuntimeError: If any request fails.
    """
    command = [
        "wrk",
        "--threads=1",
        f"--connections={_WRK_CONNECTION_COUNT}",
        f"--duration={WRK_DURATION_SECONDS}s",
        f"--script={_WRK_SCRIPT_PATH}",
        f"{base_url}/predict",
        "--",
        bodies_path,
    ]
    output = subprocess.check_output(pin_command(command, CLIENT_CPU_INDEX), text=True)
    if "Non-2xx" in output or "Socket errors" in output:
        raise RuntimeError(f"wrk reported failed requests to {base_url}:\n{output}")
    return float(re.search(r"Requests/sec:\s+([\d.]+)", output)[1])
