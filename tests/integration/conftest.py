"""Define the fixtures that several integration test modules share."""

import pytest

from bayesctr_featurestore.online_store.model_registry import ModelRegistry
from bayesctr_featurestore.redis_client.client import RedisStore
from tests.support.online.feedback_harness import FeedbackHarness


@pytest.fixture
def registry(redis_server):
    """Return an empty `ModelRegistry` on `redis_server`."""
    return ModelRegistry(RedisStore(redis_server.url, "default", timeout_seconds=5))


@pytest.fixture
def harness(redis_server, tmp_path, model_path):
    """Return a `FeedbackHarness` with `model_path` as version 1, which also archives "tags"."""
    return FeedbackHarness(redis_server.url, tmp_path / "archive", model_path, keep_fields=["tags"])
