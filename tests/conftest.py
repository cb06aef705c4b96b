"""Define the fixtures that all tests share, the Hypothesis settings and the order of test files."""

import numpy as np
import pytest
from hypothesis import settings

import bayesctr
from bayesctr_service.warmup import compile_service_kernels
from bayesctr_trainer.simulation import AdSimulator
from tests.support.cli_runner import CliRunner
from tests.support.data.datasets import AD_TABLE, ALL_FIELD_KINDS_SPEC, create_all_field_kinds_log
from tests.support.redis_server import RedisServer

# Make Hypothesis generate the same examples in every run, with no time limit per example.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.load_profile("seeded")

SLOWEST_TEST_MODULES = [
    "test_spark",
    "test_http",
    "test_real_data",
    "test_commands",
    "test_geweke",
    "test_soak",
]
"""The names of the test modules that run first, in this order."""


def pytest_collection_modifyitems(items):
    """Sort the test `items` so that the slowest modules run first.

    The parallel pytest processes then finish at about the same time.
    """
    sort_keys = {module_name: index for index, module_name in enumerate(SLOWEST_TEST_MODULES)}
    items.sort(key=lambda item: sort_keys.get(item.path.stem, len(sort_keys)))


@pytest.fixture(scope="session")
def click_log():
    """Return 5,000 simulated impressions with a mean click rate of 10%."""
    return AdSimulator(click_rate=0.1).simulate_impressions(np.random.default_rng(0), 5000)


@pytest.fixture(scope="session")
def model(click_log):
    """Return a `bayesctr.Model` trained on `click_log`, and compile the service's kernels.

    Compiling them here keeps the compilation time out of the tests that serve this model.
    """
    compile_service_kernels()
    return bayesctr.train(click_log, sweeps=60, progress=False)


@pytest.fixture(scope="session")
def model_path(model, tmp_path_factory):
    """Return the path of a file that holds `model`."""
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def all_field_kinds_model(tmp_path_factory):
    """Return a `bayesctr_model.model.Model` that has every field kind and an entity table."""
    spec_path = tmp_path_factory.mktemp("spec") / "spec.toml"
    spec_path.write_text(ALL_FIELD_KINDS_SPEC.to_toml())
    trained_model = bayesctr.train(
        create_all_field_kinds_log(5000),
        spec=spec_path,
        tables={"ad": AD_TABLE},
        sweeps=60,
        progress=False,
    )
    return trained_model._model


@pytest.fixture
def cli(tmp_path):
    """Return a `CliRunner` whose working directory is `tmp_path`."""
    return CliRunner(tmp_path)


@pytest.fixture
def redis_server(tmp_path):
    """Yield a running `RedisServer` that has no data."""
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()
