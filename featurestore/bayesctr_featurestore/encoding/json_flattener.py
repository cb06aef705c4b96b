"""Flatten the JSON objects of a request (a context, then its candidates) into `TextValues`.

Nested objects become dotted names, and arrays become multiple values. The input must be valid JSON,
which a JSON library has already validated or written. Scanning its bytes in a kernel avoids one
Python object per value, which would cost more than all of the scoring.

Each top-level object is a row. The scanner describes each value with a span: its byte range, row
index and field index. If the spec reads OpenRTB's `imp` array of ad slots, `openrtb.select_imps`
then drops the spans of all but one `imp` item in each row.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesctr_common.array_types import Int32Array, Int64Array, UInt8Array, UInt64Array
from bayesctr_common.errors import InputError, LimitError
from bayesctr_common.kernels.hash_table import (
    EMPTY_BUCKET,
    create_hash_table,
    find_value,
    intern_keys,
)
from bayesctr_common.kernels.hashing import FNV_OFFSET_BASIS, get_byte, hash_byte, hash_bytes
from bayesctr_common.kernels.jit import as_runtime_value, gil_kernel, inline_kernel, kernel
from bayesctr_featurestore.encoding.encoder import TextValues
from bayesctr_featurestore.encoding.json_tokens import copy_token
from bayesctr_featurestore.encoding.openrtb import (
    BUFFER_FULL,
    NO_IMP_INDEX,
    SCAN_LIMIT_EXCEEDED,
    SPAN_COLUMN_COUNT,
    SPAN_END,
    SPAN_FIELD,
    SPAN_IMP_INDEX,
    SPAN_ROW,
    SPAN_START,
    UNKNOWN_IMP_ID,
    ImpSelector,
    select_imps,
)
from bayesctr_featurestore.spec.execution_plan import InputColumn

JsonObject = Mapping[str, Any]

MAX_DEPTH = 32
"""The maximum nesting depth of objects and arrays in one row."""
CONTEXT_ROW = -1
"""The row index of the context, whose values apply to each candidate that does not set them."""
_MAX_IMP_VALUES = 2_000_000
"""An approximate limit on the values that a request's candidates copy from OpenRTB's `imp` array.
The output buffer of `select_imps` stops growing once it is more than `_MAX_IMP_VALUES` spans larger
than its initial capacity."""
_INITIAL_IMP_CAPACITY_FACTOR = 3
"""The initial capacity of the output of `select_imps`, as a multiple of the input span count."""
_BUFFER_GROWTH_FACTOR = 4
_MAX_EXAMPLE_NAME_COUNT = 8
"""The maximum number of input column names that an error message lists."""

# The error codes of `flatten_json`.
_OK = 0
_NO_VALUES = 1
_ROW_NOT_OBJECT = 2
_OBJECT_AS_VALUE = 3
_TOO_DEEP = 4
_TOO_MANY_ROWS = 5
_UNKNOWN_IMP = 6
_IMP_TOO_LARGE = 7

_SPACE, _COMMA, _COLON, _DOT, _OPEN_OBJECT, _OPEN_ARRAY, _CLOSE_OBJECT, _CLOSE_ARRAY = b" ,:.{[}]"
_NAME_TERMINATOR = 0xFF
"""Ends each name in the buffer of unknown names. Valid UTF-8 never contains the byte 0xFF."""
_EXPECTING_NAME = -2
"""The scanner's `name_id` when the next token is a JSON property name."""


class NameTable(NamedTuple):
    """A hash table from each known dotted name to its name id.

    The id of an extracted name is its field index. Names that are known but not extracted, such as
    the label and the parents of nested names, all have the id `extracted_field_count`. A lookup of
    an unknown name returns `EMPTY_BUCKET`.

    Attributes:
        bucket_hashes: The hash of the name in each hash bucket.
        bucket_name_ids: The name id in each hash bucket, or `EMPTY_BUCKET`.
        input_field_count: One more than the largest field index of an input column.
        extracted_field_count: `input_field_count` plus the number of names that are read only to
            select an `imp` item.
        imp_selector: Identifies the fields that select an item of OpenRTB's `imp` array.
    """

    bucket_hashes: UInt64Array
    bucket_name_ids: Int32Array
    input_field_count: int
    extracted_field_count: int
    imp_selector: ImpSelector


