"""Test a running service during publications, rollbacks, corrupt models and a Redis outage."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from bayesctr_model.model import Model
from bayesctr_service.model_loader import ModelLoader
from tests.fixtures import MODEL_PATHS
from tests.support.polling import wait_until

PREDICT_REQUEST = {"context": {"site": "site-1"}, "candidates": [{"ad": "ad-1"}]}


@pytest.fixture
def client(cli, redis_server):
    """Yield an HTTP client for a service whose registry is initially empty."""
    cli.environment["BAYESCTR_REDIS_URL"] = redis_server.url
    with cli.run_server("serve", probe_path="/healthz") as client:
        yield client


def get_last_error(client):
    """Return the service's last error in loading a model, or None if there is none."""
    return client.get("/status").json()["problem"]


def wait_until_serving(client, version):
    """Wait until /predict responds with the model `version`, which is a string."""
    wait_until(lambda: client.post("/predict", json=PREDICT_REQUEST).json().get("model") == version)


@contextmanager
def assert_no_failed_requests(client):
    """Send /predict requests continuously during a `with` block, and check that all succeed."""
    stop_event = threading.Event()
    status_codes = set()

    def send_requests():
        while not stop_event.is_set():
            status_codes.add(client.post("/predict", json=PREDICT_REQUEST).status_code)

    with ThreadPoolExecutor() as pool:
        future = pool.submit(send_requests)
        try:
            yield
        finally:
            stop_event.set()
        future.result()
    assert status_codes == {200}


def test_service_waits_for_first_model_then_follows_publish_and_rollback(
    client, registry, model_path
):
    wait_until(lambda: get_last_error(client))
    for response in (client.get("/readyz"), client.post("/predict", json=PREDICT_REQUEST)):
        assert response.status_code == 503
        assert response.headers["Retry-After"] == "1"
        assert "--publish" in response.json()["detail"]

    registry.publish_model(model_path.read_bytes(), note="")
    wait_until_serving(client, "1")
    with assert_no_failed_requests(client):
        for version in ("2", "3", "4"):
            registry.publish_model(model_path.read_bytes(), note="")
            wait_until_serving(client, version)
        registry.roll_back(version=None)  # None selects the previous version.
        wait_until_serving(client, "3")


def test_service_rejects_corrupt_model_and_keeps_previous_version(client, registry, model_path):
    model_bytes = model_path.read_bytes()
    registry.publish_model(model_bytes, note="")
    wait_until_serving(client, "1")
    with assert_no_failed_requests(client):
        registry.publish_model(model_bytes[:-9], note="")  # A truncated model file.
        wait_until(lambda: "Version 2 is corrupt" in (get_last_error(client) or ""))
        assert client.get("/status").json()["model"]["version"] == "1"
        assert "bayesctr_model_stale 1.0" in client.get("/metrics").text
        registry.publish_model(model_bytes, note="")
        wait_until_serving(client, "3")
    wait_until(lambda: get_last_error(client) is None)


def test_service_keeps_predicting_during_redis_outage(client, registry, redis_server, model_path):
    registry.publish_model(model_path.read_bytes(), note="")
    wait_until_serving(client, "1")
    with assert_no_failed_requests(client):
        redis_server.kill()
        wait_until(lambda: "Redis failed" in (get_last_error(client) or ""))
        assert client.get("/readyz").status_code == 200
        redis_server.start()
        version = registry.publish_model(model_path.read_bytes(), note="")
        wait_until_serving(client, str(version))


def test_model_loader_keeps_old_model_after_failed_activation_and_succeeds_on_retry(
    registry, monkeypatch
):
    loader = ModelLoader(registry.store)
    registry.publish_model(MODEL_PATHS["varied"].read_bytes(), note="")
    loader.load_live_version(registry.store)
    first_model = loader.active_model.model

    registry.publish_model(MODEL_PATHS["varied"].read_bytes(), note="")
    with monkeypatch.context() as patch:
        patch.setattr(Model, "prepare_for_requests", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            loader.load_live_version(registry.store)
    assert loader.active_model.version == "1"

    loader.load_live_version(registry.store)
    assert loader.active_model.version == "2"
    assert loader.active_model.model.posterior is not first_model.posterior
