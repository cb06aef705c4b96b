"""Test that interrupted training resumes from its checkpoint and gives the same model."""

import os
from typing import NamedTuple

import pytest

import bayesctr
from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.serialization import deserialize_model, serialize_model
from bayesctr_trainer.engines.local import LocalEngine
from bayesctr_trainer.gibbs import diagnostics, runner, snapshots
from bayesctr_trainer.gibbs.chain import REBUILD_INTERVAL_SWEEPS
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import TrainingOptions
from tests.support.data.datasets import create_all_field_kinds_log, create_resolved_spec
from tests.support.polling import wait_until

CLICK_LOG = create_all_field_kinds_log(1000)
NO_CHECKPOINT_INTERVAL_SECONDS = 1e9
"""A checkpoint interval so long that no checkpoint is made."""


class TrainingOutcome(NamedTuple):
    """The serialized model, and the sweeps that ran instead of being restored from a checkpoint."""

    model_bytes: bytes
    executed_sweep_numbers: list[int]


def train_with_checkpoints(
    directory, interval_seconds=0, click_log=CLICK_LOG, sweeps=45, interrupt_after_sweep=None
):
    """Train with checkpoints in `directory`, and return a `TrainingOutcome`.

    With `interval_seconds` 0, a checkpoint is made after every `REBUILD_INTERVAL_SWEEPS` sweeps. If
    `interrupt_after_sweep` is set, KeyboardInterrupt is raised after the sweep with that number.
    """
    executed_sweep_numbers = []

    def record_progress(stage, completed_count, _total_count):
        if stage == "sweeps":
            executed_sweep_numbers.append(completed_count)
            if completed_count == interrupt_after_sweep:
                raise KeyboardInterrupt

    options = TrainingOptions(rank=2, sweeps=sweeps, draws=8, seed=0, prune=0)
    engine = LocalEngine(Dataset(click_log), options)
    with Checkpoints(directory, interval_seconds) as checkpoints:
        result = engine.fit_model(create_resolved_spec(), checkpoints, record_progress)
        return TrainingOutcome(serialize_model(result.build_model()), executed_sweep_numbers)


def interrupt_training(directory, interrupt_after_sweep, **options):
    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoints(directory, interrupt_after_sweep=interrupt_after_sweep, **options)


def test_train_command_resumes_after_kill_and_writes_same_file(cli):
    checkpoint_directory = cli.directory / "checkpoints"
    cli.run("simulate", "--rows", 20_000, "--out", "log.csv")
    command = ("train", "log.csv", "--sweeps", 600, "--checkpoints", "checkpoints")
    cli.run(*command, "--out", "expected")
    assert not checkpoint_directory.exists()

    with cli.start_process(*command, "--out", "resumed", "--checkpoint-seconds", 0.2) as process:
        # A checkpoint writes one file for the chain, and one for each draw. Wait for several files,
        # so that the kill interrupts the collection of draws.
        wait_until(lambda: len(list(checkpoint_directory.glob("*/*.npy"))) > 4)
        process.kill()
    output = cli.run(*command, "--out", "resumed")
    assert "resumed from a" in " ".join(output.split())
    assert (cli.directory / "resumed").read_bytes() == (cli.directory / "expected").read_bytes()
    assert not any(checkpoint_directory.iterdir())


@pytest.mark.parametrize("interrupt_after_sweep", [20, 37, 72])
def test_multiple_chains_resume_while_length_doubles(interrupt_after_sweep, tmp_path, monkeypatch):
    # No R-hat meets a threshold of 0, so the chain length doubles from 20 sweeps to 40 and to 80.
    monkeypatch.setattr(runner, "INITIAL_SWEEP_COUNT", 20)
    monkeypatch.setattr(diagnostics, "R_HAT_THRESHOLD", 0)
    interrupt_training(tmp_path, interrupt_after_sweep, sweeps=None)
    model_bytes, executed_sweep_numbers = train_with_checkpoints(tmp_path, sweeps=None)

    # A checkpoint is made only after a multiple of REBUILD_INTERVAL_SWEEPS sweeps.
    checkpoint_sweep_number = (
        interrupt_after_sweep // REBUILD_INTERVAL_SWEEPS * REBUILD_INTERVAL_SWEEPS
    )
    assert executed_sweep_numbers == list(range(checkpoint_sweep_number + 1, 81))
    uninterrupted_outcome = train_with_checkpoints(
        tmp_path, NO_CHECKPOINT_INTERVAL_SECONDS, sweeps=None
    )
    assert model_bytes == uninterrupted_outcome.model_bytes
    assert deserialize_model(model_bytes, "model").training.chain_count == 4


