"""Validate the label and count columns of a batch, and convert them to clicks and row weights.

The count columns are the weight column (`--weight`) and the impressions column (`--impressions`).
A source row is a row as it occurs in the click log.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from bayesctr_common.array_types import BoolArray, Float32Array, Float64Array
from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch, is_list_type
from bayesctr_featurestore.batches.dataframes import parse_floats

MAX_COUNT_VALUE = 1e9
"""The largest value that a weight column or an impressions column may hold."""

_MIN_NEGATIVE_RATE = 1e-6


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to filter, label and weight the rows of a dataset.

    Attributes:
        since: Read only the rows later than this time, in microseconds since 1970.
        weight_column: The column that holds the number of times that each row occurred.
        impressions_column: The column that holds each row's number of impressions. The rows are
            then aggregated, and the label is the number of clicks among those impressions.
        negative_rate: The fraction of non-clicks that the click log retained.
        skip_bad_rows: Whether to skip and count malformed rows and rows with an invalid label,
            instead of raising an error.

    Raises:
        InputError: If `negative_rate` is out of range.
    """

    since: int | None = None
    weight_column: str | None = None
    impressions_column: str | None = None
    negative_rate: float = 1.0
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        if not _MIN_NEGATIVE_RATE <= self.negative_rate <= 1:
            raise InputError(
                f"negative_rate is {self.negative_rate!r}, expected the fraction of non-clicks "
                f"that the click log retained: from {_MIN_NEGATIVE_RATE:f} to 1."
            )

    @property
    def count_columns(self) -> list[str]:
        """A list of `weight_column` and `impressions_column`, omitting each one that is None."""
        return [name for name in (self.weight_column, self.impressions_column) if name]


class LabeledBatch(NamedTuple):
    """A batch in which each row is either a click or a non-click, with an optional row weight.

    An aggregated source row with both clicks and non-clicks appears twice: first as a click, then
    as a non-click. A source row is removed if its weight or impression count is 0, or if it is
    skipped for an invalid label. Each array has shape (len(batch),).

    Attributes:
        batch: The rows.
        clicks: Whether each row is a click.
        weights: The number of impressions that each row represents, before any correction for
            `negative_rate`. None if there are no count columns.
        is_continuation: Whether each row comes from the same source row as the previous one.
        repeat_counts: Each row's value in the weight column. None if there is no such column.
    """

    batch: Batch
    clicks: BoolArray
    weights: Float32Array | None
    is_continuation: BoolArray
    repeat_counts: Float32Array | None


def label_batch(batch: Batch, label: str, options: ReadOptions) -> LabeledBatch:
    """Parse the label and count columns of a batch into clicks and row weights.

    Args:
        batch: The rows as they were parsed.
        label: The name of the label column.
        options: Specifies the count columns, and whether to skip rows with an invalid label.

    Raises:
        InputError: If a column is absent or holds lists, a count is invalid, or a label is invalid
            and `options.skip_bad_rows` is false.
    """
    if is_list_type(batch.get_column(label).type):
        raise InputError(f"{batch.source}: {label} contains lists. Use a 0/1 column as the label.")
    repeat_counts = _read_counts(batch, options.weight_column) if options.weight_column else None

    if options.impressions_column:
        impression_counts = _read_counts(batch, options.impressions_column)
        click_counts = _read_numbers(batch, label)
        is_invalid = ~((click_counts >= 0) & (click_counts <= impression_counts))
        expected = f"a number of clicks, from 0 to {options.impressions_column}"
        advice = "Fix the row, or skip such rows with --skip-bad-rows."
    else:
        is_one, is_zero, is_minus_one = batch.get_label_masks(label)
        # A click log writes non-clicks as either 0 or -1. If a batch has both, the less frequent
        # one is an invalid label.
        is_non_click = is_zero if is_zero.sum() >= is_minus_one.sum() else is_minus_one
        is_invalid = ~(is_one | is_non_click)
        click_counts = is_one.astype(np.float64)
        impression_counts = np.ones(len(batch))
        expected = "0 or 1 (alternatively -1 or 1, or true or false)"
        advice = (
            "Fix the row, select another column with --label, pass --impressions if the label "
            "counts clicks, or pass --skip-bad-rows."
        )
    if not options.skip_bad_rows:
        reject_invalid_values(batch, label, is_invalid, expected, advice)
    if not (options.count_columns or is_invalid.any()):  # No row needs to be split or removed.
        return LabeledBatch(
            batch=batch,
            clicks=click_counts > 0,
            weights=None,
            is_continuation=np.zeros(len(batch), bool),
            repeat_counts=None,
        )

    # Shape (source_row_count, 2). Outcome index 0 has the click count, and 1 has the non-click
    # count. Each positive count of a valid source row becomes one output row.
    weights = np.stack([click_counts, impression_counts - click_counts], axis=1)
    if repeat_counts is not None:
        weights = weights * repeat_counts[:, None]
    row_indices, outcome_indices = np.nonzero((weights > 0) & ~is_invalid[:, None])
    skipped_row_count = batch.skipped_row_count + int(is_invalid.sum())
    output_weights = weights[row_indices, outcome_indices]
    if repeat_counts is not None:
        repeat_counts = repeat_counts[row_indices]
    return LabeledBatch(
        batch=replace(batch.take_rows(row_indices), skipped_row_count=skipped_row_count),
        clicks=outcome_indices == 0,
        weights=output_weights.astype(np.float32) if options.count_columns else None,
        is_continuation=np.diff(row_indices, prepend=-1) == 0,
        repeat_counts=None if repeat_counts is None else repeat_counts.astype(np.float32),
    )


def reject_invalid_values(
    batch: Batch, name: str, is_invalid: BoolArray, expected: str, advice: str
) -> None:
    """Raise an error that names the location and the value of the first invalid row, if any.

    Args:
        batch: The rows that were checked.
        name: The column that was checked.
        is_invalid: Whether each row's value is invalid, shape (len(batch),).
        expected: Describes a valid value, to follow the word "expected" in the message.
        advice: A sentence that explains how to fix the error.

    Raises:
        InputError: If any value is invalid.
    """
    if not is_invalid.any():
        return
    row_index = int(np.argmax(is_invalid))
    value = batch.get_column(name)[row_index].as_py()
    value_text = "empty" if value in (None, "") else quote_value(value)
    raise InputError(
        f"{batch.format_location(row_index)}: {name} is {value_text}, expected {expected}. {advice}"
    )


def _read_counts(batch: Batch, name: str) -> Float64Array:
    """Read the weight column or the impressions column.

    An invalid count raises `InputError` even with `skip_bad_rows`, because skipping its row would
    drop an unknown number of impressions.
    """
    counts = _read_numbers(batch, name)
    is_invalid = ~((counts >= 0) & (counts <= MAX_COUNT_VALUE))
    expected = f"a count from 0 to {MAX_COUNT_VALUE:g}"
    reject_invalid_values(batch, name, is_invalid, expected, "Fix the row.")
    return counts


def _read_numbers(batch: Batch, name: str) -> Float64Array:
    """Read a column as floats, with NaN for each value that is not a number."""
    column = batch.get_column(name)
    if is_list_type(column.type):
        raise InputError(f"{batch.source}: {name} contains lists, expected counts.")
    return parse_floats(pl.Series(column))
