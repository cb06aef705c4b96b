"""Generate rows for the fixture `all_field_kinds_model`, and predict them via two code paths.

The paths are those of POST /predict and of POST /feedback. Tests check that their results agree.
"""

import json
from datetime import datetime

import msgspec
import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from bayesctr_featurestore.archive.conversion import archive_rows_to_batch
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_featurestore.events import Event, EventEncoder
from bayesctr_featurestore.online_store.feedback_stream import StreamEntry
from bayesctr_trainer.batch_prediction import iter_feature_chunks
from bayesctr_trainer.online.event_decoder import DecodedEvents

# Exclude surrogates (Cs), control characters (Cc) and the separator of the "tags" column.
_TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="+"), max_size=5)
_TIMES = st.datetimes(datetime(2023, 11, 10), datetime(2023, 11, 30))
_NUMERIC_COLUMNS = ("user", "floor_price")
# The first four prediction outputs are ctr, std, low and high. The fifth, sample, is random.
_DETERMINISTIC_OUTPUT_COUNT = 4


def _create_id_strategy(prefix):
    """Return a strategy for `prefix` plus a number, as in the training data, or for any text."""
    return st.integers(1, 400).map(lambda number: f"{prefix}{number}") | _TEXTS


COLUMN_STRATEGIES = {
    "site": _create_id_strategy("site-"),
    "device": st.sampled_from(["phone", "tv", "NULL", "fridge"]),
    "ad": _create_id_strategy("ad-"),
    "user": st.integers(0, 20) | st.integers(0, 20).map(float),
    "floor_price": st.floats(0, 5) | st.floats(-1e30, 1e30),
    "tags": st.lists(_create_id_strategy("") | st.sampled_from("0123"), max_size=4),
    "pairs": st.lists(
        st.builds("{}:{:.2f}".format, st.integers(0, 6), st.floats(-3, 3)), max_size=3
    ),
    "time": _TIMES.map(str) | _TIMES.map(lambda time: int(time.timestamp())),
}
# Every row has a device, because a request with none of the model's fields is rejected.
ROW_STRATEGY = st.fixed_dictionaries(
    {"device": COLUMN_STRATEGIES["device"]},
    optional={
        name: strategy | st.none()
        for name, strategy in COLUMN_STRATEGIES.items()
        if name != "device"
    },
)
LIST_COLUMN_SEPARATORS = {"tags": "+", "pairs": " "}
"""The separator between the items of each list column, when the column is written as text."""


def rows_to_table(rows):
    """Convert `rows` from `ROW_STRATEGY` to an Arrow table, with null for each absent value."""
    columns = {}
    for name in COLUMN_STRATEGIES:
        values = [row.get(name) for row in rows]
        if name in LIST_COLUMN_SEPARATORS:
            columns[name] = pa.array(values, pa.list_(pa.string()))
        elif name in _NUMERIC_COLUMNS:
            columns[name] = pa.array(values, pa.float64())
        else:
            texts = [None if value is None else str(value) for value in values]
            columns[name] = pa.array(texts, pa.string())
    return pa.table(columns)


def predict_via_request(model, context, candidates):
    """Return ctr, std, low and high for each candidate, as /predict computes them.

    Args:
        model: A `bayesctr_model.model.Model`.
        context: Values that all candidates share.
        candidates: Values of each candidate.
    """
    predictions, _ = model.predict_json(serialize_request(context, candidates), len(candidates))
    return predictions[:_DETERMINISTIC_OUTPUT_COUNT].T


def predict_via_feedback(model, context, candidates):
    """Return ctr, std, low and high for each candidate, as the learner computes them.

    The features pass through the encoding of POST /feedback and the decoding of the learner.

    Args:
        model: A `bayesctr_model.model.Model`.
        context: Values that all candidates share.
        candidates: Values of each candidate. Each becomes one impression event.
    """
    events = [
        {"type": "impression", "id": "a", "context": context, "candidate": candidate}
        for candidate in candidates
    ]
    encoded_batch = EventEncoder(model.spec, extra_fields=[]).encode_batch(
        msgspec.json.decode(json.dumps(events), type=list[Event])
    )
    stream_entry = StreamEntry(
        stream_offset=1, headers=encoded_batch.headers, body=encoded_batch.body
    )
    decoded_events = DecodedEvents([stream_entry], retention_microseconds=1)
    archive_rows = decoded_events.to_archive_rows(np.ones(len(events), bool))
    batch = archive_rows_to_batch(archive_rows, "feedback")
    [(features, _)] = iter_feature_chunks(model, batch, is_lenient=True)
    return model.predict_features(features, len(events))[:_DETERMINISTIC_OUTPUT_COUNT].T
