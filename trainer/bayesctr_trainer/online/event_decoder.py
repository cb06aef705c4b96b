"""Decode feedback stream entries into arrays of event headers and into archive rows."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from bayesctr_common.array_types import BoolArray, Int64Array
from bayesctr_common.kernels.jit import kernel
from bayesctr_featurestore.archive_columns import (
    EVENT_TIME_COLUMN,
    ID_HASH_COLUMN,
    STREAM_OFFSET_COLUMN,
)
from bayesctr_featurestore.batches.batch import build_column
from bayesctr_featurestore.batches.dataframes import concat_frames
from bayesctr_featurestore.encoding.json_flattener import concatenate_texts
from bayesctr_featurestore.events import (
    CLICK_EVENT,
    EVENT_HEADER,
    SIZE_DTYPE,
    BatchBody,
    decode_body,
    has_valid_checksum,
)
from bayesctr_featurestore.online_store.feedback_stream import StreamEntry

_SECTION_COUNT = 3
"""`BatchBody.data` has sections for value lengths, value counts and text."""


class DecodedEvents:
    """The events of consecutive stream entries, in order. Corrupt entries are skipped.

    The arrays have one element for each event that is not corrupt. An entry's body is decompressed
    only when `to_archive_rows` needs it.

    Attributes:
        stored_event_count: The number of events, including those of corrupt entries.
        id_hashes: The hash of each event's impression ID.
        kinds: The kind of each event, such as `CLICK_EVENT`.
        stream_offsets: The arrival time of each event's entry, in microseconds since 1970.
        event_times: Each event's time in microseconds since 1970, capped at its arrival time.
        is_within_retention: Whether each event's age on arrival was within the retention period.
    """

    def __init__(self, entries: Sequence[StreamEntry], retention_microseconds: int) -> None:
        """Verify the checksums of the entries and decode their headers.

        Args:
            entries: The stream entries, oldest first.
            retention_microseconds: The retention period: the time for which impression IDs are
                stored to detect duplicates.
        """
        valid_entries = [
            entry for entry in entries if has_valid_checksum(entry.headers, entry.body)
        ]
        headers = np.frombuffer(b"".join(entry.headers for entry in valid_entries), EVENT_HEADER)
        entry_offsets = np.array([entry.stream_offset for entry in valid_entries], np.int64)
        event_counts = [_count_events(entry) for entry in valid_entries]

        self._valid_entries = valid_entries
        self.stored_event_count = sum(_count_events(entry) for entry in entries)
        self.id_hashes = headers["hash"].copy()
        self.kinds = headers["kind"].copy()
        self.stream_offsets = np.repeat(entry_offsets, event_counts)
        self.event_times = np.minimum(headers["time"], self.stream_offsets)
        self.is_within_retention = self.event_times >= self.stream_offsets - retention_microseconds

    def to_archive_rows(self, event_mask: BoolArray) -> pl.DataFrame:
        """Decode selected impressions as archive rows.

        Args:
            event_mask: The events to decode. It must select at least one impression, and no click.

        Returns:
            One row for each selected impression, with its ID, metadata, features, time, ID hash and
            stream offset. `ClickJoiner` adds the other reserved columns.
        """
        # The bodies have a row for each impression, and none for a click.
        impression_mask = event_mask[self.kinds != CLICK_EVENT]
        bodies = (decode_body(entry.body) for entry in self._valid_entries)
        frames = []
        start_index = 0
        for _, bodies_with_same_columns in groupby(bodies, key=lambda body: body.column_names):
            table = _build_table(list(bodies_with_same_columns))
            row_mask = impression_mask[start_index : start_index + len(table)]
            start_index += len(table)
            if row_mask.any():
                frames.append(pl.DataFrame(table if row_mask.all() else table.filter(row_mask)))
        return concat_frames(frames).with_columns(
            pl.Series(EVENT_TIME_COLUMN, self.event_times[event_mask]).cast(
                pl.Datetime("us", "UTC")
            ),
            pl.Series(ID_HASH_COLUMN, self.id_hashes[event_mask]),
            pl.Series(STREAM_OFFSET_COLUMN, self.stream_offsets[event_mask]),
        )


def _count_events(entry: StreamEntry) -> int:
    return len(entry.headers) // EVENT_HEADER.itemsize


def _build_table(bodies: list[BatchBody]) -> pa.Table:
    """Build a table of all impressions in `bodies`, which must have the same column names."""
    column_names = bodies[0].column_names
    data = np.frombuffer(bytearray().join(body.data for body in bodies), np.uint8)
    segment_sizes = np.frombuffer(b"".join(body.segment_sizes for body in bodies), SIZE_DTYPE)
    segment_sizes = segment_sizes.astype(np.int64)
    segment_ends = segment_sizes.cumsum().reshape(len(bodies), _SECTION_COUNT, len(column_names))
    segment_starts = segment_ends - segment_sizes.reshape(segment_ends.shape)
    # A segment is the bytes of one column in one section of one body. The transpose orders each
    # section's segments by column, and within a column by body.
    length_section, count_section, text_section = (
        concatenate_texts(
            data,
            segment_starts[:, section_index].T.ravel(),
            segment_ends[:, section_index].T.ravel(),
        )
        for section_index in range(_SECTION_COUNT)
    )
    if not len(count_section):  # The bodies contain no impression.
        return pa.table({})

    text_offsets = _compute_text_offsets(length_section.view(SIZE_DTYPE))
    all_values = pa.LargeStringArray.from_buffers(
        len(text_offsets) - 1, pa.py_buffer(text_offsets), pa.py_buffer(text_section)
    )
    value_counts_by_column = count_section.view(SIZE_DTYPE).reshape(len(column_names), -1)
    columns = {}
    start_index = 0
    for name, value_counts in zip(column_names, value_counts_by_column, strict=True):
        if (value_counts == 1).all():  # Each impression has exactly one value.
            values = all_values[start_index : start_index + len(value_counts)]
            columns[name] = values
        else:  # An impression has no value, or several values.
            values = all_values[start_index : start_index + value_counts.sum()]
            columns[name] = build_column(
                values, np.arange(len(values)), value_counts.astype(np.int64)
            )
        start_index += len(values)
    return pa.table(columns)


@kernel
def _compute_text_offsets(lengths: np.ndarray) -> Int64Array:
    """Return the cumulative sum of `lengths` as int64, starting with 0.

    This is five times faster than `np.cumsum`, which first converts `lengths` to int64.
    """
    offsets = np.empty(len(lengths) + 1, np.int64)
    total_length = 0
    for index in range(len(lengths)):
        offsets[index] = total_length
        total_length += lengths[index]
    offsets[-1] = total_length
    return offsets
