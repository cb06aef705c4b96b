"""Select one item of an OpenRTB `imp` array for each row of a request.

`imp` lists the ad slots of a bid request, and a prediction is for one of them. `imp_id`, in the
context or in a candidate, selects the item with that `id`. The default is the first item.

The JSON flattener describes each value with a span: one row of an int64 array with the `SPAN_*`
columns. This module filters the spans.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Int64Array, UInt8Array
from bayesctr_common.kernels.jit import as_runtime_value, inline_kernel
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, encode_category, trim_whitespace

SPAN_COLUMN_COUNT = 5
SPAN_START, SPAN_END, SPAN_ROW, SPAN_FIELD, SPAN_IMP_INDEX = range(SPAN_COLUMN_COUNT)
"""A value's byte range, row index and field index, and the index of the `imp` item it is in."""
NO_IMP_INDEX = -1
"""The `SPAN_IMP_INDEX` of a value outside the `imp` array."""

# The error codes of `select_imps`.
UNKNOWN_IMP_ID = -1
BUFFER_FULL = -2
SCAN_LIMIT_EXCEEDED = -3

_MAX_SCAN_COST = 10_000_000
"""The maximum `scan_cost` of a request, which bounds its processing time. Each row that has `imp`
or `imp_id` rescans the context. A rescan adds the context's span count to `scan_cost`, plus the
context's byte count divided by `_BYTES_PER_COST_UNIT`."""
_BYTES_PER_COST_UNIT = 16


class ImpSelector(NamedTuple):
    """The name hash that detects the `imp` array, and the field indices that select its item.

    Attributes:
        imp_name_hash: The hash of the name `imp`, or 0 if the spec reads nothing inside `imp`.
        item_id_field_index: The field index of `imp.id`, or -1 if it is not read.
        selected_id_field_index: The field index of `imp_id`, or -1 if it is not read.
    """

    imp_name_hash: np.uint64
    item_id_field_index: int
    selected_id_field_index: int


@inline_kernel
def select_imps(
    selector: ImpSelector,
    data: UInt8Array,
    spans: Int64Array,
    has_context_per_row: bool,
    field_source_tags: Int64Array,
    output: Int64Array,
) -> tuple[int, int]:
    """Copy each row's spans to `output`, keeping only the selected item of the `imp` array.

    Args:
        selector: The field indices of `imp.id` and `imp_id`.
        data: The bytes that the spans refer to.
        spans: The spans of all rows, in row order.
        has_context_per_row: Whether the rows are (context, candidate) pairs, as in feedback events.
            Otherwise row -1 is the context of all rows.
        field_source_tags: A zeroed scratch array with one element per field, for `_copy_row`.
        output: The output buffer for spans.

    Returns:
        The number of spans written or a negative error code, and the index of the last row that
        was processed.
    """
    output_count = row_span_start = row_index = scan_cost = as_runtime_value(0)
    context_spans = spans[:0]
    while row_span_start < len(spans):
        row_index = spans[row_span_start, SPAN_ROW]
        row_span_end = row_span_start
        while row_span_end < len(spans) and spans[row_span_end, SPAN_ROW] == row_index:
            row_span_end += 1
        row_spans = spans[row_span_start:row_span_end]
        row_span_start = row_span_end

        if row_index < 0 or (has_context_per_row and row_index % 2 == 0):
            context_spans = row_spans
        elif has_context_per_row and not _belongs_to_row(context_spans, row_index - 1):
            context_spans = spans[:0]  # This row's context has no spans.

        selected_id_key = _find_selected_id_key(selector, data, row_spans)
        if len(context_spans) and (selected_id_key != MISSING_KEY or _has_imp_items(row_spans)):
            context_byte_count = context_spans[-1, SPAN_END] - context_spans[0, SPAN_START]
            scan_cost += len(context_spans) + context_byte_count // _BYTES_PER_COST_UNIT
            if scan_cost > _MAX_SCAN_COST:
                return SCAN_LIMIT_EXCEEDED, row_index

        # A row with `imp` but no `imp_id` inherits the context's `imp_id`. A row with `imp_id` but
        # no `imp` inherits the context's `imp`.
        imp_spans = row_spans
        if _has_imp_items(row_spans):
            if selected_id_key == MISSING_KEY:
                selected_id_key = _find_selected_id_key(selector, data, context_spans)
        elif selected_id_key != MISSING_KEY and _has_imp_items(context_spans):
            imp_spans = context_spans

        imp_index = as_runtime_value(0)
        if _has_imp_items(imp_spans):
            imp_index = _find_imp_index(selector, data, imp_spans, selected_id_key)
        if imp_index == NO_IMP_INDEX:
            return UNKNOWN_IMP_ID, row_index
        if output_count + len(row_spans) + len(imp_spans) > len(output):
            return BUFFER_FULL, row_index
        output_count = _copy_row(
            row_spans, imp_spans, imp_index, field_source_tags, output, output_count
        )
    return output_count, row_index


