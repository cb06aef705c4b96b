"""Connect to a Redis master through Sentinel, and confirm that writes survive a failover.

In this module, a replica is a Redis replica, not an instance of the service.

This is the only module that depends on redis-py internals: the attributes of its Sentinel pool and
of a client's connection, `parse_url`, and the format of a client's `repr`.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool

SENTINEL_SCHEME_SUFFIX = "+sentinel://"

_DEFAULT_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_SECONDS = 0.5
_REPLICATION_TIMEOUT_MILLISECONDS = 500
_CLIENT_REPR_PATTERN = re.compile(r"<redis\.client\.Redis\(.*?\)> - ")


def format_redis_error(error: redis.RedisError) -> str:
    """Format a redis-py error for users.

    Args:
        error: The error. If no master was found, redis-py includes the `repr` of each unreachable
            Sentinel's client, which lists all its connection settings.

    Returns:
        The error's message without those `repr`s and without a final period.
    """
    return _CLIENT_REPR_PATTERN.sub("", str(error)).rstrip(".")


class SentinelPool(SentinelConnectionPool):
    """A pool of connections to the current master of a Sentinel deployment."""

    def __init__(self, url: str, sentinel_password: str | None, **options: Any) -> None:
        """Parse `url` and create the pool.

        Args:
            url: `redis[s]+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DB]`. The hosts
                are the Sentinels, and the credentials are those of the master.
            sentinel_password: The password of the Sentinels.
            **options: redis-py connection options. Options in `url` take precedence.

        Raises:
            ValueError: If `url` is malformed.
        """
        parsed_url = urlsplit(url.replace(SENTINEL_SCHEME_SUFFIX, "://", 1))
        credentials, at_sign, hosts = parsed_url.netloc.rpartition("@")
        master_name, _, database = parsed_url.path.strip("/").partition("/")
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not master_name:
            raise ValueError("The Sentinel URL has no master name.")
        if not all(address.hostname for address in addresses):
            raise ValueError("The Sentinel URL has an empty host name.")

        options |= parse_url(
            f"{parsed_url.scheme}://{credentials}{at_sign}/{database}?{parsed_url.query}"
        )
        # `parse_url` selects TLS with `connection_class`, but a Sentinel pool expects `ssl`.
        options["ssl"] = options.pop("connection_class", None) is not None
        tls_options = {name: value for name, value in options.items() if name.startswith("ssl")}
        sentinels = Sentinel(
            [
                (str(address.hostname), address.port or _DEFAULT_SENTINEL_PORT)
                for address in addresses
            ],
            sentinel_kwargs={
                **tls_options,
                "password": sentinel_password,
                "socket_timeout": _SENTINEL_TIMEOUT_SECONDS,
                "socket_connect_timeout": _SENTINEL_TIMEOUT_SECONDS,
            },
        )
        super().__init__(master_name, sentinels, **options)  # type: ignore[no-untyped-call]
        # The highest number of online replicas that was observed. It starts at 1, because a
        # Sentinel deployment is expected to have a replica.
        self._max_replica_count = 1

    def confirm_replication(self, client: Any) -> None:
        """Check that no failover in progress can lose the writes made through `client`.

        During a failover, the old master still accepts writes, and later discards them. The
        replica that is being promoted no longer acknowledges those writes. The Sentinels are
        therefore queried only if fewer than `_max_replica_count` replicas acknowledge the writes.

        Args:
            client: A single-connection redis-py client that has just written to the master.

        Raises:
            redis.ConnectionError: If an acknowledgment is missing and `_is_stable_master` is False:
                a Sentinel reports a failover or a different master, or no Sentinel responds.
        """
        online_replica_count = sum(
            isinstance(value, dict) and value.get("state") == "online"
            for value in client.info("replication").values()
        )
        acknowledgment_count = 0
        if online_replica_count:
            acknowledgment_count = client.wait(
                online_replica_count, _REPLICATION_TIMEOUT_MILLISECONDS
            )
        self._max_replica_count = max(self._max_replica_count, online_replica_count)
        if acknowledgment_count >= self._max_replica_count:
            return
        if not self._is_stable_master(client.connection.host, client.connection.port):
            client.connection.disconnect()
            raise redis.ConnectionError("A failover is replacing the master")

    def _is_stable_master(self, host: str, port: int) -> bool:
        """Return whether all reachable Sentinels report `host`:`port` as master, with no failover.

        The result is False if no Sentinel is reachable.
        """
        master_states = []
        for sentinel in list(self.sentinel_manager.sentinels):
            with suppress(redis.RedisError):
                master_states.append(sentinel.sentinel_master(self.service_name))
        return bool(master_states) and all(
            (state["ip"], state["port"]) == (host, port)
            and "failover_in_progress" not in state["flags"]
            for state in master_states
        )
