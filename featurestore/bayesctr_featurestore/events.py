"""Define the feedback event schema, and encode batches of events for the feedback stream.

An encoded batch has two parts. The headers hold each event's ID hash, time and kind, which suffice
to join clicks to impressions. The body holds the IDs, metadata and features of the impressions: a
`BatchBody` in MessagePack, compressed with Zstandard, followed by a CRC-32 of the headers and the
compressed data.
"""

import hashlib
import zlib
from collections.abc import Sequence
from compression import zstd
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Raw

from bayesctr_common.array_types import BoolArray, Int64Array, UInt8Array
from bayesctr_common.errors import InputError
from bayesctr_featurestore.archive_columns import ID_COLUMN, META_COLUMN, RESERVED_COLUMNS
from bayesctr_featurestore.encoding.encoder import Encoder, SparseFeatures, TextValues
from bayesctr_featurestore.encoding.json_flattener import JsonFlattener, concatenate_texts
from bayesctr_featurestore.encoding.timestamp_parser import parse_time
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.spec.execution_plan import REQUIRE, FeaturePlan, InputColumn
from bayesctr_featurestore.spec.schema import Spec

# The kinds of event, as stored in a header.
CLICK_EVENT = 0
PENDING_IMPRESSION = 1
"""An impression without `clicked`, whose label is determined when its join window ends."""
CLICKED_IMPRESSION = 2
"""An impression whose `clicked` is true."""
UNCLICKED_IMPRESSION = 3
"""An impression whose `clicked` is false."""

EVENT_HEADER = np.dtype([("hash", "<u8"), ("time", "<i8"), ("kind", "u1")])
"""An event's ID hash, its time in microseconds since 1970, and its kind."""
MISSING_TIME = np.iinfo(np.int64).max
"""The header time of an event without `time`.

The learner uses min(header time, arrival time), so `MISSING_TIME` becomes the arrival time.
"""
SIZE_DTYPE = np.dtype("<u4")
"""The type of every length and count in a `BatchBody`."""

_CHECKSUM_BYTES = 4
_ZSTD_COMPRESSION_LEVEL = 1
_JSON_ROWS_PER_EVENT = 2
"""Each event is parsed as two JSON rows: its context, and then its candidate or its features."""
_MAX_SUGGESTED_FIELD_COUNT = 8
"""The maximum number of field names that an error message lists as examples."""
_ID_HASH_BYTES = 8
_JSON_NULL = Raw(b"null")
_EMPTY_JSON_OBJECT = b"{}"

RawObject = Annotated[Raw, Meta(extra_json_schema={"type": ["object", "null"]})]
"""An unparsed JSON value, which the OpenAPI schema declares as an object or null."""


class Event(msgspec.Struct, forbid_unknown_fields=True):
    """An impression or a click.

    An impression has either `features`, or `context` and `candidate`. A click needs only an `id`.
    """

    type: Literal["impression", "click"]
    id: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=1000,
            description="The unique ID of the impression. A click has the ID of its impression.",
        ),
    ]
    features: RawObject = msgspec.field(default_factory=Raw)
    context: RawObject = msgspec.field(default_factory=Raw)
    candidate: RawObject = msgspec.field(default_factory=Raw)
    clicked: Annotated[
        bool | None,
        Meta(description="The label, if known. The impression then skips the join window."),
    ] = None
    time: Annotated[
        str | float | None,
        Meta(description="ISO 8601, or seconds or milliseconds since 1970. Default: arrival time."),
    ] = None
    meta: Annotated[
        RawObject, Meta(description="Data that is archived, but never used for learning.")
    ] = msgspec.field(default_factory=Raw)


class BatchBody(msgspec.Struct, array_like=True):
    """The impressions of a batch in columnar form.

    It is serialized as an array, so the order of the fields must not change. Values are stored as
    text, so that a later model can encode them with a different spec.

    Attributes:
        column_names: The names of the ID column, the metadata column, and the feature columns.
        segment_sizes: The size in bytes of each segment of `data`, as `SIZE_DTYPE`.
        data: Three consecutive sections: the byte length of every value, the value count of every
            impression, and the UTF-8 text of every value. A section has one segment per column.
    """

    column_names: list[str]
    segment_sizes: bytes
    data: memoryview


