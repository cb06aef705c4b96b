"""Test the lifetime, access control and durability of the embedded Redis server."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from bayesctr_featurestore.redis_client.embedded_server import run_embedded_redis
from tests.support.polling import wait_until

GROUP_AND_OTHER_PERMISSIONS = 0o077
CLIENT_PROGRAM = """
import sys
from pathlib import Path
from bayesctr_featurestore.redis_client.embedded_server import run_embedded_redis

with run_embedded_redis(Path(sys.argv[1])) as url:
    print(url, flush=True)
    input()
"""
"""A program that prints the server's URL, and then remains its client until it is killed."""


def is_reachable(url):
    """Return whether the Redis server at `url` responds to PING."""
    try:
        return redis.Redis.from_url(url).ping()
    except redis.ConnectionError:
        return False


@pytest.mark.parametrize("directory_name", ["a b", "long" * 40])
def test_embedded_redis_is_owner_only_reused_and_stops_after_last_client(directory_name, tmp_path):
    """One `directory_name` needs URL quoting, and the other is too long for a Unix socket path."""
    data_directory = tmp_path / directory_name
    with run_embedded_redis(data_directory) as url:
        with run_embedded_redis(data_directory) as second_url:
            assert second_url == url
        client = redis.Redis.from_url(url, decode_responses=True)
        config = client.config_get("port", "appendonly", "unixsocket")
        assert (config["port"], config["appendonly"]) == ("0", "yes")  # Port 0 disables TCP.
        assert Path(config["unixsocket"]).stat().st_mode & GROUP_AND_OTHER_PERMISSIONS == 0
        client.set("key", "value")
    assert not is_reachable(url)

    with run_embedded_redis(data_directory) as url:
        assert redis.Redis.from_url(url).get("key") == b"value"


def test_embedded_redis_restarts_with_its_data_after_sigkill(tmp_path):
    with run_embedded_redis(tmp_path) as url:
        client = redis.Redis.from_url(url)
        client.set("key", "value")
        process_id = client.info()["process_id"]

        os.kill(process_id, signal.SIGKILL)

        wait_until(lambda: client.info()["process_id"] != process_id)
        assert wait_until(lambda: client.get("key")) == b"value"


def test_embedded_redis_stops_after_all_clients_are_killed(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", CLIENT_PROGRAM, tmp_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(3)
    ]
    (url,) = {process.stdout.readline().strip() for process in processes}
    for process in processes:
        assert is_reachable(url)
        process.kill()
        process.communicate()
    wait_until(lambda: not is_reachable(url))
