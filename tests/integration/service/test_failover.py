"""Test the service under load while it shuts down or Sentinel replaces the Redis master."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

import bayesctr
from tests.support.online.feedback_harness import create_impression, read_archive
from tests.support.polling import find_free_port, wait_until
from tests.support.redis_server import RedisServer

REDIS_PASSWORD = "p@ss/w:rd%41"
SENTINEL_PASSWORD = "sentinel-password"
PREDICT_REQUEST = {
    "context": {"site": "site-1"},
    "candidates": [{"ad": f"ad-{index}"} for index in range(50)],
}
FEEDBACK_BATCH_SIZE = 10
CALL_INTERVAL_SECONDS = 0.002
CLIENT_COUNT = 8


@contextmanager
def call_repeatedly(*functions):
    """Call each of `functions` in a loop on its own thread, and re-raise any error at the end.

    Each function takes one argument: the number of its own completed calls. The context
    manager yields the list of those call counts, in the order of `functions`.
    """
    stop_event = threading.Event()
    call_counts = [0] * len(functions)

    def run_loop(index):
        while not stop_event.wait(CALL_INTERVAL_SECONDS):
            functions[index](call_counts[index])
            call_counts[index] += 1

    with ThreadPoolExecutor(len(functions)) as executor:
        futures = [executor.submit(run_loop, index) for index in range(len(functions))]
        try:
            yield call_counts
        finally:
            stop_event.set()
            for future in futures:
                future.result()


@pytest.fixture
def sentinel_deployment(tmp_path):
    """Yield a list of three running Redis nodes, master first, and a list of three Sentinels."""
    with ExitStack() as exit_stack:

        def start_server(password, *options):
            directory = tmp_path / str(find_free_port())
            directory.mkdir()
            (directory / "redis.conf").touch()
            server = RedisServer(directory, password)
            server.start("redis.conf", *options, "--requirepass", password)
            exit_stack.callback(server.kill)
            return server

        node_options = ("--masterauth", REDIS_PASSWORD, "--repl-diskless-sync-delay", 0)
        master = start_server(REDIS_PASSWORD, *node_options)
        master_address = ("127.0.0.1", master.port)
        redis_replicas = [
            start_server(REDIS_PASSWORD, *node_options, "--replicaof", *master_address)
            for _ in range(2)
        ]
        wait_until(lambda: master.client.info()["connected_slaves"] == 2)

        sentinels = [start_server(SENTINEL_PASSWORD, "--sentinel") for _ in range(3)]
        for sentinel in sentinels:
            sentinel.client.sentinel_monitor("main", *master_address, quorum=2)
            sentinel.client.sentinel_set("main", "auth-pass", REDIS_PASSWORD)
            sentinel.client.sentinel_set("main", "down-after-milliseconds", 1000)
            sentinel.client.sentinel_set("main", "failover-timeout", 3000)
        yield [master, *redis_replicas], sentinels


def test_sigterm_fails_no_request(cli, model_path):
    """Every request succeeds while the server drains its connections after SIGTERM.

    Each client stops when it receives `Connection: close`. In production, its next connection
    would go to another service replica.
    """
    del cli.environment["BAYESCTR_DRAIN_SECONDS"]  # Use the default drain time instead of 0.
    with cli.run_server("serve", "--model", model_path, "--workers", 2) as server:
        responses = []

        def predict_until_closed():
            with httpx.Client(base_url=server.base_url, trust_env=False) as client:
                while True:
                    response = client.post("/predict", json=PREDICT_REQUEST)
                    responses.append(response)
                    if response.headers.get("connection") == "close":
                        return

        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            futures = [executor.submit(predict_until_closed) for _ in range(CLIENT_COUNT)]
            wait_until(lambda: len(responses) > 200)
            server.process.terminate()
            for future in futures:
                future.result()
        assert {response.status_code for response in responses} == {200}
        server.process.wait(timeout=60)


def test_redis_failover_fails_no_prediction_and_loses_no_event(
    cli, model_path, sentinel_deployment
):
    nodes, sentinels = sentinel_deployment
    addresses = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in sentinels)
    cli.environment |= {
        "BAYESCTR_REDIS_URL": f"redis+sentinel://{addresses}/main",
        "BAYESCTR_REDIS_PASSWORD": REDIS_PASSWORD,
        "BAYESCTR_REDIS_SENTINEL_PASSWORD": SENTINEL_PASSWORD,
    }

    def get_master_state():
        return sentinels[1].client.sentinel_master("main")

    def has_discovered_all_nodes():
        """Return whether a Sentinel knows both Redis replicas and both other Sentinels."""
        state = get_master_state()
        return (state["num-slaves"], state["num-other-sentinels"]) == (2, 2)

    with cli.run_server("up", "--model", model_path) as server:
        client = bayesctr.Client(str(server.base_url), timeout=30, retries=30)

        def send_prediction_request(_call_count):
            server.post("/predict", json=PREDICT_REQUEST).raise_for_status()

        def send_feedback_batch(batch_index):
            first_event_id = FEEDBACK_BATCH_SIZE * batch_index
            client.feedback(
                [
                    create_impression(first_event_id + index, clicked=index == 0)
                    for index in range(FEEDBACK_BATCH_SIZE)
                ]
            )

        def wait_for_new_revisions():
            """Wait for more than three online updates, which show that learning is running."""
            revision = client.predict({"ad": "ad-1"})["revision"]
            wait_until(lambda: client.predict({"ad": "ad-1"})["revision"] > revision + 3)

        with call_repeatedly(send_prediction_request, send_feedback_batch) as call_counts:
            wait_until(has_discovered_all_nodes)
            wait_for_new_revisions()

            # In a planned failover, the old master continues to accept writes for a few seconds.
            sentinels[0].client.sentinel_failover("main")
            wait_until(lambda: get_master_state()["port"] != nodes[0].port)
            wait_for_new_revisions()

            # In an unplanned failover, the master is killed.
            (second_master,) = (node for node in nodes if node.port == get_master_state()["port"])
            second_master.kill()
            wait_until(lambda: get_master_state()["port"] != second_master.port)
            wait_for_new_revisions()

        _prediction_request_count, batch_count = call_counts
        event_count = FEEDBACK_BATCH_SIZE * batch_count
        wait_until(lambda: client.status()["feedback"]["learned_impressions"] == event_count)
    archived_ids = read_archive(cli.directory / ".bayesctr/archive")["_id"].cast(int)
    assert sorted(archived_ids) == list(range(event_count))
