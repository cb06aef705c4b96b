"""Run the online learner while it holds the lease: restore its state, then join, train and commit.

The lease is a lock with a timeout in Redis. `bayesctr_featurestore.online_store` defines join
offset, watermark, corrections and target version.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import msgspec

from bayesctr_common.errors import InputError
from bayesctr_common.timestamps import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.online_store.feedback_status import LearningCounts
from bayesctr_featurestore.online_store.feedback_stream import FeedbackStream
from bayesctr_featurestore.online_store.learner_state import (
    ControlState,
    JoinCommit,
    LearnerStateStore,
    ModelCommit,
)
from bayesctr_featurestore.online_store.model_registry import ModelRegistry, VersionRecord
from bayesctr_featurestore.online_store.time_series import ActivityTotals
from bayesctr_featurestore.online_store.update_subscriber import UpdateSubscriber
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_model.corrections import Corrections, import_corrections
from bayesctr_model.model import Model
from bayesctr_model.serialization import deserialize_model
from bayesctr_trainer.online.archive_buffer import ArchiveBuffer
from bayesctr_trainer.online.click_joiner import ClickJoiner, JoinResult, JoinState
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.model_updater import ModelUpdater

EXCLUSION_REFRESH_SECONDS = 1
"""The cache lifetime of the archive's exclusions. A `ControlState` change also expires them."""

logger = logging.getLogger("bayesctr")


@dataclass(frozen=True, kw_only=True)
class LearnerOptions:
    """The configuration of the online learner.

    Attributes:
        archive_uri: The directory or object store URI of the archive.
        namespace: The Redis namespace, which is recorded as the owner of the archive.
        join_window_seconds: How long an impression waits for its click.
        retention_seconds: How long impression IDs are stored to detect duplicates and late clicks.
        archive_retention_days: The age at which archive files are deleted, or None to keep them.
        max_new_levels: The maximum number of values, unseen in training, for which the learner
            stores parameters. Corrections that are restored from Redis retain their capacity.
        ftrl: The hyperparameters of the optimizer.
    """

    archive_uri: str
    namespace: str
    join_window_seconds: float
    retention_seconds: float
    archive_retention_days: float | None
    max_new_levels: int
    ftrl: FtrlOptions


