"""Test the Helm chart on a real API server, and run its pods' commands as local processes."""

import json
import re
import shlex
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import redis

import bayesctr
from bayesctr import defaults
from bayesctr_trainer.simulation import AdSimulator
from tests.support.deployment.helm import VALUES_BY_SCENARIO, filter_by_kind, get_pod_templates
from tests.support.deployment.kubernetes_api import run_api_server
from tests.support.deployment.pod_runner import PodRunner
from tests.support.polling import wait_until


@pytest.fixture(scope="module")
def create_namespace(tmp_path_factory):
    """Yield a function that takes a name, and creates that `Namespace` on a running API server."""
    with run_api_server(tmp_path_factory.mktemp("cluster")) as create_namespace:
        yield create_namespace


@pytest.mark.parametrize("scenario", ["spark", "external_services"])
def test_restricted_pod_security_admits_every_pod(create_namespace, scenario):
    namespace = create_namespace(scenario.replace("_", "-"))  # The name must be a DNS label.
    resources = namespace.install_release(VALUES_BY_SCENARIO[scenario])
    for component, pod in get_pod_templates(resources).items():
        response = namespace.create_pod(component, pod)
        assert response.status_code == 201, response.text
        assert "Warning" not in response.headers

        # Verify that the policy is enforced: a pod that keeps its capabilities is rejected.
        del pod["spec"]["containers"][0]["securityContext"]["capabilities"]
        assert "violates PodSecurity" in namespace.create_pod("unrestricted", pod).json()["message"]

    # The Spark driver's service account may manage only pods, and only in its own namespace.
    wait_until(lambda: namespace.is_authorized("ads-bayesctr-spark", "create", "pods"))
    assert not namespace.is_authorized("ads-bayesctr-spark", "create", "pods", namespace="default")
    assert not namespace.is_authorized("ads-bayesctr-spark", "get", "secrets")
    assert not namespace.is_authorized("ads-bayesctr-archive", "list", "pods")


def test_secrets_and_volumes_persist_across_upgrade_rollback_and_reinstall(create_namespace):
    namespace = create_namespace("persistence")

    def read_persistent_state():
        """Return the two secrets, and each volume claim's uid and whether it is being deleted."""
        claims = namespace.get_resource("persistentvolumeclaims")["items"]
        return {
            "api_key": namespace.read_secret("ads-bayesctr-api-key", "api-key"),
            "password": namespace.read_secret("ads-bayesctr-redis-password", "redis-password"),
            "claims": [
                (claim["metadata"]["uid"], "deletionTimestamp" in claim["metadata"])
                for claim in claims
            ],
        }

    def get_worker_count():
        """Return the value of the service's `--workers` option, as a string."""
        deployment = namespace.get_resource("deployments/ads-bayesctr", "apis/apps/v1")
        return deployment["spec"]["template"]["spec"]["containers"][0]["args"][-1]

    for component, pod in get_pod_templates(namespace.install_release({})).items():
        namespace.create_pod(component, pod).raise_for_status()
    initial_state = read_persistent_state()
    assert len(initial_state["claims"]) == 2
    assert initial_state["api_key"] != initial_state["password"]

    namespace.install_release(
        {"service": {"workers": 3}, "redis": {"bundled": {"memoryMib": 4096}}}
    )
    assert (get_worker_count(), read_persistent_state()) == ("3", initial_state)

    namespace.put_secret("ads-bayesctr-api-key", {"api-key": "rotated"})
    rotated_state = initial_state | {"api_key": "rotated"}
    namespace.get_helm_output("rollback", "ads", 1)
    assert (get_worker_count(), read_persistent_state()) == ("1", rotated_state)

    namespace.get_helm_output("uninstall", "ads")
    assert not namespace.get_resource("deployments", "apis/apps/v1")["items"]
    namespace.install_release({})
    assert read_persistent_state() == rotated_state


def create_events(seed, row_count):
    """Return `row_count` simulated, labeled impression events, whose ids start with `seed`."""
    click_log = AdSimulator(defaults.SIMULATED_CLICK_RATE).simulate_impressions(
        np.random.default_rng(seed), row_count
    )
    return [
        {
            "type": "impression",
            "id": f"{seed}-{index}",
            "clicked": bool(row.pop("click")),
            "features": row,
        }
        for index, row in enumerate(click_log.drop("true_ctr").to_dicts())
    ]


