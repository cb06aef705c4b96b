"""List the Redis keys of a namespace, and describe their contents.

Key names and hash fields are stored in users' Redis servers, so they must not change. Besides the
fixed keys in `RedisKey`, these keys have a variable suffix:

    chunk:UPLOAD_ID:INDEX   One chunk of a model file (`model_registry`).
    receipt:UPLOAD_ID       The version assigned to an upload; it expires (`model_registry`).
    draft:TOKEN             A snapshot of corrections that is not committed yet; it expires
                            (`learner_state`).
    entities:KEY_COLUMN     A hash of updated entity table rows (`entity_tables`).
    reported:TOKEN          The sequence number of a worker's last traffic report; it expires
                            (`time_series`).

The package docstring defines stream offset, watermark and corrections.
"""

from enum import StrEnum


class RedisKey(StrEnum):
    """The name of a Redis key, without the namespace prefix.

    A Lua script refers to a key by its member name: `LIVE_VERSION` is `live_version_key`.
    """

    # The model registry.
    FORMAT_VERSION = "format"
    """The `KEY_FORMAT_VERSION` of the release that last published a model."""
    VERSION_COUNTER = "last_version"
    """The highest model version that has been assigned."""
    VERSIONS = "versions"
    """A hash from model version to `VersionRecord`, as JSON."""
    TARGET_VERSION = "wanted"
    """The version that was last published or rolled back to. A rejected version does not count."""
    LIVE_VERSION = "live"
    """The version that the replicas serve."""
    STARTUP_CHECKSUM = "started_with"
    """The SHA-256 digest of the model file that `bayesctr up --model` last published."""
    ENTITIES_REVISION = "entities_revision"
    """A random token that changes after every update of an entity table."""

    # The feedback stream.
    EVENTS = "events"
    """A stream with one entry for each batch of events. Its fields are `heads` and `body`."""
    EVENT_COUNTS = "events_counts"
    """A hash of the feedback stream's counters.

    last      The newest stream offset.
    bytes     The stream's current size in bytes.
    accepted  The number of events ever appended.
    """

    # The learner's committed state.
    LEASE = "lease"
    """The random token of the learner that may commit, or `failed` after an error. It expires."""
    JOIN_STATE = "joined"
    """A hash of the state of the join of clicks to impressions.

    commits   The fencing counter, which detects a stale learner (see `learner_state`).
    state     The `JoinState`, as JSON.
    head      The read cursor: the stream offset of the last entry that was read.
    """
    ID_STATES = "ids"
    """A stream of changes to the learner's deduplication table of impression IDs.

    It is trimmed to the retention period.
    """
    UNARCHIVED_ROWS = "unarchived"
    """A list of data frames, in Arrow IPC format, of joined rows that are in no archive file."""
    CORRECTIONS = "corrections"
    """A list of the live version's corrections, in serialized chunks that are called parts.

    The parts of a full snapshot come first, and then the parts of the deltas since that snapshot.
    """
    CORRECTIONS_INFO = "learned"
    """A hash of metadata for the list `CORRECTIONS`.

    epoch         A random token that changes when subscribers must reload the whole list.
    revision      The number of commits that have changed the corrections.
    through       The watermark of the corrections.
    first         The sequence number of the first part in the list (see `update_subscriber`).
    first_change  The sequence number of the first delta part.
    """
    CONTROL = "control"
    """A hash of the operator's commands to the learner.

    generation  A counter that each command, accepted publication and rollback increments.
    paused      Present while learning is paused.
    switching   Present while the target version is waiting to become live.
    """
    SUMMARY = "summary"
    """A hash of the learner's counters for GET /status.

    join      The `JoinCounts`, as JSON.
    learning  The `LearningCounts`, as JSON.
    problem   The learner's last error, until the next commit that stores `learning`.
    """
    NOTIFICATIONS = "changed"
    """A stream with one entry, which is replaced to notify the replicas of a change."""

    # The time series for the status page.
    TIMELINE = "timeline"
    """A hash of ring buffers.

    since               The time at which recording began, in seconds since 1970.
    STEP_SECONDS:INDEX  The `Period` at INDEX in the ring buffer with that resolution, as JSON.
    """
    VERSION_SWITCHES = "went_live"
    """A list of the most recent `VersionSwitch` records, as JSON, newest first."""
