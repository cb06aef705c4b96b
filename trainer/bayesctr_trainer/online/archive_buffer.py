"""Buffer joined rows until they fill an archive file, and read rows from the archive or the buffer.

A joined row is an impression with its label. The learner also commits the buffered rows to Redis,
so they are durable without a file for each commit. A row's stream offset is the time at which its
impression arrived in Redis, and its join offset is the time at which the learner labeled it. Both
are microseconds since 1970.
"""

import io
import time
from bisect import bisect_right
from collections.abc import Sequence

import polars as pl

from bayesctr_common.array_types import Int64Array, UInt64Array
from bayesctr_common.timestamps import get_current_microseconds
from bayesctr_featurestore.archive.storage import Archive, StagedFile
from bayesctr_featurestore.archive_columns import (
    ID_HASH_COLUMN,
    JOIN_OFFSET_COLUMN,
    STREAM_OFFSET_COLUMN,
)
from bayesctr_featurestore.batches.dataframes import concat_frames

# The buffer is flushed to a file when it reaches any of these limits.
MAX_BUFFER_ROW_COUNT = 30_000
MAX_BUFFER_BYTES = 32 << 20
MAX_BUFFER_AGE_SECONDS = 30

IDLE_FLUSH_SECONDS = 2
"""The time without new rows after which an *idle flush* is due, subject to a rate limit."""
_IDLE_FLUSH_BURST_COUNT = 20
"""The number of initial flushes that are exempt from the rate limit on idle flushes.

The limit is one flush per `MAX_BUFFER_AGE_SECONDS` on average. Without the limit, sparse traffic
would produce a file for each event.
"""


