"""Append and read batches of feedback events in a Redis stream.

The stream is a write-ahead log: only a learner's commit trims it. Each entry holds one batch. An
entry's stream offset is its arrival time in microseconds since 1970, incremented if necessary to be
unique. Its Redis ID is `OFFSET-0`.
"""

from itertools import batched
from typing import NamedTuple

from bayesctr_common.errors import BayesctrError
from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.events import EVENT_HEADER, EncodedBatch
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.lua_script import LuaScript

CLICK_HEADROOM_FACTOR = 1.1
"""Scales the stream's size limit and `MAX_MEMORY_FRACTION` for a batch that has only clicks.

If the clicks were rejected, their impressions, which are already stored, would be learned as
non-clicks.
"""
MAX_MEMORY_FRACTION = 0.8
"""Impressions are rejected above this fraction of Redis's `maxmemory`.

The remainder is reserved for clicks, commits and publishing.
"""
ENTRY_OVERHEAD_BYTES = 64
"""The approximate memory that Redis needs for a stream entry, besides its data."""

_MAX_READ_BYTES = 8 << 20
"""A soft limit on the total size of the bodies in one read. It is checked between pages."""
_RESULT_ITEMS_PER_ENTRY = 3
"""`_READ_SCRIPT` returns the ID, the headers and the body of each entry."""

# Returns nothing on success, or the reason why the batch was rejected.
_APPEND_SCRIPT = LuaScript(
    keys=[RedisKey.EVENTS, RedisKey.EVENT_COUNTS],
    body=r"""
    local headers, body, event_count = ARGV[1], ARGV[2], ARGV[3]
    local entry_bytes = tonumber(ARGV[4])
    local max_stream_bytes = tonumber(ARGV[5])
    local max_memory_fraction = tonumber(ARGV[6])

    local last_offset, stream_bytes = unpack(redis.call('HMGET', event_counts_key, 'last', 'bytes'))
    if tonumber(stream_bytes or 0) + entry_bytes > max_stream_bytes then
        return 'The feedback stream is at its limit'
    end
    local memory_info = redis.call('INFO', 'memory')
    local max_memory = tonumber(memory_info:match('\nmaxmemory:(%d+)'))
    local used_memory = tonumber(memory_info:match('\nused_memory:(%d+)'))
    if max_memory > 0 and used_memory + entry_bytes > max_memory_fraction * max_memory then
        return 'Redis is nearly out of memory'
    end

    local seconds, microseconds = unpack(redis.call('TIME'))
    local offset = math.max(seconds * 1e6 + microseconds, tonumber(last_offset or 0) + 1)
    -- Lua's default conversion to a string would round to 14 digits.
    local offset_text = string.format('%.0f', offset)
    redis.call('XADD', events_key, offset_text .. '-0', 'heads', headers, 'body', body)
    redis.call('HSET', event_counts_key, 'last', offset_text)
    redis.call('HINCRBY', event_counts_key, 'bytes', entry_bytes)
    redis.call('HINCRBY', event_counts_key, 'accepted', event_count)
    """,
    allow_out_of_memory=False,
    is_durable=True,
)

# Returns the server time, a flat list of (ID, headers, body), and whether the range is exhausted.
_READ_SCRIPT = LuaScript(
    keys=[RedisKey.EVENTS],
    body="""
    local after_id, end_id = ARGV[1], ARGV[2]
    local remaining_event_count = tonumber(ARGV[3])
    local remaining_bytes = tonumber(ARGV[4])
    local header_bytes = tonumber(ARGV[5])
    local page_size = 8
    -- Each entry counts as this many extra events, which limits the number of entries in a read.
    local entry_cost_in_events = 4

    local server_time = redis.call('TIME')
    local results = {}
    while remaining_event_count > 0 and remaining_bytes > 0 do
        local page = redis.call('XRANGE', events_key, '(' .. after_id, end_id, 'COUNT', page_size)
        if #page == 0 then return {server_time, results, 1} end
        for _, entry in ipairs(page) do
            local entry_id, fields = entry[1], entry[2]
            -- `fields` alternates names and values.
            local headers = fields[2] or ''
            local body = fields[4] or ''
            table.insert(results, entry_id)
            table.insert(results, headers)
            table.insert(results, body)
            after_id = entry_id
            remaining_event_count =
                remaining_event_count - #headers / header_bytes - entry_cost_in_events
            remaining_bytes = remaining_bytes - #body
        end
    end
    return {server_time, results, 0}
    """,
)


