"""Time the commands, routes and Python calls on inputs of several shapes.

A shape is an `InputShape`: a click log's dimensions, the training options and the CPU that Numba
compiles for. Each shape in `INPUT_SHAPES` is a variation of the shape "Reference".
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import polars as pl

import bayesctr
from bayesctr_featurestore.redis_client.embedded_server import run_embedded_redis
from bayesctr_trainer.simulation import sample_zipf
from benchmarks.common.servers import run_pinned_server
from benchmarks.common.timing import measure_seconds
from tests.support.online.feedback_harness import create_impression
from tests.support.polling import wait_until

SWEEP_COUNT = 30
REQUESTS_PER_ROUTE = 30
NO_AVX_512_ENVIRONMENT = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}
"""Environment variables that make Numba compile for a CPU without AVX-512."""


class InputShape(NamedTuple):
    """The dimensions of a simulated click log, and the settings with which it is processed.

    Attributes:
        row_count: Number of rows.
        field_count: Number of categorical fields.
        cardinality: Number of possible values of each field. Rare values may occur in no row.
        value_length: Number of characters in each value.
        train_arguments: Additional arguments of `bayesctr train`.
        environment: Additional environment variables of the subprocesses.
    """

    row_count: int = 200_000
    field_count: int = 20
    cardinality: int = 1000
    value_length: int = 8
    train_arguments: tuple[str, ...] = ()
    environment: dict[str, str] | None = None


INPUT_SHAPES = {
    "Reference": InputShape(),
    "200 rows": InputShape(row_count=200, field_count=3, cardinality=5),
    "100 fields": InputShape(field_count=100),
    "200 characters": InputShape(value_length=200),
    "Large model": InputShape(
        row_count=1_000_000, cardinality=50_000, train_arguments=("--prune", "0")
    ),
    "Rank 32": InputShape(train_arguments=("--rank", "32")),
    "No AVX-512": InputShape(environment=NO_AVX_512_ENVIRONMENT),
}


def run_benchmark():
    """Yield the rows of the result table, which has one column per input shape."""
    columns = [dict(_measure_shape(shape)) for shape in INPUT_SHAPES.values()]
    yield "Operation", *INPUT_SHAPES
    for label in columns[0]:
        yield label, *(f"{column[label]:.3g}" if label in column else "" for column in columns)


def _measure_shape(shape):
    """Yield a (row label, measured value) pair for each operation."""
    with (
        tempfile.TemporaryDirectory() as directory_name,
        run_embedded_redis(Path(directory_name)) as redis_url,
    ):
        directory = Path(directory_name)
        click_log = _create_click_log(shape)
        click_log.write_csv(directory / "log.csv")
        environment = {"BAYESCTR_REDIS_URL": redis_url, **(shape.environment or {})}
        yield from _time_commands(shape, directory, environment)
        yield from _time_routes(click_log, environment)
        # The Python calls run in this process, to which `shape.environment` does not apply.
        if not shape.environment:
            yield from _time_python_calls(click_log, directory / "model")


def _create_click_log(shape):
    """Simulate a click log in which a row's logit is -2 plus a random weight for each value."""
    rng = np.random.default_rng(0)
    values = pl.Series(
        [f"v{index:x}".ljust(shape.value_length, "z") for index in range(shape.cardinality)]
    )
    logits = np.full(shape.row_count, -2.0)
    columns = {}
    for field_index in range(shape.field_count):
        value_indices = sample_zipf(rng, shape.cardinality, shape.row_count)
        columns[f"f{field_index}"] = values.gather(value_indices)
        # Weights of variance 1 / `field_count` make the variance of the logits about 1.
        logits += rng.normal(0, shape.field_count**-0.5, shape.cardinality)[value_indices]
    return pl.DataFrame({"click": rng.logistic(size=shape.row_count) < logits, **columns})


def _time_commands(shape, directory, environment):
    """Yield a (row label, seconds) pair for each command, and then the model's size in MB.

    The commands write the file `model` in `directory` and publish it. `_time_routes` needs the
    published model, and `_time_python_calls` needs the file.
    """

    def run_command(*arguments):
        subprocess.run(
            [sys.executable, "-m", "bayesctr", *map(str, arguments)],
            cwd=directory,
            env=os.environ | environment,
            capture_output=True,
            check=True,
        )

    arguments_by_command = {
        "spec": ["log.csv"],
        "train": ["log.csv", "--out", "model", "--sweeps", SWEEP_COUNT, *shape.train_arguments],
        "predict": ["model", "log.csv", "--out", "predictions.csv"],
        "evaluate": ["model", "log.csv"],
        "inspect": ["model"],
        "publish": ["model"],
        "models": [],
        "rollback": [1],  # The version to restore.
    }
    for command, arguments in arguments_by_command.items():
        # Take the faster of two runs, because the first may compile kernels.
        seconds = min(measure_seconds(run_command, command, *arguments) for _ in range(2))
        yield f"`{command}`, s", seconds
    yield "Model size, MB", (directory / "model").stat().st_size / 1e6


def _time_routes(click_log, environment):
    """Yield a (row label, median milliseconds) pair for each test request to a new replica."""
    rows = click_log.drop("click").sample(1000, with_replacement=True, seed=0).to_dicts()
    # Each candidate has the first 40% of the fields, and the context provides the other fields.
    candidates = [dict(list(row.items())[: len(row) * 2 // 5]) for row in rows]
    events = [create_impression(index, **row) for index, row in enumerate(rows)]
    cases = [
        ("`/predict`, 1 candidate", "/predict", {"context": rows[0], "candidates": candidates[:1]}),
        (
            "`/predict`, 1,000 candidates",
            "/predict",
            {"context": rows[0], "candidates": candidates},
        ),
        ("`/feedback`, 1,000 events", "/feedback", {"events": events}),
        ("`/status`", "/status", None),
        ("`/metrics`", "/metrics", None),
        ("`/overview`", "/overview", None),
    ]
    with (
        run_pinned_server("bayesctr", "serve", environment=environment) as base_url,
        httpx.Client(base_url=base_url, trust_env=False) as client,
    ):
        client.headers["Content-Type"] = "application/json"
        wait_until(lambda: client.get("/readyz").is_success)
        for label, route, body in cases:
            if body is None:
                request = client.build_request("GET", route)
            else:
                request = client.build_request("POST", route, content=json.dumps(body).encode())
            responses = [client.send(request).raise_for_status() for _ in range(REQUESTS_PER_ROUTE)]
            seconds = np.median([response.elapsed.total_seconds() for response in responses])
            yield f"{label}, ms", 1000 * seconds


def _time_python_calls(click_log, model_path):
    """Yield a (row label, duration) pair for each Python call, from its fastest repetition."""
    model = bayesctr.load(model_path)
    yield "`load`, s", min(measure_seconds(bayesctr.load, model_path) for _ in range(2))
    yield "`Model.predict`, s", min(measure_seconds(model.predict, click_log) for _ in range(2))
    single_row = click_log.head(1).to_dicts()
    seconds = min(measure_seconds(model.predict, single_row) for _ in range(9))
    yield "`Model.predict`, one dict, ms", 1000 * seconds
