"""Generate the parts of the OpenAPI document that FastAPI cannot derive.

The routes use msgspec instead of Pydantic, and the POST routes read their own bodies. This module
adds the schemas of the msgspec types, the POST operations and the API key requirement.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import FastAPI

from bayesctr_featurestore.events import Event
from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_featurestore.spec.schema import Field, Spec, Table
from bayesctr_service.http.schemas import (
    MAX_DRAWS_CANDIDATES,
    CandidateDraws,
    DrawsRequest,
    DrawsResponse,
    FeedbackRequest,
    FeedbackResponse,
    MessageResponse,
    ModelStatus,
    Prediction,
    PredictRequest,
    PredictResponse,
    StatusResponse,
)
from bayesctr_service.routes.dependencies import PUBLIC_ROUTES

_SCHEMA_NAMES: dict[type, str] = {
    PredictRequest: "PredictRequest",
    PredictResponse: "PredictResponse",
    Prediction: "Prediction",
    FeedbackRequest: "FeedbackRequest",
    Event: "Event",
    FeedbackResponse: "FeedbackResponse",
    DrawsRequest: "DrawsRequest",
    DrawsResponse: "DrawsResponse",
    CandidateDraws: "Draws",
    StatusResponse: "Status",
    ModelStatus: "ModelStatus",
    Spec: "Spec",
    Field: "Field",
    Table: "Table",
    FeedbackStatus: "FeedbackStatus",
    MessageResponse: "Detail",
}
"""Public schema name of each struct. Generated clients use these names, so they must not change."""
_SECURITY_SCHEME_NAME = "ApiKey"
_ERROR_DESCRIPTIONS = {
    400: "The body is not valid JSON.",
    401: "The API key is missing or invalid.",
    413: "The request exceeds a size or nesting limit.",
    415: "The content type is not application/json.",
    422: "The request has an invalid structure or value, or has none of the model's fields.",
    503: (
        "There is no model yet, the worker is overloaded, or feedback cannot be stored. "
        "See the Retry-After header."
    ),
}
_PREDICT_EXAMPLE = {
    "context": {"site": "site-1", "device": "phone"},
    "candidates": [{"ad": "ad-1"}, {"ad": "ad-2"}],
}
_FEEDBACK_EXAMPLE = {
    "events": [
        {"type": "impression", "id": "a1", "features": {"site": "site-1", "ad": "ad-1"}},
        {"type": "click", "id": "a1"},
    ]
}


@dataclass(frozen=True, kw_only=True)
class _PostOperation:
    """Documentation of a POST route. `name` is its operation ID, and its path is `/{name}`."""

    name: str
    summary: str
    request_type: type
    request_example: Mapping[str, object]
    response_type: type
    success_code: int = 200


_POST_OPERATIONS = (
    _PostOperation(
        name="predict",
        summary="Predict click rates, with their uncertainty",
        request_type=PredictRequest,
        request_example=_PREDICT_EXAMPLE,
        response_type=PredictResponse,
    ),
    _PostOperation(
        name="feedback",
        summary="Report impressions and clicks",
        request_type=FeedbackRequest,
        request_example=_FEEDBACK_EXAMPLE,
        response_type=FeedbackResponse,
        success_code=202,
    ),
    _PostOperation(
        name="draws",
        summary=f"Get all posterior draws for up to {MAX_DRAWS_CANDIDATES} candidates",
        request_type=DrawsRequest,
        request_example=_PREDICT_EXAMPLE,
        response_type=DrawsResponse,
    ),
)


def describe_responses(
    schema_name: str, error_codes: Iterable[int] = (), success_code: int = 200
) -> dict[int | str, dict[str, Any]]:
    """Describe the responses of a route.

    Args:
        schema_name: Public schema name of the body of a successful response.
        error_codes: Status codes of the errors that the route can return.
        success_code: Status code of a successful response.

    Returns:
        OpenAPI response objects keyed by status code, for the `responses` option of a route.
    """
    responses: dict[int | str, dict[str, Any]] = {
        str(success_code): {"description": "Success.", "content": _describe_json(schema_name)}
    }
    for error_code in error_codes:
        responses[str(error_code)] = {
            "description": _ERROR_DESCRIPTIONS[error_code],
            "content": _describe_json(_SCHEMA_NAMES[MessageResponse]),
        }
    return responses


def extend_openapi_document(api: FastAPI, extra_schema_names: Mapping[type, str]) -> None:
    """Generate the OpenAPI document of `api`, and modify FastAPI's cached copy in place.

    Args:
        api: Application to which all routes have been added.
        extra_schema_names: Public schema name of each struct that a route uses but that is not in
            `_SCHEMA_NAMES`, including nested structs.
    """
    document = api.openapi()
    post_paths = {
        f"/{operation.name}": {"post": _describe_post_operation(operation)}
        for operation in _POST_OPERATIONS
    }
    document["paths"] = post_paths | document["paths"]
    for path, operations in document["paths"].items():
        if path not in PUBLIC_ROUTES:
            for operation in operations.values():
                operation["security"] = [{_SECURITY_SCHEME_NAME: []}]
    document["components"] = {
        "schemas": _build_schemas({**_SCHEMA_NAMES, **extra_schema_names}),
        "securitySchemes": {_SECURITY_SCHEME_NAME: {"type": "http", "scheme": "bearer"}},
    }


def _describe_post_operation(operation: _PostOperation) -> dict[str, Any]:
    """Return the OpenAPI operation object of a POST route."""
    request_content = _describe_json(
        _SCHEMA_NAMES[operation.request_type], example=operation.request_example
    )
    return {
        "summary": operation.summary,
        "operationId": operation.name,
        "requestBody": {"required": True, "content": request_content},
        "responses": describe_responses(
            _SCHEMA_NAMES[operation.response_type],
            error_codes=_ERROR_DESCRIPTIONS.keys(),
            success_code=operation.success_code,
        ),
    }


def _describe_json(schema_name: str, **extra_properties: object) -> dict[str, Any]:
    """Return an OpenAPI content map for a JSON body with the schema `schema_name`."""
    schema = {"$ref": _format_reference(schema_name)}
    return {"application/json": {"schema": schema, **extra_properties}}


def _format_reference(schema_name: str) -> str:
    return f"#/components/schemas/{schema_name}"


def _build_schemas(schema_names: Mapping[type, str]) -> dict[str, Any]:
    """Generate the component schemas, replacing msgspec's class names with `schema_names`."""
    references, schemas = msgspec.json.schema_components(schema_names, ref_template="{name}")
    # With this `ref_template`, each "$ref" is just msgspec's name for the class.
    public_names = {
        reference["$ref"]: public_name
        for reference, public_name in zip(references, schema_names.values(), strict=True)
    }

    def replace_references(node: Any) -> Any:
        """Return a copy of the JSON value `node` in which each "$ref" uses the public name."""
        if isinstance(node, list):
            return [replace_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        new_node = {key: replace_references(value) for key, value in node.items()}
        if "$ref" in node:
            new_node["$ref"] = _format_reference(public_names[node["$ref"]])
        return new_node

    return {
        public_names[class_name]: replace_references(schema) | {"title": public_names[class_name]}
        for class_name, schema in schemas.items()
    }
