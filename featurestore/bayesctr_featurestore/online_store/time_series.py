"""Record traffic and accuracy over time, in a bounded amount of Redis memory.

Each time span, such as the last hour, has a ring buffer of periods of equal duration. The learner
adds its totals as part of each commit, and each service worker reports its own traffic. The ring
buffers together are the timeline. All times are seconds since 1970, by Redis's clock.
"""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.lua_script import LuaScript


class TimeSpan(NamedTuple):
    """The resolution and the length of one ring buffer.

    Attributes:
        step_seconds: The duration of each period.
        step_count: The number of periods that are retained.
    """

    step_seconds: int
    step_count: int


TIME_SPANS = {
    "5m": TimeSpan(step_seconds=2, step_count=150),
    "1h": TimeSpan(step_seconds=30, step_count=120),
    "1d": TimeSpan(step_seconds=600, step_count=144),
    "30d": TimeSpan(step_seconds=21_600, step_count=120),
}
_RETAINED_SWITCH_COUNT = 100
"""The maximum number of stored `VersionSwitch` records. The oldest records are deleted first."""
_REPORT_TTL_SECONDS = 86_400
"""How long the sequence number of a worker's last report is stored, to detect a retry."""

_LUA_STEP_COUNTS = ", ".join(
    f"[{span.step_seconds}] = {span.step_count}" for span in TIME_SPANS.values()
)
TIMELINE_LUA = f"""
-- Maps the step_seconds of each ring buffer to its number of periods.
local step_counts = {{{_LUA_STEP_COUNTS}}}

-- Return the hash field of the period that contains `time`.
local function get_period_field(step_seconds, time)
    local index = math.floor(time / step_seconds) % step_counts[step_seconds]
    return step_seconds .. ':' .. index
end

-- Add `totals`, which were measured `age_seconds` ago, to every ring buffer.
local function add_to_timeline(totals, age_seconds)
    if next(totals) == nil then return end  -- The table is empty, so all totals are 0.
    local seconds, microseconds = unpack(redis.call('TIME'))
    local time = math.floor(seconds + microseconds / 1e6 - age_seconds)
    redis.call('HSETNX', timeline_key, 'since', time)
    for step_seconds in pairs(step_counts) do
        local start = time - time % step_seconds
        local field = get_period_field(step_seconds, time)
        local period = cjson.decode(redis.call('HGET', timeline_key, field) or '{{"start": 0}}')
        -- An older period in the field has expired, so it is replaced.
        if period.start < start then period = {{start = start, sums = {{}}}} end
        -- If the field holds a newer period, the totals are too old for this ring buffer.
        if period.start == start then
            for name, value in pairs(totals) do
                period.sums[name] = (period.sums[name] or 0) + value
            end
            redis.call('HSET', timeline_key, field, cjson.encode(period))
        end
    end
end
"""
"""Lua functions for scripts that declare `RedisKey.TIMELINE`."""

_REPORT_SCRIPT = LuaScript(
    keys=[RedisKey.TIMELINE, RedisKey.VERSION_SWITCHES, RedisKey.LIVE_VERSION],
    body=f"""{TIMELINE_LUA}
    local sequence_number, totals_json, age_seconds = unpack(ARGV)
    local last_report_key = KEYS[first_extra_key_index]

    local last_sequence_number = redis.call(
        'SET', last_report_key, sequence_number, 'EX', {_REPORT_TTL_SECONDS}, 'GET')
    if last_sequence_number == sequence_number then return end  -- This report is a retry.
    add_to_timeline(cjson.decode(totals_json), tonumber(age_seconds))

    -- Record a version switch if the live version differs from the last recorded one.
    local live_version = tonumber(redis.call('GET', live_version_key))
    local last_switch = redis.call('LINDEX', version_switches_key, 0)
    local is_recorded = last_switch and cjson.decode(last_switch).version == live_version
    if live_version and not is_recorded then
        local switch = {{version = live_version, time = tonumber(redis.call('TIME')[1])}}
        redis.call('LPUSH', version_switches_key, cjson.encode(switch))
        redis.call('LTRIM', version_switches_key, 0, {_RETAINED_SWITCH_COUNT} - 1)
    end
    """,
)

