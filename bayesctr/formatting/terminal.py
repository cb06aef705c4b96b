"""Lay out labeled lines and aligned tables as plain text."""

import io
import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

LINE_WIDTH = 100
"""Number of characters at which labeled lines and notes are wrapped."""
_LABEL_WIDTH = 16
"""Number of characters in the left column of `format_labeled_line`."""
_COLUMN_GAP = 2
"""Number of spaces between the columns of a table."""
_UNLIMITED_WIDTH = 1_000_000
"""Console width in characters, large enough that Rich does not truncate a table in practice."""


class Column(NamedTuple):
    """Layout of one column of a text table.

    Attributes:
        heading: Text in the first line of the table.
        justify: Side of the column to which the heading and the cells are aligned.
        min_width: Minimum width in characters. The column grows to fit its longest cell.
    """

    heading: str
    justify: Literal["left", "right"] = "left"
    min_width: int = 0


def to_printable(text: str) -> str:
    """Replace each unprintable character with "?", so that user data cannot corrupt the terminal.

    Args:
        text: Text that may come from a user's data.
    """
    return "".join(character if character.isprintable() else "?" for character in text)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format a count followed by its noun in the singular or plural.

    >>> format_count(1, "row"), format_count(1200, "row"), format_count(2, "pass", "passes")
    ('1 row', '1,200 rows', '2 passes')

    Args:
        count: Number of items.
        noun: Singular form of the noun.
        plural: Plural form of the noun. By default, `noun` followed by "s".
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or f'{noun}s'}"


def format_labeled_line(label: str, text: str) -> str:
    """Format `label` in a fixed-width column, followed by `text` wrapped with a hanging indent.

    Args:
        label: Text of the left column, such as "Rows".
        text: Text of the right column. Unprintable characters are replaced.
    """
    return textwrap.fill(
        to_printable(text),
        LINE_WIDTH,
        initial_indent=label.ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,
    )


def format_table(columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> str:
    """Format a table without borders, colors, wrapping or trailing whitespace.

    >>> print(format_table([Column("Ad"), Column("Clicks", "right")], [["[shoes]", "7"]]))
    Ad       Clicks
    [shoes]       7

    Args:
        columns: Heading and layout of each column.
        rows: Cells of each row, one for each column. Rich markup in them is not interpreted.
    """
    # The padding is (top, right, bottom, left).
    table = Table(box=None, padding=(0, _COLUMN_GAP, 0, 0), pad_edge=False)
    for column in columns:
        table.add_column(
            Text(column.heading), justify=column.justify, min_width=column.min_width, no_wrap=True
        )
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    console = Console(
        file=output,
        width=_UNLIMITED_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