class _ScanBuffers(NamedTuple):
    """The outputs and the stack of `_scan_json`.

    Attributes:
        data: The unescaped texts of the values.
        spans: The location of each value in `data` and in the request, in the `SPAN_*` columns.
        unknown_names: The unknown top-level names, each followed by `_NAME_TERMINATOR`.
        name_hash_stack: For each open array or object, the hash of its dotted name.
        name_id_stack: For each open array its name id, and for each open object `_EXPECTING_NAME`.
    """

    data: UInt8Array
    spans: Int64Array
    unknown_names: UInt8Array
    name_hash_stack: UInt64Array
    name_id_stack: Int64Array


def format_request_location(row_index: int) -> str:
    """Return the name of a request's row for an error message, such as `candidates[2]`.

    Args:
        row_index: A candidate's index, or `CONTEXT_ROW`.
    """
    return "context" if row_index == CONTEXT_ROW else f"candidates[{row_index}]"


def serialize_request(context: JsonObject, candidates: Sequence[JsonObject]) -> bytes:
    """Serialize Python or NumPy values in the format that `flatten_json` accepts.

    Args:
        context: The values that all candidates share.
        candidates: The values of each candidate.

    Returns:
        Comma-separated JSON objects, without enclosing brackets.
    """
    return json.dumps([context, *candidates], default=_to_json_type)[1:-1].encode()


