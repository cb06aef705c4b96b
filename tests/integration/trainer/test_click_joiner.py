"""Test the join of clicks to impressions: windows, duplicates, late clicks and click outages.

`get_learned_counts` returns (impressions, clicks). In the learner's status, `waiting` counts unread
events and impressions within their join window, `damaged` counts corrupt events, and `stream_used`
is the used fraction of the feedback stream's capacity.

An impression with `clicked` set to True or False is labeled immediately. Any other impression is
labeled at the end of its join window. In a *click outage*, impressions arrive but clicks do not.
"""

import time

import numpy as np
import pytest

from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.events import EventEncoder
from bayesctr_featurestore.online_store.feedback_stream import FeedbackStream
from bayesctr_trainer.simulation import AdSimulator
from tests.support.online.feedback_harness import create_click, create_impression
from tests.support.online.learner_scenarios import create_labeled_impressions, get_learned_counts
from tests.support.online.traffic_simulation import measure_ramp_calibration


def test_joiner_delays_clicks_and_non_clicks_by_the_same_window(harness):
    harness.restart_learner(join_window_seconds=2)
    harness.send_events(
        create_click("early-click"),
        create_impression("no-click"),
        create_impression("two-clicks"),
        create_click("no-impression"),
    )
    status = harness.run_learner(
        create_impression("early-click"),
        create_click("two-clicks"),
        create_click("two-clicks"),
        create_impression("no-click"),
    )
    assert get_learned_counts(status) == (0, 0)
    # The duplicates are the second click on "two-clicks" and the second "no-click" impression.
    assert (status.waiting, status.duplicates) == (3, 2)

    status = harness.run_learner_after_join_window()
    assert get_learned_counts(status) == (3, 2)
    assert (status.waiting, status.unmatched_clicks, status.stream_used) == (0, 1, 0)
    labels = dict(harness.flush_and_read_archive()["_id", "click"].rows())
    assert labels == {"no-click": 0, "two-clicks": 1, "early-click": 1}


def test_joiner_retains_first_of_duplicate_impressions_and_click_event_overrides_label(harness):
    status = harness.run_learner(
        create_impression("a", clicked=False, ad="first"),
        create_impression("a", clicked=True, ad="second"),
        create_impression("b", clicked=False),
        create_click("b"),
        create_impression("c"),
        create_impression("c"),
    )
    assert get_learned_counts(status) == (2, 1)
    assert status.duplicates == 2

    harness.run_learner_after_join_window()
    assert harness.flush_and_read_archive()["_id", "click", "ad"].rows() == [
        ("a", 0, "first"),
        ("b", 1, "ad-1"),
        ("c", 0, "ad-1"),
    ]


@pytest.mark.parametrize("is_archived", [False, True])
def test_late_click_corrects_model_and_archive(harness, is_archived):
    harness.run_learner(
        create_impression("a"),
        create_impression("b", clicked=False),
        create_impression("c", clicked=False),
    )
    harness.run_learner_after_join_window()
    initial_ctr = harness.predict()[0]
    if is_archived:
        harness.flush_and_read_archive()
    harness.restart_learner()

    status = harness.run_learner(create_click("a"), create_click("b"), create_click("b"))

    assert get_learned_counts(status) == (3, 2)
    assert (status.late_clicks, status.duplicates) == (2, 1)
    assert harness.predict()[0] > initial_ctr
    assert harness.flush_and_read_archive()["_late"].sum() == 2
    batches = Dataset(harness.archive_directory).read_batches()
    labels = np.concatenate([batch.get_column("click") for batch in batches])
    assert sorted(labels) == [False, True, True]


