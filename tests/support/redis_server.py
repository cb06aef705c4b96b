"""Run a real Redis server on loopback."""

import subprocess

import redis

from bayesctr_featurestore.redis_client.embedded_server import find_redis_server
from tests.support.polling import find_free_port, wait_until


class RedisServer:
    """A `redis-server` process that can be killed and restarted with the same port and data.

    Args:
        directory: Working directory of the server, which holds its append-only file.
        password: Password that `client` sends. To require it, pass `--requirepass` to `start`.

    Attributes:
        port: TCP port on 127.0.0.1.
        url: URL of the server, without credentials.
        client: Client for the server.
        process: Most recently started process, or None before `start`.
    """

    def __init__(self, directory, password=None):
        self.directory = directory
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, password=password)
        self.process = None

    def start(self, *extra_arguments):
        """Start the server and wait until it responds to PING.

        Args:
            *extra_arguments: Leading arguments of `redis-server`, such as a configuration file.
        """
        arguments = [
            *extra_arguments,
            *("--bind", "127.0.0.1"),
            *("--port", self.port),
            *("--appendonly", "yes"),
        ]
        self.process = subprocess.Popen(
            [find_redis_server(), *map(str, arguments)],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
        )
        wait_until(self.client.ping)

    def kill(self):
        """Send SIGKILL to the server and wait until it exits."""
        self.process.kill()
        self.process.wait()