class ArchiveBuffer:
    """All joined rows in order of join offset: the archive's files, then the buffered rows."""

    def __init__(
        self,
        archive: Archive,
        unarchived_rows: Sequence[bytes],
        retention_microseconds: int | None,
    ) -> None:
        """List the archive's files and restore the buffer.

        Args:
            archive: The archive to read and write.
            unarchived_rows: The rows that are committed to Redis but are in no archive file, as
                `serialize_newest_rows` returned them.
            retention_microseconds: The age at which files are deleted. None or 0 keeps all files.
        """
        self._archive = archive
        self._retention_microseconds = retention_microseconds
        self._files = archive.list_files()
        # One data frame for each learner step. All rows of a frame have the same join offset.
        self._frames = [pl.read_ipc(io.BytesIO(data)) for data in unarchived_rows]
        now = time.monotonic()
        self._first_append_time = now
        self._last_append_time = now
        # The earliest time of the next idle flush. Each flush advances it by up to
        # `MAX_BUFFER_AGE_SECONDS`, so starting in the past allows the initial burst.
        self._next_idle_flush_time = now - _IDLE_FLUSH_BURST_COUNT * MAX_BUFFER_AGE_SECONDS

    @property
    def last_join_offset(self) -> int:
        """The join offset of the newest row, or 0 if there are no rows."""
        if self._frames:
            return _get_join_offset(self._frames[-1])
        return self._files[-1].last_join_offset if self._files else 0

    def append_rows(self, rows: pl.DataFrame) -> None:
        """Add the `rows` of one learner step, which all have the same join offset."""
        self._last_append_time = time.monotonic()
        if not self._frames:
            self._first_append_time = self._last_append_time
        self._frames.append(rows)

    def serialize_newest_rows(self) -> bytes:
        """Return the rows of the last `append_rows` call in compressed Arrow IPC format."""
        return self._frames[-1].write_ipc(None, compression="lz4").getvalue()

    def read_rows_after(self, join_offset: int) -> tuple[pl.DataFrame | None, int]:
        """Read the next rows from one archive file, or from the buffer if no file has any.

        Args:
            join_offset: Only rows with a greater join offset are returned.

        Returns:
            The rows, and the join offset to pass to the next call. The first element is None if
            no row follows `join_offset`, or if the next file has been deleted.
        """
        file_index = self._find_first_file_after(join_offset)
        if file_index < len(self._files):
            file = self._files[file_index]
            try:
                rows = self._archive.read_file(file)
            except FileNotFoundError:
                return None, file.last_join_offset
            return rows.filter(pl.col(JOIN_OFFSET_COLUMN) > join_offset), file.last_join_offset

        frames = self._frames[bisect_right(self._frames, join_offset, key=_get_join_offset) :]
        end_offset = max(self.last_join_offset, join_offset)
        return (concat_frames(frames) if frames else None), end_offset

    def find_impressions(
        self, id_hashes: UInt64Array, stream_offsets: Int64Array
    ) -> list[pl.DataFrame]:
        """Look up the rows of impressions that were joined earlier.

        Args:
            id_hashes: The ID hash of each impression.
            stream_offsets: The stream offset of each impression.

        Returns:
            Non-empty data frames with the matching rows. Rows of deleted files are absent.
        """
        remaining_keys = pl.DataFrame(
            {ID_HASH_COLUMN: id_hashes, STREAM_OFFSET_COLUMN: stream_offsets}
        )
        frames = []
        if self._frames:
            matches, remaining_keys = _match_keys(concat_frames(self._frames), remaining_keys)
            frames.append(matches)

        # A row is joined no earlier than it arrives, so older files cannot contain a match.
        first_file_index = self._find_first_file_after(int(stream_offsets.min()) - 1)
        for file in self._files[first_file_index:]:
            remaining_offsets = remaining_keys[STREAM_OFFSET_COLUMN]
            is_in_file_range = remaining_offsets.is_between(
                file.min_stream_offset, file.last_join_offset
            )
            offsets_in_file = remaining_offsets.filter(is_in_file_range).unique().to_list()
            if not offsets_in_file:
                continue
            try:
                rows = self._archive.read_file(
                    file, filters=[(STREAM_OFFSET_COLUMN, "in", offsets_in_file)]
                )
            except FileNotFoundError:
                continue
            matches, remaining_keys = _match_keys(rows, remaining_keys)
            frames.append(matches)
        return [frame for frame in frames if len(frame)]

    def check_writable(self) -> None:
        """Write any buffered rows to a temporary file and delete it, to detect a failure early.

        Raises:
            InputError: If the archive cannot store the rows.
        """
        if self._frames:
            staged_file = self._archive.stage_file(concat_frames(self._frames))
            self._archive.delete_file(staged_file.staging_path)

    def stage_file_if_due(self, immediately: bool) -> StagedFile | None:
        """Write the buffered rows to a staged file if a size, age or idle limit is reached.

        Args:
            immediately: Whether to write any buffered rows regardless of those limits.

        Returns:
            The staged file, or None if no file was written. A staged file has a temporary name,
            and its rows stay in the buffer, until `finalize_file` is called.
        """
        if self._frames and (immediately or self._is_flush_due()):
            return self._archive.stage_file(concat_frames(self._frames))
        return None

    def finalize_file(self, staged_file: StagedFile) -> None:
        """Move a staged file to its final path, clear the buffer, and delete expired files.

        Args:
            staged_file: The result of `stage_file_if_due`, after it has been committed to Redis.
        """
        self._archive.finalize_file(staged_file)
        self._files.append(staged_file.file)
        self._frames.clear()
        self._next_idle_flush_time = (
            min(self._next_idle_flush_time, time.monotonic()) + MAX_BUFFER_AGE_SECONDS
        )
        if self._retention_microseconds:
            cutoff_offset = get_current_microseconds() - self._retention_microseconds
            while self._files and self._files[0].last_join_offset < cutoff_offset:
                self._archive.delete_file(self._files.pop(0).relative_path)

    def _find_first_file_after(self, join_offset: int) -> int:
        """Return the index of the first file with a row after `join_offset`, or the file count."""
        return bisect_right(self._files, join_offset, key=lambda file: file.last_join_offset)

    def _is_flush_due(self) -> bool:
        now = time.monotonic()
        return (
            now - self._first_append_time > MAX_BUFFER_AGE_SECONDS
            or now > max(self._last_append_time + IDLE_FLUSH_SECONDS, self._next_idle_flush_time)
            or sum(len(frame) for frame in self._frames) >= MAX_BUFFER_ROW_COUNT
            or sum(frame.estimated_size() for frame in self._frames) >= MAX_BUFFER_BYTES
        )


def _get_join_offset(frame: pl.DataFrame) -> int:
    """Return the join offset that all rows of a buffered `frame` have."""
    return int(frame[JOIN_OFFSET_COLUMN][0])


def _match_keys(rows: pl.DataFrame, keys: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the `rows` that match one of `keys`, and the `keys` that match no row.

    A key is the pair of an impression's ID hash and stream offset.
    """
    matches = rows.join(keys, on=keys.columns, how="semi", maintain_order="left")
    return matches, keys.join(matches, on=keys.columns, how="anti")