class EncodedBatch(NamedTuple):
    """A batch of events in the form in which the feedback stream stores it.

    Attributes:
        headers: One `EVENT_HEADER` record for each event.
        body: The compressed `BatchBody`, followed by the checksum.
        event_count: The number of events.
        has_impressions: Whether any event is an impression.
    """

    headers: bytes
    body: bytes
    event_count: int
    has_impressions: bool


class _TextColumns(NamedTuple):
    """The text values of one or more columns, ordered by column and then by impression.

    Attributes:
        value_lengths: The byte length of each value.
        value_counts: The number of values, with shape (column count, impression count).
        text_bytes: The concatenated UTF-8 text of the values.
    """

    value_lengths: Int64Array
    value_counts: Int64Array
    text_bytes: UInt8Array


def has_valid_checksum(headers: bytes, body: bytes) -> bool:
    """Return whether the checksum at the end of `body` matches `headers` and the rest of `body`."""
    compressed_body = memoryview(body)[:-_CHECKSUM_BYTES]
    return body[-_CHECKSUM_BYTES:] == _compute_checksum(headers, compressed_body)


def decode_body(body: bytes) -> BatchBody:
    """Decompress and parse the `body` of an encoded batch, without verifying its checksum."""
    compressed_body = memoryview(body)[:-_CHECKSUM_BYTES]
    return msgspec.msgpack.decode(zstd.decompress(compressed_body), type=BatchBody)


