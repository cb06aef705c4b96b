"""Publish models and entity table updates to Redis.

The live model is the version that the service serves. A new model must pass the validation gate
to become live, unless `force` is set or there is no readable live model. The gate compares the new
model with the live model (the *baseline*) on the newest rows of the learner's feedback archive.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bayesctr.listeners import WorkflowListener
from bayesctr.settings import Settings, open_store, resolve_archive_uri
from bayesctr_common.errors import InputError, ModelRejectedError
from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.online_store.entity_tables import (
    EntityTableSubscriber,
    write_entity_rows,
)
from bayesctr_featurestore.online_store.model_registry import ModelRegistry, compute_sha256
from bayesctr_featurestore.spec_inference.entity_tables import read_table_update
from bayesctr_model.model import Model
from bayesctr_model.serialization import deserialize_model, read_model_file
from bayesctr_trainer.evaluation import validation_gate
from bayesctr_trainer.evaluation.validation_gate import BaselineModel, GateResult
from bayesctr_trainer.online.archive_locator import find_learner_archive


class StartupFileResult(NamedTuple):
    """Outcome of `Publisher.publish_startup_file`.

    Attributes:
        previous_version: Version that was live before the call, or None if there was none.
        is_duplicate: Whether the file was skipped because it is identical to the file of the
            previous `up --model`.
        rejection_message: Error message if the validation gate rejected the model, or else None.
    """

    previous_version: int | None
    is_duplicate: bool = False
    rejection_message: str | None = None


class TableUpdateResult(NamedTuple):
    """Outcome of `Publisher.update_table`.

    Attributes:
        key_column: Key column of the entity table that was updated.
        row_count: Number of rows written to Redis.
    """

    key_column: str
    row_count: int


class Publisher:
    """Validates models against the live model and publishes them to the registry.

    Attributes:
        registry: Registry of the model versions in Redis.
        force: Whether to skip the validation gate.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        archive_uri: str,
        force: bool = False,
        listener: WorkflowListener | None = None,
    ) -> None:
        """Create the publisher.

        Args:
            registry: Registry of the model versions in Redis.
            archive_uri: Configured path or URI of the archive.
            force: Whether to skip the validation gate.
            listener: Receives the publishing events. By default, they are ignored.
        """
        self.registry = registry
        self.force = force
        self._archive_uri = archive_uri
        self._listener = listener or WorkflowListener()

    @cached_property
    def archive(self) -> Archive:
        """The archive that the learner writes.

        Its location may differ from the configured `archive_uri`. In any other archive, the
        validation gate would find no rows, and so accept every model.

        Raises:
            InputError: The learner's archive cannot be found.
        """
        return find_learner_archive(self.registry.store, self._archive_uri)

    def load_live_model(self) -> BaselineModel | None:
        """Download the live model, without online corrections. Return None if there is none.

        Raises:
            InputError: The stored model is corrupt.
        """
        listing = self.registry.list_versions()
        version = listing.live_version
        if version is None or version not in listing.records:
            return None
        record = listing.records[version]
        model = self.registry.load_model(version, record, deserialize_model)
        published_at_microseconds = int(record.published_at * MICROSECONDS_PER_SECOND)
        return BaselineModel(version, model, published_at_microseconds)

    def find_training_end_offset(self, dataset: Dataset) -> int | None:
        """Return the last join offset to train on, so that later rows remain for validation.

        A row's join offset is the time at which the learner labeled it.

        Args:
            dataset: The training data.

        Returns:
            The offset in microseconds since 1970, or None if no rows should be held out: the gate
            will be skipped, `dataset` has no archive files, or the archive has too few rows
            to split between training and validation.
        """
        baseline = self._load_baseline()
        if baseline is None:
            return None
        # Locate the archive even if `dataset` has no archive files, so that a wrong location is
        # reported before training starts.
        archive = self.archive
        if not dataset.last_archive_offset:
            return None
        return validation_gate.find_training_end_offset(archive, baseline, dataset.options.since)

    def publish_model(self, model: Model, model_bytes: bytes | memoryview) -> int:
        """Run the validation gate, store the model as a new version, and wait until it is live.

        If the wait times out because the learner is still replaying archived feedback, the listener
        is notified and the version becomes live later.

        Args:
            model: Model to publish.
            model_bytes: The same model, serialized.

        Returns:
            The new version number.

        Raises:
            ModelRejectedError: The gate rejected `model`. The model is stored as a version, but
                the live version is unchanged.
        """
        gate_result = self._run_validation_gate(model)
        version = self.registry.publish_model(
            model_bytes,
            note=f"{model.training.row_count:,} rows, {model.level_count:,} levels",
            gate_summary=gate_result.message,
            is_rejected=gate_result.is_rejected,
        )
        if gate_result.is_rejected:
            raise ModelRejectedError(
                f"The validation gate rejected version {version}. {gate_result.message} "
                f"To override the gate, run `bayesctr rollback {version} --force`."
            )
        self._listener.on_version_published(version, model, gate_result.message)
        if not self.registry.wait_until_live():
            self._listener.on_activation_pending()
        return version

    def publish_file(self, path: Path) -> int:
        """Publish a model file with `publish_model`, and return the new version number.

        Args:
            path: Path of the model file.
        """
        file_bytes = read_model_file(path)
        return self.publish_model(deserialize_model(file_bytes, str(path)), file_bytes.data)

    def publish_startup_file(self, path: Path) -> StartupFileResult:
        """Publish the model file of `bayesctr up --model`, unless it is a duplicate.

        The file is a duplicate if a version is live and the previous `up --model` had a file with
        the same checksum. A restart therefore neither adds a version nor replaces a newer one.
        A rejection by the validation gate is returned instead of raised, so that the service still
        starts.

        Args:
            path: Path of the model file.
        """
        file_bytes = read_model_file(path)
        checksum = compute_sha256(file_bytes.data)
        live_version = self.registry.list_versions().live_version
        if live_version and self.registry.is_startup_model(checksum):
            return StartupFileResult(live_version, is_duplicate=True)
        rejection_message = None
        try:
            self.publish_model(deserialize_model(file_bytes, str(path)), file_bytes.data)
        except ModelRejectedError as error:
            rejection_message = str(error)
        self.registry.record_startup_model(checksum)
        return StartupFileResult(live_version, rejection_message=rejection_message)

    def update_table(self, key_column: str | None, path: str, replace: bool) -> TableUpdateResult:
        """Write new and changed rows of an entity table to Redis.

        The entire file is validated first, against the spec of the target version: the one that
        `publish` or `rollback` last selected.

        Args:
            key_column: Key column of the table, or None to detect it from the file's columns.
            path: Path or URI of the file with the rows.
            replace: Whether to discard the rows that earlier calls wrote to this table.

        Raises:
            InputError: No model is published, or the file does not match the model's spec.
        """
        listing = self.registry.list_versions()
        version = listing.target_version
        if version is None or version not in listing.records:
            raise InputError(
                "No model is published. Run `bayesctr train LOG --table FILE --publish`."
            )
        model = self.registry.load_model(version, listing.records[version], deserialize_model)
        key_column, rows = read_table_update(model.spec, key_column, Dataset(path))
        write_entity_rows(self.registry.store, key_column, rows, replace)
        return TableUpdateResult(key_column, len(rows))

    def _run_validation_gate(self, model: Model) -> GateResult:
        """Compare `model` with the live model, or accept it if `_load_baseline` returns None."""
        baseline = self._load_baseline()
        if baseline is None:
            return GateResult("Forced past the gate." if self.force else "")
        baseline = baseline._replace(model=self._apply_table_updates(baseline.model))
        new_model = self._apply_table_updates(model)
        return validation_gate.validate_new_model(new_model, baseline, self.archive)

    def _load_baseline(self) -> BaselineModel | None:
        """Return the live model, or None if `force` is set or that model is absent or corrupt."""
        if self.force:
            return None
        try:
            return self.load_live_model()
        except InputError as error:
            # A corrupt live version must not block its own replacement.
            self._listener.on_baseline_unreadable(error)
            return None

    def _apply_table_updates(self, model: Model) -> Model:
        """Return a copy of `model` whose entity tables include the updates in Redis."""
        subscriber = EntityTableSubscriber(model.plan, model.tables, model.deriver.tables)
        return model.with_tables(subscriber.refresh_tables(self.registry.store))


@contextmanager
def open_publisher(
    settings: Settings, force: bool = False, listener: WorkflowListener | None = None
) -> Iterator[Publisher]:
    """Connect to Redis and yield a publisher.

    Args:
        settings: Source of the Redis connection parameters and the archive location.
        force: Whether to skip the validation gate.
        listener: Receives the publishing events. By default, they are ignored.

    Raises:
        BayesctrError: Redis is unreachable.
    """
    with open_store(settings) as store:
        registry = ModelRegistry(store)
        registry.list_versions()  # Fail before a long training run if Redis is unreachable.
        yield Publisher(registry, resolve_archive_uri(settings), force, listener)
