"""Test the online learner's restarts, lease, version switches, operator commands and memory use."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import bayesctr
from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND, get_current_microseconds
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.online_store.feedback_stream import StreamFullError
from bayesctr_featurestore.online_store.learner_state import FencedError, LearnerStateStore
from bayesctr_service.model_loader import ModelLoader
from bayesctr_trainer.online import model_updater
from bayesctr_trainer.online.archive_buffer import ArchiveBuffer
from bayesctr_trainer.online.leader_election import LeaderElection
from bayesctr_trainer.online.learner import EXCLUSION_REFRESH_SECONDS, Learner
from bayesctr_trainer.simulation import AdSimulator
from tests.support.online.feedback_harness import (
    FeedbackHarness,
    create_click,
    create_impression,
    read_archive,
)
from tests.support.online.learner_scenarios import (
    count_training_rows,
    create_labeled_impressions,
    get_learned_counts,
)
from tests.support.online.traffic_simulation import RETENTION_TICKS, simulate_traffic
from tests.support.polling import wait_until

CTR_INDEX = 0
"""The index of `ctr` in the result of `FeedbackHarness.predict`."""


def test_learner_predictions_are_independent_of_batching_and_restarts(
    harness, redis_server, tmp_path, model_path, monkeypatch
):
    # Without the minimum interval, the learner commits snapshots of the corrections frequently.
    monkeypatch.setattr(model_updater, "_MIN_SNAPSHOT_INTERVAL_BYTES", 1)
    batches = [
        create_labeled_impressions(first_id=10 * index, impression_count=10, ad=f"new-{index % 3}")
        for index in range(20)
    ]
    reference_harness = FeedbackHarness(
        redis_server.url, tmp_path / "other", model_path, namespace="other"
    )
    initial_ctr = reference_harness.predict(ad="new-1")[CTR_INDEX]
    reference_harness.run_learner(*(event for batch in batches for event in batch))

    for index, batch in enumerate(batches):
        harness.run_learner(*batch)
        harness.predict()  # The replica loads each update as it is committed.
        if index == 10:
            harness.restart_learner()

    expected_prediction = reference_harness.predict(ad="new-1")
    new_model_loader = ModelLoader(harness.store)
    assert harness.predict(ad="new-1") == expected_prediction
    assert harness.predict(new_model_loader, ad="new-1") == expected_prediction
    # About half of the impressions were clicked, so learning must have raised the CTR.
    assert expected_prediction[CTR_INDEX] > 1.5 * initial_ctr


def test_learner_cannot_commit_after_losing_lease(harness):
    harness.send_events(create_impression("a", clicked=True))
    harness.state_store.release_lease()
    standby_state_store = LearnerStateStore(harness.store)
    assert standby_state_store.acquire_lease()
    assert not harness.state_store.acquire_lease()
    # Creating a learner resets the fencing counter, which invalidates the first learner's commits.
    Learner(harness.store, standby_state_store, harness.options)
    standby_state_store.release_lease()

    # The first learner gets the lease back, but its in-memory state is stale.
    assert harness.state_store.acquire_lease()
    with pytest.raises(FencedError):
        harness.learner.run_step(flush_archive=True)

    harness.restart_learner()
    assert get_learned_counts(harness.run_learner()) == (1, 1)
    assert len(harness.flush_and_read_archive()) == 1
    assert Archive(harness.archive_directory).list_staged_paths() == []


def test_release_lease_does_not_delete_lease_of_another_learner(harness):
    standby_state_store = LearnerStateStore(harness.store)
    standby_state_store.release_lease()
    assert not standby_state_store.acquire_lease()


def test_leader_election_transfers_lease_from_failing_learner_to_standby(harness, tmp_path):
    harness.state_store.release_lease()
    harness.send_events(create_impression("a", clicked=True))
    (tmp_path / "file").touch()  # No archive directory can be created under a regular file.
    failing_options = replace(harness.options, archive_uri=str(tmp_path / "file/archive"))
    stop_event = threading.Event()
    failing_election = LeaderElection(harness.store, failing_options, stop_event)
    standby_election = LeaderElection(harness.store, harness.options, stop_event)

    with ThreadPoolExecutor() as executor:
        try:
            executor.submit(failing_election.run_until_stopped)
            wait_until(lambda: harness.get_status().state == "failing")
            assert "file/archive cannot be written" in harness.get_status().reason
            executor.submit(standby_election.run_until_stopped)
            wait_until(lambda: harness.get_status().state == "learning")
        finally:
            stop_event.set()

    assert get_learned_counts(harness.get_status()) == (1, 1)
    assert len(read_archive(harness.archive_directory)) == 1


def test_retrained_version_replays_only_newer_rows(harness, click_log, tmp_path, redis_server):
    rows = click_log.head(900).drop("true_ctr").to_dicts()
    events = [
        create_impression(index, bool(row.pop("click")), **row) for index, row in enumerate(rows)
    ]
    harness.run_learner(*events[:600])
    harness.flush_and_read_archive()
    retrained_model = bayesctr.train(harness.archive_directory, sweeps=30, progress=False)
    assert retrained_model.training["rows"] == 600
    assert "_id" not in retrained_model.spec
    retrained_path = tmp_path / "retrained"
    retrained_model.save(retrained_path)
    # Version 2 must replay 100 rows from an archive file, and 100 from the learner's buffer.
    harness.run_learner(*events[600:700])
    harness.flush_and_read_archive()
    harness.run_learner(*events[700:800])

    harness.registry.publish_model(retrained_path.read_bytes(), note="")
    listing = harness.registry.list_versions()
    assert (listing.target_version, listing.live_version) == (2, 1)
    assert harness.run_learner(*events[800:]).learned_impressions == 900
    listing = harness.registry.list_versions()
    assert (listing.target_version, listing.live_version) == (2, 2)

    reference_harness = FeedbackHarness(
        redis_server.url, tmp_path / "other", retrained_path, namespace="other"
    )
    reference_harness.run_learner(*events[600:])
    assert harness.predict() == reference_harness.predict()


def test_target_version_counts_rows_while_no_version_is_live(harness, model_path, redis_server):
    redis_server.client.delete(harness.store.build_key("live"))
    harness.registry.publish_model(model_path.read_bytes(), note="")

    status = harness.run_learner(create_impression("a", clicked=True))

    assert get_learned_counts(status) == (1, 1)
    assert harness.registry.list_versions().live_version == 2


def test_rows_before_new_version_start_are_counted_as_skipped(harness, model_path):
    """Version 2 learns only rows after its publication, so "b", "c" and "d" are never learned."""
    harness.run_learner(create_impression("a", clicked=True))
    harness.state_store.send_command("pause")
    harness.run_learner(create_impression("b", clicked=True), create_impression("c", clicked=False))
    harness.flush_and_read_archive()
    harness.run_learner(create_impression("d", clicked=False))
    harness.registry.publish_model(model_path.read_bytes(), note="")
    harness.run_learner()
    harness.state_store.send_command("resume")

    status = harness.run_learner(create_impression("e", clicked=False))

    assert get_learned_counts(status) == (2, 1)
    assert (status.skipped_impressions, status.skipped_clicks) == (3, 1)


def test_target_version_counts_rows_when_ahead_of_live_version(harness, model_path):
    """Version 2 reads "d" while version 1 is still replaying, and must count it exactly once."""
    for impression_id in "abc":
        harness.run_learner(create_impression(impression_id, clicked=True))
        harness.flush_and_read_archive()
    harness.registry.roll_back(1, frozen=True)  # Version 1 must replay three files.
    harness.registry.publish_model(model_path.read_bytes(), note="")
    harness.state_store.send_command("resume")

    status = harness.run_learner(create_impression("d", clicked=True))

    assert get_learned_counts(status) == (4, 4)
    assert status.skipped_impressions == 0


def test_learner_does_not_count_archived_rows_after_redis_flush(harness, redis_server, model_path):
    harness.run_learner(create_impression("a", clicked=True))
    harness.flush_and_read_archive()
    redis_server.client.flushall()
    new_harness = FeedbackHarness(redis_server.url, harness.archive_directory, model_path)

    status = new_harness.run_learner(create_impression("b", clicked=True))

    assert get_learned_counts(status) == (1, 1)
    assert status.skipped_impressions == 0


def test_rollback_and_exclusion_remove_bot_traffic_from_model(harness):
    def create_bot_clicks(first_id, impression_count):
        return create_labeled_impressions(
            first_id, impression_count, click_rate=1, ad="ad-1", site="bots"
        )

    initial_prediction = harness.predict()
    harness.run_learner(*create_labeled_impressions(first_id=0, impression_count=50))
    prediction_without_bots = harness.predict()
    start_microseconds = get_current_microseconds() - 10 * MICROSECONDS_PER_SECOND
    harness.run_learner(*create_bot_clicks(first_id=100, impression_count=500))
    assert harness.predict()[CTR_INDEX] > 1.2 * prediction_without_bots[CTR_INDEX]

    # A frozen rollback discards the corrections and pauses learning.
    harness.registry.roll_back(1, frozen=True)
    assert harness.predict() == initial_prediction
    status = harness.run_learner(*create_bot_clicks(first_id=1000, impression_count=50))
    assert (status.state, status.learned_impressions) == ("paused", 550)
    assert harness.predict() == initial_prediction

    # After resuming, the learner replays the archive without the excluded rows.
    archive = Archive(harness.archive_directory)
    exclusion = Exclusion(start_microseconds, get_current_microseconds(), {"site": "bots"})
    exclusion_name = archive.add_exclusion(exclusion)
    harness.state_store.send_command("resume")
    # Only the 50 rows from the pause count as excluded. The other 500 were counted as learned.
    assert harness.run_learner().excluded == 50
    assert harness.predict() == prediction_without_bots
    assert len(harness.flush_and_read_archive()) == 600
    assert count_training_rows(harness.archive_directory) == 50
    archive.remove_exclusion(exclusion_name)
    assert count_training_rows(harness.archive_directory) == 600

    # A reset discards the corrections, and the learner does not replay the archive.
    harness.state_store.send_command("reset")
    assert harness.predict() == initial_prediction
    harness.run_learner()
    assert harness.predict() == initial_prediction


def test_running_learner_applies_new_exclusion(harness):
    harness.run_learner(create_impression("a", clicked=True))
    exclusion = Exclusion(
        start_microseconds=0,
        end_microseconds=2 * get_current_microseconds(),  # A time decades in the future.
        conditions={"site": "bots"},
    )
    Archive(harness.archive_directory).add_exclusion(exclusion)
    time.sleep(EXCLUSION_REFRESH_SECONDS)

    status = harness.run_learner(create_impression("b", clicked=True, site="bots"))

    assert get_learned_counts(status) == (1, 1)
    assert status.excluded == 1


def test_command_during_step_loses_no_event(harness, monkeypatch):
    def send_pause(*_args, **_kwargs):
        harness.state_store.send_command("pause")

    harness.run_learner()
    with monkeypatch.context() as patch:
        # The learner calls `stage_file_if_due` between reading the control state and committing.
        patch.setattr(ArchiveBuffer, "stage_file_if_due", send_pause)
        assert harness.run_learner(create_impression("a", clicked=True)).learned_impressions == 0
    harness.state_store.send_command("resume")

    assert get_learned_counts(harness.run_learner()) == (1, 1)
    assert len(harness.flush_and_read_archive()) == 1


def test_full_stream_accepts_clicks_and_drains_while_paused(harness):
    harness.state_store.send_command("pause")
    harness.send_events(*map(create_impression, range(100)))
    stream_bytes = round(harness.get_status().stream_used * harness.max_stream_bytes)
    harness.max_stream_bytes = stream_bytes + 10  # Another entry needs more than 10 bytes.

    with pytest.raises(StreamFullError):
        harness.send_events(create_impression("extra"))
    harness.send_events(create_click(1))  # A batch of only clicks has a higher limit.

    assert harness.run_learner_after_join_window().stream_used == 0
    harness.send_events(create_impression("extra"))


def test_learner_commits_when_redis_is_out_of_memory(harness, redis_server):
    harness.send_events(create_impression("a", clicked=True))
    redis_server.client.config_set("maxmemory", 1)
    harness.learner.run_step()
    redis_server.client.config_set("maxmemory", 0)  # 0 removes the limit.
    assert get_learned_counts(harness.get_status()) == (1, 1)


def test_learner_memory_is_bounded_over_ten_retention_periods(harness, redis_server, monkeypatch):
    """Measure the deduplication table and three Redis keys at each tick (simulated second)."""
    # Without the minimum interval, snapshots replace the stored deltas within this short run.
    monkeypatch.setattr(model_updater, "_MIN_SNAPSHOT_INTERVAL_BYTES", 1)
    keys = harness.store.build_keys("events", "ids", "corrections")
    impression_counts = [500] * 10 * RETENTION_TICKS
    sizes_by_tick = []
    for _ in simulate_traffic(harness, AdSimulator(click_rate=0.1), impression_counts):
        bucket_count = len(harness.learner._joiner.deduplication_table._states)
        key_sizes = [redis_server.client.memory_usage(key, samples=0) or 0 for key in keys]
        sizes_by_tick.append([bucket_count, *key_sizes])

    # Compare the third and fourth retention periods with the last two.
    early_sizes = np.max(sizes_by_tick[2 * RETENTION_TICKS : 4 * RETENTION_TICKS], axis=0)
    late_sizes = np.max(sizes_by_tick[8 * RETENTION_TICKS :], axis=0)
    # Growth in proportion to the total traffic would give a ratio of 2.5. The last limit, for the
    # key "corrections", is higher because the learner is still adding new levels to that key.
    assert (late_sizes / early_sizes < [1.2, 1.2, 1.2, 1.6]).all()
