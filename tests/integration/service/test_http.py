"""Test the HTTP API of a real server that serves a model file."""

import io
import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose

from bayesctr_service.http.schemas import MAX_BODY_BYTES, MAX_CANDIDATES
from tests.support.cli_runner import CliRunner
from tests.support.service.openapi_contract import check_route_contract

PROJECT_ROOT = Path(__file__).parents[3]
JSON_HEADERS = {"Content-Type": "application/json"}
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def bounds_checking_cli(tmp_path_factory):
    """Return a `CliRunner` whose kernels check array bounds.

    Compiling them takes over a minute, so the tests of this module share one Numba cache.
    """
    cli = CliRunner(tmp_path_factory.mktemp("service"))
    cli.environment["NUMBA_BOUNDSCHECK"] = "1"
    cli.environment["NUMBA_CACHE_DIR"] = str(cli.directory / "checked kernels")
    return cli


@pytest.fixture(scope="module")
def client(model_path, bounds_checking_cli):
    with bounds_checking_cli.run_server("serve", "--model", model_path) as client:
        yield client
    # Serving a model file must not create a data directory.
    assert not (bounds_checking_cli.directory / ".bayesctr").exists()


def request_predictions(client, **request):
    """Send `request` to POST /predict, and return the predictions as a DataFrame."""
    response = client.post("/predict", json=request)
    assert response.status_code == 200, response.text
    return pl.DataFrame(response.json()["predictions"])


def create_nested_request(depth):
    """Return a request whose context has `depth` nested arrays."""
    return '{"context": {"site": 1, "x": ' + "[" * depth + "]" * depth + "}}"


def test_predict_matches_cli_and_python_api_for_every_request_layout(
    client, model, model_path, click_log, cli
):
    rows = click_log.head(60).with_columns(
        # Row 3 gets an unseen value, and row 4 gets a missing value.
        click_log["site"][:60].scatter([3], "unseen"),
        click_log["floor_price"][:60].scatter([4], None),
    )
    rows.write_csv(cli.directory / "rows.csv")
    string_rows = rows.cast(pl.String).to_dicts()
    rows_without_nulls = [
        {name: value for name, value in row.items() if value is not None} for row in string_rows
    ]
    # The layouts are: the CLI; typed candidates; candidates that override a whole context; a
    # context alone; a candidate that overrides only `ad`; and omitted keys instead of nulls.
    predictions_by_layout = [
        pl.read_csv(io.StringIO(cli.run("predict", model_path, "rows.csv"))),
        request_predictions(client, candidates=rows.to_dicts()),
        request_predictions(client, context=string_rows[0], candidates=string_rows),
        pl.concat(request_predictions(client, context=row) for row in string_rows),
        pl.concat(
            request_predictions(client, context=row | {"ad": "x"}, candidates=[{"ad": row["ad"]}])
            for row in string_rows
        ),
        request_predictions(client, candidates=rows_without_nulls),
    ]
    expected = model.predict(rows).to_numpy()
    for predictions in predictions_by_layout:
        # Compare `ctr`, `std`, `low` and `high`. Only the order of float32 summation differs.
        assert_allclose(predictions.to_numpy()[:, :4], expected, rtol=2e-5)


def test_predict_response_has_documented_fields(client):
    # `color` is not in the model's spec. `click` is the label, so it is not reported as ignored.
    request = {"context": {"site": "site-1", "color": 1, "click": 0}}
    response_body = client.post("/predict", json=request).json()
    (prediction,) = response_body.pop("predictions")
    assert response_body == {"model": "file", "revision": 0, "ignored_fields": ["color"]}
    assert list(prediction) == ["ctr", "std", "low", "high", "sample"]
    assert 0 < prediction["low"] < prediction["ctr"] < prediction["high"] < 1
    assert request_predictions(client, context={"site": 1}, candidates=[]).is_empty()


def test_predict_shares_one_draw_within_a_request_but_not_across_requests(client):
    candidates = [{"ad": "ad-1"}] * 2
    samples = np.array(
        [request_predictions(client, candidates=candidates)["sample"] for _ in range(60)]
    )
    # `samples` has a row for each request and a column for each candidate.
    assert (samples[:, 0] == samples[:, 1]).all()
    assert len(set(samples[:, 0])) > 10


