"""Parse JSON Lines into columns with dotted names, such as `site.domain`.

The service parses requests with the same `JsonFlattener`, so a row has the same values in a file
and in a request.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from bayesctr_common.errors import InputError
from bayesctr_featurestore.batches.batch import Batch, build_column
from bayesctr_featurestore.encoding.json_flattener import (
    MAX_DEPTH,
    JsonFlattener,
    concatenate_texts,
)
from bayesctr_featurestore.formats.text_chunks import TextChunk
from bayesctr_featurestore.spec.execution_plan import FeaturePlan, InputColumn
from bayesctr_featurestore.spec.schema import Spec

MAX_COLUMN_COUNT = 1000
"""The maximum number of columns in a chunk, besides those that the spec reads."""

# The maximum number of evenly spaced rows per chunk that are decoded to discover column names.
_DISCOVERY_ROWS_WITHOUT_SPEC = 2000
_DISCOVERY_ROWS_WITH_SPEC = 10

_JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*["}]')
_SYNTAX_VALIDATOR = msgspec.json.Decoder(msgspec.Raw)
"""Checks the syntax of a JSON value without converting it to Python objects."""
_DISCOVERY_DECODER = msgspec.json.Decoder(float_hook=str)
"""Decodes a row to discover its names. Floats remain strings, so that 1e999 is not an error."""


class _JsonRows(NamedTuple):
    """The valid JSON objects of a chunk, each with the index of its line."""

    objects: list[bytes]
    line_indices: list[int]
    skipped_row_count: int


def is_json(text: str) -> bool:
    """Return whether a file starts with a JSON object or an array of objects.

    Args:
        text: The start of the file.
    """
    return _JSON_START_PATTERN.match(text) is not None


def create_json_parser(spec: Spec | None, skip_bad_rows: bool) -> Callable[[TextChunk], Batch]:
    """Return a thread-safe parser for chunks of JSON Lines.

    Args:
        spec: Specifies the columns to read. The parser also reads each top-level member that has a
            scalar value in a small sample of the rows. With None, the parser reads the scalars at
            any depth, under the dotted names that occur in a larger sample.
        skip_bad_rows: Whether to skip and count the lines that are not JSON objects. If false, the
            parser raises `InputError` for such a line.
    """
    spec_names = []
    if spec:
        spec_names = [spec.label, *(column.name for column in FeaturePlan(spec).inputs.values())]
    return partial(_parse_chunk, spec_names, skip_bad_rows)


def _parse_chunk(spec_names: list[str], skip_bad_rows: bool, chunk: TextChunk) -> Batch:
    """Parse the columns in `spec_names`, and the columns discovered in a sample of the rows."""
    objects, line_indices, skipped_row_count = _split_into_objects(chunk, skip_bad_rows)
    discovery_row_count = _DISCOVERY_ROWS_WITH_SPEC if spec_names else _DISCOVERY_ROWS_WITHOUT_SPEC
    max_depth = 1 if spec_names else MAX_DEPTH
    discovered_names = [
        name
        for json_object in objects[:: 1 + len(objects) // discovery_row_count]
        for name in _iter_leaf_names(_DISCOVERY_DECODER.decode(json_object), max_depth)
    ]
    names = list(dict.fromkeys([*spec_names, *discovered_names]))
    if len(names) > len(spec_names) + MAX_COLUMN_COUNT:
        raise InputError(
            f"{chunk.source} has more than {MAX_COLUMN_COUNT:,} distinct column names. "
            "Select the fields with --spec."
        )

    def format_location(row_index: int) -> str:
        return chunk.format_location(line_indices[row_index])

    columns = {}
    if names and objects:
        columns = _extract_columns(objects, names, spec_names, format_location)
    if not columns:  # A table needs a column to have a row count.
        columns = {"": pa.nulls(len(objects), pa.large_string())}
    return Batch(
        table=pa.table(columns),
        source=chunk.source,
        format_location=format_location,
        allows_missing_columns=True,
        skipped_row_count=skipped_row_count,
    )


def _extract_columns(
    objects: list[bytes],
    names: list[str],
    spec_names: list[str],
    format_location: Callable[[int], str],
) -> dict[str, pa.Array]:
    """Return a column for each of `names` that has a value in any of `objects`.

    A column holds strings, or lists of strings if any row has several values.
    """
    # A discovered name may have a scalar in one row and an object in another. Passing the name with
    # a trailing dot makes the flattener accept the object. For `spec_names`, an object is an error.
    object_names = [f"{name}." for name in names if name not in spec_names]
    flattener = JsonFlattener(dict(enumerate(map(InputColumn, names))), object_names)
    # The flattener takes a request: a context, which is empty here, followed by the rows.
    texts, _ = flattener.flatten(b",".join([b"{}", *objects]), len(objects), format_location)
    offsets = np.append(0, np.cumsum(texts.ends - texts.starts))
    value_bytes = concatenate_texts(texts.data, texts.starts, texts.ends)
    values = pa.LargeStringArray.from_buffers(
        len(texts.rows), pa.py_buffer(offsets), pa.py_buffer(value_bytes)
    )

    columns = {}
    # The values are sorted by `texts.fields`, which is the index into `names`.
    column_starts = np.searchsorted(texts.fields, np.arange(len(names) + 1))
    for name, start, end in zip(names, column_starts, column_starts[1:], strict=False):
        if start < end:
            value_counts = np.bincount(texts.rows[start:end], minlength=len(objects))
            columns[name] = build_column(values, np.arange(start, end), value_counts)
    return columns


def _split_into_objects(chunk: TextChunk, skip_bad_rows: bool) -> _JsonRows:
    """Split `chunk` into lines, and check that each non-blank line is a JSON object.

    If the whole chunk is one valid JSON object, it is returned as one row.
    """
    data = chunk.text.encode()
    if data.lstrip().startswith(b"[") and chunk.first_line_number == 1:
        raise InputError(f"{chunk.source} is a JSON array. Save one object per line.")
    # The whole file may be one object that spans several lines.
    with suppress(msgspec.DecodeError, RecursionError):
        json_value = bytes(_SYNTAX_VALIDATOR.decode(data))
        if json_value.startswith(b"{"):
            return _JsonRows(objects=[json_value], line_indices=[0], skipped_row_count=0)

    objects = []
    line_indices = []
    skipped_row_count = 0
    for line_index, raw_line in enumerate(data.split(b"\n")):
        if not (line := raw_line.strip()):
            continue
        try:
            if not line.startswith(b"{"):
                raise msgspec.DecodeError("it does not start with {")
            _SYNTAX_VALIDATOR.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if not skip_bad_rows:
                raise InputError(
                    f"{chunk.format_location(line_index)} is not a JSON object: {error}. "
                    "Save one object per line."
                ) from error
            skipped_row_count += 1
        else:
            objects.append(line)
            line_indices.append(line_index)
    return _JsonRows(objects, line_indices, skipped_row_count)


def _iter_leaf_names(value: Any, max_depth: int, path: str = "") -> Iterator[str]:
    """Yield the dotted name of each scalar in `value` within `max_depth` nested objects or arrays.

    `path` is the dotted name of `value` itself, with a leading dot.
    """
    if not isinstance(value, dict | list):
        yield path.removeprefix(".")
    elif max_depth > 0:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from _iter_leaf_names(item, max_depth - 1, f"{path}.{key}")
        else:
            for item in value:
                yield from _iter_leaf_names(item, max_depth - 1, path)