_READ_SCRIPT = LuaScript(
    keys=[RedisKey.TIMELINE, RedisKey.VERSION_SWITCHES],
    body=f"""{TIMELINE_LUA}
    local step_seconds = tonumber(ARGV[1])
    local now = tonumber(redis.call('TIME')[1])

    -- The oldest period follows the current one in the ring buffer, so this order is chronological.
    local fields = {{}}
    for index = 1, step_counts[step_seconds] do
        fields[index] = get_period_field(step_seconds, now + index * step_seconds)
    end
    return {{
        now,
        redis.call('HGET', timeline_key, 'since') or now,
        redis.call('HMGET', timeline_key, unpack(fields)),
        redis.call('LRANGE', version_switches_key, 0, -1),
    }}
    """,
)


class ActivityTotals(Struct, omit_defaults=True):
    """Totals of traffic and accuracy. A total of zero is omitted from the JSON.

    Each impression is predicted immediately before the model learns from it.
    """

    predictions: Annotated[int, Meta(description="Candidates that /predict scored.")] = field(
        name="predictions", default=0
    )
    events: Annotated[int, Meta(description="Events that /feedback stored.")] = field(
        name="events", default=0
    )
    impressions: Annotated[int, Meta(description="Impressions learned.")] = field(
        name="impressions", default=0
    )
    clicks: Annotated[int, Meta(description="Clicks learned.")] = field(name="clicks", default=0)
    predicted_clicks: Annotated[
        float, Meta(description="The sum of the impressions' predicted click rates.")
    ] = field(name="predicted_clicks", default=0)
    loss: Annotated[float, Meta(description="The sum of the impressions' log losses.")] = field(
        name="loss", default=0
    )
    squared_loss: Annotated[
        float, Meta(description="The sum of the impressions' squared log losses.")
    ] = field(name="squared_loss", default=0)

    @classmethod
    def from_totals(cls, totals: Iterable[ActivityTotals]) -> ActivityTotals:
        """Return the field-by-field sum of `totals`, which is all zeros if `totals` is empty."""
        values_by_field = zip(*map(msgspec.structs.astuple, totals), strict=True)
        return cls(*(sum(values) for values in values_by_field))


class Period(Struct):
    """The totals of one period of a timeline, which lasts `step_seconds` from `start`."""

    start: Annotated[int, Meta(description="In seconds since 1970.")] = field(name="start")
    sums: ActivityTotals = field(name="sums")


class VersionSwitch(Struct):
    """The time at which a model version became live."""

    version: int = field(name="version")
    time: Annotated[int, Meta(description="In seconds since 1970.")] = field(name="time")


class Timeline(Struct):
    """Traffic and accuracy over one time span. Times are seconds since 1970."""

    start: Annotated[
        int, Meta(description="The start of the span, or of recording if that is later.")
    ]
    now: Annotated[int, Meta(description="The current time, by Redis's clock.")]
    step_seconds: Annotated[int, Meta(description="The duration of each period.")]
    periods: Annotated[
        list[Period], Meta(description="Oldest first. Periods without activity are omitted.")
    ]
    switches: Annotated[
        list[VersionSwitch], Meta(description="Changes of the live version, oldest first.")
    ]


def report_traffic(
    store: RedisStore,
    worker_token: str,
    sequence_number: int,
    totals: ActivityTotals,
    age_seconds: float,
) -> None:
    """Add a worker's totals to the timeline, and record the live version if it has changed.

    `VersionSwitch.time` is the time of the first report after the change, not of the change itself.

    Args:
        store: The Redis namespace.
        worker_token: A unique ID of the worker process.
        sequence_number: The number of this report. If the worker's previous report had the same
            number, this report is ignored, so a retry is safe.
        totals: The traffic since the worker's previous report.
        age_seconds: How long ago the traffic occurred.
    """
    store.run_script(
        _REPORT_SCRIPT,
        sequence_number,
        msgspec.json.encode(totals),
        age_seconds,
        extra_keys=[f"reported:{worker_token}"],
    )


def read_timeline(store: RedisStore, span: TimeSpan) -> Timeline:
    """Read the periods and the version switches of a time span that ends now.

    Args:
        store: The Redis namespace.
        span: One of `TIME_SPANS`.

    Returns:
        The timeline of that span.
    """
    now, recording_start, stored_periods, stored_switches = store.run_script(
        _READ_SCRIPT, span.step_seconds
    )
    span_start = (now // span.step_seconds - span.step_count + 1) * span.step_seconds
    periods = [msgspec.json.decode(data, type=Period) for data in stored_periods if data]
    switches = [msgspec.json.decode(data, type=VersionSwitch) for data in reversed(stored_switches)]
    return Timeline(
        start=max(span_start, int(recording_start)),
        now=now,
        step_seconds=span.step_seconds,
        periods=[period for period in periods if span_start <= period.start <= now],
        switches=[switch for switch in switches if switch.time >= span_start],
    )
