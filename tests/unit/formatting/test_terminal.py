"""Test the plain-text table layout."""

from bayesctr.formatting.terminal import Column, format_table


def test_format_table_pads_columns_to_min_width_or_longest_cell():
    columns = [Column("A", min_width=3), Column("B", "right", min_width=4), Column("C")]
    assert format_table(columns, [["x", "1", ""], ["longer", "22", "end"]]).splitlines() == [
        "A          B  C",
        "x          1",
        "longer    22  end",
    ]


def test_format_table_ignores_terminal_width_and_color_settings(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    # The cell exceeds COLUMNS, and contains Rich markup and an emoji code that must stay literal.
    cell = "[bold]:smile: " + "word " * 60 + "end"
    assert format_table([Column("Name")], [[cell]]) == f"Name\n{cell}"
