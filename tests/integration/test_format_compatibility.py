"""Test that the files of an earlier release can still be read, and give the same results."""

import json
import shutil

import msgspec
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayesctr
from bayesctr_common.timestamps import SECONDS_PER_DAY
from bayesctr_featurestore.events import EventEncoder
from bayesctr_featurestore.online_store.learner_state import LearnerStateStore
from bayesctr_featurestore.online_store.model_registry import ModelRegistry
from bayesctr_featurestore.online_store.time_series import ActivityTotals, Period, VersionSwitch
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_model.serialization import load_model
from bayesctr_service.model_loader import ModelLoader
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.learner import LearnerOptions
from tests.fixtures import (
    ARCHIVE_DIRECTORY,
    MODEL_PATHS,
    RECORDED_PREDICTIONS_PATH,
    REDIS_DUMP_PATH,
)
from tests.support.online.feedback_harness import FeedbackHarness, create_click, create_impression
from tests.support.redis_server import RedisServer

RECORDING = json.loads(RECORDED_PREDICTIONS_PATH.read_text())
RELATIVE_TOLERANCE = 1e-4
JOIN_WINDOW_SECONDS = 300
SECONDS_PER_CENTURY = 100 * 365 * SECONDS_PER_DAY

# The learner's counters in the Redis dump, after the events that `tests.fixtures.generate` sent.
LEARNED_IMPRESSION_COUNT = 116
LEARNED_CLICK_COUNT = 27
UNJOINED_IMPRESSION_COUNT = 3
"""Number of impressions in the dump that have no archive row yet.

Impressions "waits" and "clicked" are within their join window. The learner has not read "unread".
"""


class RestoredHarness(FeedbackHarness):
    """A harness that continues from the fixtures' Redis dump and archive, and publishes nothing."""

    def __init__(self, redis_url, archive_directory):
        self.store = RedisStore(redis_url, "default", timeout_seconds=5)
        self.archive_directory = shutil.copytree(ARCHIVE_DIRECTORY, archive_directory)
        self.registry = ModelRegistry(self.store)
        self.state_store = LearnerStateStore(self.store)
        self.options = LearnerOptions(
            archive_uri=str(archive_directory),
            namespace="default",
            join_window_seconds=JOIN_WINDOW_SECONDS,
            retention_seconds=SECONDS_PER_CENTURY,  # The IDs in the dump must not have expired.
            archive_retention_days=None,
            max_new_levels=4096,
            ftrl=FtrlOptions(),
        )
        self.event_encoder = EventEncoder(load_model(MODEL_PATHS["varied"]).spec, extra_fields=())
        self.model_loader = ModelLoader(self.store)
        self.max_stream_bytes = 10**9
        self.restart_learner()


@pytest.fixture
def restored_redis_server(tmp_path):
    shutil.copy(REDIS_DUMP_PATH, tmp_path)
    server = RedisServer(tmp_path)
    # Redis loads the file `--appendfilename` as a legacy append-only file, even in RDB format.
    server.start("--appendfilename", REDIS_DUMP_PATH.name)
    yield server
    server.kill()


@pytest.mark.parametrize("model_name", MODEL_PATHS)
def test_model_file_reproduces_recorded_predictions(model_name):
    predictions = bayesctr.load(MODEL_PATHS[model_name]).predict(RECORDING["rows"])
    assert_allclose(predictions, RECORDING[model_name], rtol=RELATIVE_TOLERANCE)


def test_train_reads_archive_with_late_click_and_exclusion():
    """The archive has 100 rows with 19 clicks, one row with a late click, and 5 excluded rows."""
    training = bayesctr.train(ARCHIVE_DIRECTORY, sweeps=5, progress=False).training
    assert (training["rows"], training["clicks"]) == (101, 19 + 1)


def test_replica_and_learner_resume_from_redis_dump(restored_redis_server, tmp_path):
    harness = RestoredHarness(restored_redis_server.url, tmp_path / "archive")
    records, target_version, live_version = harness.registry.list_versions()
    assert {version: record.is_rejected for version, record in records.items()} == {
        1: False,
        2: True,
    }
    assert (target_version, live_version) == (1, 1)
    predictions = [harness.predict(**row) for row in RECORDING["rows"]]
    assert_allclose(predictions, RECORDING["live"], rtol=RELATIVE_TOLERANCE)

    # The keys are read directly, because `read_timeline` returns only the last 30 days.
    with harness.store.open_client() as client:
        stored_periods = client.hgetall(harness.store.build_key("timeline"))
        (stored_switch,) = client.lrange(harness.store.build_key("went_live"), 0, -1)
    totals = ActivityTotals.from_totals(
        msgspec.json.decode(data, type=Period).sums
        for hash_field, data in stored_periods.items()
        if hash_field.startswith(b"600:")  # The ring buffer of 600-second periods.
    )
    # `tests.fixtures.generate` reported 7 predictions.
    assert (totals.predictions, totals.impressions) == (7, LEARNED_IMPRESSION_COUNT)
    assert msgspec.json.decode(stored_switch, type=VersionSwitch).version == 1

    # End the join window, even if the system clock is earlier than the time of the dump.
    harness.advance_clock(JOIN_WINDOW_SECONDS + 1)
    # The first two events duplicate events in the dump. The third is a new click.
    status = harness.run_learner(
        create_impression(300, clicked=True), create_click("late"), create_click("unread")
    )
    assert (status.state, status.duplicates, status.damaged) == ("learning", 2, 0)
    impression_count = LEARNED_IMPRESSION_COUNT + UNJOINED_IMPRESSION_COUNT
    assert status.learned_impressions == impression_count
    assert status.learned_clicks == LEARNED_CLICK_COUNT + 2  # For "clicked" and "unread".
    rows = harness.flush_and_read_archive().group_by("_id").agg(pl.col("click").max())
    labels = dict(rows.rows())
    assert len(labels) == impression_count
    assert (labels["waits"], labels["clicked"], labels["unread"]) == (0, 1, 1)
