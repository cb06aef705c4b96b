"""Extract the values by which rows are sliced, from a column or from a model's derived field.

A slice is the set of rows that have one value, or one range of values, of a field. A slicer
computes each row's keys, which are the 64-bit encodings of its values, and names the slices. Values
are compared by key, so `1` and `1.0` are the same value.
"""

import re
from calendar import day_name
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bayesctr_common.array_types import Int32Array, UInt64Array
from bayesctr_common.kernels.hashing import hash_keys
from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.batches.batch import Batch, find_column_name
from bayesctr_featurestore.batches.encoding import encode_batch
from bayesctr_featurestore.batches.timestamps import parse_timestamp_column
from bayesctr_featurestore.encoding.encoder import Encoder
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.spec.execution_plan import InputColumn
from bayesctr_featurestore.spec.schema import TIME_KINDS, Field
from bayesctr_model.model import Model
from bayesctr_trainer.evaluation.predictors import rename_columns_for_model

_INTEGER_WITH_ZERO_FRACTION_PATTERN = r"^(0|-?[1-9]\d*)\.0+$"
"""Matches a text such as "41.0", and captures "41" for the slice name."""
_EXAMPLE_PREFIX = "as for "
"""The prefix of a slice name that shows an example source value, as in "as for ad 41"."""


class ColumnSlicer(NamedTuple):
    """A slicer for the values of a dataset column.

    Attributes:
        name: The name to show in the results.
        column: The column, and how to parse it.
        is_binned: Whether the slices are ranges of numbers instead of the most frequent values.
    """

    name: str
    column: InputColumn
    is_binned: bool = False

    def compute_keys(self, batch: Batch) -> tuple[Int32Array, UInt64Array]:
        """Return the row index and the key of each value. A row without one has `MISSING_KEY`.

        Args:
            batch: The rows to encode.
        """
        features = batch.encode_input(Encoder({0: self.column}), field_index=0)
        return features.rows, features.keys

    def format_slice_name(self, batch: Batch, row_index: int, key: np.uint64) -> str | None:
        """Return the text of the value that has `key`, or None for the missing value.

        "41.0" is shortened to "41", and a sparse `index:value` to its index.

        Args:
            batch: The rows that were passed to `compute_keys`.
            row_index: The index of a row that has `key`.
            key: The key of the slice's value.
        """
        if key == MISSING_KEY:
            return None
        name, value_type, separator = self.column
        texts = _get_cell_texts(batch, name, row_index)
        if separator:
            texts = [value for text in texts for value in text.split(separator)]
        text = texts[0]
        if len(texts) > 1:
            # The cell has several values, so encode each to find the one that has `key`.
            value_batch = Batch(pa.table({name: texts}), batch.source, format_location=str)
            keys = value_batch.compute_keys(name, value_type)
            text = texts[int(np.argmax(keys == key))]
        if value_type == "sparse":
            text = text.partition(":")[0]  # The key of `index:value` depends only on the index.
        return re.sub(_INTEGER_WITH_ZERO_FRACTION_PATTERN, r"\1", text.strip())


