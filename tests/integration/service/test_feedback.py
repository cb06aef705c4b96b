"""Test the feedback loop end to end, through the commands, the HTTP API and the Python clients."""

import asyncio
import json
import re
import time
from typing import NamedTuple

import httpx
import numpy as np
import pytest

import bayesctr
from bayesctr.workflows.replay import predict_at_revision, wait_until_learned
from bayesctr_service.http.schemas import MAX_EVENTS
from bayesctr_trainer.online.warmup import compile_learner_kernels
from bayesctr_trainer.simulation import AdSimulator
from tests.support.cli_runner import CliRunner
from tests.support.online.feedback_harness import create_click, create_impression, read_archive
from tests.support.polling import find_free_port, wait_until
from tests.support.service.openapi_contract import check_route_contract

ARCHIVE_PATH = ".bayesctr/archive"


class Deployment(NamedTuple):
    """Interfaces to a running `bayesctr up`: its commands, raw HTTP, and the Python client."""

    cli: CliRunner
    http_client: httpx.Client
    client: bayesctr.Client


@pytest.fixture(scope="module")
def deployment(model_path, tmp_path_factory):
    """Yield a `Deployment` that serves and updates the test model, with a 1 s join window."""
    compile_learner_kernels()  # Fill Numba's cache, so that the learner starts quickly.
    cli = CliRunner(tmp_path_factory.mktemp("up"))
    cli.environment["BAYESCTR_JOIN_WINDOW_SECONDS"] = "1"
    with (
        cli.run_server("up", "--model", model_path) as http_client,
        bayesctr.Client(str(http_client.base_url)) as client,
    ):
        wait_until_learned(client)
        yield Deployment(cli, http_client, client)


def predict_ctr(client, ad):
    """Return the predicted click rate of `ad`, once all pending feedback is learned."""
    revision = wait_until_learned(client)
    (prediction,) = predict_at_revision(client, revision, [{"ad": ad, "site": "site-1"}])
    return prediction["ctr"]


def test_exclude_rollback_and_learning_commands_undo_bot_clicks(deployment):
    cli, http_client, client = deployment
    initial_ctr = predict_ctr(client, "bots")
    bot_events = [
        create_impression(f"bot-{index}", clicked=True, ad="bots", site="site-1")
        for index in range(300)
    ]
    assert client.feedback(bot_events) == {"accepted": 300}
    assert client.feedback(bot_events) == {"accepted": 300}  # The learner drops these duplicates.
    assert predict_ctr(client, "bots") > 0.5
    assert "bayesctr_feedback_duplicates_total 300.0" in http_client.get("/metrics").text

    wait_until(lambda: len(read_archive(cli.directory / ARCHIVE_PATH)) >= 300)
    # Exclude the bot events, and roll back so that the learner relearns from the archive.
    exclude_command = ["exclude", "--from", "1h", "--to", "now", "--where"]
    assert "no field" in cli.run_expecting_failure(*exclude_command, "add=x")  # `ad` is misspelled.
    exclusion_id = cli.run(*exclude_command, "ad=bots").split()[0]
    assert cli.run("rollback", 1) == "Version 1 is live\n"
    wait_until(lambda: predict_ctr(client, "bots") == initial_ctr)

    # Without the exclusion, the learner relearns the bot events, until `learning reset` runs.
    assert cli.run("exclude", "--undo", exclusion_id) == "Nothing is excluded.\n"
    assert "paused" in cli.run("rollback", 1, "--frozen")
    assert client.status()["feedback"]["state"] == "paused"
    cli.run("learning", "resume")
    wait_until(lambda: predict_ctr(client, "bots") > 0.5)
    cli.run("learning", "reset")
    wait_until(lambda: predict_ctr(client, "bots") == initial_ctr)


def test_replayed_rows_are_learned_and_archived_for_the_next_version(deployment, model):
    cli, http_client, client = deployment
    # A click rate of 0.3 is much higher than in the model's training data.
    drifted_click_log = AdSimulator(click_rate=0.3).simulate_impressions(
        np.random.default_rng(1), 1500
    )
    drifted_click_log.write_csv(cli.directory / "later.csv")
    start_time = time.time()
    replay_command = ["replay", "later.csv", "--url", http_client.base_url, "--json"]
    cli.run("learning", "reset")

    offline_metrics = json.loads(cli.run(*replay_command))
    assert offline_metrics == pytest.approx(model.evaluate(drifted_click_log), rel=1e-5)
    online_metrics = json.loads(cli.run(*replay_command, "--learn"))
    assert online_metrics["logloss"] < offline_metrics["logloss"] - 0.03

    def is_last_row_archived():
        # `replay` ends each event id with the row's index.
        return read_archive(cli.directory / ARCHIVE_PATH)["_id"].str.ends_with("-1499").any()

    wait_until(is_last_row_archived)
    output = cli.run("train", ARCHIVE_PATH, "--since", start_time, "--publish", "--sweeps", 30)
    assert re.search("Rows +1,500", output)
    wait_until(lambda: client.status()["model"]["version"] == "2")


