"""Create FastAPI responses from msgspec structs."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

NO_STORE_HEADERS = {"Cache-Control": "no-store"}
"""Headers that stop browsers and proxies from caching a response."""


def create_json_response(
    content: msgspec.Struct, status_code: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Serialize `content` as a JSON response.

    Args:
        content: Body of the response.
        status_code: HTTP status code.
        headers: Additional response headers.

    Returns:
        The response, with the content type `application/json`.
    """
    return Response(
        msgspec.json.encode(content), status_code, headers, media_type="application/json"
    )
