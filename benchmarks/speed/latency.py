"""Measure the latency of POST /predict with 100 candidates at a fixed request rate.

Some cases add background traffic: feedback events, and new model versions that the replica loads.
The replica has one CPU, and the load generator has the other. Redis, the learner and the sender of
the background traffic run on the load generator's CPU, at idle priority.
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

import bayesctr
from bayesctr_featurestore.online_store.model_registry import ModelRegistry
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.embedded_server import find_redis_server
from benchmarks.common.avazu_traffic import create_avazu_log, write_request_bodies
from benchmarks.common.servers import (
    CLIENT_CPU_INDEX,
    ECHO_SERVER_MODULE,
    get_cpu_id,
    measure_requests_per_second,
    pin_command,
    require_wrk,
    run_pinned_server,
)
from tests.support.online.feedback_harness import create_impression
from tests.support.polling import find_free_port, wait_until
from tests.support.service.load_generator import build_post_request, generate_load

TRAINING_ROW_COUNT = 200_000
CANDIDATE_COUNT = 100
CASE_DURATION_SECONDS = 5
REPETITION_COUNT = 7
CONNECTION_COUNT = 64
PUBLISH_INTERVAL_SECONDS = 5
FEEDBACK_BATCH_SIZE = 100
FEEDBACK_INTERVAL_SECONDS = 0.05

_CURRENT_PROCESS_ID = 0
"""The process id with which the `os.sched_*` functions refer to the calling process."""


class _LoadCase(NamedTuple):
    """The conditions of one latency measurement.

    Attributes:
        base_url: URL of the server to measure.
        capacity_fraction: Request rate, as a fraction of the replica's capacity (its throughput
            when saturated). The echo server's rate is also relative to the replica's capacity.
        has_background_traffic: Whether feedback is sent and models are published meanwhile.
    """

    base_url: str
    capacity_fraction: float
    has_background_traffic: bool = False


def run_benchmark():
    """Yield the rows of a latency table, and of a table of capacity and background traffic.

    The capacity is the replica's median throughput, in requests per second, when wrk saturates it.
    """
    require_wrk()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model_path = directory / "model.safetensors"
        click_log = create_avazu_log(TRAINING_ROW_COUNT, seed=0)
        bayesctr.train(click_log, spec="avazu", sweeps=50, progress=False).save(model_path)
        bodies_path = directory / "bodies.jsonl"
        write_request_bodies(bodies_path, CANDIDATE_COUNT)
        bodies = bodies_path.read_bytes().splitlines()
        requests = [build_post_request("/predict", body) for body in bodies]

        service_url, redis_url = stack.enter_context(_run_deployment(directory, model_path))
        echo_url = stack.enter_context(run_pinned_server(ECHO_SERVER_MODULE))
        capacities = [
            measure_requests_per_second(service_url, bodies_path) for _ in range(REPETITION_COUNT)
        ]

        # Pin this process, which generates the load. The background traffic's process inherits
        # the CPU affinity.
        stack.callback(
            os.sched_setaffinity, _CURRENT_PROCESS_ID, os.sched_getaffinity(_CURRENT_PROCESS_ID)
        )
        os.sched_setaffinity(_CURRENT_PROCESS_ID, {get_cpu_id(CLIENT_CPU_INDEX)})
        background_traffic_enabled = stack.enter_context(
            _run_background_traffic(service_url, redis_url, model_path)
        )

        cases = {
            "Echo server, at half of bayesctr's capacity": _LoadCase(echo_url, 1 / 2),
            "Half of capacity": _LoadCase(service_url, 1 / 2),
            "Half of capacity, with feedback and model reloads": _LoadCase(
                service_url, 1 / 2, has_background_traffic=True
            ),
            "A quarter of capacity": _LoadCase(service_url, 1 / 4),
            "A quarter of capacity, with feedback and model reloads": _LoadCase(
                service_url, 1 / 4, has_background_traffic=True
            ),
        }
        yield from _measure_cases(
            cases, requests, np.median(capacities), background_traffic_enabled
        )

        with bayesctr.Client(service_url) as client:
            status = client.status()
        publish_count = int(status["model"]["version"]) - 1  # Version 1 is the initial model.
        yield ()  # End the first table.
        yield (
            "Capacity, requests/s",
            "Minimum",
            "Maximum",
            "Models published",
            "Impressions learned",
        )
        yield (
            f"{np.median(capacities):,.0f}",
            f"{min(capacities):,.0f}",
            f"{max(capacities):,.0f}",
            f"{publish_count:,}",
            f"{status['feedback']['learned_impressions']:,}",
        )


def _measure_cases(cases, requests, capacity, background_traffic_enabled):
    """Run all `cases` in each repetition, and yield the rows of the latency table.

    `capacity` is in requests per second. `background_traffic_enabled` is the
    `multiprocessing.Event` from `_run_background_traffic`.
    """
    load_results = {case_name: [] for case_name in cases}
    for _ in range(REPETITION_COUNT):
        for case_name, case in cases.items():
            if case.has_background_traffic:
                background_traffic_enabled.set()
            else:
                background_traffic_enabled.clear()
            time.sleep(1)  # Wait for the background traffic to start or to drain.
            port = httpx.URL(case.base_url).port
            request_rate = case.capacity_fraction * capacity
            load_results[case_name].append(
                generate_load(port, requests, request_rate, CASE_DURATION_SECONDS, CONNECTION_COUNT)
            )

    yield "Load", "p50, ms", "p99, ms", "Range of p99 over the repetitions", "Failed requests"
    for case_name, results in load_results.items():
        p50_milliseconds = [1000 * result.compute_latency_percentile(50) for result in results]
        p99_milliseconds = [1000 * result.compute_latency_percentile(99) for result in results]
        # A failed request is one with any status other than 200, such as 503 from load shedding.
        failed_request_count = sum(np.sum(result.status_codes != 200) for result in results)
        yield (
            case_name,
            f"{np.median(p50_milliseconds):.2f}",
            f"{np.median(p99_milliseconds):.2f}",
            f"{np.min(p99_milliseconds):.1f} to {np.max(p99_milliseconds):.1f}",
            str(failed_request_count),
        )


@contextmanager
def _run_deployment(directory, model_path):
    """Run Redis, a learner and a replica, and publish the model. Yield (service URL, Redis URL)."""
    redis_port = find_free_port()
    redis_url = f"redis://127.0.0.1:{redis_port}"
    redis_command = [
        find_redis_server(),
        *("--bind", "127.0.0.1"),
        *("--port", str(redis_port)),
        *("--dir", directory),
        *("--save", ""),
    ]
    bayesctr_command = [sys.executable, "-m", "bayesctr"]
    environment = {"BAYESCTR_REDIS_URL": redis_url, "BAYESCTR_DATA_DIR": str(directory)}
    with (
        _run_at_idle_priority(redis_command),
        _run_at_idle_priority([*bayesctr_command, "update"], environment),
        run_pinned_server("bayesctr", "serve", environment=environment) as service_url,
    ):
        with (
            bayesctr.Client(service_url) as client,
            _run_at_idle_priority([*bayesctr_command, "publish", model_path], environment),
        ):
            wait_until(
                lambda: client.status()["feedback"]["state"] == "learning", timeout_seconds=300
            )
            wait_until(lambda: client.status()["model"])
        yield service_url, redis_url


@contextmanager
def _run_at_idle_priority(command, environment=None):
    """Run `command` on the load generator's CPU, at idle priority, during a `with` block."""
    with subprocess.Popen(
        pin_command(["chrt", "--idle", "0", *command], CLIENT_CPU_INDEX),
        env=os.environ | (environment or {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def _run_background_traffic(service_url, redis_url, model_path):
    """Start the background traffic's process, and yield the event that enables the traffic."""
    spawn_context = multiprocessing.get_context("spawn")
    background_traffic_enabled = spawn_context.Event()
    process = spawn_context.Process(
        target=_send_feedback_and_publish_models,
        args=(service_url, redis_url, model_path, background_traffic_enabled),
    )
    process.start()
    try:
        yield background_traffic_enabled
    finally:
        process.kill()


def _send_feedback_and_publish_models(
    service_url, redis_url, model_path, background_traffic_enabled
):
    """Send feedback and republish the model while `background_traffic_enabled` is set."""
    os.sched_setscheduler(_CURRENT_PROCESS_ID, os.SCHED_IDLE, os.sched_param(0))
    timeout_seconds = 60
    registry = ModelRegistry(
        RedisStore(redis_url, namespace="default", timeout_seconds=timeout_seconds)
    )
    client = bayesctr.Client(service_url, timeout=timeout_seconds)
    model_bytes = model_path.read_bytes()
    rows = itertools.cycle(create_avazu_log(50_000, seed=3).to_dicts())
    next_publish_time = 0
    for batch in itertools.batched(enumerate(rows), FEEDBACK_BATCH_SIZE, strict=True):
        background_traffic_enabled.wait()
        if time.monotonic() > next_publish_time:
            registry.publish_model(model_bytes, note="")
            next_publish_time = time.monotonic() + PUBLISH_INTERVAL_SECONDS
        client.feedback(
            [create_impression(impression_id, row["click"], **row) for impression_id, row in batch]
        )
        time.sleep(FEEDBACK_INTERVAL_SECONDS)