class EventEncoder:
    """Validates and encodes batches of events, keeping only the features on an allowlist."""

    def __init__(self, spec: Spec | None, extra_fields: Sequence[str]) -> None:
        """Build the allowlist of features.

        Args:
            spec: The live version's spec, or None if there is no model. The spec's input columns
                are stored, and their values are validated.
            extra_fields: The names of additional features to store, except `RESERVED_COLUMNS`.
        """
        columns_by_name = {name: InputColumn(name) for name in extra_fields}
        self._required_names: set[str] = set()
        if spec:
            plan = FeaturePlan(spec)
            columns_by_name |= {column.name: column for column in plan.inputs.values()}
            self._required_names = {
                plan.inputs[step.field_index].name
                for step in plan.steps
                if step.kind == REQUIRE and step.field_index in plan.inputs
            }
        self._feature_names = [name for name in columns_by_name if name not in RESERVED_COLUMNS]
        columns = {index: columns_by_name[name] for index, name in enumerate(self._feature_names)}
        self._flattener = JsonFlattener(columns)
        self._value_encoder = Encoder(columns)

    def encode_batch(self, events: Sequence[Event]) -> EncodedBatch:
        """Validate a batch of events and encode it.

        Args:
            events: The events of one request.

        Returns:
            The batch, ready for `FeedbackStream.append_batch`.

        Raises:
            InputError: If any event is invalid. The message gives its index.
        """
        headers = np.array(
            [_build_header(event, index) for index, event in enumerate(events)], EVENT_HEADER
        )
        meta_texts = [_get_meta_text(event, index) for index, event in enumerate(events)]
        is_impression = headers["kind"] != CLICK_EVENT
        impression_indices = np.flatnonzero(is_impression).tolist()
        column_groups = (
            _build_text_column([events[index].id for index in impression_indices]),
            _build_text_column([meta_texts[index] for index in impression_indices]),
            self._extract_features(events, is_impression),
        )
        body = _build_body([ID_COLUMN, META_COLUMN, *self._feature_names], column_groups)

        header_bytes = headers.tobytes()
        compressed_body = zstd.compress(msgspec.msgpack.encode(body), _ZSTD_COMPRESSION_LEVEL)
        return EncodedBatch(
            headers=header_bytes,
            body=compressed_body + _compute_checksum(header_bytes, compressed_body),
            event_count=len(events),
            has_impressions=bool(is_impression.any()),
        )

    def _extract_features(self, events: Sequence[Event], is_impression: BoolArray) -> _TextColumns:
        """Parse and validate the allowlisted features of the impressions in `events`.

        Event i is parsed as two rows: row 2i is its context, and row 2i + 1 is its candidate or its
        features.
        """
        feature_count = len(self._feature_names)
        if not is_impression.any():
            return _TextColumns(
                value_lengths=np.empty(0, np.int64),
                value_counts=np.zeros((feature_count, 0), np.int64),
                text_bytes=np.empty(0, np.uint8),
            )
        json_rows = [json_row for event in events for json_row in _get_json_rows(event)]
        # The flattener's first object is a context that all rows share. For events it is empty.
        json_text = b",".join([_EMPTY_JSON_OBJECT, *json_rows])
        texts, _ = self._flattener.flatten(
            json_text, len(json_rows), _format_event_location, has_context_per_row=True
        )
        is_retained = ~_find_overridden_values(texts)
        # After `data`, each field of `TextValues` is an array with one element for each value.
        texts = TextValues._make([texts.data, *(array[is_retained] for array in texts[1:])])
        features = self._value_encoder.encode(texts, _format_event_location)
        self._check_required_features(features, is_impression)

        # Count the values of each (feature, event) pair.
        flat_indices = texts.fields * np.int64(len(events)) + texts.rows // _JSON_ROWS_PER_EVENT
        flat_counts = np.bincount(flat_indices, minlength=feature_count * len(events))
        value_counts = flat_counts.reshape(feature_count, len(events))
        empty_event_indices = np.flatnonzero(is_impression & ~value_counts.any(axis=0))
        if len(empty_event_indices):
            suggested_names = ", ".join(self._feature_names[:_MAX_SUGGESTED_FIELD_COUNT])
            raise InputError(
                f"events[{empty_event_indices[0]}] has none of the model's fields. "
                f"Send at least one in `features`, such as: {suggested_names}."
            )
        return _TextColumns(
            value_lengths=texts.ends - texts.starts,
            value_counts=value_counts.compress(is_impression, axis=1),
            text_bytes=concatenate_texts(texts.data, texts.starts, texts.ends),
        )

    def _check_required_features(self, features: SparseFeatures, is_impression: BoolArray) -> None:
        """Raise `InputError` if an impression lacks a feature that the spec requires."""
        for name in sorted(self._required_names.intersection(self._feature_names)):
            field_index = self._feature_names.index(name)
            is_present = (features.fields == field_index) & (features.keys != MISSING_KEY)
            valid_event_indices = features.rows[is_present] // _JSON_ROWS_PER_EVENT
            invalid_event_indices = np.setdiff1d(np.flatnonzero(is_impression), valid_event_indices)
            if len(invalid_event_indices):
                raise InputError(
                    f"events[{invalid_event_indices[0]}]: {name} is missing, "
                    "and the spec requires it."
                )


def _compute_checksum(headers: bytes, compressed_body: bytes | memoryview) -> bytes:
    return zlib.crc32(compressed_body, zlib.crc32(headers)).to_bytes(_CHECKSUM_BYTES)


def _build_header(event: Event, event_index: int) -> tuple[int, int, int]:
    """Validate the structure of `event`, and return the fields of its `EVENT_HEADER`."""
    is_click = event.type == "click"
    if is_click and event.clicked is False:
        raise InputError(
            f"events[{event_index}] is a click with `clicked` false. "
            "To report a non-click, set `type` to `impression`."
        )
    if _is_provided(event.features) and (
        _is_provided(event.context) or _is_provided(event.candidate)
    ):
        raise InputError(
            f"events[{event_index}]: send `features`, or else `context` and `candidate`. "
            "The two forms cannot be combined."
        )

    if is_click:
        kind = CLICK_EVENT
        # `JsonFlattener` rejects a non-object in an impression, but never parses a click.
        for raw_json in (event.features, event.context, event.candidate):
            if _is_provided(raw_json) and not bytes(raw_json).startswith(b"{"):
                raise InputError(
                    f"events[{event_index}]: `features`, `context` or `candidate` is not an object."
                )
    elif event.clicked is None:
        kind = PENDING_IMPRESSION
    else:
        kind = CLICKED_IMPRESSION if event.clicked else UNCLICKED_IMPRESSION

    event_time = MISSING_TIME
    if event.time is not None:
        event_time = parse_time(event.time, f"events[{event_index}]: time")
    id_hash = int.from_bytes(
        hashlib.blake2b(event.id.encode(), digest_size=_ID_HASH_BYTES).digest()
    )
    return id_hash, event_time, kind


