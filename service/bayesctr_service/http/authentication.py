"""Authenticate requests by the API key in their `Authorization` header."""

import hmac
from collections.abc import Mapping, Sequence

from starlette.exceptions import HTTPException


class ApiKeyAuthenticator:
    """Validator of bearer tokens.

    Args:
        api_keys: Valid keys, or an empty sequence to disable authentication. Accepting several
            keys lets an operator rotate them without downtime.
    """

    def __init__(self, api_keys: Sequence[str]) -> None:
        self._api_keys = [key.encode() for key in api_keys]

    def authenticate(self, headers: Mapping[bytes, bytes]) -> None:
        """Check that a request has a valid API key, unless authentication is disabled.

        Args:
            headers: Request headers, keyed by lowercase name.

        Raises:
            HTTPException: 401 if the key is missing or invalid.
        """
        if not self._api_keys:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not any(
            hmac.compare_digest(token.strip(), key) for key in self._api_keys
        ):
            raise HTTPException(
                401,
                "The API key is missing or invalid. Send the header `Authorization: Bearer KEY`.",
                {"WWW-Authenticate": "Bearer"},
            )
