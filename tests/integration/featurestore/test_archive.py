"""Test how the learner writes the archive, and how training and publishing read it."""

import resource
import shutil
import time
from contextlib import contextmanager

import polars as pl
import pytest

import bayesctr
from bayesctr.workflows.exclusions import add_exclusion
from bayesctr_common.errors import InputError
from bayesctr_common.timestamps import (
    MICROSECONDS_PER_SECOND,
    SECONDS_PER_DAY,
    get_current_microseconds,
)
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_trainer.online.archive_buffer import ArchiveBuffer
from bayesctr_trainer.online.archive_locator import find_learner_archive
from tests.support.online.feedback_harness import create_click, create_impression
from tests.support.online.learner_scenarios import (
    count_training_rows,
    create_labeled_impressions,
    get_learned_counts,
)


@contextmanager
def simulate_full_disk():
    """Make this process fail to write any file larger than 100 bytes."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_learner_finalizes_committed_file_after_crash(harness, monkeypatch):
    harness.run_learner(create_impression("a", clicked=True))
    with monkeypatch.context() as patch:
        # Simulate a crash between the commit and the move of the staged file.
        patch.setattr(ArchiveBuffer, "finalize_file", lambda *_: None)
        assert harness.flush_and_read_archive().is_empty()

    harness.restart_learner()

    assert len(harness.flush_and_read_archive()) == 1


def test_learner_does_not_start_until_buffered_rows_are_writable(harness):
    harness.run_learner(create_impression("a", clicked=True))
    # A new learner writes the buffered row to a temporary file, to check the archive.
    with simulate_full_disk(), pytest.raises(InputError, match="cannot be written: File too large"):
        harness.restart_learner()

    harness.restart_learner()

    assert get_learned_counts(harness.run_learner(create_impression("b", clicked=True))) == (2, 2)
    assert len(harness.flush_and_read_archive()) == 2
    assert Archive(harness.archive_directory).list_staged_paths() == []


def test_learner_reports_corrupt_file_and_continues_after_its_removal(harness):
    harness.run_learner(create_impression("a", clicked=False))
    harness.flush_and_read_archive()
    (path,) = harness.archive_directory.rglob("*.parquet")
    path.write_bytes(b"corrupt")
    with pytest.raises(InputError, match=f"{path.name} cannot be read.*move it out"):
        harness.run_learner(create_click("a"), create_impression("b", clicked=True))

    path.unlink()
    harness.restart_learner()
    status = harness.run_learner()

    assert get_learned_counts(status) == (2, 1)
    assert status.unmatched_clicks == 1  # The row of impression "a" was in the deleted file.


def test_learner_deletes_old_files_only_with_retention_limit(harness):
    half_second_in_days = 0.5 / SECONDS_PER_DAY
    for retention_days, expected_file_count in [(None, 1), (None, 2), (half_second_in_days, 1)]:
        harness.restart_learner(archive_retention_days=retention_days)
        if retention_days:
            time.sleep(0.6)  # The two earlier files expire.
        impression_id = get_current_microseconds()
        harness.run_learner(create_impression(impression_id, clicked=True))
        harness.flush_and_read_archive()
        assert len(Archive(harness.archive_directory).list_files()) == expected_file_count


def test_archive_ignores_nested_copy(harness):
    harness.run_learner(create_impression("a", clicked=True))
    harness.flush_and_read_archive()
    archive_directory = harness.archive_directory
    shutil.copytree(archive_directory, archive_directory / ".snapshot")
    for archive_uri in (archive_directory, f"{archive_directory.as_uri()}/"):
        assert count_training_rows(archive_uri) == 1


def test_archive_redacts_uri_options(tmp_path):
    assert Archive(f"{tmp_path.as_uri()}?use_mmap=false").redacted_uri == tmp_path.as_uri()


@pytest.mark.parametrize("condition", ["_id=a", "_meta=b", "click=1"])
def test_add_exclusion_rejects_reserved_column(harness, condition):
    harness.run_learner(create_impression("a", clicked=True), create_impression("b", clicked=False))
    harness.flush_and_read_archive()
    archive = Archive(harness.archive_directory)
    with pytest.raises(InputError, match="reserved column"):
        add_exclusion(archive, start_time="1h", end_time="now", conditions=[condition])
    assert not archive.list_exclusions()


def test_find_learner_archive_returns_archive_with_last_committed_file(harness, tmp_path):
    configured_uri = str(tmp_path / "configured")
    assert find_learner_archive(harness.store, configured_uri).uri == configured_uri

    harness.run_learner(create_impression("a", clicked=True))
    harness.flush_and_read_archive()
    learner_uri = str(harness.archive_directory)
    assert find_learner_archive(harness.store, configured_uri).uri == learner_uri

    moved_uri = str(harness.archive_directory.rename(tmp_path / "moved"))
    assert find_learner_archive(harness.store, moved_uri).uri == moved_uri
    with pytest.raises(InputError, match="Set BAYESCTR_ARCHIVE"):
        find_learner_archive(harness.store, configured_uri)


def test_since_selects_later_archive_rows(harness):
    harness.run_learner(*create_labeled_impressions(first_id=0, impression_count=30))
    read_options = ReadOptions(since=get_current_microseconds())
    harness.run_learner(*create_labeled_impressions(first_id=100, impression_count=20))
    harness.flush_and_read_archive()
    for archive_uri in (harness.archive_directory, harness.archive_directory.as_uri()):
        assert count_training_rows(archive_uri, read_options) == 20


def test_since_selects_later_click_log_rows_and_requires_time_column(click_log):
    """The 5,000 rows are one second apart, so 1,399 of them are strictly later than 01:00:00."""
    start_seconds = 1_715_299_200  # 2024-05-10T00:00:00Z
    epoch_seconds = start_seconds + pl.int_range(len(click_log))
    last_row_seconds = start_seconds + 4999
    for timestamps in (
        epoch_seconds,
        epoch_seconds * 1000,  # Milliseconds since 1970.
        pl.from_epoch(epoch_seconds).dt.strftime("%FT%TZ"),
    ):
        rows = click_log.with_columns(timestamp=timestamps)
        model = bayesctr.train(rows, since="2024-05-10T01:00", sweeps=2, progress=False)
        assert model.training["rows"] == 1399
        assert model.training["through"] == last_row_seconds * MICROSECONDS_PER_SECOND

    with pytest.raises(ValueError, match="needs timestamps"):
        bayesctr.train(click_log, since="7d")
