"""Parse chunks of CSV and TSV files, including spreadsheet exports.

Every cell is read as text, so that no numeric id is rounded.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch, find_column_name
from bayesctr_featurestore.formats.csv_dialect import CsvDialect, detect_dialect, iter_csv_rows
from bayesctr_featurestore.formats.csv_fast_path import CsvSplitter
from bayesctr_featurestore.formats.text_chunks import TextChunk
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Spec

_DECIMAL_COMMA_PATTERN = r"^ *(-?\d+),(\d+(?:[eE][-+]?\d+)?) *$"
"""Matches a number such as 1,5, and captures the parts before and after the comma."""
_THOUSANDS_SEPARATOR_PATTERN = r"^ *-?[1-9]\d{0,2}(\.\d{3})+(,\d+)? *$"
"""Matches a number such as 1.250 or 1.250,5, in which the points may separate thousands."""


def create_csv_parser(
    leading_chunk: TextChunk, spec: Spec | None, skip_bad_rows: bool
) -> Callable[[TextChunk], Batch]:
    """Detect the dialect of a CSV file, and return a parser for its chunks.

    Args:
        leading_chunk: The first lines of the file.
        spec: Specifies which columns hold numbers or lists, and names the columns of a file that
            has no header. None if the spec has not been inferred yet.
        skip_bad_rows: Whether to skip and count the rows with the wrong number of cells. If false,
            the parser raises `InputError` for such a row.

    Returns:
        A thread-safe function that parses any chunk of the file, including `leading_chunk`.

    Raises:
        InputError: If the header cannot be determined.
    """
    dialect = detect_dialect(leading_chunk, spec)
    # The preamble is any title lines and the header.
    *preamble, leading_data = (leading_chunk.text + "\n").split("\n", dialect.preamble_line_count)
    fields = spec.fields if spec else ()
    inputs = FeaturePlan(spec).inputs.values() if spec else ()
    list_column_names = [field.name for field in fields if field.separator == ","]
    number_column_names = [column.name for column in inputs if column.value_type == "number"]
    # Spreadsheets use the semicolon as the delimiter where the comma is the decimal mark.
    may_have_decimal_commas = dialect.delimiter == ";"
    # The fast path does not convert decimal commas, and is not used for spec inference.
    can_use_fast_path = spec is not None and not may_have_decimal_commas
    splitter = CsvSplitter(dialect.delimiter, dialect.column_names)

    def parse_chunk(chunk: TextChunk) -> Batch:
        if chunk is leading_chunk:
            first_line_number = 1 + dialect.preamble_line_count
            chunk = TextChunk(leading_data, chunk.source, first_line_number)
        elif chunk.first_line_number is None:  # Spark read the chunk, possibly from several files.
            chunk = _remove_preambles(chunk, preamble, dialect)
        format_location = partial(_format_row_location, chunk, dialect)
        if can_use_fast_path and (table := splitter.split_text(chunk.text)):
            return Batch(table, chunk.source, format_location, is_dictionary_encoded=True)
        table, skipped_row_count = _parse_with_arrow(chunk, dialect, skip_bad_rows)
        if may_have_decimal_commas:
            converted_table = _convert_decimal_commas(table, list_column_names)
            if not converted_table.equals(table):  # The chunk does have decimal commas.
                _reject_thousands_separators(table, number_column_names, format_location)
            table = converted_table
        return Batch(table, chunk.source, format_location, skipped_row_count=skipped_row_count)

    return parse_chunk


def _remove_preambles(chunk: TextChunk, preamble: list[str], dialect: CsvDialect) -> TextChunk:
    """Remove the title and header lines from a chunk in which Spark has mixed several files.

    `preamble` is the title and header lines of the first file, which every file must repeat
    exactly. Any other line that contains all of the column names, as a reordered header does,
    raises `InputError`.
    """
    lines = [line for line in chunk.text.split("\n") if line not in preamble]
    if preamble:
        names = [name.casefold() for name in dialect.column_names]
        for line in lines:
            folded_line = line.casefold()
            if names[-1] not in folded_line:  # A cheap test that rules out nearly all data rows.
                continue
            cells = {cell.strip(' "') for cell in folded_line.split(dialect.delimiter)}
            if cells.issuperset(names):
                raise InputError(
                    f"{chunk.source} has files with different headers, such as "
                    f"{quote_value(line)}. Use the same header in all files, or pass a local path "
                    "instead of a URI."
                )
    return chunk._replace(text="\n".join(lines))


def _format_row_location(chunk: TextChunk, dialect: CsvDialect, row_index: int) -> str:
    """Format the location of a row. `row_index` does not count blank and skipped rows."""
    rows = iter_csv_rows(chunk.text, dialect.delimiter)
    start_line_indices = (
        row.start_line_index for row in rows if len(row.cells) == len(dialect.column_names)
    )
    return chunk.format_location(next(islice(start_line_indices, row_index, None)))


def _parse_with_arrow(
    chunk: TextChunk, dialect: CsvDialect, skip_bad_rows: bool
) -> tuple[pa.Table, int]:
    """Parse `chunk` into text columns.

    Returns:
        The table, and the number of lines that were skipped for having the wrong number of cells.
    """
    skipped_row_count = 0

    def handle_wrong_width(row: arrow_csv.InvalidRow) -> str:
        nonlocal skipped_row_count
        is_blank = not row.text.strip(f' \t"{dialect.delimiter}')
        if is_blank:
            return "skip"
        # A row with an unclosed quote spans several lines, so count each line as one row.
        skipped_row_count += 1 + row.text.strip().count("\n")
        return "skip" if skip_bad_rows else "error"

    names = dialect.column_names
    data = chunk.text.encode() or b"\n"  # pyarrow rejects empty input.
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            arrow_csv.ParseOptions(
                delimiter=dialect.delimiter, invalid_row_handler=handle_wrong_width
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        # Parse the chunk again to find the line number of the invalid row.
        for row in iter_csv_rows(chunk.text, dialect.delimiter):
            if len(row.cells) != len(names):
                raise InputError(
                    f"{chunk.format_location(row.start_line_index)} has {len(row.cells)} columns, "
                    f"expected {len(names)}. Fix the row, and quote values that contain the "
                    "delimiter. --skip-bad-rows skips such rows in training and evaluation."
                ) from error
        raise
    table = _drop_blank_rows(table)
    # Fewer rows than lines may mean that a quoted cell spans several lines.
    if '"' in chunk.text and table.num_rows < chunk.text.count("\n"):
        _reject_unclosed_quotes(chunk, table, dialect)
    return table, skipped_row_count


def _reject_unclosed_quotes(chunk: TextChunk, table: pa.Table, dialect: CsvDialect) -> None:
    """Raise an error if a cell has a newline and at least as many delimiters as a whole row.

    Such a cell indicates an unclosed quote, which makes the following rows part of the cell.
    """
    delimiters_per_row = len(dialect.column_names) - 1
    for column in table.columns:
        contains_rows = pc.and_(
            pc.match_substring(column, "\n"),
            pc.greater_equal(pc.count_substring(column, dialect.delimiter), delimiters_per_row),
        )
        if (row_index := pc.index(contains_rows, True).as_py()) >= 0:
            raise InputError(
                f"{_format_row_location(chunk, dialect, row_index)} opens a quote that extends "
                "over the following rows. Close or remove the quote."
            )


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    """Remove the rows in which every cell is empty or whitespace."""
    is_blank = pa.scalar(True)
    for column in table.columns:
        is_blank = pc.and_(is_blank, pc.equal(pc.utf8_trim_whitespace(column), ""))
        if not pc.any(is_blank).as_py():
            return table
    return table.filter(pc.invert(is_blank))


def _convert_decimal_commas(table: pa.Table, list_column_names: list[str]) -> pa.Table:
    """Rewrite 1,5 as 1.5, except in list columns.

    A column holds comma-separated lists if it is in `list_column_names`, or if any of its cells has
    several commas.
    """
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        holds_lists = (
            find_column_name(name, list_column_names)
            or pc.any(pc.greater(pc.count_substring(column, ","), 1)).as_py()
        )
        if holds_lists:
            columns.append(column)
        else:
            columns.append(pc.replace_substring_regex(column, _DECIMAL_COMMA_PATTERN, r"\1.\2"))
    return pa.table(columns, table.column_names)


def _reject_thousands_separators(
    table: pa.Table, number_column_names: list[str], format_location: Callable[[int], str]
) -> None:
    """Raise `InputError` if a column in `number_column_names` has a value such as 1.250.

    In a file with decimal commas, the point could be a thousands separator or a decimal mark.
    """
    for name in table.column_names:
        if not find_column_name(name, number_column_names):
            continue
        is_ambiguous = pc.match_substring_regex(table[name], _THOUSANDS_SEPARATOR_PATTERN)
        if (row_index := pc.index(is_ambiguous, True).as_py()) >= 0:
            raise InputError(
                f"{format_location(row_index)}: {name} is {quote_value(table[name][row_index])}, "
                "in a file with decimal commas. Save numbers with one decimal mark and no "
                "thousands separator."
            )
