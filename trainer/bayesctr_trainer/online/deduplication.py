"""Track which events have arrived for each impression ID, to detect duplicates and late clicks.

The table maps the hash of an ID to its state, using open addressing with linear probing. A state is
an int64: `stream_offset << FLAG_BIT_COUNT | flags`. The stream offset is the arrival time in Redis,
in microseconds since 1970, of the impression, or of the click while no impression has arrived. A
state of 0 marks an empty bucket.

An impression is released when `click_joiner` emits it as a labeled row. That happens immediately if
the impression arrived with a label, and otherwise at the end of its join window.
"""

import numpy as np

from bayesctr_common.array_types import Int64Array, UInt8Array, UInt64Array
from bayesctr_common.kernels.jit import inline_kernel, kernel
from bayesctr_featurestore.events import CLICK_EVENT, CLICKED_IMPRESSION, PENDING_IMPRESSION

# The flags of a state.
HAS_IMPRESSION = 1
HAS_CLICK = 2
IS_LABELED = 4
"""The impression arrived with a label, so it does not wait for the join window."""
FLAG_BIT_COUNT = 3
"""The number of low bits of a state that hold the flags."""

# The statuses that `DeduplicationTable.record_events` assigns.
NEW_EVENT = 0
DUPLICATE_EVENT = 1
LATE_CLICK = 2
"""The first click of an impression that has already been released as a non-click."""

_EXPORT_DTYPE = np.dtype([("hash", "<u8"), ("state", "<i8")])
_MAX_LOAD_FACTOR = 0.75
_GROWTH_FACTOR = 2
_MIN_BUCKET_COUNT = 1024


class DeduplicationTable:
    """The state of every impression ID within the retention period.

    An expired state stays in the table until the table is resized or the state is replaced.
    """

    def __init__(self) -> None:
        self._hashes = np.zeros(1, np.uint64)
        self._states = np.zeros(1, np.int64)
        self._occupied_bucket_count = 0

    def record_events(
        self,
        id_hashes: UInt64Array,
        kinds: UInt8Array,
        stream_offsets: Int64Array,
        *,
        read_cursor: int,
        release_cursor: int,
        retention_cutoff: int,
    ) -> UInt8Array:
        """Update the table with events in stream order, and classify each event.

        Args:
            id_hashes: The hash of each event's impression ID.
            kinds: The kind of each event, such as `CLICK_EVENT`.
            stream_offsets: The stream offset of each event.
            read_cursor: The stream offset up to which the impressions that arrived with a label
                have been released.
            release_cursor: The stream offset up to which the impressions that arrived without a
                label have been released.
            retention_cutoff: States with an earlier stream offset are treated as absent.

        Returns:
            `NEW_EVENT`, `DUPLICATE_EVENT` or `LATE_CLICK` for each event.
        """
        self._reserve_capacity(len(id_hashes), retention_cutoff)
        statuses, inserted_count = _record_events(
            self._hashes,
            self._states,
            id_hashes,
            kinds,
            stream_offsets,
            read_cursor,
            release_cursor,
            retention_cutoff,
        )
        self._occupied_bucket_count += inserted_count
        return statuses

    def get_states(self, id_hashes: UInt64Array) -> Int64Array:
        """Return the state of each of `id_hashes`, even if expired, or 0 if it is absent."""
        return _look_up_states(self._hashes, self._states, id_hashes)

    def export_states(self, id_hashes: UInt64Array) -> bytes:
        """Serialize `id_hashes` with their current states, for `import_states`."""
        states = self.get_states(id_hashes)
        return np.rec.fromarrays([id_hashes, states], dtype=_EXPORT_DTYPE).tobytes()

    def import_states(self, data: bytes, retention_cutoff: int) -> None:
        """Insert serialized states. A later state for an ID replaces an earlier one.

        Args:
            data: One or more results of `export_states`, concatenated.
            retention_cutoff: States with an earlier stream offset are skipped.
        """
        records = np.frombuffer(data, _EXPORT_DTYPE)
        self._reserve_capacity(len(records), retention_cutoff)
        self._occupied_bucket_count += _insert_states(
            self._hashes,
            self._states,
            records["hash"].copy(),
            records["state"].copy(),
            retention_cutoff,
        )

    def _reserve_capacity(self, new_id_count: int, retention_cutoff: int) -> None:
        """Resize the table if `new_id_count` more IDs could make it reach `_MAX_LOAD_FACTOR`.

        Resizing drops the states whose stream offset is before `retention_cutoff`.
        """
        if self._occupied_bucket_count + new_id_count < _MAX_LOAD_FACTOR * len(self._hashes):
            return
        old_hashes = self._hashes
        old_states = self._states
        # The minimum offset of 1 excludes the empty buckets, whose state is 0.
        min_retained_state = max(retention_cutoff, 1) << FLAG_BIT_COUNT
        retained_id_count = int(np.count_nonzero(old_states >= min_retained_state))
        bucket_count = _GROWTH_FACTOR * (retained_id_count + new_id_count) + _MIN_BUCKET_COUNT
        self._hashes = np.zeros(bucket_count, np.uint64)
        self._states = np.zeros(bucket_count, np.int64)
        self._occupied_bucket_count = _insert_states(
            self._hashes, self._states, old_hashes, old_states, retention_cutoff
        )


