"""Find and parse the time column of a batch, and filter rows by time."""

import numpy as np

from bayesctr_common.array_types import Int64Array
from bayesctr_common.errors import InputError
from bayesctr_featurestore.batches.batch import Batch, find_column_name
from bayesctr_featurestore.encoding.timestamp_keys import decode_timestamps
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY

TIME_COLUMN_NAMES = ("timestamp", "time", "event_time", "datetime", "ts")
"""The names that identify a time column, even if the spec does not read that column."""


def find_row_timestamps(batch: Batch, spec_time_column: str | None) -> Int64Array | None:
    """Return each row's timestamp, from the time column that has the fewest missing values.

    Args:
        batch: The rows to read.
        spec_time_column: The name of the column that the spec reads as a time, or None. It is
            considered in addition to the columns in `TIME_COLUMN_NAMES`.

    Returns:
        Microseconds since 1970 for each row, with 0 where the time is missing. None if none of
        these columns can be parsed as timestamps.
    """
    column_names = dict.fromkeys(
        find_column_name(name, batch.table.column_names)
        for name in (*TIME_COLUMN_NAMES, spec_time_column)
        if name
    )
    parsed_columns = (parse_timestamp_column(batch, name) for name in column_names if name)
    valid_columns = (timestamps for timestamps in parsed_columns if timestamps is not None)
    return max(valid_columns, key=np.count_nonzero, default=None)


def parse_timestamp_column(batch: Batch, name: str) -> Int64Array | None:
    """Parse a column as timestamps.

    Args:
        batch: The rows to read.
        name: The column's name.

    Returns:
        Microseconds since 1970 for each row, with 0 where the time is missing. None if the column
        is absent, if all of its values are missing, or if any row has several values or a value
        that is not a timestamp.
    """
    try:
        keys = batch.compute_keys(name, "time")
    except InputError:
        return None
    if len(keys) != len(batch) or (keys == MISSING_KEY).all():
        return None
    return decode_timestamps(keys)


def filter_rows_after(batch: Batch, since: int, spec_time_column: str | None) -> Batch:
    """Return the rows whose timestamp is later than `since`.

    Args:
        batch: The rows to filter.
        since: The exclusive lower bound, in microseconds since 1970.
        spec_time_column: The name of the column that the spec reads as a time, or None.

    Raises:
        InputError: If the batch has no time column, or a row has no time.
    """
    timestamps = find_row_timestamps(batch, spec_time_column)
    if timestamps is None:
        raise InputError(
            f"--since needs timestamps, and {batch.source} has no time column. Add a column named "
            f"{' or '.join(TIME_COLUMN_NAMES[:2])}, in ISO 8601 or seconds since 1970."
        )
    if not timestamps.all():  # A missing timestamp is 0.
        location = batch.format_location(int(np.argmax(timestamps == 0)))
        raise InputError(
            f"{location} has no timestamp, which --since needs. Add the missing value."
        )
    return batch.take_rows(np.flatnonzero(timestamps > since))
