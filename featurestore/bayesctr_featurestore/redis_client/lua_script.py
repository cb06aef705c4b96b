"""Define a Lua script together with the Redis keys that it accesses."""

from collections.abc import Sequence
from enum import StrEnum


class LuaScript:
    """A Lua script that `RedisStore.run_script` can run.

    The script body refers to each declared key through a local variable: the enum member's name in
    lower case, followed by `_key`. For example, `RedisKey.LIVE_VERSION` is `live_version_key`. Keys
    that the caller passes as `extra_keys` start at `KEYS[first_extra_key_index]`.

    Attributes:
        keys: The declared keys, in the order of `KEYS`.
        source: The complete Lua source, including the variable declarations.
        is_durable: Whether `RedisStore.run_script` checks that a Sentinel failover in progress
            cannot lose the writes.
    """

    def __init__(
        self,
        *,
        keys: Sequence[StrEnum],
        body: str,
        allow_out_of_memory: bool = True,
        is_durable: bool = False,
    ) -> None:
        """Build the script's source.

        Args:
            keys: The keys that `body` accesses. Their values are names without a namespace prefix.
            body: The Lua code.
            allow_out_of_memory: Whether the script also runs when Redis has reached `maxmemory`.
                It must be True for the learner's scripts, because their commits free memory.
            is_durable: Whether `RedisStore.run_script` waits for the Redis replicas to acknowledge
                the writes, and raises an error if a failover could lose them. It has an effect
                only with Redis Sentinel.
        """
        self.keys = tuple(keys)
        self.is_durable = is_durable

        lines = ["#!lua flags=allow-oom" if allow_out_of_memory else "#!lua"]
        for index, key in enumerate(keys, start=1):
            lines.append(f"local {key.name.lower()}_key = KEYS[{index}]")
        lines.append(f"local first_extra_key_index = {len(keys) + 1}")
        lines.append(body)
        self.source = "\n".join(lines)