@inline_kernel
def _copy_row(
    row_spans: Int64Array,
    imp_spans: Int64Array,
    imp_index: int,
    field_source_tags: Int64Array,
    output: Int64Array,
    output_count: int,
) -> int:
    """Append one row's spans to `output`, and return the new `output_count`.

    `imp_spans` is the context's spans if the row inherits the context's `imp` array, and otherwise
    `row_spans`. `imp_index` is the index of the selected item.

    `field_source_tags` records whether the row itself or its `imp` item last set each field. The
    tags increase with the row index, so the array needs no reset between rows.
    """
    row_index = row_spans[0, SPAN_ROW]
    # Each row has two tags. Adding 4 and 5 keeps the tags of row -1 above the initial value, 0.
    row_source_tag = 2 * row_index + 4
    imp_source_tag = 2 * row_index + 5

    # Copy the row's values outside the `imp` array. A dotted key among them, such as "imp.tagid",
    # overrides the value in the selected item.
    for index in range(len(row_spans)):
        span = row_spans[index]
        if span[SPAN_IMP_INDEX] == NO_IMP_INDEX:
            output_count = _append_span(output, output_count, span, row_index, span[SPAN_END])
            field_source_tags[span[SPAN_FIELD]] = row_source_tag

    # Copy the values of the selected item.
    for index in range(len(imp_spans)):
        span = imp_spans[index]
        if (
            span[SPAN_IMP_INDEX] == imp_index
            and field_source_tags[span[SPAN_FIELD]] != row_source_tag
        ):
            output_count = _append_span(output, output_count, span, row_index, span[SPAN_END])
            field_source_tags[span[SPAN_FIELD]] = imp_source_tag

    # Write an empty span (a missing value) for each field that occurs only in unselected items of
    # the context's `imp`. Otherwise the row would inherit the field from the context's own item.
    if imp_spans[0, SPAN_ROW] != row_index:
        for index in range(len(imp_spans)):
            span = imp_spans[index]
            if (
                span[SPAN_IMP_INDEX] != NO_IMP_INDEX
                and field_source_tags[span[SPAN_FIELD]] < row_source_tag
            ):
                output_count = _append_span(output, output_count, span, row_index, span[SPAN_START])
                field_source_tags[span[SPAN_FIELD]] = imp_source_tag
    return output_count


@inline_kernel
def _append_span(output: Int64Array, index: int, span: Int64Array, row_index: int, end: int) -> int:
    """Write the start and field of `span`, with `row_index` and `end`, to `output[index]`.

    `SPAN_IMP_INDEX` is not set. Return `index + 1`.
    """
    output[index, SPAN_START] = span[SPAN_START]
    output[index, SPAN_END] = end
    output[index, SPAN_ROW] = row_index
    output[index, SPAN_FIELD] = span[SPAN_FIELD]
    return index + 1


@inline_kernel
def _belongs_to_row(spans: Int64Array, row_index: int) -> bool:
    return len(spans) > 0 and spans[0, SPAN_ROW] == row_index


@inline_kernel
def _has_imp_items(spans: Int64Array) -> bool:
    has_item = False
    for index in range(len(spans)):
        has_item |= spans[index, SPAN_IMP_INDEX] != NO_IMP_INDEX
    return has_item


@inline_kernel
def _encode_span(data: UInt8Array, span: Int64Array) -> np.uint64:
    """Return the category key of a span's text, so that the ids `1` and `"1"` are equal."""
    start, end = trim_whitespace(data, span[SPAN_START], span[SPAN_END])
    return encode_category(data, start, end)


@inline_kernel
def _find_selected_id_key(selector: ImpSelector, data: UInt8Array, spans: Int64Array) -> np.uint64:
    """Return the key of `imp_id` in `spans`, or `MISSING_KEY`."""
    for index in range(len(spans)):
        if spans[index, SPAN_FIELD] == selector.selected_id_field_index:
            return _encode_span(data, spans[index])
    return MISSING_KEY


@inline_kernel
def _find_imp_index(
    selector: ImpSelector, data: UInt8Array, spans: Int64Array, selected_id_key: np.uint64
) -> int:
    """Return the index of the `imp` item whose `id` has the key `selected_id_key`.

    Return 0 if `selected_id_key` is `MISSING_KEY`, and `NO_IMP_INDEX` if no item matches.
    """
    if selected_id_key == MISSING_KEY:
        return 0
    for index in range(len(spans)):
        span = spans[index]
        if (
            span[SPAN_FIELD] == selector.item_id_field_index
            and _encode_span(data, span) == selected_id_key
        ):
            return int(span[SPAN_IMP_INDEX])
    return NO_IMP_INDEX
