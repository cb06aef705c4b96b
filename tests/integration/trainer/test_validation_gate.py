"""Test the validation gate and retraining, with a real Redis and an archive from a learner."""

import subprocess

import numpy as np
import polars as pl
import pytest

import bayesctr
from bayesctr.workflows.publishing import Publisher
from bayesctr_common.errors import InputError, ModelRejectedError
from bayesctr_common.timestamps import get_current_microseconds
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.archive.queries import read_newest_rows
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.archive_columns import ID_COLUMN, JOIN_OFFSET_COLUMN, LABEL_COLUMN
from bayesctr_featurestore.online_store.model_registry import RETAINED_VERSION_COUNT
from bayesctr_trainer.simulation import AdSimulator
from tests.support.online.feedback_harness import FeedbackHarness, create_click, create_impression

SIMULATOR = AdSimulator(click_rate=0.1)
EVENTS_PER_BATCH = 500


def fill_archive(harness, row_count):
    """Send `row_count` simulated, labeled impressions through the learner into the archive."""
    impressions = SIMULATOR.simulate_impressions(np.random.default_rng(1), row_count)
    events = [
        create_impression(f"1-{index}", clicked=bool(row.pop("click")), **row)
        for index, row in enumerate(impressions.iter_rows(named=True))
    ]
    for start in range(0, row_count, EVENTS_PER_BATCH):
        harness.run_learner(*events[start : start + EVENTS_PER_BATCH])
    harness.flush_and_read_archive()


def configure_cli(cli, redis_server, harness):
    """Make the commands of `cli` use the Redis server and the archive of `harness`."""
    cli.environment |= {
        "BAYESCTR_REDIS_URL": redis_server.url,
        "BAYESCTR_ARCHIVE": str(harness.archive_directory),
    }


@pytest.fixture
def harness(redis_server, tmp_path, model_path):
    """Return a `FeedbackHarness` that has published the shared model as version 1."""
    return FeedbackHarness(redis_server.url, tmp_path / "archive", model_path)


@pytest.fixture
def train_and_publish(harness, tmp_path):
    """Provide a function that trains and publishes a model.

    The function returns the `gate_summary` of the version that is live afterward.
    """

    def train_and_publish_model(data, force=False, **training_options):
        model_path = tmp_path / "new_model"
        bayesctr.train(data, sweeps=30, progress=False, **training_options).save(model_path)
        # With no active learner, an accepted version becomes live immediately.
        harness.state_store.release_lease()
        # "other" is not the learner's archive, so the publisher must look up the correct location.
        Publisher(harness.registry, str(tmp_path / "other"), force).publish_file(model_path)
        listing = harness.registry.list_versions()
        return listing.records[listing.live_version].gate_summary

    return train_and_publish_model


def test_gate_rejects_worse_or_miscalibrated_model_unless_forced(
    harness, train_and_publish, click_log
):
    shuffled_log = click_log.with_columns(pl.col("click").shuffle(0))
    fill_archive(harness, row_count=6000)
    with pytest.raises(
        ModelRejectedError, match=r"It is clearly worse than the live model\. On 6,000"
    ):
        train_and_publish(shuffled_log, spec=None, ignore=["ad", "site"])
    # The click log was not downsampled, so this `negative_rate` makes the predictions too low.
    with pytest.raises(ModelRejectedError, match="miscalibrated"):
        train_and_publish(click_log, negative_rate=0.6)
    listing = harness.registry.list_versions()
    assert (listing.target_version, listing.live_version) == (1, 1)
    with pytest.raises(ModelRejectedError, match=r"rejected version 3.*miscalibrated"):
        harness.registry.roll_back(version=3)

    assert train_and_publish(click_log, seed=1).startswith("On 6,000 recent rows")
    assert train_and_publish(shuffled_log, force=True) == "Forced past the gate."
    assert harness.registry.list_versions().live_version == 5


def test_rejected_versions_do_not_evict_accepted_versions(harness):
    registry = harness.registry
    harness.state_store.release_lease()
    registry.publish_model(b"accepted", note="")
    for _ in range(2 * RETAINED_VERSION_COUNT):
        last_rejected_version = registry.publish_model(
            b"rejected", note="", gate_summary="It is worse.", is_rejected=True
        )
    # Version 1 is from `harness`, and version 2 is the accepted one.
    assert list(registry.list_versions().records) == [1, 2, last_rejected_version]
    assert (
        registry.roll_back(last_rejected_version, force=True)
        == registry.list_versions().live_version
    )
    assert registry.roll_back(version=None) == 2


def test_gate_excludes_training_rows_from_validation(harness, train_and_publish):
    fill_archive(harness, row_count=3000)
    assert "has 0 rows that neither" in train_and_publish(harness.archive_directory)


