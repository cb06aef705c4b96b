"""Report the state and the counters of online learning, for GET /status and GET /metrics.

The learner stores `JoinCounts` and `LearningCounts` with each commit. `read_feedback_status` merges
them into a `FeedbackStatus`, whose fields declare each counter's public name, description and
Prometheus type. Counters are matched by their stored names: `JoinCounts.expired_events` is stored
as "expired", so it is reported as `FeedbackStatus.expired`. The exception is
`FeedbackStatus.waiting`, which adds the unread events to the stored "waiting".
"""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, get_type_hints

import msgspec
from msgspec import Meta, Struct, field

from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.lua_script import LuaScript

_READ_SCRIPT = LuaScript(
    keys=[
        RedisKey.SUMMARY,
        RedisKey.EVENTS,
        RedisKey.EVENT_COUNTS,
        RedisKey.JOIN_STATE,
        RedisKey.CORRECTIONS_INFO,
        RedisKey.CONTROL,
        RedisKey.LEASE,
        RedisKey.LIVE_VERSION,
    ],
    body="""
    local seconds, microseconds = unpack(redis.call('TIME'))
    -- The lag is the age of the oldest unread stream entry. 'head' is the stream offset of the last
    -- entry that the learner has read, and '(' makes that bound exclusive.
    local read_cursor = redis.call('HGET', join_state_key, 'head') or 0
    local start_id = '(' .. read_cursor .. '-0'
    local oldest_unread_entry = redis.call('XRANGE', events_key, start_id, '+', 'COUNT', 1)[1]
    local lag_microseconds = 0
    if oldest_unread_entry then
        local stream_offset = tonumber(oldest_unread_entry[1]:match('%d+'))
        lag_microseconds = seconds * 1e6 + microseconds - stream_offset
    end
    return {
        redis.call('HMGET', summary_key, 'join', 'learning', 'problem'),
        redis.call('HMGET', event_counts_key, 'accepted', 'bytes'),
        redis.call('HMGET', control_key, 'paused', 'switching'),
        lag_microseconds,
        redis.call('HGET', corrections_info_key, 'revision') or 0,
        redis.call('EXISTS', lease_key),
        redis.call('EXISTS', live_version_key),
    }
    """,
)


class JoinCounts(Struct):
    """The counters of the click join, as stored in Redis.

    Attributes:
        read_events: Events read from the feedback stream.
        pending_impressions: Impressions whose join window has not ended yet.
        duplicate_events: Events dropped because one of the same type and ID arrived earlier.
        unmatched_clicks: Clicks whose impression did not arrive within the join window, or whose
            impression's archive file has been deleted.
        late_clicks: Clicks that arrived after their impression was labeled as a non-click.
        expired_events: Events dropped because they were older than the retention period on arrival.
        corrupt_events: Events in stream entries with an invalid checksum.
        has_click_outage: Whether clicks have stopped arriving while impressions continue.
    """

    read_events: int = field(name="read", default=0)
    pending_impressions: int = field(name="waiting", default=0)
    duplicate_events: int = field(name="duplicates", default=0)
    unmatched_clicks: int = field(name="unmatched_clicks", default=0)
    late_clicks: int = field(name="late_clicks", default=0)
    expired_events: int = field(name="expired", default=0)
    corrupt_events: int = field(name="damaged", default=0)
    has_click_outage: bool = field(name="clicks_have_stopped", default=False)


class LearningCounts(Struct):
    """The counters of the model updates, as stored in Redis.

    Attributes:
        learned_impressions: Impressions that a model version has learned from.
        learned_clicks: Clicks that a model version has learned from.
        skipped_impressions: Impressions not learned because they precede the point from which a
            new version learns: the end of its training data, or its publication.
        skipped_clicks: Clicks not learned, for the same reason as `skipped_impressions`.
        excluded_impressions: Impressions not learned because of an exclusion or a click outage.
        counted_watermark: The join offset (the time of labeling) up to which rows are included in
            these counters. A version that replays those rows does not count them again.
        is_catching_up: Whether a version still has joined rows to process.
        model_load_error: The reason why the learner could not load a version, if any.
        decayed_sums: The impression count, total log-loss, predicted clicks and actual clicks of
            the learned rows. They decay exponentially, so they describe recent impressions.
    """

    learned_impressions: int = field(name="learned_impressions", default=0)
    learned_clicks: int = field(name="learned_clicks", default=0)
    skipped_impressions: int = field(name="skipped_impressions", default=0)
    skipped_clicks: int = field(name="skipped_clicks", default=0)
    excluded_impressions: int = field(name="excluded", default=0)
    counted_watermark: int = field(name="counted_through", default=0)
    is_catching_up: bool = field(name="is_behind", default=False)
    model_load_error: str | None = field(name="refusal", default=None)
    decayed_sums: tuple[float, float, float, float] = field(name="recent", default=(0, 0, 0, 0))


def _describe_counter(description: str) -> Meta:
    """Annotate a field of `FeedbackStatus` that is exported as a Prometheus counter."""
    return Meta(description=description, extra={"metric_kind": "counter"})


def _describe_gauge(description: str) -> Meta:
    """Annotate a field of `FeedbackStatus` that is exported as a Prometheus gauge."""
    return Meta(description=description, extra={"metric_kind": "gauge"})


