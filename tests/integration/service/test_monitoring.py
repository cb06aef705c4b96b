"""Test the metrics and the application log of a real service with two workers."""

import json
import re
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import msgspec
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_model import serialization
from tests.support.cli_runner import CliRunner
from tests.support.online.feedback_harness import FeedbackHarness, create_click, create_impression
from tests.support.polling import wait_until
from tests.support.redis_server import RedisServer
from tests.support.service.prometheus_text import parse_samples

PROJECT_ROOT = Path(__file__).parents[3]
API_KEY = "key-8d1f"
REDIS_PASSWORD = "pass/w0rd"
FEATURE_VALUE = "value-77c2"
DATA_END_SECONDS = 10**9
"""Unix time at which the served model's training data ends."""

# Exits with 1 if counting field values compiles or loads a kernel after `compile_service_kernels`.
COMPILATION_CHECK_SCRIPT = """
import pathlib, sys
from numba.core.event import install_recorder
from bayesctr_model.serialization import load_model
from bayesctr_service.metrics.feature_coverage import count_value_kinds
from bayesctr_service.warmup import compile_service_kernels

compile_service_kernels()
model = load_model(pathlib.Path(sys.argv[1]))
with install_recorder("numba:compiler_lock") as recorder:
    count_value_kinds(model, b'{"ad": "ad-1", "time": 1700000000}, {"tags": [1, 2]}, {}')
sys.exit(bool(recorder.buffer))
"""


def test_count_value_kinds_compiles_nothing_after_warmup(all_field_kinds_model, tmp_path):
    serialization.save_model(all_field_kinds_model, tmp_path / "model")
    subprocess.run([sys.executable, "-c", COMPILATION_CHECK_SCRIPT, tmp_path / "model"], check=True)


@dataclass(kw_only=True)
class RunningService:
    """Interfaces to a running `bayesctr serve`, whose output goes to the file at `log_path`."""

    client: httpx.Client
    harness: FeedbackHarness
    cli: CliRunner
    log_path: Path

    def scrape_metrics(self):
        """Return the metric values, with keys such as "predict_seconds_count 200"."""
        return parse_samples(self.client.get("/metrics").text)

    def wait_until_metrics_equal(self, **expected_values):
        """Wait until one scrape has all `expected_values`, keyed as in `scrape_metrics`."""
        wait_until(lambda: expected_values.items() <= self.scrape_metrics().items())


@pytest.fixture(scope="module")
def service(model_path, tmp_path_factory):
    """Yield a service with two workers, JSON logging, an API key and a Redis password."""
    directory = tmp_path_factory.mktemp("service")
    redis_server = RedisServer(directory)
    redis_server.start()
    redis_server.client.config_set("requirepass", REDIS_PASSWORD)
    redis_url = redis_server.url.replace("//", f"//:{REDIS_PASSWORD.replace('/', '%2F')}@")

    model = serialization.load_model(model_path)
    model.training = msgspec.structs.replace(
        model.training, data_end_microseconds=DATA_END_SECONDS * MICROSECONDS_PER_SECOND
    )
    serialization.save_model(model, directory / "model")
    harness = FeedbackHarness(redis_url, directory / "archive", directory / "model")

    cli = CliRunner(directory)
    cli.environment |= {
        "BAYESCTR_REDIS_URL": redis_url,
        "BAYESCTR_API_KEY": API_KEY,
        "BAYESCTR_LOG_FORMAT": "json",
    }
    log_path = directory / "service.log"
    with log_path.open("w") as log_file:
        cli.start_process = partial(cli.start_process, stdout=log_file, stderr=log_file)
        try:
            with cli.run_server("serve", "--workers", 2) as client:
                # Use a new connection for each request, so that both workers receive some.
                client.headers.update({"Authorization": f"Bearer {API_KEY}", "Connection": "close"})
                yield RunningService(client=client, harness=harness, cli=cli, log_path=log_path)
        finally:
            redis_server.kill()


def test_metrics_count_every_request_by_status_code(service):
    service.wait_until_metrics_equal(workers=2, model_ready=1)
    client = service.client
    initial_metrics = Counter(service.scrape_metrics())

    def scrape_increases():
        """Return the increase since `initial_metrics` of each metric that has increased."""
        return Counter(service.scrape_metrics()) - initial_metrics

    for request_count in range(1, 21):
        client.post("/predict", json={"context": {"ad": "ad-1"}, "candidates": [{}, {}]})
        assert scrape_increases()["predict_seconds_count 200"] == request_count
    client.post("/predict", json={"context": {"floor_price": FEATURE_VALUE}})
    client.post("/feedback", json={"events": []})
    client.post("/feedback", json={"events": []}, headers={"Authorization": "Bearer wrong"})

    increases = scrape_increases()
    assert {key: count for key, count in increases.items() if "seconds_count" in key} == {
        "predict_seconds_count 200": 20,
        "predict_seconds_count 422": 1,
        "feedback_seconds_count 202": 1,
        "feedback_seconds_count 401": 1,
    }
    assert increases["predictions_total"] == 40  # 20 requests with two candidates.
    assert increases["predict_seconds_sum 200"] > 0


