"""Test authentication and error handling of the ASGI application, without a server."""

import asyncio

import httpx
import pytest

from bayesctr_model.model import create_placeholder_model
from bayesctr_service.app import ServiceApp
from bayesctr_service.http.authentication import ApiKeyAuthenticator
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from bayesctr_service.routes.feedback import FeedbackHandler
from tests.support.service.prometheus_text import parse_samples

API_KEY = "test-key"
AUTHORIZATION_HEADERS = {"Authorization": f"Bearer {API_KEY}"}
PROTECTED_ROUTES = [
    ("POST", "/predict"),
    ("POST", "/feedback"),
    ("POST", "/draws"),
    ("GET", "/status"),
    ("GET", "/overview"),
]
PUBLIC_PATHS = [
    "/",
    "/page/main.js",
    "/docs",
    "/docs/oauth2-redirect",
    "/static-offline-docs/swagger-ui.css",
    "/openapi.json",
    "/healthz",
    "/readyz",
    "/metrics",
]


@pytest.fixture
def model_loader():
    model_loader = ModelLoader(store=None)
    model_loader.activate_model(
        ActiveModel(version="file", revision=0, model=create_placeholder_model())
    )
    return model_loader


@pytest.fixture
def app(model_loader):
    feedback_handler = FeedbackHandler(model_loader, store=None, keep_fields=[], max_stream_bytes=1)
    authenticator = ApiKeyAuthenticator([API_KEY])
    metrics = MetricsRecorder(shared_directory=None)
    return ServiceApp(model_loader, feedback_handler, authenticator, metrics)


def send_request(app, method, path, **options):
    """Call the ASGI `app` in this process, and return its response. `options` are for httpx."""
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    return asyncio.run(client.request(method, path, **options))


@pytest.mark.parametrize(("method", "path"), PROTECTED_ROUTES)
def test_protected_route_requires_api_key(app, method, path):
    response = send_request(app, method, path)
    assert response.status_code == 401
    assert response.headers["WWW-Authenticate"] == "Bearer"
    assert send_request(app, method, path, headers=AUTHORIZATION_HEADERS).status_code != 401


@pytest.mark.parametrize("path", PUBLIC_PATHS)
def test_public_route_needs_no_api_key(app, path):
    assert send_request(app, "GET", path).status_code == 200


def test_new_route_requires_api_key_by_default(app):
    app.api.add_api_route("/new", lambda: "private")
    assert send_request(app, "GET", "/new").status_code == 401
    assert send_request(app, "GET", "/new", headers=AUTHORIZATION_HEADERS).json() == "private"


def test_openapi_document_requires_api_key_for_exactly_the_protected_routes(app):
    document = send_request(app, "GET", "/openapi.json").json()
    secured_routes = [
        (method.upper(), path)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if operation.get("security") == [{"ApiKey": []}]
    ]
    assert secured_routes == PROTECTED_ROUTES
    assert document["components"]["securitySchemes"]["ApiKey"]["scheme"] == "bearer"


def test_predict_reports_unexpected_exception_as_500(app, model_loader):
    model_loader.active_model.model.predict_json = None  # Calling it raises a TypeError.
    request = {"context": {"price": 1}}
    response = send_request(app, "POST", "/predict", json=request, headers=AUTHORIZATION_HEADERS)
    assert response.status_code == 500
    metrics = parse_samples(send_request(app, "GET", "/metrics").text)
    assert metrics["predict_seconds_count 500"] == 1
