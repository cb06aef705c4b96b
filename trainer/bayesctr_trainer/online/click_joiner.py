"""Join clicks to impressions, using two cursors on the feedback stream.

To release an impression means to emit it as a labeled archive row. The read cursor advances toward
the end of the stream. It records events in the deduplication table, and releases the impressions
that arrived with a label.

An impression that arrived without a label is pending. The release cursor lags by one join window
(the time that an impression waits for its click), and releases the pending impressions. Clicked and
unclicked impressions wait equally long. If clicked impressions were released immediately, every
increase in traffic would inflate the learned click rate.

Each cursor is a stream offset: the time at which a stream entry arrived in Redis. A row's join
offset is the time at which it was released. Both are microseconds since 1970.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from bayesctr_common.array_types import BoolArray, Int64Array, UInt64Array
from bayesctr_featurestore.archive.storage import StagedFile
from bayesctr_featurestore.archive_columns import (
    CLICK_OUTAGE_COLUMN,
    JOIN_OFFSET_COLUMN,
    LABEL_COLUMN,
    LATE_CLICK_COLUMN,
)
from bayesctr_featurestore.batches.dataframes import concat_frames
from bayesctr_featurestore.events import CLICK_EVENT, CLICKED_IMPRESSION, PENDING_IMPRESSION
from bayesctr_featurestore.online_store.feedback_status import JoinCounts
from bayesctr_featurestore.online_store.feedback_stream import FeedbackStream
from bayesctr_trainer.online.click_outage_detector import ClickOutageDetector
from bayesctr_trainer.online.deduplication import (
    DUPLICATE_EVENT,
    FLAG_BIT_COUNT,
    HAS_CLICK,
    HAS_IMPRESSION,
    IS_LABELED,
    LATE_CLICK,
    DeduplicationTable,
)
from bayesctr_trainer.online.event_decoder import DecodedEvents

MAX_STEP_EVENT_COUNT = 64_000
"""The approximate maximum number of events that each cursor passes in one step."""


class JoinState(msgspec.Struct):
    """The state of the join, which is stored in Redis with each commit.

    Attributes:
        read_cursor: The stream offset of the last entry whose events were recorded.
        release_cursor: The stream offset of the last entry whose join window has ended.
        retention_cutoff: The stream offset before which impression IDs are no longer stored.
        last_join_offset: The join offset of the last released rows: the time of their step,
            incremented if necessary to be unique.
        initial_join_offset: The archive's last join offset when this state was first created. The
            `LearningCounts` exclude rows up to this offset, which predate the data in Redis.
        counts: The counters for GET /status.
        outage_detector: The state of click outage detection.
        last_committed_file: The newest archive file that has been committed, if any.
        archive_uri: The location of the archive, without credentials.
    """

    read_cursor: int = msgspec.field(name="head", default=0)
    release_cursor: int = msgspec.field(name="tail", default=0)
    retention_cutoff: int = msgspec.field(name="horizon", default=0)
    last_join_offset: int = msgspec.field(name="joined", default=0)
    initial_join_offset: int = msgspec.field(name="began", default=0)
    counts: JoinCounts = msgspec.field(name="counts", default_factory=JoinCounts)
    outage_detector: ClickOutageDetector = msgspec.field(
        name="feed", default_factory=ClickOutageDetector
    )
    last_committed_file: StagedFile | None = msgspec.field(name="draft", default=None)
    archive_uri: str = msgspec.field(name="archive", default="")


class JoinResult(NamedTuple):
    """The result of one step of the join.

    Attributes:
        state: A copy of the state after this step.
        rows: The released archive rows, or None if there are none.
        id_states: The ID states that changed in the deduplication table, serialized.
        freed_bytes: The total size of the stream entries that the release cursor passed.
        has_changes: Whether a cursor moved, or a click outage began or ended.
        has_backlog: Whether more stream entries are ready to be processed.
    """

    state: JoinState
    rows: pl.DataFrame | None
    id_states: bytes
    freed_bytes: int
    has_changes: bool
    has_backlog: bool


class ClickJoiner:
    """Converts the feedback stream into labeled impressions, one step at a time.

    Attributes:
        state: The current state, which may be ahead of the committed state.
        deduplication_table: The states of recent impression IDs. It is initially empty, and the
            caller imports the committed states.
    """

    def __init__(
        self,
        *,
        stream: FeedbackStream,
        state: JoinState,
        window_microseconds: int,
        retention_microseconds: int,
        find_impressions: Callable[[UInt64Array, Int64Array], list[pl.DataFrame]],
    ) -> None:
        """Create a joiner that continues from a committed state.

        Args:
            stream: The feedback stream.
            state: The state to continue from. It is modified in place.
            window_microseconds: How long an impression waits for its click.
            retention_microseconds: How long impression IDs are stored for deduplication.
            find_impressions: A function that takes ID hashes and stream offsets, and returns the
                rows that were released for those impressions. Late clicks need it.
        """
        self.state = state
        self.deduplication_table = DeduplicationTable()
        self._stream = stream
        self._window_microseconds = window_microseconds
        self._retention_microseconds = retention_microseconds
        self._find_impressions = find_impressions

    def join_events(self, default_click_rate: float) -> JoinResult:
        """Advance both cursors by one step.

        Args:
            default_click_rate: The click rate that outage detection assumes until it has observed
                enough clicks.

        Returns:
            The released rows, and the changes to commit.
        """
        state = self.state
        detector = state.outage_detector
        had_outage = detector.has_ongoing_outage
        frames: list[pl.DataFrame] = []
        id_states = b""

        # Advance the read cursor.
        new_read_result = self._stream.read_entries(state.read_cursor, None, MAX_STEP_EVENT_COUNT)
        if new_read_result.entries:
            # The ID of an impression that is still pending must be retained, however old it is.
            state.retention_cutoff = min(
                new_read_result.entries[0].stream_offset - self._retention_microseconds,
                state.release_cursor + 1,
            )
            events = DecodedEvents(new_read_result.entries, self._retention_microseconds)
            frames, id_states = self._process_new_events(events, default_click_rate)
            state.read_cursor = new_read_result.entries[-1].stream_offset

        # `stream_time` is the time up to which all clicks are known. Unread entries may contain
        # clicks, so it is later than the read cursor only if all entries have been read.
        stream_time = state.read_cursor
        if new_read_result.is_complete:
            stream_time = max(new_read_result.server_time_microseconds, state.read_cursor)
        # Report counts of 0 at `stream_time`, so that an outage can begin even if no event arrives.
        detector.record_entry(
            stream_offset=stream_time,
            impression_count=0,
            click_count=0,
            window_microseconds=self._window_microseconds,
            default_click_rate=default_click_rate,
        )
        state.counts.has_click_outage = detector.has_ongoing_outage

        # Advance the release cursor over the entries that are due: their join window has ended.
        release_limit = min(stream_time - self._window_microseconds, state.read_cursor)
        due_read_result = self._stream.read_entries(
            state.release_cursor, release_limit, MAX_STEP_EVENT_COUNT
        )
        if due_read_result.entries:
            events = DecodedEvents(due_read_result.entries, self._retention_microseconds)
            frames += self._process_due_events(events)
            state.release_cursor = due_read_result.entries[-1].stream_offset
            detector.discard_ended_outages(state.release_cursor)

        rows = None
        if frames:
            state.last_join_offset = max(
                state.last_join_offset + 1,
                new_read_result.server_time_microseconds,
                state.read_cursor,
            )
            join_offset_column = pl.lit(state.last_join_offset, pl.Int64).alias(JOIN_OFFSET_COLUMN)
            rows = concat_frames(frames).with_columns(join_offset_column)
        has_cursor_moved = bool(new_read_result.entries or due_read_result.entries)
        return JoinResult(
            state=deepcopy(state),
            rows=rows,
            id_states=id_states,
            freed_bytes=sum(entry.size_bytes for entry in due_read_result.entries),
            has_changes=has_cursor_moved or had_outage != detector.has_ongoing_outage,
            has_backlog=not (new_read_result.is_complete and due_read_result.is_complete),
        )

    def _process_new_events(
        self, events: DecodedEvents, default_click_rate: float
    ) -> tuple[list[pl.DataFrame], bytes]:
        """Record and count the `events` at the read cursor.

        Returns:
            The rows of the impressions that arrived with a label and of the late clicks, and the
            ID states that changed in the deduplication table, serialized.
        """
        state = self.state
        is_within_retention = events.is_within_retention
        # An expired event could repeat an ID that is no longer stored, so it is dropped like a
        # duplicate.
        statuses = np.full(len(events.kinds), DUPLICATE_EVENT, np.uint8)
        statuses[is_within_retention] = self.deduplication_table.record_events(
            events.id_hashes[is_within_retention],
            events.kinds[is_within_retention],
            events.stream_offsets[is_within_retention],
            read_cursor=state.read_cursor,
            release_cursor=state.release_cursor,
            retention_cutoff=state.retention_cutoff,
        )
        is_new = statuses != DUPLICATE_EVENT
        is_pending = is_new & (events.kinds == PENDING_IMPRESSION)
        is_labeled = is_new & ~is_pending & (events.kinds != CLICK_EVENT)
        is_click = is_new & np.isin(events.kinds, (CLICK_EVENT, CLICKED_IMPRESSION))

        state.counts.read_events += events.stored_event_count
        # `events.kinds` omits the events of corrupt stream entries.
        state.counts.corrupt_events += events.stored_event_count - len(events.kinds)
        state.counts.expired_events += int((~is_within_retention).sum())
        state.counts.duplicate_events += int((is_within_retention & ~is_new).sum())
        state.counts.pending_impressions += int(is_pending.sum())

        state.outage_detector.record_labeled_impressions(int(is_labeled.sum()))
        self._update_outage_detector(events, is_pending, is_click, default_click_rate)

        frames = self._release_impressions(events, is_labeled, were_pending=False)
        frames += self._build_late_click_rows(events.id_hashes[statuses == LATE_CLICK])
        return frames, self.deduplication_table.export_states(events.id_hashes[is_new])

    def _update_outage_detector(
        self,
        events: DecodedEvents,
        is_pending: BoolArray,
        is_click: BoolArray,
        default_click_rate: float,
    ) -> None:
        """Report the counts of pending impressions and clicks in each stream entry of `events`."""
        entry_offsets, entry_indices = np.unique(events.stream_offsets, return_inverse=True)
        impression_counts = np.bincount(entry_indices[is_pending], minlength=len(entry_offsets))
        click_counts = np.bincount(entry_indices[is_click], minlength=len(entry_offsets))
        for stream_offset, impression_count, click_count in zip(
            entry_offsets.tolist(), impression_counts.tolist(), click_counts.tolist(), strict=True
        ):
            self.state.outage_detector.record_entry(
                stream_offset=stream_offset,
                impression_count=impression_count,
                click_count=click_count,
                window_microseconds=self._window_microseconds,
                default_click_rate=default_click_rate,
            )

    def _build_late_click_rows(self, id_hashes: UInt64Array) -> list[pl.DataFrame]:
        """Return copies of the released rows of `id_hashes`, relabeled as late clicks.

        An ID is counted in `late_clicks` if its row still exists, or else in `unmatched_clicks`.
        """
        if not len(id_hashes):
            return []
        stream_offsets = self.deduplication_table.get_states(id_hashes) >> FLAG_BIT_COUNT
        frames = self._find_impressions(id_hashes, stream_offsets)
        match_count = sum(len(frame) for frame in frames)
        self.state.counts.late_clicks += match_count
        self.state.counts.unmatched_clicks += len(id_hashes) - match_count
        return [
            frame.drop(JOIN_OFFSET_COLUMN).with_columns(
                pl.lit(1, pl.Int8).alias(LABEL_COLUMN), pl.lit(True).alias(LATE_CLICK_COLUMN)
            )
            for frame in frames
        ]

    def _process_due_events(self, events: DecodedEvents) -> list[pl.DataFrame]:
        """Release the pending impressions among `events`, whose join window has ended.

        Clicks whose impression has still not arrived are counted as unmatched.
        """
        id_states = self.deduplication_table.get_states(events.id_hashes)
        # An ID's state holds the stream offset of its original event, not of a later duplicate.
        state_offsets = id_states >> FLAG_BIT_COUNT
        is_original = events.is_within_retention & (state_offsets == events.stream_offsets)
        flags = id_states & (HAS_IMPRESSION | IS_LABELED)
        # A pending impression has only HAS_IMPRESSION, and an unmatched click has neither flag.
        is_pending = _keep_first_per_id(
            events, is_original & (events.kinds == PENDING_IMPRESSION) & (flags == HAS_IMPRESSION)
        )
        is_unmatched_click = _keep_first_per_id(
            events, is_original & (events.kinds == CLICK_EVENT) & (flags == 0)
        )
        self.state.counts.pending_impressions -= int(is_pending.sum())
        self.state.counts.unmatched_clicks += int(is_unmatched_click.sum())
        return self._release_impressions(events, is_pending, were_pending=True)

    def _release_impressions(
        self, events: DecodedEvents, event_mask: BoolArray, were_pending: bool
    ) -> list[pl.DataFrame]:
        """Label the impressions in `event_mask`, and return a list of at most one data frame.

        `were_pending` is true if the impressions waited for a click, and false if they arrived with
        a label. Only impressions that waited can be marked as part of a click outage.
        """
        if not event_mask.any():
            return []
        id_states = self.deduplication_table.get_states(events.id_hashes[event_mask])
        labels = ((id_states & HAS_CLICK) != 0).astype(np.int8)
        is_in_outage = self.state.outage_detector.is_in_outage(events.stream_offsets[event_mask])
        rows = events.to_archive_rows(event_mask).with_columns(
            pl.Series(LABEL_COLUMN, labels),
            pl.lit(False).alias(LATE_CLICK_COLUMN),
            pl.Series(CLICK_OUTAGE_COLUMN, is_in_outage & were_pending),
        )
        return [rows]


def _keep_first_per_id(events: DecodedEvents, event_mask: BoolArray) -> BoolArray:
    """Return a copy of `event_mask` that selects only the first selected event of each ID.

    Duplicates within one stream entry have the same stream offset, so comparing offsets cannot
    distinguish them from the original event.
    """
    first_mask = event_mask.copy()
    first_mask[event_mask] = pl.Series(events.id_hashes[event_mask]).is_first_distinct().to_numpy()
    return first_mask