class StreamFullError(BayesctrError):
    """A batch was rejected because the stream or Redis has reached its size limit."""


class StreamEntry(NamedTuple):
    """One stored batch of events.

    Attributes:
        stream_offset: The entry's arrival time in microseconds since 1970, made unique.
        headers: One `EVENT_HEADER` record for each event.
        body: The compressed data of the impressions, followed by a checksum.
    """

    stream_offset: int
    headers: bytes
    body: bytes

    @property
    def size_bytes(self) -> int:
        """The size that this entry counts toward the stream's limit."""
        return len(self.headers) + len(self.body) + ENTRY_OVERHEAD_BYTES


class StreamReadResult(NamedTuple):
    """The result of `FeedbackStream.read_entries`.

    Attributes:
        entries: The entries, oldest first.
        server_time_microseconds: The time of the read by Redis's clock, since 1970.
        is_complete: Whether the read reached the end of the requested range. If false, the read
            stopped at its event or byte limit, and the range may have more entries.
    """

    entries: list[StreamEntry]
    server_time_microseconds: int
    is_complete: bool


class FeedbackStream:
    """The stream of feedback events, which the service appends to and the learner reads."""

    def __init__(self, store: RedisStore) -> None:
        """Access the stream in the Redis namespace `store`."""
        self._store = store

    def append_batch(self, batch: EncodedBatch, max_bytes: int) -> None:
        """Store a batch of events as one stream entry.

        Args:
            batch: The encoded events.
            max_bytes: The size limit of the stream.

        Raises:
            StreamFullError: If the stream would exceed `max_bytes`, or Redis's memory use would
                exceed `MAX_MEMORY_FRACTION`. `CLICK_HEADROOM_FACTOR` raises both limits for a batch
                that has only clicks.
        """
        # Only the size of this entry is used. The script assigns the real stream offset.
        entry = StreamEntry(stream_offset=0, headers=batch.headers, body=batch.body)
        headroom_factor = 1 if batch.has_impressions else CLICK_HEADROOM_FACTOR
        rejection_reason = self._store.run_script(
            _APPEND_SCRIPT,
            batch.headers,
            batch.body,
            batch.event_count,
            entry.size_bytes,
            headroom_factor * max_bytes,
            headroom_factor * MAX_MEMORY_FRACTION,
        )
        if rejection_reason:
            raise StreamFullError(
                f"{rejection_reason.decode()}, so nothing was stored. "
                "Check that `bayesctr update` is running, and that its lag is not growing."
            )

    def read_entries(
        self, after_offset: int, end_offset: int | None, max_event_count: int
    ) -> StreamReadResult:
        """Read a range of entries, without removing them.

        Args:
            after_offset: The stream offset after which the range starts (exclusive).
            end_offset: The stream offset at which it ends (inclusive), or None for no end.
            max_event_count: The approximate number of events after which to stop early. The read
                also stops after about `_MAX_READ_BYTES`.

        Returns:
            The entries, the time of the read, and whether it reached the end of the range.
        """
        end_id = "+" if end_offset is None else f"{max(end_offset, 0)}-0"
        (seconds, microseconds), results, is_complete = self._store.run_script(
            _READ_SCRIPT,
            f"{after_offset}-0",
            end_id,
            max_event_count,
            _MAX_READ_BYTES,
            EVENT_HEADER.itemsize,
        )
        entries = [
            StreamEntry(int(entry_id.partition(b"-")[0]), headers, body)
            for entry_id, headers, body in batched(results, _RESULT_ITEMS_PER_ENTRY, strict=True)
        ]
        return StreamReadResult(
            entries=entries,
            server_time_microseconds=int(seconds) * MICROSECONDS_PER_SECOND + int(microseconds),
            is_complete=bool(is_complete),
        )
