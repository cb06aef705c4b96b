"""Exclude archived impressions, such as bot traffic, from training and online learning."""

from collections.abc import Iterable

import msgspec
import numpy as np
import polars as pl

from bayesctr_common.array_types import BoolArray
from bayesctr_featurestore.archive.conversion import archive_rows_to_batch
from bayesctr_featurestore.archive_columns import CLICK_OUTAGE_COLUMN, EVENT_TIME_COLUMN
from bayesctr_featurestore.encoding.encoder import Encoder, SparseFeatures
from bayesctr_featurestore.spec.execution_plan import InputColumn


class Exclusion(msgspec.Struct, frozen=True):
    """A rule that excludes the impressions in a time range that meet all of its conditions.

    Attributes:
        start_microseconds: The earliest event time to exclude, since 1970 (inclusive).
        end_microseconds: The latest event time to exclude, since 1970 (inclusive).
        conditions: A mapping from column name to the value that the column must have. A list
            column matches if any of its elements equals the value.
    """

    start_microseconds: int = msgspec.field(name="start")
    end_microseconds: int = msgspec.field(name="end")
    conditions: dict[str, str] = msgspec.field(name="where")

    def match_rows(self, rows: pl.DataFrame) -> BoolArray:
        """Return a mask that is true for each of the archive `rows` that this rule excludes."""
        event_times = rows[EVENT_TIME_COLUMN].dt.epoch("us")
        is_in_range = event_times.is_between(self.start_microseconds, self.end_microseconds)
        row_mask = is_in_range.to_numpy(writable=True)
        if row_mask.any():
            for column_name, value in self.conditions.items():
                row_mask &= _match_column_value(rows, column_name, value)
        return row_mask


def filter_excluded_rows(rows: pl.DataFrame, exclusions: Iterable[Exclusion]) -> pl.DataFrame:
    """Remove the rows that must not be used for training.

    Args:
        rows: The archive rows.
        exclusions: The rules to apply.

    Returns:
        The rows that match no exclusion and are not flagged in `CLICK_OUTAGE_COLUMN`. A click
        outage is a period in which impressions arrived but clicks did not.
    """
    is_excluded = rows[CLICK_OUTAGE_COLUMN].to_numpy()
    for exclusion in exclusions:
        is_excluded = is_excluded | exclusion.match_rows(rows)
    return rows.filter(~is_excluded) if is_excluded.any() else rows


def _match_column_value(rows: pl.DataFrame, column_name: str, value: str) -> BoolArray:
    """Return a mask of the `rows` that have `value` in the column `column_name`.

    Values are compared by the 64-bit keys that a model encodes them as, so "7" matches "7.0".
    """
    field_index = 0  # The encoder has only one field.
    encoder = Encoder({field_index: InputColumn(column_name)}, is_lenient=True)

    def encode_column(frame: pl.DataFrame) -> SparseFeatures:
        return archive_rows_to_batch(frame, "the archive").encode_input(encoder, field_index)

    features = encode_column(rows)
    expected_key = encode_column(pl.DataFrame({column_name: [value]})).keys[0]
    return np.isin(np.arange(len(rows)), features.rows[features.keys == expected_key])