def _to_json_type(value: Any) -> Any:
    """Convert a value that `json.dumps` does not support to a dict, list or string."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else str(value)


class JsonFlattener:
    """Extracts the values of a fixed set of input columns from JSON objects.

    Attributes:
        name_table: The known names, in the form that `flatten_json` accepts.
    """

    def __init__(
        self, inputs: Mapping[int, InputColumn], ignored_names: Iterable[str] = ()
    ) -> None:
        """Build the name table.

        Args:
            inputs: The columns to extract, by field index.
            ignored_names: Names that are neither extracted nor reported as unknown.
        """
        field_indices = {column.name: field_index for field_index, column in inputs.items()}
        self._input_names = list(field_indices)
        reads_imp = any(name.startswith("imp.") for name in field_indices)
        if reads_imp:  # Also extract the two names that select an `imp` item.
            for name in ("imp.id", "imp_id"):
                field_indices.setdefault(name, 1 + max(field_indices.values()))
        self._field_names = {field_index: name for name, field_index in field_indices.items()}
        extracted_field_count = 1 + max(field_indices.values())

        # The parents of a name are known too, such as "site" for "site.id". An additional name
        # with a trailing dot, "site.", indicates that the parent's value may be an object.
        names = [*field_indices, *ignored_names]
        parents = [name[:index] for name in names for index, char in enumerate(name) if char == "."]
        names += parents + [f"{parent}." for parent in parents]
        name_hashes = np.array([_hash_name(name) for name in names], np.uint64)
        bucket_hashes, bucket_name_indices = create_hash_table(len(names))
        intern_keys(
            bucket_hashes,
            bucket_name_indices,
            field_index=0,
            keys=name_hashes,
            output_values=np.empty(len(names), np.int32),
            next_value=0,
        )

        # Each bucket holds an index into the distinct `names`, which start with the extracted ones.
        # `name_ids` maps that index to a name id. `EMPTY_BUCKET` (-1) selects the last element.
        name_ids = [*field_indices.values(), *[extracted_field_count] * len(names), EMPTY_BUCKET]
        self.name_table = NameTable(
            bucket_hashes=bucket_hashes,
            bucket_name_ids=np.array(name_ids, np.int32)[bucket_name_indices],
            input_field_count=1 + max(inputs),
            extracted_field_count=extracted_field_count,
            imp_selector=ImpSelector(
                imp_name_hash=_hash_name("imp") if reads_imp else np.uint64(0),
                item_id_field_index=field_indices.get("imp.id", -1),
                selected_id_field_index=field_indices.get("imp_id", -1),
            ),
        )

    def flatten(
        self,
        json: bytes,
        max_rows: int,
        format_location: Callable[[int], str],
        has_context_per_row: bool = False,
        allow_no_values: bool = True,
    ) -> tuple[TextValues, int]:
        """Extract the texts of the input columns.

        Args:
            json: Valid, comma-separated JSON objects. The first is the context.
            max_rows: The maximum number of objects after the context.
            format_location: Converts a row index to its description in an error message.
            has_context_per_row: Whether the objects after the first are (context, candidate)
                pairs, as in feedback events. This affects only the selection of an `imp` item.
            allow_no_values: Whether to accept JSON that has none of the input columns.

        Returns:
            The texts, sorted by field, and the number of rows after the context.

        Raises:
            InputError: A row is not an object, a field's value is an object, `imp_id` is unknown,
                or there are no values and `allow_no_values` is false.
            LimitError: There are too many rows or `imp` values, or the nesting is too deep.
        """
        # `row` is the row index of the error or, on success, the number of rows after the context.
        texts, _, error_code, row, field_index = _flatten_json_without_gil(
            np.frombuffer(json, np.uint8), self.name_table, max_rows, has_context_per_row
        )
        if error_code == _NO_VALUES and not allow_no_values:
            examples = ", ".join(self._input_names[:_MAX_EXAMPLE_NAME_COUNT])
            raise InputError(
                f"The request has none of the model's fields. Send at least one of {examples}."
            )
        if error_code == _ROW_NOT_OBJECT:
            raise InputError(
                f'{format_location(row)} is not an object. Send {{"field": value, ...}}.'
            )
        if error_code == _OBJECT_AS_VALUE:
            name = self._field_names[field_index]
            raise InputError(
                f"{format_location(row)}: {name} is an object, expected a scalar or an array."
            )
        if error_code == _TOO_DEEP:
            raise LimitError(
                f"{format_location(row)} is nested more than {MAX_DEPTH} levels deep. "
                "Reduce the nesting depth."
            )
        if error_code == _TOO_MANY_ROWS:
            raise LimitError(
                f"There are more than {max_rows:,} candidates. Split them across several requests."
            )
        if error_code == _UNKNOWN_IMP:
            raise InputError(
                f"{format_location(row)}: imp_id does not match the id of any item in imp."
            )
        if error_code == _IMP_TOO_LARGE:
            raise LimitError(
                "The candidate count times the number of values of imp exceeds "
                f"{_MAX_IMP_VALUES:,}. Send fewer candidates or a smaller imp."
            )
        return texts, row


def _hash_name(name: str) -> np.uint64:
    """Hash a dotted name, with the result that `_scan_json` computes one part at a time."""
    return np.uint64(_hash_name_bytes(np.frombuffer(name.encode(errors="replace"), np.uint8)))


@gil_kernel
def _hash_name_bytes(name: UInt8Array) -> np.uint64:
    return hash_bytes(FNV_OFFSET_BASIS, name, 0, len(name))


def decode_unknown_names(unknown_names: UInt8Array) -> list[str]:
    """Decode the unknown names that `flatten_json` returns.

    Args:
        unknown_names: UTF-8 names, each followed by a terminator byte.

    Returns:
        The distinct names in sorted order.
    """
    names = set(unknown_names.tobytes().split(bytes([_NAME_TERMINATOR]))[:-1])
    return sorted(name.decode(errors="replace") for name in names)


@kernel
def _flatten_json_without_gil(
    json: UInt8Array, name_table: NameTable, max_rows: int, has_context_per_row: bool
) -> tuple[TextValues, UInt8Array, int, int, int]:
    """Call `flatten_json` with the GIL released."""
    return flatten_json(json, name_table, max_rows, has_context_per_row)


@gil_kernel
def flatten_json(
    json: UInt8Array, name_table: NameTable, max_rows: int, has_context_per_row: bool
) -> tuple[TextValues, UInt8Array, int, int, int]:
    """Extract texts as `JsonFlattener.flatten` does, but return an error code instead of raising.

    Args:
        json: Valid, comma-separated JSON objects. The first is the context.
        name_table: `JsonFlattener.name_table`.
        max_rows: The maximum number of objects after the context.
        has_context_per_row: Whether the objects after the first are (context, candidate) pairs, as
            in feedback events. This affects only the selection of an `imp` item.

    Returns:
        texts: The values of the input columns, sorted by field.
        unknown_names: The unknown top-level names, for `decode_unknown_names`.
        error_code: 0 on success. With `_NO_VALUES`, which means that `texts` is empty, the other
            results are the same as on success.
        row: The row index of the error, or on success the number of rows after the context.
        field_index: The field index of the error, if the error concerns a field.
    """
    max_value_count = 1 + _count_separators(json)
    buffers = _ScanBuffers(
        # `copy_token` can make each value one byte longer.
        data=np.empty(len(json) + max_value_count, np.uint8),
        spans=np.empty((max_value_count, SPAN_COLUMN_COUNT), np.int64),
        unknown_names=np.empty(len(json), np.uint8),
        name_hash_stack=np.empty(MAX_DEPTH, np.uint64),
        name_id_stack=np.empty(MAX_DEPTH, np.int64),
    )
    span_count, unknown_name_byte_count, error_code, row, field_index = _scan_json(
        json, name_table, max_rows, buffers
    )
    spans = buffers.spans[:span_count]
    if name_table.imp_selector.imp_name_hash and span_count:
        spans, imp_error_code, imp_row = _filter_imp_spans(
            name_table, buffers.data, spans, has_context_per_row
        )
        if imp_error_code:
            error_code = imp_error_code
            row = imp_row

    # For a counting sort, compute the index at which each field's texts start.
    field_offsets = np.zeros(name_table.extracted_field_count + 1, np.int64)
    for span_field_index in spans[:, SPAN_FIELD]:
        field_offsets[span_field_index + 1] += 1
    for index in range(1, len(field_offsets)):
        field_offsets[index] += field_offsets[index - 1]
    # Exclude the fields that are read only to select an `imp` item.
    text_count = field_offsets[name_table.input_field_count]
    texts = TextValues(
        data=buffers.data,
        starts=np.empty(text_count, np.int64),
        ends=np.empty(text_count, np.int64),
        rows=np.empty(text_count, np.int32),
        fields=np.empty(text_count, np.int32),
    )
    _sort_by_field(spans, field_offsets, name_table.input_field_count, texts)
    if error_code == _OK and text_count == 0:
        error_code = _NO_VALUES
    return texts, buffers.unknown_names[:unknown_name_byte_count], error_code, row, field_index


@gil_kernel
def _filter_imp_spans(
    name_table: NameTable, data: UInt8Array, spans: Int64Array, has_context_per_row: bool
) -> tuple[Int64Array, int, int]:
    """Run `select_imps`, and retry with a larger output buffer while the buffer is too small.

    Return the selected spans, an error code, and the row index of the error.
    """
    initial_capacity = _INITIAL_IMP_CAPACITY_FACTOR * len(spans)
    capacity = initial_capacity
    while True:
        output = np.empty((capacity, SPAN_COLUMN_COUNT), np.int64)
        field_source_tags = np.zeros(name_table.extracted_field_count, np.int64)
        span_count_or_error, row = select_imps(
            name_table.imp_selector, data, spans, has_context_per_row, field_source_tags, output
        )
        if span_count_or_error != BUFFER_FULL or capacity > initial_capacity + _MAX_IMP_VALUES:
            error_code = _OK
            if span_count_or_error in (BUFFER_FULL, SCAN_LIMIT_EXCEEDED):
                error_code = _IMP_TOO_LARGE
            elif span_count_or_error == UNKNOWN_IMP_ID:
                error_code = _UNKNOWN_IMP
            return output[: max(span_count_or_error, 0)], error_code, row
        capacity *= _BUFFER_GROWTH_FACTOR


@inline_kernel
def _count_separators(json: UInt8Array) -> int:
    """Count the `,` and `[` bytes. The number of values is at most that count plus one."""
    count = np.uint32(0)  # A 32-bit counter gives the vectorized loop twice as many lanes.
    for offset in range(np.uint64(len(json))):
        count = np.uint32(count + ((json[offset] == _COMMA) | (json[offset] == _OPEN_ARRAY)))
    return int(count)


@inline_kernel
def _scan_json(
    json: UInt8Array, name_table: NameTable, max_rows: int, buffers: _ScanBuffers
) -> tuple[int, int, int, int, int]:
    """Scan `json` once, and write its values and unknown names to `buffers`.

    Return the span count, the byte count of the unknown names, an error code, and the row index
    and field index of the error. On success, the row index is the row count after the context.
    """
    offset = depth = span_count = data_length = unknown_name_byte_count = as_runtime_value(0)
    row = as_runtime_value(CONTEXT_ROW)
    # `name_hash` and `name_id` belong to the dotted name whose value comes next.
    name_hash = FNV_OFFSET_BASIS
    name_id = as_runtime_value(_EXPECTING_NAME)
    imp_index = as_runtime_value(NO_IMP_INDEX)
    while offset < len(json):
        char = get_byte(json, offset)
        is_extracted = 0 <= name_id < name_table.extracted_field_count
        if char <= _SPACE or char == _COLON:
            pass
        elif char == _COMMA:
            if depth:  # Restore the name of the enclosing array or object.
                name_hash = buffers.name_hash_stack[depth - 1]
                name_id = buffers.name_id_stack[depth - 1]
        elif depth == 0:  # A row starts.
            if char != _OPEN_OBJECT or row == max_rows:
                return 0, 0, _TOO_MANY_ROWS if row == max_rows else _ROW_NOT_OBJECT, row, 0
            name_hash = FNV_OFFSET_BASIS
            name_id = _EXPECTING_NAME
            buffers.name_hash_stack[0] = name_hash
            buffers.name_id_stack[0] = name_id
            depth = 1
        elif char in (_CLOSE_OBJECT, _CLOSE_ARRAY):
            depth -= 1
            row += depth == 0
            # At depth 1 or 0, the scanner is outside the `imp` array.
            imp_index = imp_index if depth > 1 else NO_IMP_INDEX
        elif char in (_OPEN_OBJECT, _OPEN_ARRAY):
            if depth == MAX_DEPTH:
                return 0, 0, _TOO_DEEP, row, 0
            if char == _OPEN_OBJECT:
                # At depth 2, the open containers are the row and the `imp` array.
                is_imp_item = (
                    depth == 2
                    and name_hash == name_table.imp_selector.imp_name_hash
                    and name_id != _EXPECTING_NAME
                )
                imp_index += is_imp_item  # `NO_IMP_INDEX` is -1, so the first item has index 0.
                name_hash = hash_byte(name_hash, _DOT)
                # An extracted name may hold an object only if it is the parent of a known name.
                if is_extracted and _find_name_id(name_table, name_hash) == EMPTY_BUCKET:
                    return 0, 0, _OBJECT_AS_VALUE, row, name_id
                name_id = _EXPECTING_NAME
            elif is_extracted and _is_empty_array(json, offset):
                # An empty array sets its field to "missing", which overrides the context.
                span_count = _append_span(
                    buffers.spans, span_count, data_length, data_length, row, name_id, imp_index
                )
            buffers.name_hash_stack[depth] = name_hash
            buffers.name_id_stack[depth] = name_id
            depth += 1
        else:  # A property name or a scalar. Only the texts of extracted values stay in `data`.
            offset, token_end = copy_token(json, offset, buffers.data, data_length)
            if is_extracted:
                span_count = _append_span(
                    buffers.spans, span_count, data_length, token_end, row, name_id, imp_index
                )
                data_length = token_end
            elif name_id == _EXPECTING_NAME:
                name_hash = hash_bytes(name_hash, buffers.data, data_length, token_end)
                name_id = _find_name_id(name_table, name_hash)
                if name_id == EMPTY_BUCKET and depth == 1:
                    name = buffers.data[data_length:token_end]
                    unknown_name_byte_count = _append_name(
                        buffers.unknown_names, unknown_name_byte_count, name
                    )
                # Skip the colon after the property name.
                offset += offset < len(json) and get_byte(json, offset) == _COLON
            continue
        offset += 1
    return span_count, unknown_name_byte_count, _OK, row, 0


@inline_kernel
def _find_name_id(name_table: NameTable, name_hash: np.uint64) -> int:
    """Return the id of a name, or `EMPTY_BUCKET`. All names are stored under field index 0."""
    return find_value(name_table.bucket_hashes, name_table.bucket_name_ids, 0, name_hash)


@inline_kernel
def _is_empty_array(json: UInt8Array, array_start: int) -> bool:
    offset = array_start + 1
    while offset + 1 < len(json) and json[offset] <= _SPACE:
        offset += 1
    return bool(json[offset] == _CLOSE_ARRAY)


@inline_kernel
def _append_span(
    spans: Int64Array,
    index: int,
    start: int,
    end: int,
    row_index: int,
    field_index: int,
    imp_index: int,
) -> int:
    """Write one span to `spans[index]`, and return `index + 1`."""
    span = spans[np.uint64(index)]
    span[SPAN_START] = start
    span[SPAN_END] = end
    span[SPAN_ROW] = row_index
    span[SPAN_FIELD] = field_index
    span[SPAN_IMP_INDEX] = imp_index
    return index + 1


@inline_kernel
def _append_name(output: UInt8Array, output_offset: int, name: UInt8Array) -> int:
    """Write `name` and its terminator, and return the next offset."""
    for index in range(len(name)):
        output[output_offset + index] = name[index]
    output[output_offset + len(name)] = _NAME_TERMINATOR
    return output_offset + len(name) + 1


@inline_kernel
def _sort_by_field(
    spans: Int64Array, field_offsets: Int64Array, input_field_count: int, texts: TextValues
) -> None:
    """Write the spans of input columns to `texts` with a stable counting sort.

    The encoder needs a field's values to be adjacent, but an array of objects interleaves them.
    `field_offsets` holds the next text index of each field, and is updated in place.
    """
    for span_index in range(len(spans)):
        field_index = spans[span_index, SPAN_FIELD]
        if field_index < input_field_count:
            text_index = field_offsets[field_index]
            field_offsets[field_index] = text_index + 1
            texts.starts[text_index] = spans[span_index, SPAN_START]
            texts.ends[text_index] = spans[span_index, SPAN_END]
            texts.rows[text_index] = spans[span_index, SPAN_ROW]
            texts.fields[text_index] = field_index


@kernel
def concatenate_texts(data: UInt8Array, starts: Int64Array, ends: Int64Array) -> UInt8Array:
    """Copy byte ranges into one contiguous array.

    Args:
        data: The source bytes.
        starts: The start offset of each range.
        ends: The end offset of each range.

    Returns:
        The concatenation of `data[starts[i]:ends[i]]` over all i.
    """
    output = np.empty((ends - starts).sum(), np.uint8)
    output_offset = 0
    for text_index, start in enumerate(starts):
        source = data[start : ends[text_index]]
        target = output[output_offset:]
        for index in range(len(source)):  # LLVM vectorizes this loop because it starts at 0.
            target[index] = source[index]
        output_offset += len(source)
    return output