class Learner:
    """The online learner of the process that holds the lease.

    It updates the live version. After a publication or a rollback, it also replays joined rows into
    the target version, and makes that version live once it is up to date.

    After any error, discard the instance: its state may be ahead of the committed state.
    """

    def __init__(
        self, store: RedisStore, state_store: LearnerStateStore, options: LearnerOptions
    ) -> None:
        """Restore the committed state, and finalize or delete the previous learner's staged files.

        Args:
            store: The Redis namespace.
            state_store: The state store through which this process holds the lease.
            options: The learner's configuration.

        Raises:
            FencedError: If `state_store` does not hold the lease.
            InputError: If the archive cannot be read or written.
        """
        self._state_store = state_store
        self._registry = ModelRegistry(store)
        self._options = options

        self._archive = Archive(options.archive_uri)
        self._archive.claim_namespace(options.namespace)
        # Staged files are archive files with a temporary name. They are listed first, because after
        # `begin_lease_period` no learner can commit the listed files, so deleting them is safe.
        leftover_staged_paths = self._archive.list_staged_paths()
        state_json, unarchived_rows = state_store.begin_lease_period()
        join_state = msgspec.json.decode(state_json or "{}", type=JoinState)
        if join_state.last_committed_file:
            self._archive.finalize_file(join_state.last_committed_file)
        for path in leftover_staged_paths:
            self._archive.delete_file(path)

        self._buffer = ArchiveBuffer(
            self._archive,
            unarchived_rows,
            retention_microseconds=int(
                (options.archive_retention_days or 0) * MICROSECONDS_PER_DAY
            ),
        )
        self._buffer.check_writable()

        join_state.archive_uri = self._archive.redacted_uri
        join_state.last_join_offset = max(
            join_state.last_join_offset, self._buffer.last_join_offset
        )
        if not state_json:  # Redis is new or was emptied, so existing archive rows are not counted.
            join_state.initial_join_offset = join_state.last_join_offset
        self._initial_join_offset = join_state.initial_join_offset
        self._last_committed_file = join_state.last_committed_file
        self._joiner = ClickJoiner(
            stream=FeedbackStream(store),
            state=join_state,
            window_microseconds=int(options.join_window_seconds * MICROSECONDS_PER_SECOND),
            retention_microseconds=int(options.retention_seconds * MICROSECONDS_PER_SECOND),
            find_impressions=self._buffer.find_impressions,
        )
        for id_states in state_store.read_id_states():
            self._joiner.deduplication_table.import_states(id_states, join_state.retention_cutoff)

        # A second background thread would only take CPU time from training.
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._prefetched_join: JoinResult | None = None
        self._exclusions: list[Exclusion] = []
        self._next_exclusion_refresh_time = time.monotonic()

        # `_load_versions` sets these in the first step, and whenever the control state changes.
        self._control_state: ControlState | None = None
        self._learning_counts = LearningCounts()
        self._live_updater: ModelUpdater | None = None
        self._target_updater: ModelUpdater | None = None
        self._model_cache: dict[VersionRecord, Model] = {}

    def run_step(self, flush_archive: bool = False) -> bool:
        """Join the next events, train on the next rows, and commit if anything has changed.

        Args:
            flush_archive: Whether to write all buffered rows to the archive, as before a shutdown.

        Returns:
            Whether more events or rows are ready. If so, the next step should start immediately.

        Raises:
            FencedError: If this learner has lost the lease.
        """
        control_state = self._state_store.get_control_state()
        has_control_changed = control_state != self._control_state
        if has_control_changed:
            self._load_versions(control_state)

        default_click_rate = (
            self._live_updater.model.training.click_rate if self._live_updater else 0
        )
        join_result = self._prefetched_join or self._joiner.join_events(default_click_rate)
        if join_result.rows is not None:
            self._buffer.append_rows(join_result.rows)

        # While this thread trains, the background thread writes a file and joins the next events.
        staging_future = self._executor.submit(
            self._buffer.stage_file_if_due, immediately=flush_archive
        )
        join_future = None
        if join_result.has_backlog:
            join_future = self._executor.submit(self._joiner.join_events, default_click_rate)

        active_updaters = self._list_lagging_updaters(control_state)
        totals = ActivityTotals.from_totals(
            [self._learn_next_rows(updater) for updater in active_updaters]
        )
        lagging_updaters = self._list_lagging_updaters(control_state)
        self._learning_counts.is_catching_up = bool(lagging_updaters)
        completes_switch = (
            self._target_updater is not None and self._target_updater not in lagging_updaters
        )
        if completes_switch:
            self._live_updater = self._target_updater
            self._target_updater = None

        staged_file = staging_future.result()
        if staged_file:
            self._last_committed_file = staged_file  # The commit below records this file.
        if has_control_changed or join_result.has_changes or active_updaters or staged_file:
            self._commit_step(
                control_state,
                join_result,
                totals,
                is_archived=staged_file is not None,
                completes_switch=completes_switch,
            )
        # The background join reads the buffer, so it must finish before the buffer is cleared.
        self._prefetched_join = join_future.result() if join_future else None
        if staged_file:
            self._buffer.finalize_file(staged_file)
        return join_result.has_backlog or bool(lagging_updaters)

    def _list_lagging_updaters(self, control_state: ControlState) -> list[ModelUpdater]:
        """Return the updaters that have joined rows left to learn, or none while paused."""
        if control_state.is_paused:
            return []
        return [
            updater
            for updater in (self._live_updater, self._target_updater)
            if updater and updater.watermark < self._buffer.last_join_offset
        ]

    def _learn_next_rows(self, updater: ModelUpdater) -> ActivityTotals:
        """Advance `updater` by one chunk of rows, with the current entity tables and exclusions."""
        updater.refresh_entity_tables(self._registry.store)
        if time.monotonic() >= self._next_exclusion_refresh_time:
            self._exclusions = list(self._archive.list_exclusions().values())
            self._next_exclusion_refresh_time = time.monotonic() + EXCLUSION_REFRESH_SECONDS
        return updater.learn_next_rows(self._buffer, self._exclusions, self._learning_counts)

    def _commit_step(
        self,
        control_state: ControlState,
        join_result: JoinResult,
        totals: ActivityTotals,
        *,
        is_archived: bool,
        completes_switch: bool,
    ) -> None:
        """Store `join_result`, the counters and the live version's corrections in Redis.

        `is_archived` is true if this step wrote the buffered rows to a staged file.
        `completes_switch` is true if this commit makes the target version live.
        """
        join_state = join_result.state
        join_state.last_committed_file = self._last_committed_file
        join_commit = JoinCommit(
            state_json=_to_json(join_state),
            counts_json=_to_json(join_state.counts),
            read_cursor=str(join_state.read_cursor),
            release_cursor=str(join_state.release_cursor),
            retention_cutoff=str(max(join_state.retention_cutoff, 0)),
            freed_bytes=join_result.freed_bytes,
            is_archived=is_archived,
        )
        unarchived_rows = b""
        if join_result.rows is not None and not is_archived:
            unarchived_rows = self._buffer.serialize_newest_rows()

        model_commit = ModelCommit(counts_json=_to_json(self._learning_counts), totals=totals)
        snapshot_parts: list[bytes] = []
        delta_parts: list[bytes] = []
        if updater := self._live_updater:
            snapshot_parts, delta_parts = updater.export_corrections()
            model_commit.version = str(updater.version)
            model_commit.epoch = updater.epoch
            model_commit.revision = updater.revision
            model_commit.watermark = str(updater.watermark)
            model_commit.completes_switch = completes_switch

        is_model_committed = self._state_store.commit_step(
            generation=control_state.generation,
            join=join_commit,
            id_states=join_result.id_states,
            unarchived_rows=unarchived_rows,
            model=model_commit,
            snapshot_parts=snapshot_parts,
            delta_parts=delta_parts,
        )
        if not is_model_committed:
            self._control_state = None  # The next step reloads the committed corrections.
        elif completes_switch:
            self._control_state = control_state._replace(is_switching=False)
            logger.info(
                "Version %s has replayed the recent feedback, and is live", model_commit.version
            )

    def _load_versions(self, control_state: ControlState) -> None:
        """Reload the counters, and create updaters for the live version and the target version."""
        records, target_version, live_version = self._registry.list_versions()
        self._control_state = control_state
        self._live_updater = None
        self._target_updater = None
        self._next_exclusion_refresh_time = time.monotonic()
        counts_json = self._state_store.get_learning_counts()
        self._learning_counts = msgspec.json.decode(counts_json or "{}", type=LearningCounts)
        self._learning_counts.counted_watermark = max(
            self._learning_counts.counted_watermark, self._initial_join_offset
        )

        if not control_state.is_switching:
            target_version = None
        # Evict the cached models of all other versions.
        active_records = [
            record
            for version, record in records.items()
            if version in (live_version, target_version)
        ]
        self._model_cache = {
            record: model for record, model in self._model_cache.items() if record in active_records
        }
        if live_version in records:
            self._live_updater = self._try_create_updater(
                live_version, records[live_version], is_live=True
            )
        if target_version in records:
            self._target_updater = self._try_create_updater(
                target_version, records[target_version], is_live=False
            )

    def _try_create_updater(
        self, version: int, record: VersionRecord, is_live: bool
    ) -> ModelUpdater | None:
        """Create an updater, or record the `InputError` and return None if loading fails.

        The error is not raised, because joining and archiving must continue without a model.
        """
        try:
            updater = self._create_updater(version, record, is_live)
        except InputError as error:
            logger.warning(error)
            self._learning_counts.model_load_error = str(error)
            return None
        self._learning_counts.model_load_error = None
        return updater

    def _create_updater(self, version: int, record: VersionRecord, is_live: bool) -> ModelUpdater:
        """Load `version` with its committed corrections if `is_live`, or else with empty ones."""
        if record not in self._model_cache:
            self._model_cache[record] = self._registry.load_model(
                version, record, deserialize_model
            )
        model = self._model_cache[record]

        subscriber = UpdateSubscriber(
            self._registry.store, version, partial(import_corrections, model.posterior)
        )
        if is_live:
            subscriber.apply_updates()
        corrections = subscriber.corrections or Corrections.create_empty(
            model.posterior, self._options.max_new_levels
        )
        updater = ModelUpdater(
            version=version,
            model=model.with_corrections(corrections._replace(l1_penalty=self._options.ftrl.l1)),
            published_at_microseconds=int(record.published_at * MICROSECONDS_PER_SECOND),
            ftrl=self._options.ftrl,
        )
        if subscriber.watermark:
            updater.watermark = subscriber.watermark
        updater.revision = subscriber.revision
        return updater


def _to_json(value: msgspec.Struct) -> str:
    return msgspec.json.encode(value).decode()
