"""Read the archive as a click log, with one row for each impression that is not excluded.

The archive stores a late click as an additional row. These queries merge it with the original
non-click row of its impression. A row's join offset is the time at which the learner labeled it,
in microseconds since 1970.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from bayesctr_featurestore.archive.conversion import archive_rows_to_batch
from bayesctr_featurestore.archive.exclusions import filter_excluded_rows
from bayesctr_featurestore.archive.storage import Archive, ArchiveFile
from bayesctr_featurestore.archive_columns import (
    EVENT_TIME_COLUMN,
    ID_HASH_COLUMN,
    JOIN_OFFSET_COLUMN,
    LABEL_COLUMN,
    LATE_CLICK_COLUMN,
    STREAM_OFFSET_COLUMN,
)
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.batches.dataframes import concat_frames
from bayesctr_featurestore.spec.schema import Spec

_IMPRESSION_KEY_COLUMNS = [ID_HASH_COLUMN, STREAM_OFFSET_COLUMN]
"""The columns that identify an impression. An ID alone can recur after the retention period."""
_EVENT_MICROSECONDS = pl.col(EVENT_TIME_COLUMN).dt.epoch("us")
_JOIN_OFFSET = pl.col(JOIN_OFFSET_COLUMN)


def read_archive_batches(
    archive: Archive,
    files: Sequence[ArchiveFile],
    spec: Spec | None,
    since_microseconds: int,
    end_offset: int,
    partition: tuple[int, int],
) -> Iterator[Batch]:
    """Read archived impressions as training data.

    Args:
        archive: The archive.
        files: The archive's files, in order of join offset.
        spec: The training spec, if any. The label column is renamed to `spec.label`, unless the
            archive already has a column of that name.
        since_microseconds: Only impressions whose event time is after this time are read.
        end_offset: The last join offset to read (inclusive).
        partition: This reader's index and the reader count. Files are assigned round-robin.

    Yields:
        One batch for each file of this partition that has matching rows.
    """
    # A row's event time never exceeds its join offset, so `last_join_offset` is also an upper bound
    # on the event times in a file.
    files = [
        file
        for file in files
        if file.last_join_offset > since_microseconds and file.first_join_offset <= end_offset
    ]
    if not files:
        return
    late_click_filters = [(LATE_CLICK_COLUMN, "==", True), (JOIN_OFFSET_COLUMN, "<=", end_offset)]
    late_clicks = pl.concat(
        archive.read_file(file, columns=_IMPRESSION_KEY_COLUMNS, filters=late_click_filters)
        for file in files
    )
    # These are the keys of the non-click rows that the late clicks replace.
    superseded_row_keys = late_clicks.with_columns(pl.lit(False).alias(LATE_CLICK_COLUMN))
    # Every batch gets the columns of all files, with a list type if any file stores a list.
    common_schema = concat_frames([archive.read_schema(file) for file in files])
    exclusions = archive.list_exclusions().values()

    partition_index, partition_count = partition
    for file in files[partition_index::partition_count]:
        rows = archive.read_file(file).join(
            superseded_row_keys, on=superseded_row_keys.columns, how="anti", maintain_order="left"
        )
        rows = rows.filter(_EVENT_MICROSECONDS.gt(since_microseconds), _JOIN_OFFSET.le(end_offset))
        rows = concat_frames([common_schema, filter_excluded_rows(rows, exclusions)])
        if spec and spec.label not in rows.columns:
            rows = rows.rename({LABEL_COLUMN: spec.label})
        if len(rows):
            yield archive_rows_to_batch(rows, f"{archive.redacted_uri}/{file.relative_path}")


def read_newest_rows(
    archive: Archive, after_offset: int, after_microseconds: int, max_row_count: int
) -> pl.DataFrame:
    """Read the most recently joined impressions.

    Args:
        archive: The archive.
        after_offset: Only impressions whose join offset is greater than this are read.
        after_microseconds: Only impressions whose event time is after this time are read.
        max_row_count: The maximum number of impressions to return.

    Returns:
        The impressions that are not excluded, in order of join offset, with late clicks applied to
        their labels. If no file is recent enough, the data frame has no columns.
    """
    frames: list[pl.DataFrame] = []
    row_count = 0
    exclusions = archive.list_exclusions().values()
    for file in reversed(archive.list_files()):
        # `last_join_offset` is an upper bound on the file's event times as well.
        is_too_old = file.last_join_offset <= max(after_offset, after_microseconds)
        if is_too_old or row_count >= max_row_count:
            break
        rows = archive.read_file(file).filter(
            _JOIN_OFFSET.gt(after_offset), _EVENT_MICROSECONDS.gt(after_microseconds)
        )
        frames.append(filter_excluded_rows(rows, exclusions))
        row_count += len(frames[-1])
    if not frames:
        return pl.DataFrame()

    # Copy the label of each late click to its impression's original row, and drop the late click.
    # A late click whose original row was not read is dropped too: without the non-clicks of that
    # earlier period, it would inflate the click rate.
    rows = concat_frames(frames[::-1])
    rows = rows.with_columns(pl.col(LABEL_COLUMN).max().over(_IMPRESSION_KEY_COLUMNS))
    return rows.filter(~pl.col(LATE_CLICK_COLUMN)).tail(max_row_count)