def test_release_publishes_serves_learns_and_retrains(create_namespace, tmp_path, model_path):
    namespace = create_namespace("end-to-end")
    # The password has characters that a shell or redis.conf would interpret.
    password = "a \"quoted' $(word) # \\"
    namespace.put_secret("existing", {"redis-password": password})
    values = {
        "redis": {"existingSecret": "existing"},
        "learner": {"keepFields": ["site"]},
        "retrain": {"extraArgs": ["--sweeps", 60]},
    }
    resources = namespace.install_release(values)
    api_key = namespace.read_secret("ads-bayesctr-api-key", "api-key")
    # Take the commands and the example request from the chart's NOTES.txt, to test them too.
    notes = namespace.get_helm_output("get", "notes", "ads")
    publish_command, simulate_command = map(
        shlex.split, re.findall(r"deploy/ads-bayesctr-learner -- (.*)", notes)
    )
    request = json.loads(re.search(r"curl .* -d '(.*)'", notes)[1])

    with PodRunner(namespace, resources, tmp_path) as pod_runner:
        url = f"http://127.0.0.1:{pod_runner.ports['service']}"
        client = pod_runner.enter_context(bayesctr.Client(url, api_key, timeout=30))

        def is_probe_passing(probe_name):
            path = pod_runner.get_container("service")[probe_name]["httpGet"]["path"]
            return httpx.get(url + path, trust_env=False).is_success

        def run_successfully(*args, **options):
            result = pod_runner.run_command(*args, **options)
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stdout

        def send_and_wait_until_learned(batch):
            """Send `batch`, and wait until no event is pending, with or without a model."""
            assert client.feedback(batch) == {"accepted": len(batch)}
            wait_until(lambda: not client.status()["feedback"]["waiting"], timeout_seconds=180)

        # As in a cluster, the learner and the service start before Redis is ready.
        learner_process, service_process, redis_process = map(
            pod_runner.start_pod, ["learner", "service", "redis"]
        )
        redis_probe_command = pod_runner.get_container("redis")["readinessProbe"]["exec"]["command"]
        wait_until(lambda: pod_runner.run_command("redis", redis_probe_command).returncode == 0)
        assert_redis_configuration(pod_runner, redis_process, password)

        wait_until(
            lambda: service_process.poll() is not None or is_probe_passing("startupProbe"),
            timeout_seconds=180,
        )
        # The log file's number is 2, because the service was the second process to start.
        assert service_process.poll() is None, (tmp_path / "service-2.log").read_text()
        assert is_probe_passing("livenessProbe")
        assert not is_probe_passing("readinessProbe")
        # The component "test" is the pod of `helm test`.
        assert "no model" in pod_runner.run_command("test").stderr
        assert "no model" in run_successfully("retrain")
        send_and_wait_until_learned(create_events(seed=1, row_count=10))

        run_successfully("learner", simulate_command)
        wait_until(lambda: is_probe_passing("readinessProbe"))
        assert client.predict(**request)["model"] == "1"
        assert "Version 1 predicts" in run_successfully("test")

        pod_runner.start_pod("learner")  # A standby.
        for seed in range(10, 20):
            send_and_wait_until_learned(create_events(seed, row_count=2000))
        # The active learner flushes its rows to the archive, and the standby acquires the lease.
        learner_process.terminate()
        assert learner_process.wait() == 0
        run_successfully("retrain")
        wait_until(lambda: client.predict(**request)["model"] == "2")

        # The model at `model_path` predicts about twice the actual clicks of the simulated events,
        # so the validation gate rejects the model.
        command_without_redirection = publish_command[: publish_command.index("<")]
        with model_path.open("rb") as model_file:
            publish_result = pod_runner.run_command(
                "learner", command_without_redirection, stdin=model_file
            )
        # The retraining job must not retry after the exit status of a rejected model.
        (cron_job,) = filter_by_kind(resources, "CronJob")
        rule = cron_job["spec"]["jobTemplate"]["spec"]["podFailurePolicy"]["rules"][0]
        assert rule["action"] == "FailJob"
        assert [publish_result.returncode] == rule["onExitCodes"]["values"], publish_result.stderr

        # The accepted events persist across a restart of Redis.
        redis_process.terminate()
        assert redis_process.wait() == 0
        pod_runner.start_pod("redis")
        wait_until(lambda: pod_runner.run_command("redis", redis_probe_command).returncode == 0)
        wait_until(lambda: client.status()["feedback"]["state"] == "learning")
        send_and_wait_until_learned(create_events(seed=20, row_count=1))
        # The terms are the event counts of seed 1, of seeds 10 to 19, and of seed 20.
        assert client.status()["feedback"]["accepted"] == 10 + 20_000 + 1


def assert_redis_configuration(pod_runner, redis_process, password):
    """Check the authentication, persistence and memory limits of the chart's running Redis."""
    port = pod_runner.ports["redis"]
    with (
        pytest.raises(redis.AuthenticationError),
        redis.Redis("127.0.0.1", port) as unauthenticated_client,
    ):
        unauthenticated_client.ping()
    with redis.Redis("127.0.0.1", port, password=password, decode_responses=True) as client:
        config = client.config_get("*")
        info = client.info()
    assert (config["maxmemory-policy"], config["appendonly"]) == ("noeviction", "yes")
    assert Path(config["dir"]).name == "ads-bayesctr-redis"
    assert info["process_id"] == redis_process.pid  # Redis, not a shell, must receive SIGTERM.
    # The password, which contains "quoted", must not be visible in the command line.
    assert "quoted" not in " ".join(psutil.Process(redis_process.pid).cmdline())

    memory_limit = pod_runner.get_container("redis")["resources"]["limits"]["memory"]
    limit_bytes = int(memory_limit.removesuffix("Mi")) << 20
    environment = {
        entry["name"]: entry.get("value") for entry in pod_runner.get_container("service")["env"]
    }
    # Redis needs memory beyond the stream, and the pod needs memory beyond Redis's maxmemory.
    assert (
        2 * int(environment["BAYESCTR_STREAM_MAX_BYTES"])
        < int(config["maxmemory"])
        < limit_bytes / 1.5
    )
