"""Test the images' scripts and the Compose file without a container engine."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

PROJECT_DIRECTORY = Path(__file__).parents[3]
COMPOSE_SERVICES = yaml.safe_load((PROJECT_DIRECTORY / "compose.yaml").read_text())["services"]


def get_command_output(*command, **environment_variables):
    """Run `command` with additional `environment_variables`, and return its standard output."""
    return subprocess.check_output(
        command, env=os.environ | environment_variables, text=True, timeout=60
    )


@pytest.mark.parametrize(("polars_thread_count", "numba_thread_count"), [(3, 64), (64, 3)])
def test_thread_count_is_the_lower_of_the_cpu_limits(polars_thread_count, numba_thread_count):
    # POLARS_MAX_THREADS simulates a container's CPU limit, and NUMBA_NUM_THREADS a user's limit.
    # OMP_NUM_THREADS simulates a host with 64 cores.
    code = """
import pyarrow as pa
from bayesctr_featurestore.datasets.dataset import Dataset
print(Dataset(pa.table({"click": [1]})).thread_count, pa.cpu_count())
"""
    thread_counts = {
        "POLARS_MAX_THREADS": polars_thread_count,
        "NUMBA_NUM_THREADS": numba_thread_count,
        "OMP_NUM_THREADS": 64,
    }
    environment_variables = {name: str(count) for name, count in thread_counts.items()}

    output = get_command_output(sys.executable, "-c", code, **environment_variables)
    assert output.split() == ["3", "3"]


def test_build_context_includes_every_package():
    project = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    # In .dockerignore, the prefix "!" includes a path in the build context.
    include_patterns = {f"!{Path(package).parts[0]}" for package in packages}

    assert include_patterns <= set((PROJECT_DIRECTORY / ".dockerignore").read_text().split())


def test_executor_script_passes_java_options_unsplit_and_in_order(tmp_path):
    # A fake `java` that prints each of its arguments on a line.
    java_path = tmp_path / "bin" / "java"
    java_path.parent.mkdir()
    java_path.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    java_path.chmod(0o755)
    # More than 10 options would reveal alphabetical sorting, and " *" would reveal shell expansion.
    options = [f"-Doption={index} *" for index in range(12)]

    arguments = get_command_output(
        sys.executable,
        PROJECT_DIRECTORY / "docker" / "spark-executor",
        JAVA_HOME=str(tmp_path),
        SPARK_HOME="/spark",
        SPARK_DRIVER_URL="spark://CoarseGrainedScheduler@driver:7078",
        SPARK_APPLICATION_ID="job",
        SPARK_RESOURCE_PROFILE_ID="0",
        SPARK_EXECUTOR_ID="1",
        SPARK_EXECUTOR_CORES="4",
        SPARK_EXECUTOR_MEMORY="512m",
        SPARK_EXECUTOR_POD_IP="127.0.0.1",
        SPARK_EXECUTOR_POD_NAME="job-exec-1",
        **{f"SPARK_JAVA_OPT_{index}": option for index, option in enumerate(options)},
    ).splitlines()

    assert arguments[: len(options) + 1] == [*options, "-Xmx512m"]
    assert arguments[arguments.index("--cores") + 1] == "4"


@pytest.mark.parametrize("service_name", COMPOSE_SERVICES)
def test_compose_container_is_read_only_without_capabilities_and_defaults_to_loopback(service_name):
    service = COMPOSE_SERVICES[service_name]

    assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
    # In ${VARIABLE:-DEFAULT}, the default address must be loopback.
    assert all(":-127.0.0.1:" in port for port in service.get("ports", []))


@pytest.mark.parametrize("name", ["BAYESCTR_API_KEY", "BAYESCTR_REDIS_PASSWORD"])
def test_compose_has_no_default_secret(name):
    # With ${VARIABLE:?MESSAGE}, Compose fails unless the variable is set.
    assert COMPOSE_SERVICES["service"]["environment"][name].startswith(f"${{{name}:?")
