"""Detect a file's format from its content, and select the reader for it."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from xopen import xopen

from bayesctr_featurestore.batches.batch import Batch, BatchLoader
from bayesctr_featurestore.formats.arrow_reader import iter_parquet_loaders
from bayesctr_featurestore.formats.csv_reader import create_csv_parser
from bayesctr_featurestore.formats.file_discovery import DatasetFile
from bayesctr_featurestore.formats.json_lines_reader import create_json_parser, is_json
from bayesctr_featurestore.formats.libfm_reader import (
    is_libffm,
    is_libfm,
    parse_libffm,
    parse_libfm,
)
from bayesctr_featurestore.formats.text_chunks import TextChunk, read_chunks
from bayesctr_featurestore.spec.schema import Spec

PARQUET_MAGIC = b"PAR1"
"""The first bytes of every Parquet file."""

DETECTION_LINE_COUNT = 100
"""The number of leading lines that the Spark engine passes to `create_text_parser` for detection.

`iter_file_loaders` passes the file's whole first chunk instead.
"""


def iter_file_loaders(
    file: DatasetFile,
    spec: Spec | None,
    skip_bad_rows: bool,
    first_chunk_index: int,
    chunk_step: int,
) -> Iterator[BatchLoader]:
    """Read a file in chunks, and yield loaders that can parse the chunks concurrently.

    Args:
        file: A Parquet file, or a text file that may be compressed.
        spec: Specifies the columns to parse, and names the columns of a file that has no header.
            None if the spec has not been inferred yet.
        skip_bad_rows: Whether to skip and count malformed CSV and JSON rows.
        first_chunk_index: Index of the first text chunk or Parquet row group to load.
        chunk_step: The stride between the chunks or row groups to load. 1 loads all of them.
    """
    with file.filesystem.open_input_file(file.path) as stream:
        if stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC:
            yield from iter_parquet_loaders(stream, file.name, spec, first_chunk_index, chunk_step)
            return
        stream.seek(0)
        # xopen detects gzip, bzip2, xz and zstd, and "utf-8-sig" removes any byte-order mark.
        with xopen(io.BufferedReader(stream), "rt", encoding="utf-8-sig", threads=0) as text_file:
            chunks = read_chunks(text_file, file.name)
            leading_chunk = next(chunks, None)
            if leading_chunk is None:
                return
            parse_chunk = create_text_parser(leading_chunk, spec, skip_bad_rows)
            all_chunks = chain([leading_chunk], chunks)
            for chunk in islice(all_chunks, first_chunk_index, None, chunk_step):
                yield partial(parse_chunk, chunk)


def create_text_parser(
    leading_chunk: TextChunk, spec: Spec | None, skip_bad_rows: bool
) -> Callable[[TextChunk], Batch]:
    """Detect whether a text file is JSON Lines, libFM, libffm or CSV, and return its parser.

    Args:
        leading_chunk: The first lines of the file.
        spec: Specifies the columns to parse, and names the columns of a file that has no header.
            None if the spec has not been inferred yet.
        skip_bad_rows: Whether to skip and count malformed CSV and JSON rows.

    Returns:
        A thread-safe function that parses any chunk of the file. CSV is the default format.
    """
    if is_json(leading_chunk.text):
        return create_json_parser(spec, skip_bad_rows)
    if is_libfm(leading_chunk.text):
        return parse_libfm
    if is_libffm(leading_chunk.text):
        return parse_libffm
    return create_csv_parser(leading_chunk, spec, skip_bad_rows)