def test_predict_treats_notations_of_one_number_equally_and_accepts_overflow(client):
    ads = ", ".join(f'{{"ad": {ad}}}' for ad in ["100000", "1e5", '"100000.0"', "1E+5"])
    body = f'{{"candidates": [{ads}, {{"floor_price": 1e999}}]}}'
    response = client.post("/predict", content=body, headers=JSON_HEADERS)
    *ad_predictions, overflow_prediction = response.json()["predictions"]
    assert all(prediction == ad_predictions[0] for prediction in ad_predictions)
    assert 0 < overflow_prediction["ctr"] < 1


# Each value is (body, expected status code, expected text in the error message).
INVALID_REQUESTS = {
    "empty body": ("", 400, "not valid JSON"),
    "truncated body": ('{"context": {', 400, "not valid JSON"),
    "NaN": ('{"context": {"site": NaN}}', 400, "not valid JSON"),
    "invalid UTF-8": (b'{"context": {"site": "\xff"}}', 400, "not valid JSON"),
    "array as body": ("[]", 422, "Expected `object`"),
    "unknown key": ('{"contxt": {}}', 422, "contxt"),
    "number as candidate": ('{"candidates": [{"ad": 1}, 2]}', 422, "candidates[1]"),
    "no known field": (
        '{"context": {"click": 1}, "candidates": [{"x": 1}]}',
        422,
        "none of the model's fields",
    ),
    "text in number field": (
        '{"candidates": [{}, {"floor_price": "x"}]}',
        422,
        "candidates[1]: floor_price",
    ),
    "object as value": ('{"context": {"site": {"id": 1}}}', 422, "context: site is an object"),
    "array as context": ('{"context": [{"site": 1}]}', 422, "context is not an object"),
    "object as candidates": ('{"candidates": {"ad": 1}}', 422, "candidates is not an array"),
    "truncated escape": ('{"context": {"site": "\\u00"}}', 400, "not valid JSON"),
    "incomplete surrogate pair": ('{"context": {"site": "\\ud83d\\u"}}', 400, "not valid JSON"),
    "too many candidates": (
        json.dumps({"candidates": [{"ad": 1}] * (MAX_CANDIDATES + 1)}),
        413,
        "10,000",
    ),
    "too many values": (json.dumps({"context": {"ad": [1] * 1001}}), 413, "1,000 values"),
    "nesting exceeds the depth limit": (create_nested_request(33), 413, "nested"),
    "nesting exceeds the recursion limit": (create_nested_request(100_000), 413, "nested"),
    "oversized body": (" " * (MAX_BODY_BYTES + 1), 413, "8 MB"),
    "oversized chunked body": ([b" " * (1 << 20)] * 9, 413, "8 MB"),
}


@pytest.mark.parametrize("case_name", INVALID_REQUESTS)
def test_predict_rejects_invalid_request_with_its_cause(case_name, client):
    body, expected_status_code, expected_text = INVALID_REQUESTS[case_name]
    response = client.post("/predict", content=body, headers=JSON_HEADERS)
    assert response.status_code == expected_status_code
    assert expected_text in response.json()["detail"]


def test_predict_accepts_maximum_candidate_count_and_deep_nesting(client):
    candidates = [{"ad": index} for index in range(MAX_CANDIDATES)]
    assert len(request_predictions(client, candidates=candidates)) == MAX_CANDIDATES
    response = client.post("/predict", content=create_nested_request(30), headers=JSON_HEADERS)
    assert response.status_code == 200


def test_predict_requires_post_with_json_content_type(client):
    body = '{"context": {"site": 1}}'
    expected_status_codes = {"text/plain": 415, "Application/JSON; charset=utf-8": 200}
    for content_type, expected_status_code in expected_status_codes.items():
        response = client.post("/predict", content=body, headers={"Content-Type": content_type})
        assert response.status_code == expected_status_code
    assert client.get("/predict").status_code == 405


