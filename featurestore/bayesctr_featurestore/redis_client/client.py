"""Access one namespace of a Redis server.

Every key starts with `bayesctr:{NAMESPACE}:`. The braces are a hash tag, which keeps all keys of a
namespace in one Redis Cluster slot. `online_store.key_names` lists the keys.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import ConstantBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from bayesctr_common.errors import BayesctrError, InputError
from bayesctr_featurestore.redis_client.lua_script import LuaScript
from bayesctr_featurestore.redis_client.sentinel import (
    SENTINEL_SCHEME_SUFFIX,
    SentinelPool,
    format_redis_error,
)

KEY_FORMAT_VERSION = 1
"""The version of the layout of all Redis keys."""

_MAX_CONNECTION_COUNT = 48
_RETRY_COUNT = 1
_RETRY_DELAY_SECONDS = 0.1


class RedisUnavailableError(BayesctrError):
    """Redis is unreachable or rejected a command."""


class RedisStore:
    """A thread-safe Redis client for one namespace.

    Attributes:
        key_prefix: The prefix of every key in the namespace.
    """

    def __init__(
        self,
        url: str,
        namespace: str,
        timeout_seconds: float,
        password: str | None = None,
        sentinel_password: str | None = None,
    ) -> None:
        """Create the connection pool. Connections are opened on first use.

        Args:
            url: A `redis://`, `rediss://`, `redis[s]+sentinel://` or `unix://` URL.
            namespace: The name that separates this deployment's keys from others on the server.
            timeout_seconds: The timeout for each socket operation on the Redis server. Without
                Sentinel, it is also the timeout for obtaining a connection from the pool.
            password: The Redis password, if `url` does not contain one.
            sentinel_password: The password of the Sentinels.

        Raises:
            InputError: If `url` is malformed.
        """
        connection_options: dict[str, Any] = {
            "password": password,
            "socket_timeout": timeout_seconds,
            "socket_connect_timeout": timeout_seconds,
            "retry": Retry(ConstantBackoff(_RETRY_DELAY_SECONDS), _RETRY_COUNT),
            "max_connections": _MAX_CONNECTION_COUNT,
        }
        self._pool: redis.ConnectionPool
        try:
            if SENTINEL_SCHEME_SUFFIX in url:
                self._pool = SentinelPool(url, sentinel_password, **connection_options)
            else:
                self._pool = redis.BlockingConnectionPool.from_url(
                    url, timeout=timeout_seconds, **connection_options
                )
        except ValueError as error:
            raise InputError(
                "BAYESCTR_REDIS_URL is not valid. Write it as redis://[:PASSWORD@]HOST:PORT/DB, "
                "rediss://..., redis+sentinel://HOST:PORT,HOST:PORT/MASTER or unix:///PATH."
            ) from error
        self._client = redis.Redis(connection_pool=self._pool)
        self._registered_scripts: dict[LuaScript, Any] = {}
        self.key_prefix = f"bayesctr:{{{namespace}}}:"

    def close(self) -> None:
        """Close all open connections."""
        self._pool.disconnect()

    def build_key(self, name: str) -> str:
        """Return the full Redis key for `name`, a key name without the namespace prefix."""
        return self.key_prefix + name

    def build_keys(self, *names: str) -> list[str]:
        """Return the full Redis key for each of `names`, in the same order."""
        return [self.build_key(name) for name in names]

    @contextmanager
    def open_client(self) -> Iterator[Any]:
        """Provide the redis-py client, and translate its errors for users.

        Yields:
            The shared `redis.Redis` client. It does not add `key_prefix`, so use `build_key`.

        Raises:
            RedisUnavailableError: If the `with` block raises a `redis.RedisError`.
        """
        try:
            yield self._client
        except redis.RedisError as error:
            raise RedisUnavailableError(
                f"Redis failed: {format_redis_error(error)}. "
                "Check BAYESCTR_REDIS_URL, and that Redis is running and has free memory."
            ) from error

    def run_script(self, script: LuaScript, *args: object, extra_keys: Sequence[str] = ()) -> Any:
        """Run a Lua script atomically.

        The client resends a command after a timeout, so running `script` twice must be harmless.

        Args:
            script: The script to run.
            *args: The values of the script's `ARGV`.
            extra_keys: Key names, without the namespace prefix, to pass after `script.keys`.

        Returns:
            The script's return value, with strings as bytes.

        Raises:
            RedisUnavailableError: If Redis is unreachable, the script fails, or
                `script.is_durable` is true and a failover in progress could lose its writes.
        """
        keys = self.build_keys(*script.keys, *extra_keys)
        with self.open_client() as client:
            if not (script.is_durable and isinstance(self._pool, SentinelPool)):
                return self._evaluate_script(client, script, keys, args)
            # `confirm_replication` sends WAIT, which waits only for writes made on the same
            # connection. `client.client()` returns a client that uses a single connection.
            with client.client() as single_connection_client:
                result = self._evaluate_script(single_connection_client, script, keys, args)
                self._pool.confirm_replication(single_connection_client)
                return result

    def _evaluate_script(
        self, client: Any, script: LuaScript, keys: Sequence[str], args: Sequence[object]
    ) -> Any:
        """Run `script` on `client` by its SHA-1 digest, so that the source is not sent each time.

        A restart or a failover empties Redis's script cache. redis-py then receives NOSCRIPT, loads
        the script, and retries once.
        """
        if script not in self._registered_scripts:
            self._registered_scripts[script] = self._client.register_script(script.source)
        try:
            return self._registered_scripts[script](keys=keys, args=args, client=client)
        except NoScriptError:
            # The cache was emptied again between the load and the retry. The script has not run.
            return client.eval(script.source, len(keys), *keys, *args)
