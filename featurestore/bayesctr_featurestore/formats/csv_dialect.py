"""Detect the delimiter and the header of a CSV file.

The header may be absent, or may follow title lines, as in a spreadsheet export. A row's width is
its number of cells.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import find_column_name
from bayesctr_featurestore.formats.text_chunks import MAX_LINE_CHARACTERS, TextChunk
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Spec

FIRST_UNNAMED_COLUMN = "column_1"
"""The name of the first column of a file that has no header, if no spec names it."""

EMPTY_HEADER_PREFIX = "Unnamed: "
"""A column with an empty header cell is named with this prefix and its index, as in pandas."""

_DELIMITERS = "\t;,|"
"""The supported delimiters. If two have the same `_find_modal_width`, the earlier is selected."""

_DETECTION_ROW_COUNT = 50
"""The number of leading non-blank rows that detection examines."""
_MAX_TITLE_CELL_COUNT = 2
"""The limit on a title's non-empty cells.

For a row that does not have the table's width, the limit is raised to `width // 2` in a wide table.
"""
_MIN_NUMBERED_COLUMN_COUNT = 4
"""The minimum length of a sequence 0, 1, 2, ... that identifies a row as a header.

A shorter sequence could be data.
"""
_NUMBER_OR_BOOLEAN_PATTERN = re.compile(r"[-+]?[\d.,]+|true|false", re.IGNORECASE)
_LABEL_PATTERN = re.compile(r"[-+]?[01]([.,]0*)?|true|false", re.IGNORECASE)


class CsvDialect(NamedTuple):
    """The structure of a CSV file.

    Attributes:
        delimiter: The character between cells.
        column_names: The name of each column, from left to right.
        preamble_line_count: Number of lines before the data: any title, and the header.
    """

    delimiter: str
    column_names: list[str]
    preamble_line_count: int


class CsvRow(NamedTuple):
    """A parsed row, which spans several lines if a quoted cell contains a newline.

    Attributes:
        start_line_index: The 0-based index of the row's first line.
        end_line_index: The index of the first line after the row.
        cells: The cells, without surrounding whitespace.
    """

    start_line_index: int
    end_line_index: int
    cells: list[str]


def iter_csv_rows(text: str, delimiter: str) -> Iterator[CsvRow]:
    """Yield the non-blank rows with their line indices.

    Use this function only for detection and error messages, because Python's `csv` module is too
    slow for whole files.

    Args:
        text: Complete lines of a CSV file.
        delimiter: The character between cells.
    """
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    start_line_index = 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield CsvRow(start_line_index, reader.line_num, [cell.strip() for cell in cells])
        start_line_index = reader.line_num


def detect_dialect(leading_chunk: TextChunk, spec: Spec | None) -> CsvDialect:
    """Detect the delimiter, and find the header below any title lines.

    Each of `_DELIMITERS` is scored by the number of rows that have its most frequent width above 1.
    The delimiter with the highest score is selected, and its most frequent width is the table's.

    The rows are then examined from the top, skipping titles, which have few non-empty cells. The
    header is the first row that contains column names from `spec`, or that has the table's width
    and no data value. If a row with the table's width and a data value comes first, the file has no
    header. With `spec`, a data value is a number or a boolean. Without `spec`, a data value is a
    cell that looks like a label, such as 0, 1, -1 or true.

    Args:
        leading_chunk: The first lines of the file.
        spec: Supplies the column names that identify the header, and names the columns of a file
            that has no header. None if the spec has not been inferred yet.

    Raises:
        InputError: If the header is ambiguous, has duplicate names, or is absent and the number of
            columns does not match `spec`. Also if the leading rows have no header or data row of
            the table's width.
    """
    # The `csv` module's default limit on the length of a cell is below `MAX_LINE_CHARACTERS`.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    text = leading_chunk.text[:MAX_LINE_CHARACTERS]
    rows_by_delimiter = {
        delimiter: list(islice(iter_csv_rows(text, delimiter), _DETECTION_ROW_COUNT))
        for delimiter in _DELIMITERS
    }
    delimiter = max(_DELIMITERS, key=lambda symbol: _find_modal_width(rows_by_delimiter[symbol]))
    rows = rows_by_delimiter[delimiter]
    if not rows:
        return CsvDialect(",", [FIRST_UNNAMED_COLUMN], preamble_line_count=0)
    _, width = _find_modal_width(rows)

    if spec:
        value_pattern = _NUMBER_OR_BOOLEAN_PATTERN
        spec_names = [spec.label, *(column.name for column in FeaturePlan(spec).inputs.values())]
    else:
        # A click log that has no spec yet is for training, so each data row holds a label.
        value_pattern = _LABEL_PATTERN
        spec_names = []

    for start_line_index, end_line_index, cells in rows:
        non_empty_count = sum(map(bool, cells))
        has_data_value = any(map(value_pattern.fullmatch, cells)) and not _is_numbered_header(cells)
        matching_name_count = sum(find_column_name(name, cells) is not None for name in spec_names)
        # A row with a data value needs two matches, since one could be a cell that equals a name.
        if matching_name_count >= (2 if has_data_value else 1):
            # If the table has more than 2 columns, a row with one non-empty cell is a title.
            is_header = non_empty_count > 1 or width <= 2
        elif len(cells) == width and not _is_padded_title(cells):
            if has_data_value:
                return _create_headerless_dialect(
                    leading_chunk, delimiter, rows, start_line_index, spec
                )
            is_header = True
        elif non_empty_count > max(_MAX_TITLE_CELL_COUNT, width // 2):
            break  # The row has the wrong width, and too many cells to be a title.
        else:
            is_header = False
        if is_header:
            names = _parse_header(cells, leading_chunk.format_location(start_line_index))
            return CsvDialect(delimiter, names, preamble_line_count=end_line_index)
    raise InputError(
        f"{leading_chunk.format_location(start_line_index)} has {len(cells)} columns, but most "
        f"lines have {width}. Start the file with a header that names each column."
    )


def _find_modal_width(rows: list[CsvRow]) -> tuple[int, int]:
    """Return (row count, width) for the most frequent width above 1, or (0, 1) if there is none."""
    width_counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((count, width) for width, count in width_counts.items()), default=(0, 1))


def _is_padded_title(cells: list[str]) -> bool:
    """Return whether a row looks like a title that a spreadsheet padded to the table's width."""
    non_empty_count = sum(map(bool, cells))
    starts_with_text = bool(cells[0]) and not _NUMBER_OR_BOOLEAN_PATTERN.fullmatch(cells[0])
    return non_empty_count <= min(_MAX_TITLE_CELL_COUNT, len(cells) // 2) and starts_with_text


def _is_numbered_header(cells: list[str]) -> bool:
    """Return whether a row is a header like pandas writes for unnamed columns: click,0,1,2,3."""
    numbers = [cell for cell in cells if _NUMBER_OR_BOOLEAN_PATTERN.fullmatch(cell)]
    is_sequence = numbers == [str(index) for index in range(len(numbers))]
    return len(numbers) >= _MIN_NUMBERED_COLUMN_COUNT and is_sequence


def _parse_header(cells: list[str], location: str) -> list[str]:
    """Return the column names in a header row, and reject duplicates."""
    names = [cell or f"{EMPTY_HEADER_PREFIX}{index}" for index, cell in enumerate(cells)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{location} has {count} columns named {quote_value(name)}. Rename them."
            )
    return names


def _create_headerless_dialect(
    chunk: TextChunk,
    delimiter: str,
    rows: list[CsvRow],
    first_data_line_index: int,
    spec: Spec | None,
) -> CsvDialect:
    """Return the dialect of a file that has no header.

    Without `spec`, the columns are named column_1, column_2 and so on. With `spec`, they are named
    by `spec.columns`, omitting the label if the file has one column fewer.
    """
    _, width = _find_modal_width(rows)
    first_row = rows[0]
    # A first row that was skipped as a title, but has the table's width, could also be a data row.
    if first_data_line_index > first_row.start_line_index and len(first_row.cells) == width:
        raise InputError(
            f"{chunk.format_location(first_row.start_line_index)} could be a title or a row, as "
            "there is no header. Add a header that names each column."
        )
    if spec is None:
        names = [f"column_{number}" for number in range(1, width + 1)]
        return CsvDialect(delimiter, names, preamble_line_count=first_data_line_index)
    for names in (list(spec.columns), [name for name in spec.columns if name != spec.label]):
        if len(names) == width:
            return CsvDialect(delimiter, names, preamble_line_count=first_data_line_index)
    raise InputError(
        f"{chunk.source} has no header, and has {width} columns where the spec lists "
        f"{len(spec.columns)}. Add a header that names each column."
    )
