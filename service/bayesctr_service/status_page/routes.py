"""Implement the routes of the status page: its static files, and GET /overview.

The static files contain no data, so they need no API key.
"""

from importlib import resources
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from bayesctr_featurestore.online_store.time_series import TIME_SPANS
from bayesctr_service.http.responses import NO_STORE_HEADERS, create_json_response
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.feedback import FeedbackHandler
from bayesctr_service.routes.openapi import describe_responses
from bayesctr_service.status_page.overview import build_overview

_MEDIA_TYPES_BY_SUFFIX = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The page holds the API key, so the Content-Security-Policy allows only the same origin.
_STATIC_FILE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

_SpanName = Annotated[
    str, Query(description="Length of the timeline.", json_schema_extra={"enum": [*TIME_SPANS]})
]


def create_status_page_router(
    model_loader: ModelLoader, feedback_handler: FeedbackHandler
) -> APIRouter:
    """Create the router for GET /, GET /page/{file_name} and GET /overview.

    Args:
        model_loader: Source of the active model and the registry's versions.
        feedback_handler: Reader of the feedback status and the timeline in Redis.
    """
    router = APIRouter()
    static_directory = resources.files(__package__) / "static"
    contents_by_file_name = {file.name: file.read_bytes() for file in static_directory.iterdir()}

    @router.get("/", include_in_schema=False)
    async def get_index_page() -> Response:
        return await get_static_file("index.html")

    @router.get("/page/{file_name}", include_in_schema=False)
    async def get_static_file(file_name: str) -> Response:
        if file_name not in contents_by_file_name:
            raise HTTPException(404)
        return Response(
            contents_by_file_name[file_name],
            headers=_STATIC_FILE_HEADERS,
            media_type=_MEDIA_TYPES_BY_SUFFIX[PurePath(file_name).suffix],
        )

    @router.get(
        "/overview",
        summary="Overview",
        operation_id="get_overview_overview_get",
        responses=describe_responses(schema_name="Overview", error_codes=[401, 422]),
    )
    async def get_overview(span: _SpanName = "1h") -> Response:
        """Return the status page's data: health, versions, and traffic and accuracy over time."""
        if span not in TIME_SPANS:
            raise HTTPException(422, f"span must be one of {', '.join(TIME_SPANS)}.")
        overview = await build_overview(model_loader, feedback_handler, TIME_SPANS[span])
        return create_json_response(overview, headers=NO_STORE_HEADERS)

    return router