def test_publish_fails_if_archive_is_unreachable_unless_forced(
    harness, train_and_publish, click_log
):
    fill_archive(harness, row_count=10)
    harness.archive_directory.rename(harness.archive_directory.with_name("moved"))
    with pytest.raises(InputError, match="The validation gate needs the learner's archive"):
        train_and_publish(click_log)
    assert train_and_publish(click_log, force=True)


def test_validation_rows_contain_each_new_impression_once_and_omit_excluded_rows(harness):
    harness.run_learner(create_impression("old", clicked=False))
    training_end_offset = harness.flush_and_read_archive()[JOIN_OFFSET_COLUMN].max()
    harness.run_learner(
        create_impression("a", clicked=False),
        create_impression("b", clicked=False),
        create_impression("bot", clicked=True, ad="bot"),
    )
    # These late clicks add a second archived row for each of the two impressions.
    harness.run_learner(create_click("old"), create_click("a"))
    harness.flush_and_read_archive()
    archive = Archive(harness.archive_directory)
    archive.add_exclusion(
        Exclusion(
            start_microseconds=0,
            end_microseconds=get_current_microseconds(),
            conditions={"ad": "bot"},
        )
    )

    rows = read_newest_rows(archive, training_end_offset, after_microseconds=0, max_row_count=100)

    assert rows[ID_COLUMN, LABEL_COLUMN].rows() == [("a", 1), ("b", 0)]


def test_training_holds_out_rows_and_gate_rejects_mislabeled_archive(harness, cli, redis_server):
    configure_cli(cli, redis_server, harness)
    assert "too few rows" in cli.run("retrain")
    fill_archive(harness, row_count=10_000)
    harness.state_store.release_lease()
    assert "Published version 2" in cli.run("retrain", "--sweeps", 40)
    gate_summary = harness.registry.list_versions().records[2].gate_summary
    # The newest 20% of the rows are held out for validation, and the other 8,000 are trained on.
    assert gate_summary.startswith("On 2,000 recent rows")
    # The restarted learner replays the held-out rows into version 2, as revision 1.
    harness.restart_learner()
    harness.run_learner()
    harness.predict()
    active_model = harness.model_loader.active_model
    assert (active_model.version, active_model.revision) == ("2", 1)
    assert active_model.model.training.row_count == 8000

    # Mislabel the newest rows: every one of these impressions is a click.
    harness.run_learner(*(create_impression(index, clicked=True) for index in range(3000)))
    harness.flush_and_read_archive()
    arguments = ["train", harness.archive_directory, "--publish", "--sweeps", "40"]
    process = subprocess.run(
        [cli.executable_path, *arguments],
        env=cli.environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 3  # The exit code for `ModelRejectedError`.
    assert "The validation gate rejected version 3." in process.stderr
    assert "refused" in cli.run("models")


def test_retrain_merges_table_updates_without_duplicates(cli, redis_server):
    def write_ad_table(file_name, ads, formats):
        path = cli.directory / file_name
        pl.DataFrame({"ad": ads, "format": formats}).write_csv(path)
        return path

    def train_with_table(table_path):
        return bayesctr.train(click_log, tables={"ad": table_path}, sweeps=10, progress=False)

    clicks = np.random.default_rng(0).random(4000) < 0.1
    click_log = pl.DataFrame({"ad": np.arange(4000) % 8, "click": clicks})
    click_log.write_csv(cli.directory / "log.csv")
    model_path = cli.directory / "initial"
    train_with_table(write_ad_table("ads.csv", range(6), ["text", "image"] * 3)).save(model_path)
    harness = FeedbackHarness(redis_server.url, cli.directory / "archive", model_path)
    harness.run_learner(
        *(create_impression(index, clicked=index % 10 == 0, ad=index % 8) for index in range(100))
    )
    harness.flush_and_read_archive()
    harness.state_store.release_lease()
    publisher = Publisher(harness.registry, str(harness.archive_directory))
    update_path = write_ad_table("update.csv", [5, 6, 7], ["video"] * 3)
    publisher.update_table(key_column=None, path=str(update_path), replace=False)

    merged_formats = ["text", "image", "text", "image", "text", "video", "video", "video"]
    expected_model = train_with_table(write_ad_table("merged.csv", range(8), merged_formats))._model
    expected_table_records = sorted(zip(*expected_model.tables, strict=True))
    configure_cli(cli, redis_server, harness)
    for version in (2, 3):  # The second retraining must not add the table update again.
        cli.run("retrain", "log.csv", "--force", "--sweeps", 10)
        baseline = publisher.load_live_model()
        assert baseline.version == version
        assert baseline.model.level_count == expected_model.level_count
        assert sorted(zip(*baseline.model.tables, strict=True)) == expected_table_records
