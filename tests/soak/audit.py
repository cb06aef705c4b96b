"""Compare the archive, the counters and the served model with the acknowledged feedback."""

from collections import Counter
from contextlib import suppress

import numpy as np
import polars as pl

import bayesctr
from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.archive_columns import (
    ID_COLUMN,
    JOIN_OFFSET_COLUMN,
    LABEL_COLUMN,
    LATE_CLICK_COLUMN,
)
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_model import serialization
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS
from tests.soak.check_results import CheckResult
from tests.soak.traffic import CANDIDATES, CONTEXT
from tests.support.online.feedback_harness import read_archive
from tests.support.online.online_simulation import create_updater_for_model
from tests.support.polling import wait_until

# This must equal the default of BAYESCTR_MAX_NEW_LEVELS, with which the learners run.
_MAX_NEW_LEVELS = 65_536


def run_audit(process_group, traffic):
    """Stop the learners once they have processed all feedback, and yield each `CheckResult`.

    If feedback is still pending after 30 seconds, the learners are stopped anyway.

    Args:
        process_group: Running `ProcessGroup`.
        traffic: `TrafficGenerator` that has stopped sending.
    """

    def has_processed_all_feedback():
        status = process_group.get_status()
        return status.state == "learning" and not status.waiting

    with suppress(TimeoutError):  # After a timeout, the checks below report the failure.
        wait_until(has_processed_all_feedback, timeout_seconds=30)
    yield check_application_logs(process_group.processes)

    # Stop the standby first, so that it cannot acquire the lease. The active learner flushes the
    # archive when it exits.
    active_learner, standby = process_group.get_active_and_standby_learners()
    for learner in (standby, active_learner):
        learner.process.terminate()
        learner.process.wait(timeout=60)

    archive_rows = read_archive(process_group.disk.archive_uri)
    yield check_archive(archive_rows, traffic.impression_count, traffic.clicked_ids)
    yield check_counters(process_group.get_status(), traffic.impression_count, traffic.clicked_ids)
    yield check_served_model(process_group, archive_rows)


def check_application_logs(processes):
    """Check that no `ManagedProcess` in `processes` has logged a traceback."""
    log_file_names = [
        process.log_path.name for process in processes if process.find_log_lines("Traceback")
    ]
    return CheckResult(
        "Tracebacks in application logs", ", ".join(log_file_names) or "none", not log_file_names
    )


def check_archive(archive_rows, impression_count, clicked_ids):
    """Check that the archive has each acknowledged impression and click exactly once.

    An archived impression or click that was never acknowledged is reported as duplicated.

    Args:
        archive_rows: All archived rows. A late click adds a second row for its impression.
        impression_count: Number of acknowledged impressions, whose ids count up from 0.
        clicked_ids: Ids of the impressions that have an acknowledged click.
    """
    archived_ids = archive_rows[ID_COLUMN].cast(int)
    is_late_click = archive_rows[LATE_CLICK_COLUMN]
    lost_count = 0
    duplicate_count = 0
    # Check the impressions first, and then the clicks.
    for expected_ids, row_mask in [
        (range(impression_count), ~is_late_click),
        (clicked_ids, archive_rows[LABEL_COLUMN] == 1),
    ]:
        expected_counts = Counter(expected_ids)
        actual_counts = Counter(archived_ids.filter(row_mask))
        lost_count += (expected_counts - actual_counts).total()
        duplicate_count += (actual_counts - expected_counts).total()
    return CheckResult(
        name="Archived exactly once",
        details=(
            f"{impression_count:,} impressions and {len(clicked_ids):,} clicks "
            f"({is_late_click.sum():,} late): {lost_count} lost, {duplicate_count} duplicated"
        ),
        passed=lost_count == 0 and duplicate_count == 0,
    )


def check_counters(status, impression_count, clicked_ids):
    """Check that the learned and skipped counters add up to the acknowledged events.

    No event may still be pending. Skipped events are not an error: a version whose training data
    has no timestamps learns only the events after its publication, so the learner skips earlier
    events that the previous version had not learned.

    Args:
        status: Final `FeedbackStatus`.
        impression_count: Number of acknowledged impressions.
        clicked_ids: Ids of the impressions that have an acknowledged click.
    """
    return CheckResult(
        name="Counted exactly once",
        details=(
            f"{status.learned_impressions:,} impressions and {status.learned_clicks:,} clicks "
            f"learned, {status.skipped_impressions:,} and {status.skipped_clicks:,} skipped; "
            f"{status.duplicates:,} duplicates dropped, {status.waiting} pending"
        ),
        passed=(
            status.learned_impressions + status.skipped_impressions == impression_count
            and status.learned_clicks + status.skipped_clicks == len(clicked_ids)
            and not status.waiting
        ),
    )


def check_served_model(process_group, archive_rows):
    """Check that every replica's predictions equal, bit for bit, those of a fault-free learner.

    Args:
        process_group: `ProcessGroup` whose replicas are still running.
        archive_rows: All archived rows. To compute the expected predictions, a new copy of the
            model learns the rows that were joined after the live version was published.
    """
    version_records, _, live_version = process_group.registry.list_versions()
    # A join offset is a time in microseconds since 1970.
    publication_offset = int(version_records[live_version].published_at * MICROSECONDS_PER_SECOND)
    replayed_rows = archive_rows.filter(pl.col(JOIN_OFFSET_COLUMN) > publication_offset)
    model = serialization.load_model(process_group.model_path)
    updater = create_updater_for_model(model, _MAX_NEW_LEVELS)
    updater.learn_rows(replayed_rows)
    json_rows = serialize_request(CONTEXT, CANDIDATES)
    predictions, _ = updater.model.predict_json(json_rows, len(CANDIDATES))
    expected_ctrs = predictions[PREDICTION_COLUMNS.index("ctr")]

    revision = process_group.get_status().revision
    replicas = process_group.replicas
    match_count = sum(
        np.array_equal(_fetch_ctrs(replica, live_version, revision), expected_ctrs)
        for replica in replicas
    )
    return CheckResult(
        name="Matches a fault-free run",
        details=(
            f"{match_count} of {len(replicas)} replicas match bit for bit, "
            f"on version {live_version} after {len(replayed_rows):,} rows"
        ),
        passed=match_count == len(replicas),
    )


def _fetch_ctrs(replica, version, revision):
    """Wait until `replica` serves `version` at `revision`, and return the CTRs of `CANDIDATES`.

    If the wait times out, the CTRs come from the model that `replica` serves at that time.
    """
    with bayesctr.Client(replica.url) as client:

        def is_up_to_date():
            response = client.predict(CONTEXT)
            return response["model"] == str(version) and response["revision"] == revision

        with suppress(TimeoutError):  # After a timeout, the caller's comparison fails.
            wait_until(is_up_to_date, timeout_seconds=20)
        predictions = client.predict(CONTEXT, CANDIDATES)["predictions"]
    return np.float32([prediction["ctr"] for prediction in predictions])
