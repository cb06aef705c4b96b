"""Enforce the preconditions that routes share: a valid API key and a loaded model."""

from fastapi import Request, params

from bayesctr_service.http.authentication import ApiKeyAuthenticator
from bayesctr_service.http.errors import create_unavailable_error
from bayesctr_service.model_loader import ActiveModel, ModelLoader

PUBLIC_ROUTES = frozenset(
    {
        "/",
        "/page/{file_name}",
        "/docs",
        "/docs/oauth2-redirect",
        "/openapi.json",
        "/healthz",
        "/readyz",
        "/metrics",
    }
)
"""Path templates of the FastAPI routes that need no API key. All other routes require a key.

The assets of /docs are public too, because FastAPI runs no dependencies for a mounted application.
"""


def create_api_key_dependency(authenticator: ApiKeyAuthenticator) -> params.Depends:
    """Create the application-wide dependency that authenticates requests.

    Args:
        authenticator: Validator of API keys.

    Returns:
        A dependency that responds with 401 unless the request has a valid key or its route is in
        `PUBLIC_ROUTES`.
    """

    async def require_api_key(request: Request) -> None:
        if request.scope["route"].path not in PUBLIC_ROUTES:
            authenticator.authenticate(dict(request.headers.raw))

    return params.Depends(require_api_key)


def require_model(model_loader: ModelLoader) -> ActiveModel:
    """Return the model that this worker serves, or raise an HTTP error if no model is loaded.

    Args:
        model_loader: Source of the model to serve.

    Raises:
        HTTPException: 503 if no model is loaded yet.
    """
    if model_loader.active_model is None:
        reason = model_loader.last_error or "The model is being loaded."
        raise create_unavailable_error(f"There is no model yet. {reason}")
    return model_loader.active_model
