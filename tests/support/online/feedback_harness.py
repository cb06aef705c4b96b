"""Run online learning in one process on a real Redis, with the caller controlling each step."""

import json
import time
from dataclasses import replace

import msgspec
import polars as pl

from bayesctr_common.timestamps import (
    MICROSECONDS_PER_HOUR,
    MICROSECONDS_PER_SECOND,
    get_current_microseconds,
)
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.batches.dataframes import concat_frames
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_featurestore.events import Event, EventEncoder
from bayesctr_featurestore.online_store.feedback_status import read_feedback_status
from bayesctr_featurestore.online_store.feedback_stream import FeedbackStream
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.online_store.learner_state import LearnerStateStore
from bayesctr_featurestore.online_store.model_registry import ModelRegistry
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_model import serialization
from bayesctr_service.model_loader import ModelLoader
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.learner import Learner, LearnerOptions

_DEFAULT_FEATURES = {"ad": "ad-1", "site": "site-1"}
_REDIS_TIMEOUT_SECONDS = 5
_LEASE_SECONDS = 600
"""The duration of the learner's lease. It is long, because no background thread renews it."""


def create_impression(impression_id, clicked=None, **features):
    """Return an impression event in the format of POST /feedback.

    Args:
        impression_id: ID of the impression, converted with `str`.
        clicked: Label of the impression, or None if the learner must wait for a click event.
        **features: Feature values. If none is passed, they are ad "ad-1" and site "site-1".
    """
    return {
        "type": "impression",
        "id": str(impression_id),
        "features": features or dict(_DEFAULT_FEATURES),
        "clicked": clicked,
    }


def create_click(impression_id):
    """Return a click event for `impression_id` in the format of POST /feedback."""
    return {"type": "click", "id": str(impression_id)}


def read_archive(archive_uri):
    """Return all rows of the archive at `archive_uri`, a path or URI, as one DataFrame."""
    archive = Archive(archive_uri)
    frames = [archive.read_file(archive_file) for archive_file in archive.list_files()]
    return concat_frames(frames or [pl.DataFrame()])


class FeedbackHarness:
    """A feedback producer, a learner and a replica's model loader that share one Redis namespace.

    The constructor publishes the model. Nothing runs in the background: the learner processes
    events only when a method runs it, and the replica loads corrections only during `predict`.

    Args:
        redis_url: URL of the Redis server.
        archive_directory: Directory to which the learner writes the archive.
        model_path: Model file to publish.
        namespace: Namespace of the Redis keys.
        keep_fields: Fields to archive in addition to those that the model reads.

    Attributes:
        store: Connection to Redis.
        registry: Registry of model versions.
        state_store: Lease and committed state of the learner.
        options: Options of the current learner.
        learner: Current learner, which `restart_learner` replaces.
        event_encoder: Encoder that converts events to stream entries.
        model_loader: Model loader of the replica.
        max_stream_bytes: Size limit of the feedback stream.
    """

    def __init__(
        self, redis_url, archive_directory, model_path, namespace="default", keep_fields=()
    ):
        self.store = RedisStore(redis_url, namespace, _REDIS_TIMEOUT_SECONDS)
        self.archive_directory = archive_directory
        self.registry = ModelRegistry(self.store)
        self.state_store = LearnerStateStore(self.store)
        self.options = LearnerOptions(
            archive_uri=str(archive_directory),
            namespace=namespace,
            join_window_seconds=0.3,
            retention_seconds=3600,
            archive_retention_days=None,
            max_new_levels=4096,
            ftrl=FtrlOptions(),
        )
        self.event_encoder = EventEncoder(serialization.load_model(model_path).spec, keep_fields)
        self.model_loader = ModelLoader(self.store)
        self.max_stream_bytes = 10**9
        self.registry.publish_model(model_path.read_bytes(), note="")
        self.restart_learner()

    def restart_learner(self, **option_changes):
        """Replace the learner with a new one that starts from the state committed to Redis.

        Args:
            **option_changes: New values for fields of `LearnerOptions`.
        """
        self.options = replace(self.options, **option_changes)
        assert self.state_store.acquire_lease(_LEASE_SECONDS)
        self.learner = Learner(self.store, self.state_store, self.options)

    def encode_events(self, events):
        """Return the `EncodedBatch` of `events`, a sequence of event dictionaries."""
        parsed_events = msgspec.json.decode(json.dumps(events), type=list[Event])
        return self.event_encoder.encode_batch(parsed_events)

    def send_events(self, *events):
        """Append `events` to the feedback stream as one batch, without running the learner."""
        FeedbackStream(self.store).append_batch(self.encode_events(events), self.max_stream_bytes)

    def run_learner(self, *events):
        """Send `events`, run the learner until it is idle, and return the `FeedbackStatus`."""
        if events:
            self.send_events(*events)
        while self.learner.run_step():
            pass
        return self.get_status()

    def run_learner_after_join_window(self):
        """Sleep until the join window has elapsed, and then call `run_learner`."""
        time.sleep(self.options.join_window_seconds + 0.01)
        return self.run_learner()

    def advance_clock(self, seconds):
        """Advance the learner's clock by `seconds`, a whole number, without sleeping.

        The change takes effect with the next batch of events. This method increases the stream's
        last offset, a timestamp that the next batch's offset must exceed. The learner uses a
        batch's offset as the current time if the offset is later than Redis's clock. If the stream
        has no last offset yet, it is first set one hour ahead, so that real time has no effect.
        """
        counters_key = self.store.build_key(RedisKey.EVENT_COUNTS)
        with self.store.open_client() as client:
            client.hsetnx(counters_key, "last", get_current_microseconds() + MICROSECONDS_PER_HOUR)
            client.hincrby(counters_key, "last", seconds * MICROSECONDS_PER_SECOND)

    def get_status(self):
        """Return the current `FeedbackStatus`."""
        return read_feedback_status(self.store, self.max_stream_bytes)

    def flush_and_read_archive(self):
        """Write the learner's buffered rows to the archive, and return all archived rows."""
        self.learner.run_step(flush_archive=True)
        return read_archive(self.archive_directory)

    def predict(self, model_loader=None, **features):
        """Load the live version with its online corrections, and score one candidate.

        Args:
            model_loader: Model loader of another replica. The default is `self.model_loader`.
            **features: Features of the candidate. The context is ad "ad-1" on site "site-1".

        Returns:
            The list `[ctr, std, low, high]`.
        """
        model_loader = model_loader or self.model_loader
        load_error = model_loader.load_live_version(self.store)
        assert load_error is None
        json_rows = serialize_request(_DEFAULT_FEATURES, [features])
        predictions, _ = model_loader.active_model.model.predict_json(json_rows, max_rows=1)
        return predictions[:4, 0].tolist()  # Omit the fifth output, the random `sample`.
