"""Implement the liveness and readiness probes, GET /healthz and GET /readyz."""

from fastapi import APIRouter, Response

from bayesctr_service.http.responses import create_json_response
from bayesctr_service.http.schemas import MessageResponse
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.dependencies import require_model
from bayesctr_service.routes.openapi import describe_responses


def create_health_router(model_loader: ModelLoader) -> APIRouter:
    """Create the router for GET /healthz and GET /readyz.

    Args:
        model_loader: Loader whose active model determines readiness.
    """
    router = APIRouter()

    @router.get(
        "/healthz",
        summary="Liveness",
        operation_id="healthz_healthz_get",
        responses=describe_responses(schema_name="Detail"),
    )
    async def check_liveness() -> Response:
        """Return 200 as long as the process handles requests."""
        return create_json_response(MessageResponse("alive"))

    @router.get(
        "/readyz",
        summary="Readiness",
        operation_id="readyz_readyz_get",
        responses=describe_responses(schema_name="Detail", error_codes=[503]),
    )
    async def check_readiness() -> Response:
        """Return 503 until a model is loaded, and then 200, even if Redis becomes unreachable."""
        require_model(model_loader)
        return create_json_response(MessageResponse("ready"))

    return router
