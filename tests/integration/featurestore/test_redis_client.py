"""Test Lua script execution and connection errors in `RedisStore`."""

import pytest
import redis

from bayesctr_common.errors import InputError
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore, RedisUnavailableError
from bayesctr_featurestore.redis_client.lua_script import LuaScript
from tests.support.polling import find_free_port

INCREMENT_SCRIPT = LuaScript(
    keys=[RedisKey.VERSION_COUNTER], body="return redis.call('INCR', version_counter_key)"
)


@pytest.fixture
def store(redis_server):
    return RedisStore(redis_server.url, "default", timeout_seconds=5)


def test_run_script_sends_source_only_once(store, redis_server):
    assert [store.run_script(INCREMENT_SCRIPT) for _ in range(3)] == [1, 2, 3]
    command_stats = redis_server.client.info("commandstats")
    assert command_stats["cmdstat_script|load"]["calls"] == 1
    assert "cmdstat_eval" not in command_stats


def test_run_script_reloads_script_after_restart(store, redis_server):
    assert store.run_script(INCREMENT_SCRIPT) == 1
    redis_server.kill()
    redis_server.start()
    assert store.run_script(INCREMENT_SCRIPT) == 2


def test_run_script_reloads_script_when_redis_is_out_of_memory(store, redis_server):
    assert store.run_script(INCREMENT_SCRIPT) == 1
    redis_server.client.script_flush()
    redis_server.client.config_set("maxmemory", 1)  # The limit is 1 byte.
    assert store.run_script(INCREMENT_SCRIPT) == 2


def test_run_script_executes_once_per_call_when_cache_is_flushed_after_load(store, monkeypatch):
    """A failover between SCRIPT LOAD and the retried EVALSHA empties the script cache."""
    load_script = redis.Redis.script_load

    def load_and_flush(client, source):
        digest = load_script(client, source)
        client.script_flush()
        return digest

    monkeypatch.setattr(redis.Redis, "script_load", load_and_flush)
    assert [store.run_script(INCREMENT_SCRIPT) for _ in range(2)] == [1, 2]


def test_sentinel_url_requires_master_name():
    with pytest.raises(InputError, match="HOST:PORT/MASTER"):
        RedisStore("redis+sentinel://127.0.0.1:26379", "default", timeout_seconds=1)


def test_unreachable_sentinels_error_is_short_and_omits_passwords():
    addresses = [f"127.0.0.1:{find_free_port()}" for _ in range(2)]
    url = f"redis+sentinel://:hidden@{','.join(addresses)}/main"
    store = RedisStore(url, "default", timeout_seconds=1, sentinel_password="hidden")

    with (
        pytest.raises(RedisUnavailableError, match="No master") as error_info,
        store.open_client() as client,
    ):
        client.ping()

    message = str(error_info.value)
    assert all(address in message for address in addresses)
    assert "hidden" not in message
    assert len(message) < 400  # redis-py's own message lists all settings of each connection.
