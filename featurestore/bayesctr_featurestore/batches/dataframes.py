"""Convert between pandas, Polars, Arrow and NumPy data."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from bayesctr_common.array_types import Float64Array
from bayesctr_common.errors import InputError
from bayesctr_featurestore.spec.schema import validate_names


def to_arrow_table(frame: Any) -> pa.Table:
    """Convert a data frame to an Arrow table.

    Args:
        frame: A pandas or Polars data frame, or anything that `pyarrow.table` accepts.

    Raises:
        InputError: If `frame` cannot be converted.
    """
    try:
        if isinstance(frame, pl.DataFrame):
            return polars_to_arrow(frame)
        if type(frame).__module__.startswith("pandas") and hasattr(frame, "columns"):
            return pa.Table.from_pandas(_stringify_object_columns(frame), preserve_index=False)
        return pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read a {type(frame).__name__} as a click log ({error}). "
            "Pass paths, or a pandas, Polars or Arrow table."
        ) from error


def polars_to_arrow(frame: pl.DataFrame) -> pa.Table:
    """Convert a Polars data frame to an Arrow table.

    The table has Arrow's oldest memory layouts, because pyarrow cannot cast or filter the view
    layouts, such as `string_view`, that Polars uses by default.

    Args:
        frame: The data frame to convert.

    Raises:
        InputError: If a column name contains a NUL character.
    """
    validate_names(frame.columns)
    return frame.to_arrow(compat_level=pl.CompatLevel.oldest())


def concat_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate frames by rows, filling the columns that a frame lacks with nulls.

    Args:
        frames: At least one frame. A string column becomes a column of one-item lists if another
            frame has lists under the same name.
    """
    list_column_names = {
        name for frame in frames for name, data_type in frame.schema.items() if data_type == pl.List
    }
    if list_column_names:
        frames = [
            frame.with_columns(
                frame[name].reshape((-1, 1)).arr.to_list()
                for name in list_column_names
                if frame.schema.get(name) == pl.String
            )
            for frame in frames
        ]
    return pl.concat(frames, how="diagonal")


def parse_floats(values: pl.Series) -> Float64Array:
    """Parse the text of each value as a number, ignoring surrounding whitespace.

    Args:
        values: A column of any type that can be cast to text.

    Returns:
        The numbers, with NaN for each value that is missing or is not a number.

    Raises:
        polars.exceptions.PolarsError: If `values` cannot be cast to text.
    """
    return values.cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()


def _stringify_object_columns(frame: Any) -> Any:
    """Convert the scalars in pandas object columns to strings, since Arrow rejects mixed types."""
    frame = frame.copy(deep=False)
    for name in frame.columns[frame.dtypes == "object"]:
        # A value with `__len__` is a string or a collection, which needs no conversion.
        frame[name] = frame[name].map(
            lambda value: value if hasattr(value, "__len__") else str(value), na_action="ignore"
        )
    return frame