class DerivedFieldSlicer(NamedTuple):
    """A slicer for a field that a model derives, such as a cross.

    If a row has several values in the field, their combination defines the row's one slice.

    Attributes:
        name: The field's name in the model's spec.
        model: The model that defines the field.
        positional_names: The column names that the parser assigns to a file with no header.
        is_binned: Always false, since the keys are hashes.
    """

    name: str
    model: Model
    positional_names: Sequence[str]
    is_binned: bool = False

    def compute_keys(self, batch: Batch) -> tuple[Int32Array, UInt64Array]:
        """Return the row indices, and for each row one key that combines the field's values.

        Args:
            batch: The rows to encode.
        """
        batch = rename_columns_for_model(self.model, batch, self.positional_names)
        field_index = self.model.spec.field_names.index(self.name)
        features = encode_batch(batch, self.model.plan, self.model.deriver)[field_index]
        keys = features.keys
        if self.model.spec.fields[field_index].kind == "likelihood":
            # A `likelihood` field (a smoothed click rate) has the same key in every row. Add the
            # bits of its feature value, so that different rates are in different slices.
            keys = keys + features.values.view(np.uint32)
        # Sum the hashes of each row's keys, so that their order does not matter. `MISSING_KEY`
        # hashes to itself, so a row with only the missing value retains that key.
        row_keys = np.zeros(len(batch), np.uint64)
        np.add.at(row_keys, features.rows, hash_keys(keys))
        return np.arange(len(batch), dtype=np.int32), row_keys

    def format_slice_name(self, batch: Batch, row_index: int, key: np.uint64) -> str | None:
        """Describe a key in terms of its source columns, or return None for the missing value.

        Args:
            batch: The rows that were passed to `compute_keys`.
            row_index: The index of a row that has `key`.
            key: The key of the slice's value.
        """
        if key == MISSING_KEY:
            return None
        batch = rename_columns_for_model(self.model, batch, self.positional_names)
        return self._describe_value(self.name, batch.take_rows(np.array([row_index])))

    def _describe_value(self, name: str, single_row: Batch) -> str:
        """Describe the value of the field or column `name` in a batch of one row.

        A model stores entity table attributes and aggregate features only in encoded form. Such a
        value is described by the row's source values instead, as in "as for ad 41".
        """
        spec = self.model.spec
        for table in spec.tables:
            if name in table.columns:
                return f"{_EXAMPLE_PREFIX}{table.key} {self._describe_value(table.key, single_row)}"
        field = next((field for field in spec.fields if field.name == name), None)
        if field and field.kind in TIME_KINDS:
            return _describe_time(field, single_row)
        # `field.of` lists the field's sources. A source with the field's own name is a column.
        if field and field.of and name not in field.of:
            sources = " × ".join(self._describe_value(source, single_row) for source in field.of)
            if field.kind == "cross":
                return sources
            return _EXAMPLE_PREFIX + sources.replace(_EXAMPLE_PREFIX, "")
        return ", ".join(_get_cell_texts(single_row, name, row_index=0)) or "missing"


type Slicer = ColumnSlicer | DerivedFieldSlicer


def create_slicer(
    name: str,
    models: Sequence[Model],
    positional_names: Sequence[str],
    should_bin_numbers: bool = False,
) -> Slicer:
    """Create the slicer for a field or a column.

    Args:
        name: A field of one of `models`, or else a column of the dataset.
        models: The evaluated models. The first that has a field called `name` defines it.
        positional_names: The column names that the parser assigns to a file with no header.
        should_bin_numbers: Whether to slice a numeric field into ranges instead of individual
            values. It does not apply to a `real` field whose source is a derived field.
    """
    for model in models:
        field_name = find_column_name(name, model.spec.field_names)
        if not field_name:
            continue
        field_index = model.spec.field_names.index(field_name)
        field = model.spec.fields[field_index]
        inputs = model.plan.inputs
        is_binned = should_bin_numbers and field.kind in ("number", "real")
        if field_index in inputs:
            return ColumnSlicer(field_name, inputs[field_index], is_binned)
        # A `real` field is a standardized number, so slice by the original column if there is one.
        inputs_by_name = {column.name: column for column in inputs.values()}
        if field.kind == "real" and field.sources[0] in inputs_by_name:
            return ColumnSlicer(field_name, inputs_by_name[field.sources[0]], is_binned)
        return DerivedFieldSlicer(field_name, model, positional_names)
    return ColumnSlicer(name, InputColumn(name))


def _describe_time(field: Field, single_row: Batch) -> str:
    """Format the row's time in UTC as an hour, a weekday or a date, according to `field.kind`."""
    timestamps = parse_timestamp_column(single_row, field.sources[0])
    if timestamps is None:
        return "missing"
    time = datetime.fromtimestamp(timestamps[0] // MICROSECONDS_PER_SECOND, UTC)
    if field.kind == "hour":
        return f"{time:%H}:00"
    if field.kind == "weekday":
        return day_name[time.weekday()]
    return f"{time:%Y-%m-%d}"


def _get_cell_texts(batch: Batch, name: str, row_index: int) -> list[str]:
    """Return the non-empty texts in one cell, which may hold a list."""
    single_row = replace(batch, table=batch.table.slice(row_index, 1))
    value = single_row.to_records([name])[0][name]
    texts = value if isinstance(value, list) else [value]
    return [text for text in texts if text]
