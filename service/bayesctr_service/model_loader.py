"""Hold the model that a worker serves, and keep it in sync with the registry's live version.

The served model combines three components: the *base model* as it was published, the current
entity tables, and the corrections (parameter deltas) that online learning has computed since then.
"""

import logging
import operator
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from bayesctr_common.errors import BayesctrError, InputError
from bayesctr_featurestore.online_store.entity_tables import EntityTableSubscriber
from bayesctr_featurestore.online_store.model_registry import (
    ModelRegistry,
    VersionListing,
    VersionRecord,
)
from bayesctr_featurestore.online_store.update_subscriber import UpdateSubscriber, wait_for_change
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_model import serialization
from bayesctr_model.corrections import Corrections, import_corrections
from bayesctr_model.model import Model
from bayesctr_service.background.low_priority_executor import LowPriorityExecutor
from bayesctr_service.background.thread import run_in_background

POLL_INTERVAL_SECONDS = 0.2
"""Time to wait after each check of the registry. A change notification ends the wait earlier."""

logger = logging.getLogger("bayesctr")


class ActiveModel(NamedTuple):
    """A model that is ready to serve requests.

    Attributes:
        version: Version number in the registry as a string, or "file" for a model file.
        revision: Number of online updates applied to that version.
        model: The model, with its current entity tables and online corrections.
    """

    version: str
    revision: int
    model: Model


class _LoadedVersion(NamedTuple):
    """A version's base model, and the subscribers to its corrections and its entity tables."""

    base_model: Model
    update_subscriber: UpdateSubscriber[Corrections]
    table_subscriber: EntityTableSubscriber


class ModelLoader:
    """Holder of the active model, which a background thread replaces atomically.

    A new model is loaded and validated while the previous one keeps serving. A request must read
    `active_model` only once, so that it uses one model throughout.

    Args:
        store: Redis store that holds the registry, or None to serve only a model that is passed
            to `activate_model`.

    Attributes:
        active_model: The model to serve, or None until one is loaded.
        last_error: Why the live version could not be loaded or updated in the last check of the
            registry, or None if that check succeeded.
        is_registry_empty: Whether the last check of the registry found no live version.
        version_listing: The registry's versions, as of the last successful `list_versions` call.
    """

    def __init__(self, store: RedisStore | None) -> None:
        self.active_model: ActiveModel | None = None
        self.last_error: str | None = None
        self.is_registry_empty = False
        self.version_listing = VersionListing(records={}, target_version=None, live_version=None)
        self._store = store
        self._attempted_record: VersionRecord | None = None
        """Registry record of the version that was most recently downloaded."""
        self._load_result: _LoadedVersion | str = ""
        """Result of downloading `_attempted_record`: the loaded version, or an error message."""
        self._active_components: tuple[object, ...] = (None, None, None)
        """The base model, entity tables and corrections from which `active_model` was built."""

    def activate_model(self, active_model: ActiveModel) -> None:
        """Prepare a model for requests, then start serving it.

        Args:
            active_model: Replacement for the current model.
        """
        model = active_model.model
        # Log only a new base model. An online update leaves `posterior` unchanged.
        if self.active_model is None or model.posterior is not self.active_model.model.posterior:
            level_count_text = f"{model.level_count:,}"
            logger.info("Serving model %s, with %s levels", active_model.version, level_count_text)
        model.prepare_for_requests()
        self.active_model = active_model

    def poll_registry_in_background(self) -> AbstractContextManager[None]:
        """Return a context manager that polls the registry, if there is one, in the background."""
        if self._store is None:
            return nullcontext()
        # Shutdown does not wait for the thread, which may be blocked in a Redis call.
        return run_in_background(partial(self._poll_registry, self._store), join_timeout_seconds=0)

    def _poll_registry(self, store: RedisStore, stop_event: threading.Event) -> None:
        """Call `load_live_version` until `stop_event` is set, storing its result in `last_error`.

        Each call follows a change notification from Redis, or a wait of `POLL_INTERVAL_SECONDS`.
        """
        last_change_id = b"0"  # The Redis stream ID that precedes all notifications.
        executor = LowPriorityExecutor()
        load_live_version = partial(self.load_live_version, store)
        while not stop_event.is_set():
            try:
                if self.active_model is None:
                    # Requests fail until a model is loaded, so use normal priority.
                    self._set_last_error(load_live_version())
                else:
                    self._set_last_error(executor.run_task(load_live_version))
                last_change_id = wait_for_change(store, last_change_id, POLL_INTERVAL_SECONDS)
            except Exception as error:
                # Keep serving the current model after any failure, including a MemoryError.
                if isinstance(error, BayesctrError):
                    self._set_last_error(str(error))
                else:
                    self._set_last_error(f"Loading a model failed: {error!r}.")
                stop_event.wait(POLL_INTERVAL_SECONDS)

    def _set_last_error(self, message: str | None) -> None:
        """Set `last_error` to `message`, and log `message` if it is a new error."""
        if message and message != self.last_error:
            logger.warning(message)
        self.last_error = message

    def load_live_version(self, store: RedisStore) -> str | None:
        """Activate the registry's live version, with its latest entity tables and online updates.

        Args:
            store: Redis store that holds the registry.

        Returns:
            An error message if there is no live version or its model is invalid, or else None.

        Raises:
            InputError: If the registry's data is corrupt or has an unsupported format version.
            RedisUnavailableError: If Redis is unreachable.
        """
        registry = ModelRegistry(store)
        listing = registry.list_versions()
        version = listing.live_version
        self.version_listing = listing
        self.is_registry_empty = version not in listing.records
        if version is None or self.is_registry_empty:
            return "No model is published. Run `bayesctr train LOG --publish`."

        # Compare records instead of version numbers, which restart at 1 if Redis loses its data.
        record = listing.records[version]
        if record != self._attempted_record:
            try:
                self._load_result = _download_version(registry, version, record)
            except InputError as error:
                self._load_result = str(error)
            self._attempted_record = record
        if isinstance(self._load_result, str):
            return self._load_result
        self._activate_latest_revision(store, version, self._load_result)
        return None

    def _activate_latest_revision(
        self, store: RedisStore, version: int, loaded_version: _LoadedVersion
    ) -> None:
        """Activate `version` with its latest entity tables and corrections, if it is still live."""
        model, update_subscriber, table_subscriber = loaded_version
        tables = table_subscriber.refresh_tables(store)
        if not update_subscriber.apply_updates():
            return  # Another version has become live. The next poll loads it.
        corrections = update_subscriber.corrections
        components = (model, tables, corrections)
        # Build a new model only if one of the components is a new object.
        if any(map(operator.is_not, components, self._active_components, strict=True)):
            model = model.with_tables(tables)
            if corrections:
                model = model.with_corrections(corrections)
        elif self.active_model:
            # `apply_updates` changed `corrections` in place, and the active model references them.
            model = self.active_model.model
        self.activate_model(ActiveModel(str(version), update_subscriber.revision, model))
        # Set `_active_components` last, so that the next poll rebuilds the model after an error.
        self._active_components = components


def _download_version(
    registry: ModelRegistry, version: int, record: VersionRecord
) -> _LoadedVersion:
    """Download and validate the model of `version`. Raise InputError if it is invalid."""
    model = registry.load_model(version, record, serialization.deserialize_model)
    return _LoadedVersion(
        base_model=model,
        update_subscriber=UpdateSubscriber(
            registry.store, version, partial(import_corrections, model.posterior)
        ),
        table_subscriber=EntityTableSubscriber(model.plan, model.tables, model.deriver.tables),
    )
