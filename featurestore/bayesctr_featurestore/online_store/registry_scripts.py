"""Define the Lua scripts through which `ModelRegistry` reads and changes versions atomically.

`key_names` describes the keys and their hash fields, and `LuaScript` declares the `*_key` variables
that the scripts use. A switch is the period from a change of the target version until that version
is live.
"""

from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.online_store.learner_scripts import CONTROL_KEYS, CONTROL_LUA
from bayesctr_featurestore.redis_client.lua_script import LuaScript

_SWITCH_KEYS = (
    *CONTROL_KEYS,
    RedisKey.VERSIONS,
    RedisKey.TARGET_VERSION,
    RedisKey.LIVE_VERSION,
    RedisKey.LEASE,
)
_SWITCH_LUA = f"""{CONTROL_LUA}
-- Make `version` the target version. If `immediately` is true or no learner is running, also make
-- it live, without corrections. Otherwise the learner makes it live after replaying feedback.
local function set_target_version(version, immediately)
    redis.call('SET', target_version_key, version)
    redis.call('HSET', control_key, 'switching', 1)
    if immediately or redis.call('EXISTS', lease_key) == 0 then
        redis.call('SET', live_version_key, version)
        redis.call('HDEL', control_key, 'switching')
        redis.call('UNLINK', corrections_key, corrections_info_key)
    end
    increment_generation()
end
"""

# Registers an uploaded model. The first of the caller's `extra_keys` is `receipt:UPLOAD_ID`, which
# stores the assigned version so that a retry is idempotent. The other extra keys are the model's
# chunks. Unless `is_rejected` (by the validation gate), the new version becomes the target version.
# Returns the new version, or nothing if a chunk is missing.
PUBLISH_SCRIPT = LuaScript(
    keys=[*_SWITCH_KEYS, RedisKey.FORMAT_VERSION, RedisKey.VERSION_COUNTER],
    body=f"""{_SWITCH_LUA}
    local record_json, format_version, receipt_ttl_seconds = ARGV[1], ARGV[2], ARGV[3]
    local is_rejected = ARGV[4] == '1'
    local receipt_key = KEYS[first_extra_key_index]
    local first_chunk_key_index = first_extra_key_index + 1

    -- A retried call returns the version that the first call assigned.
    if redis.call('EXISTS', receipt_key) == 1 then return redis.call('GET', receipt_key) end
    for index = first_chunk_key_index, #KEYS do
        if redis.call('EXISTS', KEYS[index]) == 0 then return false end
    end

    local version = redis.call('INCR', version_counter_key)
    for index = first_chunk_key_index, #KEYS do
        redis.call('PERSIST', KEYS[index])
    end
    redis.call('HSET', versions_key, version, record_json)
    redis.call('SET', format_version_key, format_version)
    redis.call('SET', receipt_key, version, 'EX', receipt_ttl_seconds)
    if not is_rejected then set_target_version(version, false) end
    return version
    """,
    is_durable=True,
)

# Makes a stored version the target version. With `is_frozen`, the version also becomes live
# immediately, and learning is paused. Returns whether the version exists.
ROLL_BACK_SCRIPT = LuaScript(
    keys=_SWITCH_KEYS,
    body=f"""{_SWITCH_LUA}
    local version, record_json = ARGV[1], ARGV[2]
    local is_frozen = ARGV[3] == '1'
    if redis.call('HEXISTS', versions_key, version) == 0 then return false end
    redis.call('HSET', versions_key, version, record_json)
    if is_frozen then redis.call('HSET', control_key, 'paused', 1) end
    set_target_version(version, is_frozen)
    return true
    """,
    is_durable=True,
)

# Completes a pending switch if no learner holds the lease. Returns whether the switch is complete.
FINALIZE_SWITCH_SCRIPT = LuaScript(
    keys=_SWITCH_KEYS,
    body=f"""{_SWITCH_LUA}
    local is_switching = redis.call('HEXISTS', control_key, 'switching') == 1
    if is_switching and redis.call('EXISTS', lease_key) == 0 then
        set_target_version(redis.call('GET', target_version_key), true)
    end
    return redis.call('HEXISTS', control_key, 'switching') == 0
    """,
)

# Returns the format, target and live versions, and the record of each stored version. A transaction
# cannot replace this script, because an out-of-memory Redis rejects even a read-only MULTI.
LIST_VERSIONS_SCRIPT = LuaScript(
    keys=[
        RedisKey.FORMAT_VERSION,
        RedisKey.TARGET_VERSION,
        RedisKey.LIVE_VERSION,
        RedisKey.VERSIONS,
    ],
    body="""
    return {
        redis.call('MGET', format_version_key, target_version_key, live_version_key),
        redis.call('HGETALL', versions_key),
    }
    """,
)

# Deletes a version, unless it is the target or live version. `extra_keys` are its chunks.
DELETE_VERSION_SCRIPT = LuaScript(
    keys=[RedisKey.VERSIONS, RedisKey.TARGET_VERSION, RedisKey.LIVE_VERSION],
    body="""
    local version = ARGV[1]
    if version == redis.call('GET', target_version_key) then return end
    if version == redis.call('GET', live_version_key) then return end
    redis.call('HDEL', versions_key, version)
    for index = first_extra_key_index, #KEYS do
        redis.call('UNLINK', KEYS[index])
    end
    """,
)