def test_docs_page_loads_no_external_resources(client):
    html = client.get("/docs").text
    assert "swagger" in html
    assert "https://" not in html


def test_responses_conform_to_openapi_document(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert len(paths) >= 8
    del paths["/feedback"]  # This route needs Redis, so test_feedback.py checks it.
    for path, operations in paths.items():
        for method in operations:
            check_route_contract(client, method, path)


def test_fuzzer_finds_no_failures(bounds_checking_cli):
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz", "--cases", "100"],
        cwd=PROJECT_ROOT,
        env=bounds_checking_cli.environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    # The fuzz target `model_arrays` must have at least 10 accepted and 10 rejected cases.
    expected_summary = r"^model_arrays: [1-9]\d accepted, [1-9]\d rejected"
    assert re.search(expected_summary, result.stdout, re.MULTILINE)


def test_feedback_is_rejected_without_redis(client):
    response = client.post("/feedback", json={"events": []})
    assert response.status_code == 503
    assert "no Redis" in response.json()["detail"]


# A Hypothesis strategy for pairs of (index in the body, replacement character).
CHARACTER_REPLACEMENTS = strategies.tuples(
    strategies.integers(0, 99), strategies.sampled_from('{}[],:"\\ eu1')
)


@given(strategies.lists(CHARACTER_REPLACEMENTS, max_size=3))
def test_predict_handles_mutated_json_without_server_error(client, replacements):
    characters = list(
        '{"context":{"site":["a\\u00e9",1e5],"x":{"y":[{}]}},"candidates":[{"ad":1},{}]}'
    )
    for index, character in replacements:
        characters[index % len(characters)] = character
    body = "".join(characters)

    response = client.post("/predict", content=body, headers=JSON_HEADERS)

    try:
        json.loads(body)
    except ValueError:
        assert response.status_code in (400, 422)
    else:
        assert response.status_code in (200, 422)


def test_server_responds_on_half_closed_connection(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(HEALTH_REQUEST)
        connection.shutdown(socket.SHUT_WR)
        assert b"alive" in connection.makefile("rb").read()


def test_pipelined_responses_keep_their_order_across_fast_and_asgi_paths(client):
    """Only a keep-alive /predict request can take the fast path of `protocol.py`."""

    def build_request(candidate_count, extra_headers=b""):
        body = json.dumps({"candidates": [{"ad": 1}] * candidate_count}).encode()
        prefix = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        return b"%s%sContent-Length: %d\r\n\r\n%s" % (prefix, extra_headers, len(body), body)

    data = b"".join(
        [
            build_request(1),
            build_request(2),
            HEALTH_REQUEST,
            build_request(3),
            build_request(4, b"Connection: close\r\n"),
        ]
    )
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        # Make the first request arrive in two reads.
        connection.sendall(data[:100])
        time.sleep(0.05)
        connection.sendall(data[100:])
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 200")[1:]
    # The number of predictions identifies each response.
    assert [response.count(b"ctr") for response in responses] == [1, 2, 0, 3, 4]


def test_two_workers_enforce_api_keys_and_share_metrics(model_path, cli):
    cli.environment["BAYESCTR_API_KEY"] = "old, new"  # Two valid keys, as during a rotation.
    request = {"context": {"site": 1}}
    with cli.run_server("serve", "--model", model_path, "--workers", 2) as client:
        for invalid_headers in ({}, {"Authorization": "Bearer ol"}, {"Authorization": "Basic old"}):
            assert client.post("/predict", json=request, headers=invalid_headers).status_code == 401
            assert client.get("/status", headers=invalid_headers).status_code == 401
        assert all(client.get(path).is_success for path in ("/healthz", "/metrics", "/docs"))
        status = client.get("/status", headers={"Authorization": "Bearer old"}).json()
        assert status["model"]["draws"] == 32

        # Use a new connection for each request, so that both workers receive some.
        client.headers = httpx.Headers({"Authorization": "Bearer new", "Connection": "close"})
        for _ in range(100):
            request_predictions(client, **request)
        for _ in range(10):
            assert "bayesctr_predictions_total 100.0" in client.get("/metrics").text