def test_joiner_expires_events_and_ids_after_retention_period(harness, redis_server):
    harness.restart_learner(retention_seconds=0.2, join_window_seconds=0.05)
    expired_impression = create_impression("old", clicked=True) | {"time": "2020-01-01T00:00:00Z"}
    status = harness.run_learner(expired_impression, create_impression("a", clicked=True))
    assert get_learned_counts(status) == (1, 1)
    assert status.expired == 1

    # After the retention period, a second impression with the id "a" is not a duplicate.
    time.sleep(0.3)
    harness.run_learner()
    status = harness.run_learner(create_impression("a", clicked=True))
    assert get_learned_counts(status) == (2, 2)
    assert status.duplicates == 0
    # The entry that held the expired id has been deleted from the Redis stream "ids".
    assert redis_server.client.xlen(harness.store.build_key("ids")) == 1


def test_joiner_stores_only_allowed_fields_and_candidate_overrides_context(harness):
    harness.run_learner(
        {
            "type": "impression",
            "id": "a",
            "context": {"site": "s", "ad": ["x", "y"], "email": "secret", "tags": "one"},
            "candidate": {"ad": 7.0},
            "clicked": True,
            "meta": {"arm": "b"},
        }
    )
    harness.run_learner(create_impression("b", clicked=False, site="t", tags=["p", "q"]))

    rows = harness.flush_and_read_archive()
    assert rows["site", "ad", "tags", "_meta"].rows() == [
        ("s", "7.0", ["one"], '{"arm": "b"}'),
        ("t", None, ["p", "q"], None),
    ]
    # "email" is neither a field of the model nor in `keep_fields`.
    assert "secret" not in str(rows.rows())


def test_joiner_continues_after_corrupt_entry_and_invalid_value(harness):
    batch = harness.encode_events([create_impression("a", clicked=True)])
    FeedbackStream(harness.store).append_batch(batch._replace(body=b"corrupt"), max_bytes=10**9)
    # Without a spec, the encoder accepts text in a field that the model reads as a number.
    harness.event_encoder = EventEncoder(spec=None, extra_fields=["floor_price"])

    status = harness.run_learner(create_impression("b", clicked=True, floor_price="free"))

    assert get_learned_counts(status) == (1, 1)
    assert (status.damaged, status.waiting) == (1, 0)
    assert harness.run_learner_after_join_window().stream_used == 0


def test_click_outage_excludes_impressions_until_next_click(harness):
    initial_prediction = harness.predict()
    harness.run_learner(*map(create_impression, range(2000)))
    status = harness.run_learner_after_join_window()
    assert (status.state, status.excluded) == ("no_clicks", 2000)
    assert harness.predict() == initial_prediction

    harness.run_learner(create_impression("a"), create_click("a"))
    status = harness.run_learner_after_join_window()
    assert (status.state, status.stream_used) == ("learning", 0)
    assert get_learned_counts(status) == (1, 1)
    assert harness.flush_and_read_archive()["_no_clicks"].sum() == 2000


def test_click_outage_is_not_triggered_by_impression_burst(harness):
    harness.send_events(*map(create_impression, range(2000)))
    harness.run_learner(*map(create_click, range(200)))

    status = harness.run_learner_after_join_window()

    assert get_learned_counts(status) == (2000, 200)
    assert status.excluded == 0


@pytest.mark.parametrize(
    "earlier_events",
    [
        create_labeled_impressions(0, 1000, click_rate=0.1),
        [*create_labeled_impressions(0, 1000, click_rate=0), *map(create_click, range(100))],
    ],
    ids=["labeled impressions", "separate click events"],
)
def test_click_outage_detection_counts_labeled_impressions(harness, earlier_events):
    harness.run_learner(*earlier_events)
    harness.run_learner(*map(create_impression, "abc"))

    status = harness.run_learner_after_join_window()

    # The 1000 earlier impressions have clicks, so no outage is detected and 3 more are learned.
    assert (status.state, status.excluded, status.learned_impressions) == ("learning", 0, 1003)


def test_joiner_stays_calibrated_during_tenfold_traffic_increase(harness):
    calibrations = measure_ramp_calibration(harness, AdSimulator(click_rate=0.1))
    # Each of the 11 measurements is predicted clicks divided by true clicks.
    assert calibrations == pytest.approx([1] * 11, abs=0.03)
