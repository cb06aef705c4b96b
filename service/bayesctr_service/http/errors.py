"""Create the HTTP errors that several routes raise."""

from starlette.exceptions import HTTPException

from bayesctr_common.errors import InputError, LimitError


def to_http_error(error: InputError) -> HTTPException:
    """Convert an error in a request's content to a client error with the same message.

    Args:
        error: Error raised while encoding or scoring the request.

    Returns:
        A 413 error if `error` is a `LimitError`, and otherwise a 422 error.
    """
    return HTTPException(413 if isinstance(error, LimitError) else 422, str(error))


def create_unavailable_error(reason: str) -> HTTPException:
    """Create a 503 error that asks the client to retry after one second.

    Args:
        reason: Message for the `detail` field of the response.

    Returns:
        The error, for the caller to raise.
    """
    return HTTPException(503, reason, {"Retry-After": "1"})
