"""Predict and learn with a model, and assert the invariants that must hold for any input."""

import json

import msgspec
import numpy as np

from bayesctr_common.timestamps import get_current_microseconds
from bayesctr_featurestore.archive_columns import LABEL_COLUMN, LATE_CLICK_COLUMN
from bayesctr_featurestore.events import CLICK_EVENT, Event, EventEncoder
from bayesctr_featurestore.online_store.feedback_stream import StreamEntry
from bayesctr_model.corrections import Corrections
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS
from bayesctr_service.metrics.feature_coverage import count_value_kinds
from bayesctr_trainer.online.event_decoder import DecodedEvents
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.model_updater import ModelUpdater
from tests.fixtures import MODEL_PATHS, RECORDED_PREDICTIONS_PATH
from tests.support.data.model_fixtures import assert_valid_probabilities, load_fixture_model

FIXTURE_ROWS = json.loads(RECORDED_PREDICTIONS_PATH.read_text())["rows"]
"""Valid input rows for the models in `MODEL_PATHS`."""

_BID_REQUEST = {
    "site": {"id": "s", "cat": ["IAB1", "IAB2"]},
    "imp": [{"id": "1", "banner": {"format": [{"w": 300}, {"w": 728}]}}, {"id": 2, "tagid": "t"}],
}
# Rows for the `openrtb` spec. `imp_id` selects an item of `imp`, and `crid` is a creative id.
_OPENRTB_ROWS = [_BID_REQUEST, _BID_REQUEST | {"imp_id": 2}, {"imp_id": "1", "crid": 3}]
# A model without a posterior predicts NaN for `std`, `low` and `high`.
_POINT_ESTIMATE_INDICES = [PREDICTION_COLUMNS.index(name) for name in ("ctr", "sample")]
_MAX_CANDIDATE_COUNT = 100
_MAX_NEW_LEVELS = 16


def choose_model_and_rows(rng):
    """Return a fixture model that `rng` chooses, and valid input rows for it."""
    # "varied", the model with every field kind, is also in `MODEL_PATHS`, so it is twice as likely.
    model_name = rng.choice([*MODEL_PATHS, "varied", "openrtb"])
    rows = _OPENRTB_ROWS if model_name == "openrtb" else FIXTURE_ROWS
    return load_fixture_model(model_name), rows


def create_labeled_impressions(rows):
    """Return an impression event for each of `rows`. The rows at even indices are clicked."""
    return [
        {"type": "impression", "id": str(index), "features": row, "clicked": index % 2 == 0}
        for index, row in enumerate(rows)
    ]


def create_events(rows):
    """Return `create_labeled_impressions(rows)` as parsed `Event` objects."""
    return msgspec.json.decode(json.dumps(create_labeled_impressions(rows)), type=list[Event])


def check_prediction(model, json_rows):
    """Score a request, and assert that the predictions and the feature coverage counts are valid.

    Args:
        model: Model to score with.
        json_rows: Context and candidates, in the format of `serialize_request`.
    """
    predictions, _ = model.predict_json(json_rows, _MAX_CANDIDATE_COUNT)
    if not model.has_posterior:
        predictions = predictions[_POINT_ESTIMATE_INDICES]
    assert_valid_probabilities(predictions)
    assert np.isfinite(count_value_kinds(model, json_rows)).all()


def check_learning(model, events, corrections=None):
    """Encode and learn events, and assert that the predictions and corrections stay valid.

    `EventEncoder` may reject `events`, as POST /feedback would. If it accepts them, the learner
    must accept them too.

    Args:
        model: Model to start from, which is not modified.
        events: Parsed `Event` objects.
        corrections: Online corrections to update in place. The default is empty corrections.

    Returns:
        The `ModelUpdater` that learned the events.
    """
    batch = EventEncoder(model.spec, extra_fields=()).encode_batch(events)
    if corrections is None:
        corrections = Corrections.create_empty(model.posterior, _MAX_NEW_LEVELS)
    updater = ModelUpdater(
        version=1,
        model=model.with_corrections(corrections),
        published_at_microseconds=0,
        ftrl=FtrlOptions(),
    )
    try:
        stream_entry = StreamEntry(get_current_microseconds(), batch.headers, batch.body)
        decoded_events = DecodedEvents([stream_entry], retention_microseconds=0)
        is_impression = decoded_events.kinds != CLICK_EVENT
        if is_impression.any():
            # The parity of the id's hash is an arbitrary but reproducible label.
            labels = (decoded_events.id_hashes[is_impression] % 2).astype(np.int8)
            rows = decoded_events.to_archive_rows(is_impression).with_columns(
                **{LABEL_COLUMN: labels, LATE_CLICK_COLUMN: False}
            )
            # The second pass predicts with the corrections that the first pass learned.
            for _ in range(2):
                assert_valid_probabilities(updater.learn_rows(rows))
    except ValueError as error:
        raise AssertionError("The learner rejected events that EventEncoder accepted.") from error
    learned_corrections = updater.model.scorer.corrections
    assert np.isfinite(learned_corrections.z_sums).all()
    assert np.isfinite(learned_corrections.row_state).all()
    return updater
