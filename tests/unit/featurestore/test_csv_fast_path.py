"""Test the CSV fast path against the cells from which its input was built."""

from hypothesis import example, given
from hypothesis import strategies as st

from bayesctr_featurestore.formats.csv_fast_path import CsvSplitter

CELLS = st.text("ab é0\t\0", max_size=20)


@given(st.lists(st.lists(CELLS, min_size=2, max_size=4), min_size=1, max_size=12))
# The first example has enough distinct values to make the hash table grow.
@example([[str(index), f"{index % 7}" * (index % 19), "x"] for index in range(5000)])
@example([["a", "b", ""], [" ", "", "\t"]])
def test_split_text_returns_exact_cells_or_falls_back(rows):
    table = CsvSplitter(",", ["x", "y", "z"]).split_text("\n".join(map(",".join, rows)))

    # `split_text` returns None to fall back to the full parser. That is required if a row is blank
    # or has the wrong width, forbidden if all rows are valid and start with a digit, and otherwise
    # allowed.
    must_fall_back = any(len(row) != 3 or not "".join(row).strip() for row in rows)
    all_rows_start_with_digit = all(row[0][:1].isdigit() for row in rows)
    if must_fall_back:
        assert table is None
    elif table is not None or all_rows_start_with_digit:
        assert [list(row.values()) for row in table.to_pylist()] == rows
        # Each dictionary must have exactly the distinct values of its column.
        for column in table.to_batches()[0].columns:
            assert len(set(column.to_pylist())) == len(column.dictionary)
