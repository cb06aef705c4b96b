"""Store the online learner's state in Redis, under a lease that only one learner can hold.

A commit is one atomic script, so a crash neither loses nor repeats an event. Two counters guard it:

- The fencing counter is set to a random value by `begin_lease_period`, and incremented by each
  commit. A commit whose counter differs from the stored one changes nothing. The comparison stops a
  learner that has lost the lease, or whose earlier commits Redis has lost.
- The generation is incremented by each operator command, accepted publication and rollback. A
  commit from an older generation stores its join results but not its model update, which the
  learner then repeats.

A step is one iteration of the learner: it joins clicks to impressions, trains, and commits. The
package docstring defines stream offset, join offset, watermark and corrections.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.online_store import learner_scripts
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.online_store.time_series import ActivityTotals
from bayesctr_featurestore.redis_client.client import RedisStore

LEASE_SECONDS = 5
_STAGED_SNAPSHOT_TTL_SECONDS = 600
_ID_STATES_PAGE_SIZE = 64
_FENCING_COUNTER_BIT_COUNT = 48


class FencedError(BayesctrError):
    """The learner's in-memory state is stale, so it must not commit."""

    def __init__(self) -> None:
        super().__init__("The learner's lease has expired, or Redis has lost commits.")


class ControlState(NamedTuple):
    """The effect of the operator's commands on the learner.

    Attributes:
        generation: A counter that each command, accepted publication and rollback increments.
        is_paused: Whether model updates are paused. Events are still joined and archived.
        is_switching: Whether the target version is waiting to become live.
    """

    generation: int
    is_paused: bool
    is_switching: bool


class JoinCommit(msgspec.Struct, kw_only=True):
    """The join results of one learner step, as `COMMIT_SCRIPT` reads them.

    Offsets are decimal strings, because Lua rounds a number to 14 digits when it formats it.

    Attributes:
        state_json: The `JoinState`, as JSON.
        counts_json: The `JoinCounts`, as JSON.
        read_cursor: The stream offset of the last entry that was read.
        release_cursor: The stream offset of the last entry whose join window has ended. The commit
            removes that entry and all earlier ones from the stream.
        retention_cutoff: The stream offset before which `RedisKey.ID_STATES` is trimmed.
        freed_bytes: The total size of the stream entries that this commit removes.
        is_archived: Whether the rows in `RedisKey.UNARCHIVED_ROWS` are now in an archive file, so
            that the commit deletes that list.
    """

    state_json: str
    counts_json: str
    read_cursor: str
    release_cursor: str
    retention_cutoff: str
    freed_bytes: int
    is_archived: bool


class ModelCommit(msgspec.Struct, kw_only=True):
    """The model update of one learner step, as `COMMIT_SCRIPT` reads it.

    Attributes:
        counts_json: The `LearningCounts`, as JSON.
        totals: The impressions, clicks and losses to add to the status page's timeline.
        version: The live version as a decimal string, or "" if the learner has no model.
        epoch: A random token. When it changes, subscribers reload all corrections.
        revision: The number of commits that have changed the corrections.
        watermark: The join offset up to which the corrections were learned, as a decimal string.
        completes_switch: Whether this commit makes the target version live.
        snapshot_part_count: The number of staged snapshot parts. `commit_step` sets it.
    """

    counts_json: str
    totals: ActivityTotals
    version: str = ""
    epoch: str = ""
    revision: int = 0
    watermark: str = ""
    completes_switch: bool = False
    snapshot_part_count: int = 0