def test_training_resumes_only_with_same_rows_and_options(tmp_path):
    interrupt_training(tmp_path, interrupt_after_sweep=25)
    # With other rows, or with 46 sweeps instead of 45, training starts at sweep 1.
    assert train_with_checkpoints(tmp_path, click_log=CLICK_LOG[1:]).executed_sweep_numbers[0] == 1
    assert train_with_checkpoints(tmp_path, sweeps=46).executed_sweep_numbers[0] == 1
    # The row order does not matter, so this job resumes from the checkpoint after sweep 20.
    assert (
        train_with_checkpoints(tmp_path, click_log=CLICK_LOG.reverse()).executed_sweep_numbers[0]
        == 21
    )


def test_open_job_skips_locked_directory_and_deletes_expired_one(tmp_path):
    interrupt_training(tmp_path, interrupt_after_sweep=25)
    (job_directory,) = tmp_path.iterdir()
    _, fingerprint, _ = job_directory.name.split("-")  # The name is job-FINGERPRINT-RANDOM.
    running_job = Checkpoints(tmp_path, interval_seconds=0)
    with pytest.raises(KeyboardInterrupt), running_job:  # noqa: PT012
        running_job.open_job(fingerprint)
        # `running_job` has locked the directory, so a second job starts at sweep 1.
        assert train_with_checkpoints(tmp_path).executed_sweep_numbers[0] == 1
        raise KeyboardInterrupt  # An interrupted job does not delete its directory.

    (tmp_path / "unrelated").mkdir()
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))  # Set the modification time to 1970, so that the job has expired.
    train_with_checkpoints(tmp_path, sweeps=2)
    assert [path.name for path in tmp_path.iterdir()] == ["unrelated"]


def test_snapshots_on_disk_give_same_model_as_in_memory(tmp_path, monkeypatch):
    expected_bytes = train_with_checkpoints(tmp_path, NO_CHECKPOINT_INTERVAL_SECONDS).model_bytes
    monkeypatch.setattr(snapshots, "MAX_BYTES_IN_MEMORY", 0)
    assert (
        train_with_checkpoints(tmp_path, NO_CHECKPOINT_INTERVAL_SECONDS).model_bytes
        == expected_bytes
    )


def test_corrupt_checkpoint_error_names_directory_to_delete(tmp_path):
    interrupt_training(tmp_path, interrupt_after_sweep=25)
    for path in tmp_path.glob("*/*.npy"):
        path.write_bytes(path.read_bytes()[:-9])  # Truncate the file.
    with pytest.raises(BayesctrError, match=f"corrupt.*Delete {tmp_path}/job-"):
        train_with_checkpoints(tmp_path)


def test_unwritable_checkpoint_directory_error_names_option(tmp_path):
    file_path = tmp_path / "file"
    file_path.touch()
    with pytest.raises(BayesctrError, match=r"Cannot write checkpoints.*--checkpoints"):
        train_with_checkpoints(file_path)


@pytest.mark.parametrize("preset", ["ftrl", "ffm"])
def test_point_estimate_presets_write_no_checkpoint_files(preset, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BYTES_IN_MEMORY", 0)
    directory = tmp_path / "checkpoints"
    model = bayesctr.train(
        CLICK_LOG.select("click", "site", "ad"),
        preset=preset,
        sweeps=2,
        checkpoints=directory,
        progress=False,
    )
    assert not directory.exists()
    assert (model.training["chains"], model.training["sweeps"]) == (0, 2)
