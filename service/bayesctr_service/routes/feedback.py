"""Implement POST /feedback, and read the feedback status for other routes.

All Redis calls run on threads, so that they never block the event loop.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from time import perf_counter
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from bayesctr_common.errors import InputError
from bayesctr_featurestore.archive_columns import RESERVED_COLUMNS
from bayesctr_featurestore.events import EventEncoder
from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus, read_feedback_status
from bayesctr_featurestore.online_store.feedback_stream import FeedbackStream, StreamFullError
from bayesctr_featurestore.redis_client.client import RedisStore, RedisUnavailableError
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_service.http.errors import create_unavailable_error, to_http_error
from bayesctr_service.http.request_body import parse_json_body, read_body
from bayesctr_service.http.responses import create_json_response
from bayesctr_service.http.schemas import MAX_EVENTS, FeedbackRequest, FeedbackResponse
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.dependencies import require_model

MAX_PENDING_BYTES = 64 << 20
"""Maximum total size of the request bodies that one worker has not yet written to Redis."""
_MAX_PENDING_REQUESTS = 1024
"""Maximum number of requests that one worker has not yet written to Redis."""
_WRITER_THREAD_COUNT = 8
_QUERY_TIMEOUT_SECONDS = 1
"""Timeout of the read-only Redis queries behind /status, /metrics and /overview."""
_FORMAT_HINT = (
    "The expected format is "
    '{"events": [{"type": "impression", "id": "a1", "features": {...}}, ...]}.'
)
_NO_REDIS_MESSAGE = (
    "This service serves a model file and has no Redis. "
    "To accept feedback, run `bayesctr up --model FILE` instead."
)

_decode_request = msgspec.json.Decoder(FeedbackRequest).decode


class FeedbackHandler:
    """Writer of feedback events to the Redis stream, and reader of online learning's status.

    Args:
        model_loader: Source of the active model, whose spec lists the fields to store.
        store: Redis store, or None if the service serves a model file.
        keep_fields: Names of fields to store in addition to those that the model reads, from the
            setting `BAYESCTR_KEEP_FIELDS`.
        max_stream_bytes: Size limit of the feedback stream in Redis.

    Attributes:
        store: The `store` argument.
        accepted_event_count: Number of events that this worker has stored.
    """

    def __init__(
        self,
        model_loader: ModelLoader,
        store: RedisStore | None,
        keep_fields: Sequence[str],
        max_stream_bytes: int,
    ) -> None:
        self.store = store
        self.accepted_event_count = 0
        self._model_loader = model_loader
        self._max_stream_bytes = max_stream_bytes
        # `RESERVED_COLUMNS` are the archive's label and metadata columns, which are not fields.
        self._has_keep_fields = bool(set(keep_fields) - set(RESERVED_COLUMNS))
        # Reuse the encoder until the spec changes.
        self._get_event_encoder = lru_cache(maxsize=1)(lambda spec: EventEncoder(spec, keep_fields))
        self._write_executor = ThreadPoolExecutor(_WRITER_THREAD_COUNT)
        self._query_executor = ThreadPoolExecutor(max_workers=1)
        self._pending_bytes = 0
        """Sum of the `reserved_bytes` of the `store_events` calls in progress."""
        # A service without Redis always reports this initial status.
        self._last_status = FeedbackStatus(state="off", reason=_NO_REDIS_MESSAGE)

    async def store_events(self, body: bytes) -> int:
        """Validate a batch of events and append it to the stream atomically.

        Args:
            body: JSON of a `FeedbackRequest`.

        Returns:
            The number of events, once Redis has stored them.

        Raises:
            HTTPException: 400, 413 or 422 if the batch is invalid, or 503 if it cannot be stored.
        """
        if self.store is None:
            raise create_unavailable_error(_NO_REDIS_MESSAGE)
        # Each request reserves at least 1 / `_MAX_PENDING_REQUESTS` of `MAX_PENDING_BYTES`, so one
        # check enforces both limits.
        reserved_bytes = max(len(body), MAX_PENDING_BYTES // _MAX_PENDING_REQUESTS)
        if self._pending_bytes + reserved_bytes > MAX_PENDING_BYTES:
            raise create_unavailable_error(
                "Too many feedback requests are waiting for Redis, so this batch was not stored."
            )
        self._pending_bytes += reserved_bytes
        try:
            future = self._write_executor.submit(self._write_events, self.store, body)
            event_count = await asyncio.wrap_future(future)
        finally:
            self._pending_bytes -= reserved_bytes
        self.accepted_event_count += event_count
        return event_count

    def _write_events(self, store: RedisStore, body: bytes) -> int:
        """Parse the events in `body`, append them to the stream, and return the event count."""
        events = parse_json_body(_decode_request, body, _FORMAT_HINT).events
        if len(events) > MAX_EVENTS:
            message = f"The batch has more than {MAX_EVENTS:,} events. Send smaller batches."
            raise HTTPException(413, message)
        spec = self._get_active_spec()
        if not events:
            return 0
        try:
            batch = self._get_event_encoder(spec).encode_batch(events)
            FeedbackStream(store).append_batch(batch, self._max_stream_bytes)
        except InputError as error:
            raise to_http_error(error) from error
        except (StreamFullError, RedisUnavailableError) as error:
            raise create_unavailable_error(str(error)) from error
        return len(events)

    def _get_active_spec(self) -> Spec | None:
        """Return the spec of the model that is being served.

        If no model is loaded, return None provided that `keep_fields` has a name that is not in
        `RESERVED_COLUMNS` and the registry has no live version, so that only `keep_fields` are
        stored. Otherwise raise a 503 error, because encoding the events without a spec would drop
        the model's fields.
        """
        if self._has_keep_fields and self._model_loader.is_registry_empty:
            active_model = self._model_loader.active_model
            return active_model.model.spec if active_model else None
        return require_model(self._model_loader).model.spec

    async def get_status(self) -> FeedbackStatus:
        """Read the state and counters of online learning from Redis.

        Returns:
            The status. If Redis is unreachable, it has the state "no_redis" and the counters of
            the last successful read. If the service has no Redis, it has the state "off".
        """
        if self.store is None:
            return self._last_status
        try:
            self._last_status = await self.query_redis(read_feedback_status, self._max_stream_bytes)
        except RedisUnavailableError as error:
            return msgspec.structs.replace(self._last_status, state="no_redis", reason=str(error))
        return self._last_status

    async def query_redis[Argument, Result](
        self, query: Callable[[RedisStore, Argument], Result], argument: Argument
    ) -> Result:
        """Run a read-only Redis query on a thread, with a short timeout.

        Args:
            query: Function to call as `query(store, argument)`.
            argument: Second argument of `query`.

        Returns:
            The return value of `query`.

        Raises:
            RedisUnavailableError: If there is no Redis, or the query fails or times out.
        """
        if self.store is None:
            raise RedisUnavailableError(_NO_REDIS_MESSAGE)
        future = asyncio.wrap_future(self._query_executor.submit(query, self.store, argument))
        try:
            return await asyncio.wait_for(future, _QUERY_TIMEOUT_SECONDS)
        except TimeoutError as error:
            message = f"Redis did not respond within {_QUERY_TIMEOUT_SECONDS} s."
            raise RedisUnavailableError(message) from error


def create_feedback_router(
    feedback_handler: FeedbackHandler, metrics: MetricsRecorder
) -> APIRouter:
    """Create the router for POST /feedback.

    Args:
        feedback_handler: Writer of the events.
        metrics: Recorder of the latency and status code of each request.
    """

    class TimedRoute(APIRoute):
        """Route that records the latency and status code of each request.

        It wraps FastAPI's dependencies too, so that it also records a 401 from authentication.
        """

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle_request = super().get_route_handler()

            async def handle_and_record(request: Request) -> Response:
                start_seconds = perf_counter()
                status_code = 500  # Recorded if an unexpected exception is raised.
                try:
                    response = await handle_request(request)
                    status_code = response.status_code
                except HTTPException as error:
                    status_code = error.status_code
                    raise
                finally:
                    metrics.feedback_latency.observe(status_code, perf_counter() - start_seconds)
                return response

            return handle_and_record

    router = APIRouter(route_class=TimedRoute)

    @router.post("/feedback", include_in_schema=False)  # The `openapi` module documents this route.
    async def post_feedback(request: Request) -> Response:
        body = await read_body(request.scope, request.receive)
        event_count = await feedback_handler.store_events(body)
        return create_json_response(FeedbackResponse(accepted_count=event_count), status_code=202)

    return router
