"""Synchronous and asyncio clients for the HTTP API. They depend only on httpx."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import httpx

JsonObject = Mapping[str, Any]

_RETRYABLE_STATUS_CODES = (502, 503, 504)
"""Bad Gateway, Service Unavailable and Gateway Timeout."""
_FIRST_RETRY_DELAY_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS = 30


class ServiceError(Exception):
    """The service rejected a request or could not be reached.

    Attributes:
        status: HTTP status code of the response, or None if there was no response.
        retry_after: Seconds in the response's `Retry-After` header, or 0 if that header is absent
            or is not an integer.
    """

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        """Create the error.

        Args:
            message: Description of the failure.
            status: HTTP status code of the response, or None if there was no response.
            retry_after: Seconds that the service asked the client to wait before a retry.
        """
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class _BaseClient[HttpClient: (httpx.Client, httpx.AsyncClient)]:
    """Configuration and retry policy that `Client` and `AsyncClient` share."""

    _http_client_class: type[HttpClient]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 5,
        retries: int = 5,
        **options: Any,
    ) -> None:
        """Create a client. It connects on its first request.

        Args:
            url: Base URL of the service.
            api_key: One of the service's `BAYESCTR_API_KEY` values, sent as a bearer token.
                Omit it if the service has no key.
            timeout: Timeout in seconds for connecting, and for each read and write.
            retries: Maximum number of retries of a `feedback` call. No other call is retried.
            **options: Further keyword arguments for the httpx client, such as `headers` or
                `verify`. Proxy settings in the environment apply only with `trust_env=True`.
        """
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        options = {"trust_env": False, **options, "headers": headers | options.get("headers", {})}
        self._http: HttpClient = self._http_client_class(base_url=url, timeout=timeout, **options)
        self._max_retry_count = retries

    def _should_retry(self, error: ServiceError, retry_count: int) -> bool:
        """Return whether to resend feedback after `error`, with `retry_count` retries completed.

        Resending is safe, because the learner deduplicates events by id.
        """
        is_transient = error.status is None or error.status in _RETRYABLE_STATUS_CODES
        return is_transient and retry_count < self._max_retry_count

    def _create_transport_error(self, error: httpx.TransportError) -> ServiceError:
        url = self._http.base_url.copy_with(userinfo=b"")  # Omit any user name and password.
        return ServiceError(f"{url} did not respond: {str(error) or type(error).__name__}.")


def _compute_retry_delay_seconds(error: ServiceError, retry_count: int) -> float:
    """Return the longer of the exponential backoff delay and `error.retry_after`.

    The result is capped at `_MAX_RETRY_DELAY_SECONDS`.
    """
    backoff_seconds = _FIRST_RETRY_DELAY_SECONDS * 2**retry_count
    return float(min(max(error.retry_after, backoff_seconds), _MAX_RETRY_DELAY_SECONDS))


def _build_predict_body(
    context: JsonObject | None, candidates: Sequence[JsonObject] | None
) -> JsonObject:
    return {"context": context or {}, "candidates": candidates}


def _parse_response(response: httpx.Response) -> dict[str, Any]:
    """Return the parsed body. Raise `ServiceError` unless it is a 2xx `application/json`."""
    is_json = response.headers.get("Content-Type", "").startswith("application/json")
    if response.is_success and is_json:
        return dict(response.json())
    detail = response.json().get("detail") if is_json else response.reason_phrase
    retry_after = response.headers.get("Retry-After", "")
    raise ServiceError(
        f"{response.url.path} returned {response.status_code}: {detail}",
        status=response.status_code,
        retry_after=int(retry_after) if retry_after.isdecimal() else 0,
    )


class Client(_BaseClient[httpx.Client]):
    """Blocking client for the HTTP API.

    Use it as a context manager, or call `close`:

        with bayesctr.Client("http://127.0.0.1:8000") as client:
            response = client.predict({"site": "site-1"}, [{"ad": "ad-1"}, {"ad": "ad-2"}])
    """

    _http_client_class = httpx.Client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client's connections."""
        self._http.close()

    def predict(
        self, context: JsonObject | None = None, candidates: Sequence[JsonObject] | None = None
    ) -> dict[str, Any]:
        """Predict the click rate of each candidate with `POST /predict`.

        A failed call is not retried, because a retry would miss the auction's deadline.

        Args:
            context: Field values that all candidates share, such as the site and the device.
            candidates: Field values of each candidate ad. If omitted, `context` is scored alone.

        Returns:
            The response: `model` (the model version), `revision` (the number of online updates to
            that version), `ignored_fields`, and `predictions`. Each candidate has one prediction,
            in order, with `ctr` and `std` (the posterior mean and standard deviation), `low` and
            `high` (the 90% credible interval), and `sample` (for Thompson sampling).

        Raises:
            ServiceError: The service rejected the request or could not be reached.
        """
        return self._send_request("POST", "predict", _build_predict_body(context, candidates))

    def feedback(self, events: Iterable[JsonObject]) -> dict[str, Any]:
        """Send impressions and clicks for online learning with `POST /feedback`.

        The call is retried with exponential backoff after a timeout, a connection error, or
        status 502, 503 or 504.

        Args:
            events: Events, each with a `type` ("impression" or "click") and an `id`. An
                impression also has its field values, in `features` or in `context` and
                `candidate`, and optionally its label, `clicked`.

        Returns:
            The response, in which `accepted` is the number of events stored. The service stores
            all of the events or none.

        Raises:
            ServiceError: The service rejected the request, or the last retry failed.
        """
        body = {"events": list(events)}
        retry_count = 0
        while True:
            try:
                return self._send_request("POST", "feedback", body)
            except ServiceError as error:
                if not self._should_retry(error, retry_count):
                    raise
                time.sleep(_compute_retry_delay_seconds(error, retry_count))
                retry_count += 1

    def status(self) -> dict[str, Any]:
        """Get the state of the service with `GET /status`.

        Returns:
            The response. `model` describes the live model, or is None if there is none, and
            `feedback` describes the state of online learning.

        Raises:
            ServiceError: The service rejected the request or could not be reached.
        """
        return self._send_request("GET", "status")

    def _send_request(
        self, method: str, path: str, body: JsonObject | None = None
    ) -> dict[str, Any]:
        try:
            return _parse_response(self._http.request(method, path, json=body))
        except httpx.TransportError as error:
            raise self._create_transport_error(error) from error


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """Asyncio client for the HTTP API, with the same arguments and methods as `Client`.

    Use it as an asynchronous context manager, or await `close`:

        async with bayesctr.AsyncClient("http://127.0.0.1:8000") as client:
            response = await client.predict({"site": "site-1"}, [{"ad": "ad-1"}])
    """

    _http_client_class = httpx.AsyncClient

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the client's connections."""
        await self._http.aclose()

    async def predict(
        self, context: JsonObject | None = None, candidates: Sequence[JsonObject] | None = None
    ) -> dict[str, Any]:
        """Predict the click rate of each candidate with `POST /predict`, without retries.

        Args:
            context: Field values that all candidates share, such as the site and the device.
            candidates: Field values of each candidate ad. If omitted, `context` is scored alone.

        Returns:
            The response, as for `Client.predict`.

        Raises:
            ServiceError: The service rejected the request or could not be reached.
        """
        return await self._send_request("POST", "predict", _build_predict_body(context, candidates))

    async def feedback(self, events: Iterable[JsonObject]) -> dict[str, Any]:
        """Send impressions and clicks with `POST /feedback`, with the retries of `Client.feedback`.

        Args:
            events: Events, each with a `type` ("impression" or "click") and an `id`. An
                impression also has its field values, in `features` or in `context` and
                `candidate`, and optionally its label, `clicked`.

        Returns:
            The response, as for `Client.feedback`.

        Raises:
            ServiceError: The service rejected the request, or the last retry failed.
        """
        body = {"events": list(events)}
        retry_count = 0
        while True:
            try:
                return await self._send_request("POST", "feedback", body)
            except ServiceError as error:
                if not self._should_retry(error, retry_count):
                    raise
                await asyncio.sleep(_compute_retry_delay_seconds(error, retry_count))
                retry_count += 1

    async def status(self) -> dict[str, Any]:
        """Get the state of the service with `GET /status`.

        Returns:
            The response, as for `Client.status`.

        Raises:
            ServiceError: The service rejected the request or could not be reached.
        """
        return await self._send_request("GET", "status")

    async def _send_request(
        self, method: str, path: str, body: JsonObject | None = None
    ) -> dict[str, Any]:
        try:
            return _parse_response(await self._http.request(method, path, json=body))
        except httpx.TransportError as error:
            raise self._create_transport_error(error) from error
