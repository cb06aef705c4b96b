"""Find a free port for a server, and poll until a condition holds."""

import socket
import time
from contextlib import suppress

import httpx
import redis

import bayesctr

_POLL_INTERVAL_SECONDS = 0.02


def find_free_port():
    """Return a TCP port that is currently unused on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        return probe_socket.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    """Call `condition` repeatedly until it returns a truthy value, and return that value.

    An `httpx.TransportError` (which includes timeouts), a `redis.ConnectionError` or a
    `ServiceError` is treated as a falsy result, so `condition` may query a server that is starting.

    Args:
        condition: Function without parameters.
        timeout_seconds: Maximum time to wait.

    Raises:
        TimeoutError: If `condition` is still falsy after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, redis.ConnectionError, bayesctr.ServiceError):
            if result := condition():
                return result
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise TimeoutError(f"Condition {condition} is still false after {timeout_seconds} seconds.")