def test_async_client_calls_all_routes_and_raises_service_errors(deployment):
    async def call_routes():
        async with bayesctr.AsyncClient(str(deployment.http_client.base_url)) as client:
            assert await client.feedback([create_click("unmatched")]) == {"accepted": 1}
            assert (await client.status())["feedback"]["accepted"] > 0
            assert len((await client.predict({"site": 1}, [{}, {}]))["predictions"]) == 2
            with pytest.raises(bayesctr.ServiceError, match=r"422.*events\[0\]"):
                await client.feedback([{}])

    asyncio.run(call_routes())


@pytest.mark.parametrize(
    ("invalid_event", "expected_status_code", "expected_text"),
    [
        ({"type": "view", "id": "a"}, 422, "events[1].type"),
        ({"type": "click"}, 422, "`id`"),
        ({"type": "impression", "id": "a"}, 422, "events[1] has none of the model's fields"),
        (create_impression("a", floor_price="free"), 422, "events[1]: floor_price"),
        (create_impression("a") | {"features": [1]}, 422, "events[1] is not an object"),
        (create_impression("a") | {"context": {}}, 422, "events[1]: send `features`, or else"),
        (create_impression("a") | {"time": "Tuesday"}, 422, "events[1]: time"),
        (create_impression("a") | {"meta": 3}, 422, "events[1]: meta"),
        (create_impression("a") | {"clickd": True}, 422, "clickd"),
        (create_impression("a", ad=list(range(1001))), 413, "events[1]: ad has more"),
    ],
)
def test_feedback_rejects_entire_batch_with_one_invalid_event(
    invalid_event, expected_status_code, expected_text, deployment
):
    _, http_client, client = deployment
    initial_accepted_count = client.status()["feedback"]["accepted"]
    events = [create_impression("valid"), invalid_event]

    response = http_client.post("/feedback", json={"events": events})

    assert response.status_code == expected_status_code
    assert expected_text in response.json()["detail"]
    assert client.status()["feedback"]["accepted"] == initial_accepted_count


def test_feedback_conforms_to_openapi_document(deployment):
    _, http_client, client = deployment
    check_route_contract(http_client, "post", "/feedback")
    wait_until_learned(client)  # The learner must process the generated events without failing.
    oversized_batch = {"events": [create_click(1)] * (MAX_EVENTS + 1)}
    assert http_client.post("/feedback", json=oversized_batch).status_code == 413


def test_feedback_without_model_is_stored_until_stream_is_full_or_redis_fails(cli, redis_server):
    cli.environment |= {
        "BAYESCTR_REDIS_URL": redis_server.url,
        "BAYESCTR_KEEP_FIELDS": "ad",
        "BAYESCTR_STREAM_MAX_BYTES": "1000",
    }
    batch = {"events": [create_impression("a", ad=1, email="secret")]}
    with cli.run_server("serve", probe_path="/healthz") as http_client:

        def post_batch():
            return http_client.post("/feedback", json=batch)

        def post_batch_and_get_error():
            response = post_batch()
            return response if response.status_code != 202 else None

        wait_until(lambda: post_batch().status_code == 202)
        stream_full_response = wait_until(post_batch_and_get_error)
        redis_server.kill()
        outage_response = post_batch()

        assert "at its limit" in stream_full_response.json()["detail"]
        assert "Redis failed" in outage_response.json()["detail"]
        for response in (stream_full_response, outage_response):
            assert response.status_code == 503
            assert response.headers["Retry-After"] == "1"
        assert http_client.get("/status").json()["feedback"]["state"] == "no_redis"


def test_client_omits_url_credentials_from_connection_error():
    with (
        bayesctr.Client(f"http://me:hunter2@127.0.0.1:{find_free_port()}", retries=1) as client,
        pytest.raises(bayesctr.ServiceError, match=r"^http://127.0.0.1:\d+ did not respond"),
    ):
        client.feedback([create_click(1)])
