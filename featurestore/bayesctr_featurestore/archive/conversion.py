"""Convert archive rows to the `Batch` type that feature encoding reads."""

import polars as pl

from bayesctr_common.errors import quote_value
from bayesctr_featurestore.archive_columns import ID_COLUMN, LABEL_COLUMN, RESERVED_COLUMNS
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.batches.dataframes import polars_to_arrow

_METADATA_COLUMNS = [name for name in RESERVED_COLUMNS if name != LABEL_COLUMN]
"""The columns that are neither the label nor a feature."""


def archive_rows_to_batch(rows: pl.DataFrame, source: str) -> Batch:
    """Convert archive rows to a batch of their label and feature columns.

    Args:
        rows: The archive rows.
        source: The origin of the rows, such as a file path. An error message identifies a row by
            `source` and the row's impression ID.

    Returns:
        The batch. Reading a column that is not in `rows` returns missing values, not an error.
    """

    def format_location(row_index: int) -> str:
        return f"{source} id {quote_value(rows[ID_COLUMN][int(row_index)])}"

    table = polars_to_arrow(rows.drop(_METADATA_COLUMNS, strict=False))
    return Batch(table, source, format_location, allows_missing_columns=True)
