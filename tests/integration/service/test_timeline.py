"""Test the timeline in Redis from which the status page plots traffic and accuracy."""

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesctr_featurestore.online_store.time_series import (
    TIME_SPANS,
    ActivityTotals,
    report_traffic,
)
from bayesctr_featurestore.redis_client.client import RedisStore
from tests.support.online.feedback_harness import FeedbackHarness, create_click, create_impression
from tests.support.online.timeline import read_timeline_totals


def test_timeline_counts_each_impression_once(redis_server, tmp_path, model_path):
    harness = FeedbackHarness(redis_server.url, tmp_path / "archive", model_path)
    ctr, *_ = harness.predict()
    harness.run_learner(create_impression("late", clicked=False))
    harness.run_learner(create_click("late"))
    expected_totals = ActivityTotals(
        impressions=1,
        clicks=1,
        predicted_clicks=ctr,
        loss=-np.log(ctr),
        squared_loss=np.log(ctr) ** 2,
    )
    # The click arrives after its impression was learned as a non-click. The tolerance is large,
    # because that update changed the model between predicting `ctr` and scoring the click.
    assert_allclose(
        msgspec.structs.astuple(read_timeline_totals(harness.store)),
        msgspec.structs.astuple(expected_totals),
        rtol=0.05,
    )

    # Restarts, rollbacks and a duplicate must not count any impression again.
    harness.run_learner(*(create_impression(index, clicked=index < 10) for index in range(99)))
    harness.restart_learner()
    new_version = harness.registry.publish_model(model_path.read_bytes(), note="")
    harness.registry.roll_back(new_version)
    harness.run_learner(create_impression(0, clicked=True), create_impression("new", clicked=False))
    harness.registry.roll_back(1)
    status = harness.run_learner()
    assert harness.registry.list_versions().live_version == 1
    for span_name in TIME_SPANS:
        totals = read_timeline_totals(harness.store, span_name)
        assert totals.impressions == 101  # "late", 99 numbered impressions, and "new".
        assert totals.clicks == 11  # "late" and 10 numbered impressions.
        assert totals.loss / totals.impressions == pytest.approx(status.logloss, rel=1e-3)


def test_timeline_has_bounded_size_and_ignores_repeated_report(redis_server):
    store = RedisStore(redis_server.url, "default", timeout_seconds=5)
    step_seconds, period_count = TIME_SPANS["5m"]
    # Send each report twice. The reports cover three times the five-minute span, oldest first.
    for sequence_number in range(3 * period_count, 0, -1):
        age_seconds = sequence_number * step_seconds
        for _ in range(2):
            report_traffic(
                store, "worker", sequence_number, ActivityTotals(predictions=1), age_seconds
            )
    # This report is too old for the five-minute span.
    report_traffic(store, "slow worker", 1, ActivityTotals(events=1), age_seconds=1000)

    # The default span is long enough to include every report, each counted once.
    assert read_timeline_totals(store) == ActivityTotals(predictions=3 * period_count, events=1)
    five_minute_totals = read_timeline_totals(store, "5m")
    assert period_count / 2 < five_minute_totals.predictions <= period_count
    assert five_minute_totals.events == 0
    stored_periods = redis_server.client.hscan_iter(
        store.build_key("timeline"), f"{step_seconds}:*"
    )
    assert len(list(stored_periods)) == period_count
