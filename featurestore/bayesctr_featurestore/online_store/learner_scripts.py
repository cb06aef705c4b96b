"""Define the Lua scripts through which `LearnerStateStore` changes the learner's state atomically.

`key_names` describes the keys and their hash fields. `learner_state` explains the lease, the
fencing counter and the generation. `LuaScript` declares the `*_key` variables that the scripts use,
and `first_extra_key_index`: the index in `KEYS` of the first of the caller's `extra_keys`.
"""

from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.online_store.time_series import TIMELINE_LUA
from bayesctr_featurestore.redis_client.lua_script import LuaScript

CONTROL_KEYS = (
    RedisKey.CONTROL,
    RedisKey.CORRECTIONS,
    RedisKey.CORRECTIONS_INFO,
    RedisKey.NOTIFICATIONS,
)
CONTROL_LUA = """
local function notify_replicas()
    redis.call('XADD', notifications_key, 'MAXLEN', 1, '*', '', '')
end

-- Make the learner reload its versions, and make COMMIT_SCRIPT discard a model update in progress.
local function increment_generation()
    redis.call('HINCRBY', control_key, 'generation', 1)
    notify_replicas()
end
"""
"""Lua functions for scripts that declare `CONTROL_KEYS`."""

_LEASE_LUA = """
-- Return whether the learner with `token` may acquire the lease. The value 'failed' means that the
-- last holder reported an error through REPORT_FAILURE_SCRIPT.
local function is_lease_available(token)
    local holder = redis.call('GET', lease_key)
    return not holder or holder == 'failed' or holder == token
end
"""

# Acquires or renews the lease. Returns nothing if another learner holds it.
ACQUIRE_LEASE_SCRIPT = LuaScript(
    keys=[RedisKey.LEASE],
    body=f"""{_LEASE_LUA}
    local token, duration_milliseconds = unpack(ARGV)
    if not is_lease_available(token) then return false end
    return redis.call('SET', lease_key, token, 'PX', duration_milliseconds)
    """,
)

RELEASE_LEASE_SCRIPT = LuaScript(
    keys=[RedisKey.LEASE],
    body=f"""{_LEASE_LUA}
    local token = ARGV[1]
    if is_lease_available(token) then redis.call('DEL', lease_key) end
    """,
)

# Records the lease holder's error, and makes the lease available. The lease key is not deleted,
# because publishing would then assume that no learner is running, and would skip catch-up.
REPORT_FAILURE_SCRIPT = LuaScript(
    keys=[RedisKey.SUMMARY, RedisKey.LEASE],
    body="""
    local token, error_message = unpack(ARGV)
    if redis.call('GET', lease_key) ~= token then return end
    redis.call('HSET', summary_key, 'problem', error_message)
    redis.call('SET', lease_key, 'failed', 'KEEPTTL')
    """,
)

# Sets a new fencing counter, and returns the `JoinState` and the unarchived rows. Returns nothing
# if `token` does not hold the lease.
BEGIN_LEASE_PERIOD_SCRIPT = LuaScript(
    keys=[RedisKey.LEASE, RedisKey.JOIN_STATE, RedisKey.UNARCHIVED_ROWS],
    body="""
    local token, fencing_counter = unpack(ARGV)
    if redis.call('GET', lease_key) ~= token then return false end
    redis.call('HSET', join_state_key, 'commits', fencing_counter)
    return {
        redis.call('HGET', join_state_key, 'state'),
        redis.call('LRANGE', unarchived_rows_key, 0, -1),
    }
    """,
)

SEND_COMMAND_SCRIPT = LuaScript(
    keys=CONTROL_KEYS,
    body=f"""{CONTROL_LUA}
    local command = ARGV[1]
    if command == 'pause' then
        redis.call('HSET', control_key, 'paused', 1)
    elseif command == 'resume' then
        redis.call('HDEL', control_key, 'paused')
    elseif command == 'reset' then
        -- The watermark moves to the current time, so the learner does not replay the archive.
        local seconds, microseconds = unpack(redis.call('TIME'))
        local watermark = string.format('%.0f', seconds * 1e6 + microseconds)
        redis.call('UNLINK', corrections_key, corrections_info_key)
        redis.call('HSET', corrections_info_key, 'through', watermark)
    end
    increment_generation()
    """,
)

# Appends one part (a serialized chunk) of a snapshot of the corrections to a temporary list. The
# caller passes the key of that list in `extra_keys`. Does nothing unless `token` holds the lease.
STAGE_SNAPSHOT_PART_SCRIPT = LuaScript(
    keys=[RedisKey.LEASE],
    body="""
    local token, part_index, part, ttl_seconds = unpack(ARGV)
    local staging_key = KEYS[first_extra_key_index]
    if redis.call('GET', lease_key) ~= token then return end
    -- The length check prevents a retried call from appending the part twice.
    if redis.call('LLEN', staging_key) == tonumber(part_index) then
        redis.call('RPUSH', staging_key, part)
    end
    redis.call('EXPIRE', staging_key, ttl_seconds)
    """,
)