@inline_kernel
def _find_bucket(table_hashes: UInt64Array, table_states: Int64Array, id_hash: np.uint64) -> int:
    """Return the index of the bucket that holds `id_hash`, or of the empty bucket for it."""
    bucket_index = int(np.int64(id_hash % np.uint64(len(table_hashes))))
    while table_states[bucket_index] and table_hashes[bucket_index] != id_hash:
        bucket_index = bucket_index + 1 if bucket_index + 1 < len(table_hashes) else 0
    return bucket_index


@kernel
def _look_up_states(
    table_hashes: UInt64Array, table_states: Int64Array, id_hashes: UInt64Array
) -> Int64Array:
    states = np.empty(len(id_hashes), np.int64)
    for index in range(len(id_hashes)):
        states[index] = table_states[_find_bucket(table_hashes, table_states, id_hashes[index])]
    return states


@kernel
def _insert_states(
    table_hashes: UInt64Array,
    table_states: Int64Array,
    id_hashes: UInt64Array,
    states: Int64Array,
    retention_cutoff: int,
) -> int:
    """Store the `states` that are not empty or expired. Return the number of buckets filled."""
    inserted_count = 0
    for index in range(len(id_hashes)):
        if states[index] >> FLAG_BIT_COUNT >= max(retention_cutoff, 1):
            bucket_index = _find_bucket(table_hashes, table_states, id_hashes[index])
            inserted_count += table_states[bucket_index] == 0
            table_hashes[bucket_index] = id_hashes[index]
            table_states[bucket_index] = states[index]
    return inserted_count


@kernel
def _record_events(
    table_hashes: UInt64Array,
    table_states: Int64Array,
    id_hashes: UInt64Array,
    kinds: UInt8Array,
    stream_offsets: Int64Array,
    read_cursor: int,
    release_cursor: int,
    retention_cutoff: int,
) -> tuple[UInt8Array, int]:
    """Implement `DeduplicationTable.record_events`, and also count the buckets filled."""
    statuses = np.full(len(kinds), NEW_EVENT, np.uint8)
    inserted_count = 0
    for index, kind in enumerate(kinds):
        bucket_index = _find_bucket(table_hashes, table_states, id_hashes[index])
        inserted_count += table_states[bucket_index] == 0
        state = table_states[bucket_index]
        if state >> FLAG_BIT_COUNT < retention_cutoff:  # An expired state is treated as absent.
            state = 0

        if state & (HAS_CLICK if kind == CLICK_EVENT else HAS_IMPRESSION):
            statuses[index] = DUPLICATE_EVENT
        elif kind != CLICK_EVENT:  # A new impression. Its click may have arrived first.
            flags = HAS_IMPRESSION | (state & HAS_CLICK)
            if kind == CLICKED_IMPRESSION:
                flags |= HAS_CLICK
            if kind != PENDING_IMPRESSION:
                flags |= IS_LABELED
            state = (stream_offsets[index] << FLAG_BIT_COUNT) | flags
        elif state:  # The first click of a known impression.
            cursor = read_cursor if state & IS_LABELED else release_cursor
            if state >> FLAG_BIT_COUNT <= cursor:  # The impression has already been released.
                statuses[index] = LATE_CLICK
            state |= HAS_CLICK
        else:  # A click whose impression has not arrived.
            state = (stream_offsets[index] << FLAG_BIT_COUNT) | HAS_CLICK
        table_hashes[bucket_index] = id_hashes[index]
        table_states[bucket_index] = state
    return statuses, inserted_count