class LearnerStateStore:
    """One process's access to the learner's lease, control state and committed state."""

    def __init__(self, store: RedisStore) -> None:
        """Access the state in the Redis namespace `store`, with a new random lease token."""
        self._store = store
        self._lease_token = secrets.token_hex(8)
        self._fencing_counter = 0

    def send_command(self, command: Literal["pause", "resume", "reset"]) -> None:
        """Apply an operator's command. This does not need the lease or a running learner.

        Args:
            command: "pause" stops model updates, and "resume" restarts them. "reset" discards the
                corrections, and the learner continues with the rows that are joined afterward.
        """
        self._store.run_script(learner_scripts.SEND_COMMAND_SCRIPT, command)

    def get_control_state(self) -> ControlState:
        """Return the current effect of the operator's commands."""
        with self._store.open_client() as client:
            generation, is_paused, is_switching = client.hmget(
                self._store.build_key(RedisKey.CONTROL), ("generation", "paused", "switching")
            )
        return ControlState(
            generation=int(generation or 0),
            is_paused=bool(is_paused),
            is_switching=bool(is_switching),
        )

    def acquire_lease(self, duration_seconds: float = LEASE_SECONDS) -> bool:
        """Acquire the lease if it is available, or renew it if this instance holds it.

        Args:
            duration_seconds: The time until the lease expires. It must be positive.

        Returns:
            Whether this instance holds the lease.
        """
        duration_milliseconds = int(1000 * duration_seconds)
        return bool(
            self._store.run_script(
                learner_scripts.ACQUIRE_LEASE_SCRIPT, self._lease_token, duration_milliseconds
            )
        )

    def release_lease(self) -> None:
        """Delete the lease, unless another learner holds it."""
        self._store.run_script(learner_scripts.RELEASE_LEASE_SCRIPT, self._lease_token)

    def report_failure(self, error_message: str) -> None:
        """Record an error and make the lease available to any learner, if this instance holds it.

        The lease key is not deleted. Without that key, publishing would assume that no learner is
        running, and would make a new version live without replaying the recent feedback.

        Args:
            error_message: The reason that GET /status shows for the state `failing`.
        """
        self._store.run_script(
            learner_scripts.REPORT_FAILURE_SCRIPT, self._lease_token, error_message
        )

    def begin_lease_period(self) -> tuple[bytes | None, list[bytes]]:
        """Set a new fencing counter, and read the committed join results.

        Call this after acquiring the lease. No earlier learner can commit afterward.

        Returns:
            The `JoinState` as JSON (None if nothing was ever committed), and the serialized data
            frames of the rows that are in no archive file yet.

        Raises:
            FencedError: If this instance does not hold the lease.
        """
        self._fencing_counter = secrets.randbits(_FENCING_COUNTER_BIT_COUNT)
        result = self._store.run_script(
            learner_scripts.BEGIN_LEASE_PERIOD_SCRIPT, self._lease_token, self._fencing_counter
        )
        if not result:
            raise FencedError
        state_json, unarchived_rows = result
        return state_json, unarchived_rows

    def get_join_state(self) -> bytes | None:
        """Return the committed `JoinState` as JSON, or None if there is none."""
        return self._get_hash_field(RedisKey.JOIN_STATE, "state")

    def get_learning_counts(self) -> bytes | None:
        """Return the committed `LearningCounts` as JSON, or None if there are none."""
        return self._get_hash_field(RedisKey.SUMMARY, "learning")

    def read_id_states(self) -> Iterator[bytes]:
        """Yield the committed changes to the deduplication table in chunks, oldest first."""
        key = self._store.build_key(RedisKey.ID_STATES)
        start_id = "-"
        with self._store.open_client() as client:
            while page := client.xrange(key, start_id, count=_ID_STATES_PAGE_SIZE):
                yield b"".join(fields[b"records"] for _, fields in page)
                last_id, _ = page[-1]
                start_id = f"({last_id.decode()}"  # "(" makes the bound exclusive.

    def commit_step(
        self,
        *,
        generation: int,
        join: JoinCommit,
        id_states: bytes,
        unarchived_rows: bytes,
        model: ModelCommit,
        snapshot_parts: Sequence[bytes],
        delta_parts: Sequence[bytes],
    ) -> bool:
        """Store the results of one learner step atomically.

        Args:
            generation: The control generation that the learner read at the start of the step.
            join: The new cursors and counters of the join.
            id_states: The changed entries of the deduplication table, serialized.
            unarchived_rows: The step's joined rows, serialized, or `b""` if the step joined no rows
                or wrote them to an archive file.
            model: The learning counters, and the new metadata of the corrections.
            snapshot_parts: Serialized chunks of all corrections, which replace the list
                `RedisKey.CORRECTIONS`. If there are none, that list is retained.
            delta_parts: Serialized chunks of the changed corrections, to append to that list.

        Returns:
            True if everything was stored. False if only the join results were stored, because
            `generation` is no longer current or the staged snapshot was incomplete.

        Raises:
            FencedError: If the lease or the fencing counter has changed. Nothing was stored.
        """
        # A snapshot is uploaded part by part, because one large command would block Redis.
        staging_key = f"draft:{secrets.token_hex(8)}"
        for part_index, part in enumerate(snapshot_parts):
            self._store.run_script(
                learner_scripts.STAGE_SNAPSHOT_PART_SCRIPT,
                self._lease_token,
                part_index,
                part,
                _STAGED_SNAPSHOT_TTL_SECONDS,
                extra_keys=[staging_key],
            )
        model = msgspec.structs.replace(model, snapshot_part_count=len(snapshot_parts))
        outcome = self._store.run_script(
            learner_scripts.COMMIT_SCRIPT,
            self._lease_token,
            self._fencing_counter,
            generation,
            id_states,
            unarchived_rows,
            msgspec.json.encode(join),
            msgspec.json.encode(model),
            *delta_parts,
            extra_keys=[staging_key],
        )
        if outcome == b"fenced":
            raise FencedError
        self._fencing_counter += 1
        return bool(outcome == b"committed")

    def _get_hash_field(self, key: RedisKey, field: str) -> bytes | None:
        with self._store.open_client() as client:
            value: bytes | None = client.hget(self._store.build_key(key), field)
        return value
