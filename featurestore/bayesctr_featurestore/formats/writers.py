"""Write a stream of data frames as one CSV, TSV or Parquet file."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO

import polars as pl
import pyarrow.parquet as pq
from xopen import xopen

from bayesctr_common.files import write_atomically


def write_frames(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Write frames to one file atomically.

    Args:
        frames: At least one frame. All must have the same schema.
        path: The output file. Its suffixes select the format (.parquet, .tsv, or else CSV) and the
            compression of a CSV or TSV file (such as .gz).
    """
    with write_atomically(path) as temporary_path:
        if path.suffix == ".parquet":
            tables = (frame.to_arrow() for frame in frames)
            first_table = next(tables)
            with pq.ParquetWriter(temporary_path, first_table.schema) as writer:
                for table in chain([first_table], tables):
                    writer.write(table)
        else:
            with xopen(temporary_path, "wb", threads=0) as file:
                write_csv_stream(frames, file, delimiter="\t" if ".tsv" in path.suffixes else ",")


def write_csv_stream(frames: Iterable[pl.DataFrame], file: IO[bytes], delimiter: str = ",") -> None:
    """Write frames as UTF-8 CSV with one header.

    Args:
        frames: Frames with the same columns.
        file: A stream that is open for writing bytes.
        delimiter: The character between cells.
    """
    for index, frame in enumerate(frames):
        file.write(frame.write_csv(include_header=index == 0, separator=delimiter).encode())
