"""Hold rows of a click log as Arrow columns, and encode those columns.

Encoding converts each value to a 64-bit key. In sparse features, an entry is one value of one field
in one row: the row index, the field index, the key and the feature value.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesctr_common.array_types import (
    BoolArray,
    Float32Array,
    Int32Array,
    Int64Array,
    UInt8Array,
    UInt64Array,
)
from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.encoding.encoder import (
    DictionaryEncoded,
    Encoder,
    SparseFeatures,
    TextValues,
)
from bayesctr_featurestore.spec.execution_plan import InputColumn, ValueType
from bayesctr_featurestore.spec.schema import Spec

_TEXT_TYPE = pa.large_string()

type BatchLoader = Callable[[], Batch]
"""A function that parses and returns one batch. It can run in any thread."""


@dataclass(frozen=True)
class Batch:
    """Rows of a click log, with the information that error messages need to locate them.

    Attributes:
        table: The rows, with the source's own column names and types.
        source: The name of the file or data frame, for error messages.
        format_location: Maps a row index to its location in the source, such as
            "train.csv line 812".
        implied_spec: The spec that the file format implies (libFM and libffm), or None.
        allows_missing_columns: Whether an absent column counts as all missing values, as in JSON
            Lines and libffm, instead of being an error.
        skipped_row_count: Number of invalid rows that were removed from the batch.
        is_dictionary_encoded: Whether the dictionary columns come from `csv_fast_path`. Such a
            column holds text, has no nulls and uses every value of its dictionary.
    """

    table: pa.Table
    source: str
    format_location: Callable[[int], str]
    implied_spec: Spec | None = None
    allows_missing_columns: bool = False
    skipped_row_count: int = 0
    is_dictionary_encoded: bool = False

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def get_column(self, name: str) -> pa.Array:
        """Return a column as one contiguous array.

        Args:
            name: The column's name. Case is ignored if there is no exact match.

        Raises:
            InputError: If the column is absent and `allows_missing_columns` is false.
        """
        column_name = find_column_name(name, self.table.column_names)
        if column_name is None:
            if self.allows_missing_columns:
                return pa.nulls(len(self), _TEXT_TYPE)
            available_names = quote_value(", ".join(self.table.column_names), max_length=300)
            raise InputError(
                f"{self.source} has no column {quote_value(name)}. Its columns are "
                f"{available_names}. Add or rename the column."
            )
        column = self.table.column(column_name)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def take_rows(self, row_indices: Int64Array) -> Batch:
        """Return a batch of selected rows, which keep their locations in the source.

        Args:
            row_indices: The rows to select, in output order. An index may repeat.
        """
        return replace(
            self,
            table=self.table.take(row_indices),
            format_location=lambda index: self.format_location(int(row_indices[index])),
            is_dictionary_encoded=False,
        )

    def with_constant_columns(self, constants: Mapping[str, str]) -> Batch:
        """Return a batch with extra columns that have the same value in every row.

        Args:
            constants: The value for each column name. An existing column is left unchanged.
        """
        table = self.table
        for name, value in constants.items():
            if find_column_name(name, table.column_names) is None:
                column = pa.repeat(pa.scalar(value, _TEXT_TYPE), len(self))
                table = table.append_column(name, column)
        return replace(self, table=table)

    def to_records(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Convert each row to a dict by column name.

        A value is a string, a list of strings or None. Numbers become strings, to avoid rounding.

        Args:
            names: The columns to include.
        """
        columns = [self.get_column(name) for name in names]
        text_columns = [
            column.cast(pa.list_(pa.string()) if is_list_type(column.type) else pa.string())
            for column in columns
        ]
        return list(pa.table(text_columns, names).to_pylist())

    def encode_dictionary(self, encoder: Encoder, field_index: int) -> DictionaryEncoded | None:
        """Encode only the distinct values of an input column, which saves time and memory.

        Args:
            encoder: The encoder that defines the input column.
            field_index: Selects the column in `encoder.inputs`.

        Returns:
            The encoded column, or None if the caller must use `encode_input`: the column is not
            dictionary-encoded, may have several values per row, or has an invalid value.
        """
        column = self.get_column(encoder.inputs[field_index].name)
        if not (self.is_dictionary_encoded and pa.types.is_dictionary(column.type)):
            return None
        keys = encoder.encode_column(field_index, *_get_string_buffers(column.dictionary))
        return None if keys is None else DictionaryEncoded(keys, column.indices.to_numpy())

    def encode_input(self, encoder: Encoder, field_index: int) -> SparseFeatures:
        """Encode one input column as sparse features: at least one entry per row, in row order.

        Args:
            encoder: The encoder that defines the input column.
            field_index: Selects the column in `encoder.inputs`.

        Raises:
            InputError: If the column is absent, has an unsupported type or has an invalid value.
        """
        name = encoder.inputs[field_index].name
        column = self.get_column(name)
        row_indices, unit_values = _get_single_valued_arrays(len(self))
        if encoded_column := self.encode_dictionary(encoder, field_index):
            field_indices = np.full(len(row_indices), field_index, np.int32)
            row_keys = encoded_column.keys.take(encoded_column.codes)
            return SparseFeatures(row_indices, field_indices, row_keys, unit_values)

        try:
            if is_list_type(column.type):
                column = column.cast(pa.large_list(_TEXT_TYPE))
                # Replace each empty or null list with one empty string, which is the missing value.
                has_values = pc.fill_null(pc.greater(pc.list_value_length(column), 0), False)
                column = pc.if_else(has_values, column, pa.scalar([""], column.type))
                row_indices = row_indices[pc.list_parent_indices(column).to_numpy()]
                column = column.flatten()
            if column.type != _TEXT_TYPE:
                column = column.cast(_TEXT_TYPE)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"{self.source}: column {quote_value(name)} has type {column.type}, expected text, "
                "numbers or lists of either. Convert the column, or exclude it with --ignore."
            ) from error
        if column.null_count:
            column = pc.fill_null(column, "")

        data, offsets = _get_string_buffers(column)
        field_indices = np.full(len(row_indices), field_index, np.int32)
        if len(row_indices) == len(self):  # One text per row allows the encoder's fast path.
            keys = encoder.encode_column(field_index, data, offsets)
            if keys is not None:
                return SparseFeatures(row_indices, field_indices, keys, unit_values)
        texts = TextValues(data, offsets[:-1], offsets[1:], row_indices, field_indices)
        return encoder.encode(texts, self.format_location)

    def compute_keys(self, name: str, value_type: ValueType = "category") -> UInt64Array:
        """Return the encoder's key for each value of a column.

        A row that holds a list has one key per item, or one key for the missing value if the list
        is empty. The result can therefore be longer than the batch.

        Args:
            name: The column's name.
            value_type: How to parse the values.
        """
        return self.encode_input(Encoder({0: InputColumn(name, value_type)}), field_index=0).keys

    def get_label_masks(self, name: str) -> tuple[BoolArray, BoolArray, BoolArray]:
        """Find the rows of a column that hold each valid label.

        Args:
            name: The column's name.

        Returns:
            Three boolean masks: for 1 (or +1, or true), for 0 (or false), and for -1. Each has one
            item per row, unless the column holds lists: see `compute_keys`.
        """
        keys = self.compute_keys(name)
        is_one, is_plus_one, is_zero, is_minus_one = (keys == key for key in _get_label_keys())
        return is_one | is_plus_one, is_zero, is_minus_one