# Returns 'committed', 'join_only' (the model update was discarded) or 'fenced' (nothing changed).
COMMIT_SCRIPT = LuaScript(
    keys=[
        *CONTROL_KEYS,
        RedisKey.LEASE,
        RedisKey.JOIN_STATE,
        RedisKey.ID_STATES,
        RedisKey.UNARCHIVED_ROWS,
        RedisKey.SUMMARY,
        RedisKey.EVENTS,
        RedisKey.EVENT_COUNTS,
        RedisKey.LIVE_VERSION,
        RedisKey.TIMELINE,
    ],
    body=f"""{CONTROL_LUA}{TIMELINE_LUA}
    local token, fencing_counter, generation, id_states, unarchived_rows = unpack(ARGV, 1, 5)
    local join = cjson.decode(ARGV[6])  -- A JoinCommit.
    local model = cjson.decode(ARGV[7])  -- A ModelCommit.
    local first_delta_argument_index = 8  -- The remaining arguments are the delta parts.
    local staging_key = KEYS[first_extra_key_index]

    if redis.call('GET', lease_key) ~= token
        or redis.call('HGET', join_state_key, 'commits') ~= fencing_counter then
        return 'fenced'
    end

    -- Store the results of the join.
    redis.call('HSET', join_state_key, 'state', join.state_json, 'head', join.read_cursor)
    redis.call('HINCRBY', join_state_key, 'commits', 1)
    if id_states ~= '' then
        redis.call('XADD', id_states_key, join.read_cursor .. '-0', 'records', id_states)
    end
    redis.call('XTRIM', id_states_key, 'MINID', join.retention_cutoff)
    if join.is_archived then redis.call('UNLINK', unarchived_rows_key) end
    if unarchived_rows ~= '' then redis.call('RPUSH', unarchived_rows_key, unarchived_rows) end
    redis.call('HSET', summary_key, 'join', join.counts_json)

    -- Remove the stream entries up to and including the release cursor, whose ID ends in '-0'.
    redis.call('XTRIM', events_key, 'MINID', join.release_cursor .. '-1')
    -- Unary minus would turn 0 into "-0", which HINCRBY rejects.
    redis.call('HINCRBY', event_counts_key, 'bytes', 0 - join.freed_bytes)
    if redis.call('XLEN', events_key) == 0 then redis.call('HSET', event_counts_key, 'bytes', 0) end

    -- Discard the model update if `generation` is stale or the staged snapshot is incomplete.
    if (redis.call('HGET', control_key, 'generation') or '0') ~= generation
        or redis.call('LLEN', staging_key) ~= model.snapshot_part_count then
        redis.call('UNLINK', staging_key)
        return 'join_only'
    end

    -- Store the model update.
    redis.call('HSET', summary_key, 'learning', model.counts_json)
    redis.call('HDEL', summary_key, 'problem')
    add_to_timeline(model.totals, 0)  -- The totals are 0 seconds old.
    if model.version == '' then return 'committed' end  -- The learner has no model.

    local has_snapshot = model.snapshot_part_count > 0
    if has_snapshot then
        -- Number the snapshot's parts so that they end just before the next delta part. A
        -- subscriber that is up to date then skips the snapshot: see update_subscriber.
        local old_first_part_number =
            tonumber(redis.call('HGET', corrections_info_key, 'first') or 0)
        local first_delta_number = old_first_part_number + redis.call('LLEN', corrections_key)
        local first_part_number = first_delta_number - model.snapshot_part_count
        redis.call('HSET', corrections_info_key, 'first', first_part_number,
            'first_change', first_delta_number)
        redis.call('UNLINK', corrections_key)
        redis.call('RENAME', staging_key, corrections_key)
        redis.call('PERSIST', corrections_key)
    end
    for index = first_delta_argument_index, #ARGV do
        redis.call('RPUSH', corrections_key, ARGV[index])
    end
    redis.call('HSET', corrections_info_key, 'epoch', model.epoch, 'revision', model.revision)
    redis.call('HSET', corrections_info_key, 'through', model.watermark)
    redis.call('SET', live_version_key, model.version)
    if model.completes_switch then redis.call('HDEL', control_key, 'switching') end
    if has_snapshot or #ARGV >= first_delta_argument_index then notify_replicas() end
    return 'committed'
    """,
    is_durable=True,
)
