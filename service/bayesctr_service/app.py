"""Assemble the ASGI application of one worker process from its routes and background threads."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import Receive, Scope, Send

from bayesctr_service.http.authentication import ApiKeyAuthenticator
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.dependencies import create_api_key_dependency
from bayesctr_service.routes.draws import create_draws_router
from bayesctr_service.routes.feedback import FeedbackHandler, create_feedback_router
from bayesctr_service.routes.health import create_health_router
from bayesctr_service.routes.metrics import create_metrics_router
from bayesctr_service.routes.openapi import extend_openapi_document
from bayesctr_service.routes.predict import PredictHandler
from bayesctr_service.routes.status import create_status_router
from bayesctr_service.status_page.overview import OVERVIEW_SCHEMA_NAMES
from bayesctr_service.status_page.routes import create_status_page_router
from bayesctr_service.status_page.traffic_reporter import TrafficReporter


class ServiceApp:
    """ASGI application that routes POST /predict to `predict_handler`, and the rest to FastAPI.

    Args:
        model_loader: Source of the model to serve.
        feedback_handler: Writer of feedback events, and reader of the status of online learning.
        authenticator: Validator of API keys.
        metrics: Recorder of this worker's metrics.

    Attributes:
        predict_handler: Handler of POST /predict. `PredictHttpProtocol` also calls it directly.
        api: FastAPI application with all other routes.
    """

    def __init__(
        self,
        model_loader: ModelLoader,
        feedback_handler: FeedbackHandler,
        authenticator: ApiKeyAuthenticator,
        metrics: MetricsRecorder,
    ) -> None:
        self.predict_handler = PredictHandler(model_loader, authenticator, metrics)
        self.api = _create_api(model_loader, feedback_handler, authenticator, metrics)
        # Register /predict with FastAPI too, so that other HTTP methods get 405 instead of 404.
        self.api.add_route(
            "/predict",
            self.predict_handler,  # type: ignore[arg-type]
            methods=["POST"],
            include_in_schema=False,
        )
        extend_openapi_document(self.api, OVERVIEW_SCHEMA_NAMES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Dispatch an ASGI request or lifespan event."""
        if scope.get("path") == "/predict" and scope.get("method") == "POST":
            await self.predict_handler(scope, receive, send)
        else:
            await self.api(scope, receive, send)


def _create_api(
    model_loader: ModelLoader,
    feedback_handler: FeedbackHandler,
    authenticator: ApiKeyAuthenticator,
    metrics: MetricsRecorder,
) -> FastAPI:
    """Create the FastAPI application, whose lifespan runs the worker's background threads."""

    @asynccontextmanager
    async def run_background_threads(_: FastAPI) -> AsyncIterator[None]:
        with (
            model_loader.poll_registry_in_background(),
            metrics.monitor_worker(model_loader),
            TrafficReporter(model_loader, feedback_handler, metrics).report_periodically(),
        ):
            yield

    # FastAPIOffline serves the assets of /docs itself. A page into which users type their API key
    # must not load scripts from a CDN.
    api = FastAPIOffline(
        title="bayesctr",
        summary="Click-through rate predictions with uncertainty estimates.",
        version=version("bayesctr"),
        dependencies=[create_api_key_dependency(authenticator)],
        lifespan=run_background_threads,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # Do not call Swagger's online validator.
    )
    api.include_router(create_feedback_router(feedback_handler, metrics))
    api.include_router(create_draws_router(model_loader))
    api.include_router(create_status_router(model_loader, feedback_handler))
    api.include_router(create_health_router(model_loader))
    api.include_router(create_metrics_router(model_loader, feedback_handler, metrics))
    api.include_router(create_status_page_router(model_loader, feedback_handler))
    return api
