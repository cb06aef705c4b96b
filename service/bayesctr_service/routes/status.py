"""Implement GET /status, which reports the active model and the state of online learning."""

from fastapi import APIRouter, Response

from bayesctr_service.http.responses import create_json_response
from bayesctr_service.http.schemas import ModelStatus, StatusResponse
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from bayesctr_service.routes.feedback import FeedbackHandler
from bayesctr_service.routes.openapi import describe_responses


def create_status_router(model_loader: ModelLoader, feedback_handler: FeedbackHandler) -> APIRouter:
    """Create the router for GET /status.

    Args:
        model_loader: Source of the active model and of the last loading error.
        feedback_handler: Source of the feedback status.
    """
    router = APIRouter()

    @router.get(
        "/status",
        summary="Status",
        operation_id="status_status_get",
        responses=describe_responses(schema_name="Status", error_codes=[401]),
    )
    async def get_status() -> Response:
        """Return the model that is being served, and the state and counters of online learning."""
        feedback_status = await feedback_handler.get_status()
        active_model = model_loader.active_model
        status = StatusResponse(
            model=_build_model_status(active_model) if active_model else None,
            feedback=feedback_status,
            last_error=model_loader.last_error,
        )
        return create_json_response(status)

    return router


def _build_model_status(active_model: ActiveModel) -> ModelStatus:
    model = active_model.model
    return ModelStatus(
        version=active_model.version,
        revision=active_model.revision,
        level_count=model.level_count,
        draw_count=model.posterior.draw_count,
        rank=model.posterior.rank,
        spec=model.spec,
    )
