"""Convert Parquet files and in-memory Arrow tables to batches."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch, BatchLoader, is_list_type
from bayesctr_featurestore.formats.json_lines_reader import create_json_parser
from bayesctr_featurestore.formats.text_chunks import TextChunk
from bayesctr_featurestore.spec.schema import Spec

BATCH_ROW_COUNT = 65_536
"""The maximum number of rows in a batch from a Parquet file or a data frame."""


def iter_parquet_loaders(
    file: pa.NativeFile, source: str, spec: Spec | None, first_group_index: int, group_step: int
) -> Iterator[BatchLoader]:
    """Yield a loader for each batch in every `group_step`-th row group of a Parquet file.

    Args:
        file: The open file.
        source: The file's name in error messages.
        spec: Specifies the columns to read if the file has a list of structs. Otherwise all columns
            are read. None if the spec has not been inferred yet.
        first_group_index: Index of the first row group to read.
        group_step: The stride between the row groups to read. 1 reads all row groups.
    """
    parquet_file = pq.ParquetFile(file, pre_buffer=False)
    group_count = parquet_file.num_row_groups
    group_row_counts = [
        parquet_file.metadata.row_group(index).num_rows for index in range(group_count)
    ]
    # `iter_table_loaders` numbers the rows consecutively for error messages, so call it once for
    # each run of adjacent row groups.
    if group_step > 1:
        adjacent_group_runs = [
            [index] for index in range(first_group_index, group_count, group_step)
        ]
    else:
        adjacent_group_runs = [list(range(group_count))] if group_count else []
    for group_indices in adjacent_group_runs:
        record_batches = parquet_file.iter_batches(BATCH_ROW_COUNT, group_indices)
        first_row_number = 1 + sum(group_row_counts[: group_indices[0]])
        yield from iter_table_loaders(record_batches, source, spec, first_row_number)


def iter_table_loaders(
    record_batches: Iterable[pa.RecordBatch],
    source: str,
    spec: Spec | None,
    first_row_number: int | None = 1,
) -> Iterator[BatchLoader]:
    """Yield a loader for each Arrow record batch.

    Args:
        record_batches: Consecutive rows of a table.
        source: The table's name in error messages.
        spec: Specifies the columns to read if the table has a list of structs. Otherwise all
            columns are read. None if the spec has not been inferred yet.
        first_row_number: The 1-based number of the first row, for messages. None if the rows have
            no defined order, as in a Spark data frame.
    """
    for record_batch in record_batches:
        yield partial(_flatten_table, pa.table(record_batch), source, spec, first_row_number)
        if first_row_number is not None:
            first_row_number += record_batch.num_rows


def _flatten_table(
    nested_table: pa.Table, source: str, spec: Spec | None, first_row_number: int | None
) -> Batch:
    """Return a batch in which each struct member is a column, with a name like `site.domain`."""
    format_location = partial(_format_row_location, source, first_row_number)
    table = nested_table
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    for name, count in Counter(table.column_names).items():
        if count > 1:
            raise InputError(
                f"{source} has {count} columns named {quote_value(name)}. Rename them."
            )
    has_list_of_structs = any(
        is_list_type(data_type) and pa.types.is_struct(data_type.value_type)
        for data_type in table.schema.types
    )
    if not has_list_of_structs:
        return Batch(table, source, format_location)
    # Arrow does not flatten a list of structs, so convert the rows to JSON and flatten that.
    json_lines = TextChunk(pl.DataFrame(nested_table).write_ndjson(), source, first_row_number)
    parse_json = create_json_parser(spec, skip_bad_rows=False)
    return replace(parse_json(json_lines), format_location=format_location)


def _format_row_location(source: str, first_row_number: int | None, row_index: int) -> str:
    """Format the location of a batch's row, with its row number if `first_row_number` is known."""
    if first_row_number:
        return f"{source} row {first_row_number + row_index}"
    return f"A row of {source}"
