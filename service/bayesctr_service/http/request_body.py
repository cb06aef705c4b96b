"""Read and parse the JSON body of a request, enforcing the content type and the size limit."""

from collections.abc import Callable, Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope

from bayesctr_featurestore.encoding.json_flattener import MAX_DEPTH
from bayesctr_service.http.schemas import MAX_BODY_BYTES

JSON_CONTENT_TYPE = b"application/json"
_MAX_VALIDATION_MESSAGE_LENGTH = 300
"""msgspec's messages can quote the request, so they are truncated to this many characters."""


def validate_body_headers(headers: Mapping[bytes, bytes]) -> int:
    """Check the `Content-Type` and `Content-Length` of a request.

    Args:
        headers: Request headers, keyed by lowercase name.

    Returns:
        The declared length of the body in bytes, or 0 if there is no `Content-Length`.

    Raises:
        HTTPException: 415 if the content type is not JSON, or 413 if the body is too large.
    """
    content_type = headers.get(b"content-type", b"")
    # The first comparison is a fast path for the exact value, in lowercase and without parameters.
    if (
        content_type != JSON_CONTENT_TYPE
        and content_type.partition(b";")[0].strip().lower() != JSON_CONTENT_TYPE
    ):
        raise HTTPException(415, "Send the body with the header `Content-Type: application/json`.")
    # Strip leading zeros: HTTP allows any number of them, but `int` limits the number of digits.
    content_length = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    _check_body_size(content_length)
    return content_length


async def read_body(scope: Scope, receive: Receive) -> bytes:
    """Validate `Content-Type` and `Content-Length`, then read the body.

    The size is checked again after each chunk, because a chunked body has no `Content-Length`.

    Args:
        scope: ASGI scope of the request.
        receive: ASGI callable that returns the next chunk of the body.

    Returns:
        The complete body.

    Raises:
        HTTPException: 415 if the content type is not JSON, or 413 if the body is too large.
    """
    validate_body_headers(dict(scope["headers"]))
    chunks = []
    byte_count = 0
    while True:
        message = await receive()
        chunk = message.get("body", b"")
        chunks.append(chunk)
        byte_count += len(chunk)
        _check_body_size(byte_count)
        if not message.get("more_body"):
            return b"".join(chunks)


def _check_body_size(byte_count: int) -> None:
    """Raise a 413 error if `byte_count` exceeds `MAX_BODY_BYTES`."""
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body exceeds the limit of {MAX_BODY_BYTES >> 20} MB.")


def parse_json_body[Request](
    decode: Callable[[str], Request], body: bytes, format_hint: str
) -> Request:
    """Decode a JSON body, converting decoding failures to HTTP errors.

    Args:
        decode: The `decode` method of a msgspec decoder for the request type.
        body: Request body, in UTF-8.
        format_hint: Sentence that shows the expected format, for the message of a 422 error.

    Returns:
        The decoded request.

    Raises:
        HTTPException: 400 for invalid JSON, 413 for excessive nesting, or 422 if the JSON does not
            match the request type.
    """
    try:
        return decode(body.decode())
    except msgspec.ValidationError as error:
        message = str(error)[:_MAX_VALIDATION_MESSAGE_LENGTH]
        raise HTTPException(422, f"{message}. {format_hint}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from error
    except RecursionError as error:
        # msgspec's recursion limit is far above `MAX_DEPTH`, which the JSON flattener enforces.
        message = f"The body is nested more than {MAX_DEPTH} levels deep."
        raise HTTPException(413, message) from error
