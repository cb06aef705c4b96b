"""Implement POST /predict without FastAPI, whose per-request overhead exceeds the scoring time."""

import logging
import random
from time import perf_counter

import msgspec
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from bayesctr_common.errors import InputError
from bayesctr_service.http.authentication import ApiKeyAuthenticator
from bayesctr_service.http.errors import to_http_error
from bayesctr_service.http.load_shedding import LoadShedder
from bayesctr_service.http.prediction_serializer import get_prediction_serializer
from bayesctr_service.http.request_body import (
    JSON_CONTENT_TYPE,
    parse_json_body,
    read_body,
    validate_body_headers,
)
from bayesctr_service.http.schemas import (
    MAX_CANDIDATES,
    PREDICT_FORMAT_HINT,
    MessageResponse,
    PredictRequest,
    PredictResponse,
)
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ModelLoader
from bayesctr_service.routes.dependencies import require_model

type RawHeaders = list[tuple[bytes, bytes]]
"""HTTP headers as (name, value) pairs, as in ASGI."""
type RawResponse = tuple[int, RawHeaders, bytes]
"""Status code, headers and body of a response."""

logger = logging.getLogger("bayesctr")
_decode_request = msgspec.json.Decoder(PredictRequest).decode
_encode_json = msgspec.json.Encoder().encode


class PredictHandler:
    """Handler of POST /predict, which scores requests synchronously on the event loop.

    The fast path of `PredictHttpProtocol` calls `validate_headers` and then `handle_request`. Other
    requests call the instance as an ASGI application. Both paths bypass FastAPI's dependencies, so
    this class authenticates requests itself.

    Args:
        model_loader: Source of the model to serve.
        authenticator: Validator of API keys.
        metrics: Recorder of latencies and prediction counts.
    """

    def __init__(
        self,
        model_loader: ModelLoader,
        authenticator: ApiKeyAuthenticator,
        metrics: MetricsRecorder,
    ) -> None:
        self._model_loader = model_loader
        self._authenticator = authenticator
        self._metrics = metrics
        self._load_shedder = LoadShedder()
        self._serialize_predictions = get_prediction_serializer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle a request through ASGI."""
        try:
            self._authenticator.authenticate(dict(scope["headers"]))
            request_body = await read_body(scope, receive)
        except HTTPException as error:
            status_code, headers, response_body = _build_error_response(error)
            # Only `handle_request` is timed, so a request that is rejected earlier records 0 s.
            self._metrics.predict_latency.observe(status_code, duration_seconds=0)
        else:
            status_code, headers, response_body = self.handle_request(request_body)
        await send({"type": "http.response.start", "status": status_code, "headers": headers})
        await send({"type": "http.response.body", "body": response_body})

    def validate_headers(self, raw_headers: RawHeaders) -> int:
        """Check the API key, content type and content length of a request.

        Args:
            raw_headers: Request headers, with lowercase names.

        Returns:
            The declared length of the body in bytes, or 0 if there is no `Content-Length`.

        Raises:
            HTTPException: 401, 413 or 415 if a check fails.
        """
        headers = dict(raw_headers)
        self._authenticator.authenticate(headers)
        return validate_body_headers(headers)

    def handle_request(self, body: bytes) -> RawResponse:
        """Score an authenticated request unless the worker is overloaded, and record its latency.

        Args:
            body: JSON of a `PredictRequest`.

        Returns:
            The response. A failure is returned as an error response instead of being raised.
        """
        start_seconds = perf_counter()
        try:
            self._load_shedder.admit_request()
            response = _build_json_response(200, self._score_request(body))
        except HTTPException as error:
            response = _build_error_response(error)
        except Exception:  # For example, a MemoryError.
            logger.exception("Scoring a request failed")
            message = "Scoring the request failed. The service's application log has the cause."
            response = _build_json_response(500, MessageResponse(message))
        duration_seconds = perf_counter() - start_seconds
        status_code = response[0]
        self._load_shedder.record_duration(duration_seconds)
        self._metrics.predict_latency.observe(status_code, duration_seconds)
        return response

    def _score_request(self, body: bytes) -> PredictResponse:
        """Parse and score `body`, and record the prediction count."""
        version, revision, model = require_model(self._model_loader)
        json_rows = extract_json_rows(body)
        # Select the draw for Thompson sampling. The model reduces the index modulo its draw count.
        draw_index = random.getrandbits(32)
        try:
            predictions, ignored_fields = model.predict_json(json_rows, MAX_CANDIDATES, draw_index)
        except InputError as error:
            raise to_http_error(error) from error
        candidate_count = predictions.shape[1]
        self._metrics.record_predictions(model, json_rows, candidate_count)
        # msgspec copies a `Raw` verbatim, so serialized JSON can replace the `Prediction` list.
        predictions_json = msgspec.Raw(self._serialize_predictions(predictions).data)
        return PredictResponse(version, revision, predictions_json, ignored_fields)  # type: ignore[arg-type]


def extract_json_rows(body: bytes) -> bytes:
    """Convert a request body to the input format of `Model.predict_json`.

    Only the JSON syntax and the top-level structure are validated here, not the field values.

    Args:
        body: JSON of a `PredictRequest`.

    Returns:
        The JSON of the context and then of each candidate, separated by commas. A request without
        `candidates` gets one empty candidate.

    Raises:
        HTTPException: 400, 413 or 422 if the body is invalid.

    Examples:
        >>> extract_json_rows(b'{"context": {"site":1}, "candidates": [{"ad":1},{"ad":2}]}')
        b'{"site":1},{"ad":1},{"ad":2}'
    """
    request = parse_json_body(_decode_request, body, PREDICT_FORMAT_HINT)
    candidates_json = bytes(request.candidates)
    if candidates_json == b"null":
        candidates_json = b"[{}]"
    if not candidates_json.startswith(b"["):
        raise HTTPException(422, f"candidates is not an array. {PREDICT_FORMAT_HINT}")
    return b",".join((request.context, candidates_json[1:-1]))  # The slice removes the brackets.


def _build_json_response(status_code: int, content: msgspec.Struct) -> RawResponse:
    body = _encode_json(content)
    headers = [(b"content-type", JSON_CONTENT_TYPE), (b"content-length", b"%d" % len(body))]
    return status_code, headers, body


def _build_error_response(error: HTTPException) -> RawResponse:
    content = MessageResponse(error.detail)
    status_code, headers, body = _build_json_response(error.status_code, content)
    for name, value in (error.headers or {}).items():
        headers.append((name.encode(), value.encode()))
    return status_code, headers, body