def create_constant_loader(batch: Batch) -> BatchLoader:
    """Return a loader for a batch that is already in memory.

    Args:
        batch: The batch that the loader returns.
    """
    return lambda: batch


def build_column(values: pa.Array, value_indices: np.ndarray, value_counts: np.ndarray) -> pa.Array:
    """Build an Arrow column in which row i has the next `value_counts[i]` selected values.

    Args:
        values: The values to select from.
        value_indices: Indices into `values`: first for row 0, then for row 1, and so on.
        value_counts: Number of values in each row, shape (row_count,).

    Returns:
        A list column if any row has several values. Otherwise a column of the type of `values`,
        with null in each row that has no value.
    """
    is_single_valued = value_counts.max() <= 1
    if is_single_valued and len(value_indices) == len(value_counts):
        return values.take(value_indices)
    row_ends = np.cumsum(value_counts)
    if not is_single_valued:
        return pa.LargeListArray.from_arrays(np.append(0, row_ends), values.take(value_indices))
    # With 0 prepended to `value_indices`, item `row_ends[i]` is the index of row i's one value. The
    # mask makes the result null for a row that has no value.
    return values.take(pa.array(np.append(0, value_indices)[row_ends], mask=value_counts == 0))


def find_column_name(name: str, column_names: Sequence[str]) -> str | None:
    """Return the exact match for a name, else the first case-insensitive match, else None.

    Args:
        name: The name to look for.
        column_names: The names to search.
    """
    if name in column_names:
        return name
    return next((column for column in column_names if column.casefold() == name.casefold()), None)


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether an Arrow type is a list, a large list or a fixed-size list.

    Args:
        data_type: The type of a column.
    """
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _get_string_buffers(texts: pa.Array) -> tuple[UInt8Array, Int64Array]:
    """Return the UTF-8 bytes (a read-only view) and the byte offsets of a `large_string` array."""
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset :][: len(texts) + 1].copy()
    return np.frombuffer(memoryview(data_buffer or b"").toreadonly(), np.uint8), offsets


@cache
def _get_label_keys() -> UInt64Array:
    """Return the keys of 1, +1, 0 and -1. The encoder gives true and false the keys of 1 and 0."""
    labels = pa.table({"label": ["1", "+1", "0", "-1"]})
    return Batch(labels, source="", format_location=str).compute_keys("label")


@lru_cache(maxsize=16)
def _get_single_valued_arrays(row_count: int) -> tuple[Int32Array, Float32Array]:
    """Return the row indices and the feature values (all 1) of a column with one entry per row.

    The arrays are cached and shared, so callers must not modify them.
    """
    return np.arange(row_count, dtype=np.int32), np.ones(row_count, np.float32)