def _get_meta_text(event: Event, event_index: int) -> str | None:
    """Return the JSON text of `event.meta`, which must be an object, or None if it is absent."""
    if not _is_provided(event.meta):
        return None
    meta_text = str(event.meta, "utf-8")
    if not meta_text.startswith("{"):
        raise InputError(f"events[{event_index}]: meta is not an object.")
    return meta_text


def _get_json_rows(event: Event) -> tuple[Raw | bytes, Raw | bytes]:
    """Return the JSON of the event's context, and of its features or candidate.

    An absent or null attribute becomes an empty object. A click yields two empty objects.
    """
    if event.type == "click":
        return _EMPTY_JSON_OBJECT, _EMPTY_JSON_OBJECT
    candidate = event.features if _is_provided(event.features) else event.candidate
    return (
        event.context if _is_provided(event.context) else _EMPTY_JSON_OBJECT,
        candidate if _is_provided(candidate) else _EMPTY_JSON_OBJECT,
    )


def _is_provided(raw_json: Raw) -> bool:
    """Return whether an event's attribute `raw_json` is present in the request and not null."""
    return len(raw_json) > 0 and raw_json != _JSON_NULL


def _format_event_location(row_index: int) -> str:
    """Return "events[N]" for the event that has the JSON row `row_index`, for error messages."""
    return f"events[{row_index // _JSON_ROWS_PER_EVENT}]"


def _find_overridden_values(texts: TextValues) -> BoolArray:
    """Return a mask of the context values that the candidate of the same event overrides."""
    # A sort key has the field index in its high 32 bits and the row index in its low 32 bits. The
    # values are sorted by field and then by row, so the sort keys are ascending.
    sort_keys = texts.fields.astype(np.int64) << 32 | texts.rows
    next_sort_keys = sort_keys.take(
        np.searchsorted(sort_keys, sort_keys, side="right"), mode="clip"
    )
    # A context value is overridden if the next distinct key is the same field in the next row.
    is_context_value = texts.rows % _JSON_ROWS_PER_EVENT == 0
    return np.asarray(is_context_value & (next_sort_keys == sort_keys + 1))


def _build_text_column(values: Sequence[str | None]) -> _TextColumns:
    """Build one column from `values`, which has a string or None for each impression."""
    encoded_values = [value.encode() for value in values if value is not None]
    return _TextColumns(
        value_lengths=np.array([len(value) for value in encoded_values], np.int64),
        value_counts=np.array([[value is not None for value in values]], np.int64),
        text_bytes=np.frombuffer(b"".join(encoded_values), np.uint8),
    )


def _build_body(column_names: list[str], column_groups: Sequence[_TextColumns]) -> BatchBody:
    """Concatenate `column_groups`, which together hold `column_names`, into a `BatchBody`."""
    value_lengths = np.concatenate([group.value_lengths for group in column_groups])
    value_counts = np.concatenate([group.value_counts for group in column_groups])
    text_bytes = np.concatenate([group.text_bytes for group in column_groups])

    column_count, impression_count = value_counts.shape
    column_value_counts = value_counts.sum(axis=1)
    column_text_ends = np.append(0, value_lengths.cumsum())[column_value_counts.cumsum()]
    segment_sizes = np.concatenate(
        [
            column_value_counts * SIZE_DTYPE.itemsize,
            np.full(column_count, impression_count * SIZE_DTYPE.itemsize),
            np.diff(column_text_ends, prepend=0),
        ]
    )
    data = b"".join(
        [
            value_lengths.astype(SIZE_DTYPE).data,
            value_counts.astype(SIZE_DTYPE).data,
            text_bytes.data,
        ]
    )
    return BatchBody(
        column_names=column_names,
        segment_sizes=segment_sizes.astype(SIZE_DTYPE).tobytes(),
        data=memoryview(data),
    )