def test_field_values_metric_moves_from_unseen_to_online_after_feedback(service):
    def predict_and_get_count(kind):
        """Send a request, and return the estimated cumulative count of `ad` values of `kind`."""
        service.client.post("/predict", json={"context": {"ad": FEATURE_VALUE}})
        return service.scrape_metrics()[f"field_values_total ad {kind}"]

    wait_until(lambda: predict_and_get_count("unseen") > 0)
    assert predict_and_get_count("online") == 0
    impressions = [
        create_impression(index, clicked=index % 2 == 0, ad=FEATURE_VALUE) for index in range(20)
    ]
    service.harness.run_learner(*impressions, create_click("x"))
    wait_until(lambda: predict_and_get_count("online") > 0)


def test_alerts_dashboard_and_docs_reference_only_exported_metrics(service):
    # The accuracy metrics are exported only after an impression is learned.
    service.harness.run_learner(create_impression("a", clicked=True))
    families = list(text_string_to_metric_families(service.client.get("/metrics").text))
    # Prometheus adds the labels `job` and `namespace` when it scrapes.
    labels_by_name = {
        sample.name: {"job", "namespace", *sample.labels}
        for family in families
        for sample in family.samples
    }

    alert_rules = (PROJECT_ROOT / "helm/files/alerts.yaml").read_text()
    dashboard = json.loads((PROJECT_ROOT / "helm/files/dashboard.json").read_text())
    dashboard_queries = [
        target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())
    ]
    for promql in (alert_rules, *dashboard_queries):
        selectors = re.findall(r"(bayesctr_\w+)(?:\{(.*?)\})?", promql)
        assert selectors
        for name, label_matchers in selectors:
            assert set(re.findall(r"(\w+)=", label_matchers)) <= labels_by_name[name]

    exported_names = {
        f"{family.name}_total" if family.type == "counter" else family.name for family in families
    }
    reference_page = (PROJECT_ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"`(bayesctr_\w+)", reference_page)) == exported_names


def test_metrics_report_model_age_and_validation_gate_rejection(service):
    registry = service.harness.registry
    metrics = service.scrape_metrics()
    record = registry.list_versions().records[1]
    age_difference_seconds = metrics["model_data_age_seconds"] - metrics["model_age_seconds"]
    assert age_difference_seconds == pytest.approx(record.published_at - DATA_END_SECONDS, abs=5)
    assert metrics["model_refused"] == 0

    # Store a copy of the record as version 2, rejected by the validation gate.
    rejected_record = msgspec.json.encode(msgspec.structs.replace(record, is_rejected=True))
    with registry.store.open_client() as redis_client:
        redis_client.hset(registry.store.build_key("versions"), 2, rejected_record)
    service.wait_until_metrics_equal(model_refused=1, model_version=1, model_live_version=1)


def test_metrics_keep_counters_but_not_gauges_of_killed_worker(service):
    service.wait_until_metrics_equal(workers=2, model_ready=1)
    service.client.post("/predict", json={"context": {"ad": "ad-1"}})
    prediction_count = service.scrape_metrics()["predictions_total"]
    supervisor = service.client.process  # The parent process, which restarts workers.
    workers = [
        child
        for child in psutil.Process(supervisor.pid).children()
        if "spawn_main" in child.cmdline()[-2]  # Skip multiprocessing's resource tracker.
    ]
    # Suspend the supervisor, so that it cannot replace the worker before the scrape.
    supervisor.send_signal(signal.SIGSTOP)
    try:
        workers[0].kill()
        service.wait_until_metrics_equal(
            workers=1, model_ready=1, predictions_total=prediction_count
        )
    finally:
        supervisor.send_signal(signal.SIGCONT)
    service.wait_until_metrics_equal(workers=2, model_ready=1, predictions_total=prediction_count)


def test_service_log_is_json_without_secrets_or_feature_values(service):
    invalid_event = create_impression(FEATURE_VALUE, floor_price=FEATURE_VALUE)
    service.client.post("/feedback", json={"events": [invalid_event]})
    # Corrupt a counter, so that a scrape raises a ValueError whose message has the feature value.
    store = service.harness.store
    counters_key = store.build_key("events_counts")
    with store.open_client() as redis_client:
        accepted_count = redis_client.hget(counters_key, "accepted") or 0
        redis_client.hset(counters_key, "accepted", FEATURE_VALUE)
        assert service.client.get("/metrics").status_code == 500
        redis_client.hset(counters_key, "accepted", accepted_count)

    wait_until(lambda: "ValueError" in service.log_path.read_text())
    log_text = service.log_path.read_text()
    log_records = [json.loads(line) for line in log_text.splitlines()]
    assert {"bayesctr", "uvicorn.error"} <= {record["logger"] for record in log_records}
    assert any("in read_feedback_status" in record.get("traceback", "") for record in log_records)
    # "w0rd" ends the password in both its plain and its URL-encoded form.
    assert not re.search(f"{API_KEY}|w0rd|{FEATURE_VALUE}", log_text)


def test_serve_logs_fatal_error_as_json(service):
    occupied_port = service.client.base_url.port
    log_record = json.loads(service.cli.run_expecting_failure("serve", "--port", occupied_port))
    assert log_record["level"] == "error"
    assert "Cannot listen" in log_record["message"]
