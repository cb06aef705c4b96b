"""Implement POST /draws, which returns the click probability under every posterior draw."""

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from bayesctr_common.errors import InputError
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS
from bayesctr_service.http.errors import to_http_error
from bayesctr_service.http.request_body import parse_json_body, read_body
from bayesctr_service.http.responses import NO_STORE_HEADERS, create_json_response
from bayesctr_service.http.schemas import (
    MAX_DRAWS_CANDIDATES,
    PREDICT_FORMAT_HINT,
    CandidateDraws,
    DrawsRequest,
    DrawsResponse,
)
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from bayesctr_service.routes.dependencies import require_model

_MAX_DRAWS_BODY_BYTES = 64 << 10
"""Maximum body size. It is smaller than for /predict, as the body is parsed once for each draw."""
_SAMPLE_COLUMN_INDEX = PREDICTION_COLUMNS.index("sample")
"""Index of `sample` on the first axis of the array that `Model.predict_json` returns.

`sample` is the click probability under one draw. `ctr`, `std`, `low` and `high` precede it.
"""

_decode_request = msgspec.json.Decoder(DrawsRequest).decode


def create_draws_router(model_loader: ModelLoader) -> APIRouter:
    """Create the router for POST /draws.

    Args:
        model_loader: Source of the model to serve.
    """
    router = APIRouter()

    @router.post("/draws", include_in_schema=False)  # The `openapi` module documents this route.
    async def post_draws(request: Request) -> Response:
        body = await read_body(request.scope, request.receive)
        draws_response = await run_in_threadpool(compute_draws, require_model(model_loader), body)
        return create_json_response(draws_response, headers=NO_STORE_HEADERS)

    return router


def compute_draws(active_model: ActiveModel, body: bytes) -> DrawsResponse:
    """Score a request once for each posterior draw.

    This uses the same code as /predict, so the draws are exactly the possible values of the
    `sample` that /predict returns.

    Args:
        active_model: Model to score with.
        body: JSON of a `DrawsRequest`.

    Returns:
        The posterior summary and the draws of each candidate.

    Raises:
        HTTPException: 400, 413 or 422 if the request is invalid.
    """
    if len(body) > _MAX_DRAWS_BODY_BYTES:
        raise HTTPException(
            413, f"The body exceeds the /draws limit of {_MAX_DRAWS_BODY_BYTES >> 10} KB."
        )
    request = parse_json_body(_decode_request, body, PREDICT_FORMAT_HINT)
    json_rows = b",".join([request.context, *request.candidates])
    version, revision, model = active_model
    probabilities_by_draw = []
    for draw_index in range(model.posterior.draw_count):
        try:
            predictions, _ = model.predict_json(json_rows, MAX_DRAWS_CANDIDATES, draw_index)
        except InputError as error:
            raise to_http_error(error) from error
        probabilities_by_draw.append(predictions[_SAMPLE_COLUMN_INDEX])

    # The summary columns do not depend on the draw, so take them from the last call.
    summaries = predictions[:_SAMPLE_COLUMN_INDEX].T.tolist()
    probabilities_by_candidate = np.stack(probabilities_by_draw, axis=1).tolist()
    candidate_draws = [
        CandidateDraws(ctr=ctr, std=std, low=low, high=high, draws=probabilities)
        for (ctr, std, low, high), probabilities in zip(
            summaries, probabilities_by_candidate, strict=True
        )
    ]
    return DrawsResponse(version=version, revision=revision, predictions=candidate_draws)
