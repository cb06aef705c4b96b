"""Test publishing, retention and rollback of model versions in Redis."""

import os

import pytest

from bayesctr_common.errors import InputError
from bayesctr_featurestore.online_store import registry_scripts
from bayesctr_featurestore.online_store.model_registry import (
    CHUNK_BYTES,
    RETAINED_VERSION_COUNT,
    ModelRegistry,
)
from bayesctr_featurestore.redis_client.client import RedisStore, RedisUnavailableError
from bayesctr_featurestore.redis_client.lua_script import LuaScript

NO_EXPIRY_TTL = -1
"""The reply of Redis's TTL command for a key that never expires."""


def list_chunk_keys(redis_server):
    """Return the Redis keys of the chunks of all stored model files."""
    return redis_server.client.keys("*chunk*")


def test_publish_stores_exact_bytes_without_expiry_in_one_namespace(registry, redis_server):
    data = os.urandom(CHUNK_BYTES * 17 + 5)
    assert registry.publish_model(data, "note") == 1

    records, target_version, live_version = registry.list_versions()
    assert (target_version, live_version) == (1, 1)
    assert registry.download_model(1, records[1]).tobytes() == data
    ttls = {redis_server.client.ttl(key) for key in list_chunk_keys(redis_server)}
    assert ttls == {NO_EXPIRY_TTL}
    other_registry = ModelRegistry(RedisStore(redis_server.url, "other", timeout_seconds=5))
    assert other_registry.list_versions() == ({}, None, None)


def test_publish_retains_only_newest_versions(registry, redis_server):
    for index in range(RETAINED_VERSION_COUNT + 6):
        registry.publish_model(b"%d" % index, note="")
    assert list(registry.list_versions().records) == [7, 8, 9, 10, 11]
    assert len(list_chunk_keys(redis_server)) == RETAINED_VERSION_COUNT


def test_roll_back_selects_previous_or_specified_version(registry):
    for data in (b"a", b"b", b"c"):
        registry.publish_model(data, note="")
    assert registry.roll_back(version=None) == 2
    assert registry.roll_back(version=None) == 1
    with pytest.raises(InputError, match="no earlier version"):
        registry.roll_back(version=None)
    with pytest.raises(InputError, match=r"no version 9\. Stored versions: 1, 2, 3"):
        registry.roll_back(9)

    assert registry.roll_back(3) == 3
    listing = registry.list_versions()
    assert (listing.target_version, listing.live_version) == (3, 3)


def test_roll_back_returns_to_version_1_after_each_new_version(registry):
    """Version 1 is the oldest, but is retained because it is the target before each publication."""
    registry.publish_model(b"original", note="")
    for _ in range(RETAINED_VERSION_COUNT + 1):
        registry.publish_model(b"replacement", note="")
        assert registry.roll_back(version=None) == 1
    assert len(registry.list_versions().records) == RETAINED_VERSION_COUNT


def test_roll_back_rejects_corrupt_version(registry, redis_server):
    registry.publish_model(b"old", note="")
    (chunk_key,) = list_chunk_keys(redis_server)
    redis_server.client.set(chunk_key, b"odd")  # The size is unchanged, but the checksum differs.
    registry.publish_model(b"new", note="")

    with pytest.raises(InputError, match="checksum"):
        registry.roll_back(version=None)
    assert registry.list_versions().live_version == 2


def test_interrupted_publish_keeps_live_version_and_its_own_chunks_expire(
    registry, redis_server, monkeypatch
):
    registry.publish_model(b"old", note="")
    failing_script = LuaScript(keys=[], body="error('simulated crash')")
    monkeypatch.setattr(registry_scripts, "PUBLISH_SCRIPT", failing_script)

    with pytest.raises(RedisUnavailableError, match="simulated crash"):
        registry.publish_model(b"new", note="")

    listing = registry.list_versions()
    assert (list(listing.records), listing.live_version) == ([1], 1)
    has_expiry = [redis_server.client.ttl(key) > 0 for key in list_chunk_keys(redis_server)]
    assert sorted(has_expiry) == [False, True]  # Only the chunk of the interrupted upload expires.


def test_publish_to_full_redis_keeps_live_version_and_frees_chunks(registry, redis_server):
    registry.publish_model(b"old", note="")
    redis_server.client.config_set("maxmemory", "8mb")

    with pytest.raises(RedisUnavailableError, match="maxmemory"):
        registry.publish_model(bytes(20 * CHUNK_BYTES), note="")

    assert len(list_chunk_keys(redis_server)) == 1
    assert registry.list_versions().live_version == 1