# The field names are public: they are JSON keys and the suffixes of Prometheus metric names.
class FeedbackStatus(Struct):
    """The state of online learning. Counters are cumulative across restarts and model versions."""

    state: Annotated[str, Meta(description="`learning` in normal operation.")]
    reason: Annotated[str | None, Meta(description="Explains a state other than `learning`.")]
    accepted: Annotated[int, _describe_counter("Events stored by POST /feedback.")] = 0
    unread: Annotated[int, Meta(description="Stored events that the learner has not read.")] = 0
    waiting: Annotated[
        int, _describe_gauge("Unread events, plus impressions within their join window.")
    ] = 0
    learned_impressions: Annotated[int, _describe_counter("Impressions learned.")] = 0
    learned_clicks: Annotated[int, _describe_counter("Clicks learned.")] = 0
    skipped_impressions: Annotated[
        int,
        _describe_counter("Impressions archived but not learned, as they predate a new version."),
    ] = 0
    skipped_clicks: Annotated[
        int, _describe_counter("Clicks archived but not learned, as they predate a new version.")
    ] = 0
    duplicates: Annotated[int, _describe_counter("Events dropped as duplicates.")] = 0
    unmatched_clicks: Annotated[int, _describe_counter("Clicks without an impression.")] = 0
    late_clicks: Annotated[int, _describe_counter("Clicks that corrected a non-click.")] = 0
    expired: Annotated[int, _describe_counter("Events older than the retention period.")] = 0
    excluded: Annotated[
        int, _describe_counter("Impressions archived, but excluded from learning.")
    ] = 0
    damaged: Annotated[int, _describe_counter("Events that were corrupt when read from Redis.")] = 0
    revision: Annotated[int, Meta(description="The committed revision of the live version.")] = 0
    lag_seconds: Annotated[float, _describe_gauge("The age of the oldest unread event.")] = 0
    stream_used: Annotated[
        float, _describe_gauge("The size of the feedback stream, as a fraction of its limit.")
    ] = 0
    logloss: Annotated[
        float | None,
        _describe_gauge("The log loss of recent impressions, each predicted before learning it."),
    ] = None
    calibration: Annotated[
        float | None,
        _describe_gauge("Predicted clicks divided by actual clicks, for recent impressions."),
    ] = None

    @property
    def has_current_counters(self) -> bool:
        """Whether the counters were read from Redis.

        In the states "off" and "no_redis", which the service sets, only `state` and `reason` are
        current.
        """
        return self.state not in ("off", "no_redis")


class FeedbackMetric(NamedTuple):
    """A field of `FeedbackStatus` that is exported to Prometheus.

    Attributes:
        name: The field's name. The metric is `bayesctr_feedback_NAME`, plus `_total` for a counter.
        kind: The Prometheus metric type.
        description: The metric's help text.
    """

    name: str
    kind: Literal["counter", "gauge"]
    description: str


def _find_metrics(kind: Literal["counter", "gauge"]) -> Iterator[FeedbackMetric]:
    """Yield the fields of `FeedbackStatus` that are annotated as metrics of type `kind`."""
    for name, annotation in get_type_hints(FeedbackStatus, include_extras=True).items():
        for metadata in getattr(annotation, "__metadata__", ()):
            if metadata.extra == {"metric_kind": kind}:
                yield FeedbackMetric(name, kind, metadata.description)


FEEDBACK_METRICS = (*_find_metrics("counter"), *_find_metrics("gauge"))


def read_feedback_status(store: RedisStore, stream_max_bytes: int) -> FeedbackStatus:
    """Read the state and the counters of online learning from Redis, atomically.

    Args:
        store: The Redis namespace.
        stream_max_bytes: The size limit of the feedback stream, for `stream_used`.

    Returns:
        The status. The learner's counters are those of its last commit.
    """
    (
        (join_json, learning_json, last_error),
        (accepted_event_count, stream_bytes),
        (is_paused, is_switching),
        lag_microseconds,
        revision,
        has_learner,
        has_live_model,
    ) = store.run_script(_READ_SCRIPT)
    join_counts = msgspec.json.decode(join_json or "{}", type=JoinCounts)
    learning_counts = msgspec.json.decode(learning_json or "{}", type=LearningCounts)

    reason: str | None
    if not has_learner:
        state, reason = "no_learner", "Run `bayesctr update`."
    elif last_error:
        state, reason = "failing", last_error.decode()
    elif learning_counts.model_load_error:
        state, reason = "failing", learning_counts.model_load_error
    elif is_paused:
        state, reason = "paused", "Events are archived. Run `bayesctr learning resume`."
    elif not has_live_model:
        state, reason = "no_model", "Events are archived. Run `bayesctr train LOG --publish`."
    elif join_counts.has_click_outage:
        state, reason = "no_clicks", "No clicks are arriving. Check the click tracker."
    elif learning_counts.is_catching_up or is_switching:
        state, reason = "catching_up", "A model version is replaying archived feedback."
    else:
        state, reason = "learning", None

    accepted_event_count = int(accepted_event_count or 0)
    unread_event_count = max(accepted_event_count - join_counts.read_events, 0)
    impression_sum, loss_sum, predicted_click_sum, click_sum = learning_counts.decayed_sums
    stored_counters = msgspec.to_builtins(join_counts) | msgspec.to_builtins(learning_counts)
    return msgspec.structs.replace(
        # `convert` ignores the stored names that are not fields of `FeedbackStatus`.
        msgspec.convert({"state": state, "reason": reason, **stored_counters}, FeedbackStatus),
        accepted=accepted_event_count,
        unread=unread_event_count,
        waiting=unread_event_count + join_counts.pending_impressions,
        revision=int(revision),
        lag_seconds=max(lag_microseconds, 0) / MICROSECONDS_PER_SECOND,
        stream_used=int(stream_bytes or 0) / stream_max_bytes,
        logloss=loss_sum / impression_sum if impression_sum else None,
        calibration=predicted_click_sum / click_sum if click_sum else None,
    )
