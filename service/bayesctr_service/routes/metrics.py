"""Implement GET /metrics, which Prometheus scrapes."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.feedback import FeedbackHandler


def create_metrics_router(
    model_loader: ModelLoader, feedback_handler: FeedbackHandler, metrics: MetricsRecorder
) -> APIRouter:
    """Create the router for GET /metrics.

    Args:
        model_loader: Source of the model metrics.
        feedback_handler: Source of the feedback metrics.
        metrics: Source of the request metrics of all workers.
    """
    router = APIRouter()

    @router.get(
        "/metrics",
        summary="Metrics",
        operation_id="prometheus_metrics_get",
        response_class=PlainTextResponse,
    )
    async def get_metrics() -> Response:
        """Return this replica's metrics in the Prometheus text format."""
        text = metrics.render_prometheus_text(model_loader, await feedback_handler.get_status())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router
