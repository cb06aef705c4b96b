"""Build the response of GET /overview, which the status page polls for its data."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct, field

from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_featurestore.online_store.model_registry import VersionListing, VersionState
from bayesctr_featurestore.online_store.time_series import (
    TIME_SPANS,
    ActivityTotals,
    Period,
    Timeline,
    TimeSpan,
    VersionSwitch,
    read_timeline,
)
from bayesctr_featurestore.redis_client.client import RedisUnavailableError
from bayesctr_featurestore.spec.execution_plan import ValueType
from bayesctr_service.http.schemas import DrawCount, LevelCount, ModelRevision, ModelVersion
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from bayesctr_service.routes.feedback import FeedbackHandler
from bayesctr_service.status_page.accuracy import (
    IntervalEstimate,
    RecentMetrics,
    summarize_recent_accuracy,
)
from bayesctr_service.status_page.health_checks import HealthCheckResult, run_health_checks


class ModelInput(Struct):
    """A JSON key that the model reads from a request, and the type of its value."""

    name: Annotated[str, Meta(description="JSON key in a context or candidate.")]
    value_type: Annotated[ValueType, Meta(description="How the value is parsed.")] = field(
        name="reading"
    )


class ModelOverview(Struct):
    """The model that this worker is serving."""

    version: ModelVersion
    revision: ModelRevision
    preset: Annotated[str, Meta(description="Preset with which the model was trained.")]
    level_count: LevelCount = field(name="levels")
    draw_count: DrawCount = field(name="draws")
    training_row_count: Annotated[int, Meta(description="Number of training rows.")] = field(
        name="trained_rows"
    )
    training_click_rate: Annotated[float, Meta(description="Click rate in training.")] = field(
        name="trained_click_rate"
    )
    inputs: list[ModelInput] = field(name="columns")


class VersionOverview(Struct):
    """A model version in the registry."""

    version: Annotated[int, Meta(description="Version number.")]
    state: Annotated[
        VersionState,
        Meta(
            description="`live` is being served. `wanted` is the target version, which becomes "
            "live once it has learned the archived feedback. `refused` was rejected by the "
            "validation gate. `kept` is retained for a rollback."
        ),
    ]
    published_at: Annotated[float, Meta(description="Time of publication, in Unix seconds.")]
    note: Annotated[str, Meta(description="Description that was stored with the version.")]
    gate_summary: Annotated[
        str, Meta(description="Result of the validation gate; empty if the gate did not run.")
    ] = field(name="verdict")


class Overview(Struct):
    """Data of the status page. `recent` and `timeline` are null if Redis cannot be read."""

    health: Annotated[
        list[HealthCheckResult],
        Meta(description="Health check results, with the most severe first.", min_length=1),
    ]
    model: Annotated[ModelOverview | None, Meta(description="Null until a model is loaded.")]
    versions: Annotated[
        list[VersionOverview], Meta(description="Versions in the registry, with the newest first.")
    ]
    feedback: FeedbackStatus
    recent_metrics: RecentMetrics | None = field(name="recent")
    timeline: Timeline | None


OVERVIEW_SCHEMA_NAMES: dict[type, str] = {
    Overview: "Overview",
    HealthCheckResult: "Finding",
    ModelOverview: "ServedModel",
    ModelInput: "Column",
    VersionOverview: "Version",
    RecentMetrics: "Recent",
    ActivityTotals: "Sums",
    IntervalEstimate: "Estimate",
    Timeline: "Timeline",
    Period: "Period",
    VersionSwitch: "Switch",
}
"""Public OpenAPI schema name of each struct that only GET /overview uses."""


async def build_overview(
    model_loader: ModelLoader, feedback_handler: FeedbackHandler, span: TimeSpan
) -> Overview:
    """Collect the data of the status page.

    Args:
        model_loader: Source of the active model and the registry's versions.
        feedback_handler: Reader of the feedback status and the timeline in Redis.
        span: Length and resolution of the timeline to return.

    Returns:
        The overview. Its `recent_metrics` and `timeline` are None if they could not be read from
        Redis.
    """
    feedback_status = await feedback_handler.get_status()
    recent_metrics = None
    timeline = None
    if feedback_status.has_current_counters:
        with suppress(RedisUnavailableError):
            # `recent_metrics` always comes from the one-hour timeline, regardless of `span`.
            last_hour_timeline = await feedback_handler.query_redis(read_timeline, TIME_SPANS["1h"])
            recent_metrics = summarize_recent_accuracy(last_hour_timeline)
            timeline = await feedback_handler.query_redis(read_timeline, span)
    active_model = model_loader.active_model
    return Overview(
        health=run_health_checks(model_loader, feedback_status, recent_metrics),
        model=_build_model_overview(active_model) if active_model else None,
        versions=_build_version_overviews(model_loader.version_listing),
        feedback=feedback_status,
        recent_metrics=recent_metrics,
        timeline=timeline,
    )


def _build_model_overview(active_model: ActiveModel) -> ModelOverview:
    model = active_model.model
    return ModelOverview(
        version=active_model.version,
        revision=active_model.revision,
        preset=model.training.preset,
        level_count=model.level_count,
        draw_count=model.posterior.draw_count,
        training_row_count=model.training.row_count,
        training_click_rate=model.training.click_rate,
        inputs=[
            ModelInput(column.name, column.value_type) for column in model.plan.inputs.values()
        ],
    )


def _build_version_overviews(listing: VersionListing) -> list[VersionOverview]:
    return [
        VersionOverview(
            version=version,
            state=listing.get_state(version),
            published_at=record.published_at,
            note=record.note,
            gate_summary=record.gate_summary,
        )
        for version, record in reversed(listing.records.items())
    ]
