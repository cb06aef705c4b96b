"""Replicate the live version's corrections from Redis into local memory.

Corrections are the parameter changes that the version has learned online. Redis holds them as a
list of serialized chunks, called parts: those of a full snapshot, followed by those of later
deltas. Each part has a sequence number. When the learner replaces the list with a new snapshot, it
numbers the snapshot's parts so that they end just before the next delta part. A subscriber that is
up to date therefore skips the snapshot, and only a new or lagging subscriber reads it.

The epoch is a random token that changes when every subscriber must reload the entire list.
"""

from collections.abc import Callable

from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.lua_script import LuaScript

# The arguments are the subscriber's cursor. Returns the next page of parts, and the new cursor.
_READ_SCRIPT = LuaScript(
    keys=[RedisKey.CORRECTIONS, RedisKey.CORRECTIONS_INFO, RedisKey.LIVE_VERSION],
    body="""
    local cursor_epoch = ARGV[1]
    local cursor_first_delta_number = tonumber(ARGV[2])
    local next_part_number = tonumber(ARGV[3])
    local page_size = 8

    local epoch, first_part_number, first_delta_number, revision, watermark = unpack(redis.call(
        'HMGET', corrections_info_key, 'epoch', 'first', 'first_change', 'revision', 'through'))
    epoch = epoch or ''
    first_part_number = tonumber(first_part_number or 0)
    first_delta_number = tonumber(first_delta_number or 0)
    local end_part_number = first_part_number + redis.call('LLEN', corrections_key)

    -- The subscriber can continue from its cursor if the epoch is unchanged, and it is either past
    -- the snapshot or partway through this same snapshot. Otherwise it restarts at the first part.
    local is_contiguous = epoch == cursor_epoch
        and next_part_number <= end_part_number
        and (next_part_number >= first_delta_number
            or first_delta_number == cursor_first_delta_number)
    if not is_contiguous then next_part_number = first_part_number end

    local start_index = next_part_number - first_part_number
    local parts = redis.call('LRANGE', corrections_key, start_index, start_index + page_size - 1)
    next_part_number = next_part_number + #parts
    return {
        redis.call('GET', live_version_key) or 0,
        is_contiguous,
        parts,
        next_part_number == end_part_number,
        revision or 0,
        watermark or 0,
        {epoch, first_delta_number, next_part_number},
    }
    """,
)


class UpdateSubscriber[Corrections]:
    """A local copy of one version's corrections. The service and the learner both use it.

    Attributes:
        corrections: The corrections that have been read, or None if Redis holds none.
        revision: The number of learner commits that have changed `corrections`.
        watermark: The join offset (the time of labeling, in microseconds since 1970) up to which
            `corrections` were learned, or 0 if it is unknown.
    """

    def __init__(
        self,
        store: RedisStore,
        version: int,
        apply_part: Callable[[Corrections | None, bytes], Corrections],
    ) -> None:
        """Create a subscriber that has read nothing yet.

        Args:
            store: The Redis namespace.
            version: The model version whose corrections to read.
            apply_part: A function that writes a serialized part into the corrections and returns
                them. It creates new corrections if its first argument is None.
        """
        self.corrections: Corrections | None = None
        self.revision = 0
        self.watermark = 0
        self._store = store
        self._version = version
        self._apply_part = apply_part
        # The epoch, and the sequence numbers of the first delta and of the next part to read.
        self._cursor = [b"no epoch yet", 0, 0]

    def apply_updates(self) -> bool:
        """Read and apply all parts that were committed since the last call.

        Deltas are applied in place. If the subscriber has to start again from a snapshot,
        `corrections` becomes a new object.

        Returns:
            True if the corrections are up to date, or False if another version is live.
        """
        while True:
            live_version, is_contiguous, parts, is_last_page, revision, watermark, cursor = (
                self._store.run_script(_READ_SCRIPT, *self._cursor)
            )
            if int(live_version) != self._version:
                return False
            corrections = self.corrections if is_contiguous else None
            for part in parts:
                corrections = self._apply_part(corrections, part)
            self.corrections = corrections
            self._cursor = cursor
            if is_last_page:
                self.revision = int(revision)
                self.watermark = int(watermark)
                return True


def wait_for_change(
    store: RedisStore, last_notification_id: bytes, timeout_seconds: float
) -> bytes:
    """Block until the corrections, the versions or an entity table change, or until the timeout.

    Args:
        store: The Redis namespace.
        last_notification_id: The result of the previous call, or `b"0"` for the first call.
        timeout_seconds: The maximum time to wait.

    Returns:
        The ID of the newest notification, or `b"0"` if there is none. Pass it to the next call.
    """
    key = store.build_key(RedisKey.NOTIFICATIONS)
    with store.open_client() as client:
        client.xread({key: last_notification_id}, block=int(1000 * timeout_seconds))
        newest_entries = client.xrevrange(key, count=1)
    return newest_entries[0][0] if newest_entries else b"0"
