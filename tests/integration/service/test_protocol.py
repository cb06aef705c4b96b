"""Test a real server with uncommon, malformed and oversized HTTP requests."""

import json
import socket
import time
from contextlib import suppress
from http.client import parse_headers
from itertools import pairwise
from random import Random

import psutil
import pytest

from bayesctr_service.protocol import MAX_HEADER_BYTES
from tests.fixtures import MODEL_PATHS
from tests.support.cli_runner import CliRunner
from tests.support.service.prometheus_text import parse_samples

MEBIBYTE = 1 << 20
PREDICT_REQUEST_LINE = b"POST /predict HTTP/1.1"
PREDICT_BODY = b'{"context": {"site": 1}}'
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
HTTP2_UPGRADE_HEADERS = (
    b"Connection: Upgrade, HTTP2-Settings",
    b"Upgrade: h2c",
    b"HTTP2-Settings: AAMAAABk",
)


def build_headers(*extra_headers, request_line=PREDICT_REQUEST_LINE):
    """Return a request line and headers, with the blank line that terminates them."""
    lines = [request_line, b"Host: x", b"Content-Type: application/json", *extra_headers]
    return b"\r\n".join(lines) + b"\r\n\r\n"


def build_request(*extra_headers, body=PREDICT_BODY, request_line=PREDICT_REQUEST_LINE):
    """Return a complete request with a `Content-Length` header."""
    content_length = b"Content-Length: %d" % len(body)
    return build_headers(*extra_headers, content_length, request_line=request_line) + body


def build_chunked_request(*extra_headers):
    """Return a chunked request that ends after its zero-length chunk, without the final CRLF."""
    chunks = b"%x\r\n%s\r\n0\r\n" % (len(PREDICT_BODY), PREDICT_BODY)
    return build_headers(*extra_headers, b"Transfer-Encoding: chunked") + chunks


UNTERMINATED_HEADERS = build_headers().removesuffix(b"\r\n")
# Python's `int` rejects more than 4,300 digits by default.
ZERO_PADDED_LENGTH_HEADER = b"Content-Length: %s%d" % (b"0" * 5000, len(PREDICT_BODY))

# Each value is (request, expected status code).
REQUEST_CASES = {
    "ordinary request": (build_request(), 200),
    "health probe": (HEALTH_REQUEST, 200),
    "query string": (build_request(request_line=b"POST /predict?a=1 HTTP/1.1"), 200),
    "leading blank line": (b"\r\n" + build_request(), 200),
    "chunked body": (build_chunked_request() + b"\r\n", 200),
    "trailer": (build_chunked_request() + b"Digest: 1\r\n\r\n", 200),
    "body sent before 100 Continue": (build_request(b"Expect: 100-continue"), 200),
    "long cookie": (build_request(b"Cookie: " + b"a" * 60_000), 200),
    "HTTP/2 upgrade": (build_request(*HTTP2_UPGRADE_HEADERS), 200),
    "HTTP/2 upgrade, chunked": (build_chunked_request(*HTTP2_UPGRADE_HEADERS) + b"\r\n", 200),
    "zero-padded length": (build_headers(ZERO_PADDED_LENGTH_HEADER) + PREDICT_BODY, 200),
    "no body": (build_headers(), 400),
    "invalid JSON": (build_request(body=b"{"), 400),
    "unsupported method": (build_request(request_line=b"PUT /predict HTTP/1.1"), 405),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Yield a client for a server of the "varied" fixture model, which has every field kind."""
    cli = CliRunner(tmp_path_factory.mktemp("service"))
    with cli.run_server("serve", "--model", MODEL_PATHS["varied"]) as client:
        yield client


@pytest.fixture
def connection(client):
    """Yield a socket that is connected to the server, then check that the server still works."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=3) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection
    assert client.post("/predict", json=json.loads(PREDICT_BODY)).status_code == 200


def read_status_code(response_stream):
    """Consume one response, skipping any 100 Continue, and return its status code."""
    status_code = int(response_stream.readline().split()[1])
    response_stream.read(int(parse_headers(response_stream).get("content-length", 0)))
    return read_status_code(response_stream) if status_code == 100 else status_code


@pytest.mark.parametrize("case_name", REQUEST_CASES)
def test_protocol_responds_and_keeps_connection_usable(case_name, connection):
    request, expected_status_code = REQUEST_CASES[case_name]
    connection.sendall(request + build_request())
    with connection.makefile("rb") as response_stream:
        assert read_status_code(response_stream) == expected_status_code
        assert read_status_code(response_stream) == 200


def test_protocol_handles_pipelined_requests_split_at_random_offsets(connection):
    rng = Random(0)
    with connection.makefile("rb") as response_stream:
        for _ in range(100):
            cases = rng.choices(list(REQUEST_CASES.values()), k=3)
            data = b"".join(request for request, _ in cases)
            split_offsets = sorted(rng.sample(range(len(data)), k=4))
            for start, end in pairwise([0, *split_offsets, len(data)]):
                connection.sendall(data[start:end])
                time.sleep(0.001)
            for _, expected_status_code in cases:
                assert read_status_code(response_stream) == expected_status_code


def test_protocol_tolerates_disconnect_during_request(client):
    requests = [
        build_request(),
        build_chunked_request(),
        build_request(*HTTP2_UPGRADE_HEADERS),
        build_request(request_line=b"POST /draws HTTP/1.1"),
    ]
    for request in requests:
        for sent_byte_count in range(0, len(request), 3):
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
                connection.sendall(request[:sent_byte_count])
    metrics = parse_samples(client.get("/metrics").text)
    assert metrics["predict_seconds_count 500"] == 0


# Each value is (bytes sent once, bytes then sent repeatedly).
UNBOUNDED_INPUTS = {
    "URL": (b"GET /", b"a"),
    "header value": (UNTERMINATED_HEADERS + b"Cookie: ", b"a"),
    "headers": (UNTERMINATED_HEADERS, b"A: b\r\n"),
    "trailers": (build_chunked_request(), b"A: b\r\n"),
    "oversized body": (build_headers(b"Content-Length: 9999999999"), b" "),
    "predict requests with unread responses": (b"", build_request()),
    "health probes with unread responses": (b"", HEALTH_REQUEST),
}


@pytest.mark.parametrize("case_name", UNBOUNDED_INPUTS)
def test_protocol_bounds_memory_for_unbounded_input(case_name, client, connection):
    prefix, repeated_data = UNBOUNDED_INPUTS[case_name]
    server_process = psutil.Process(client.process.pid)
    initial_rss_bytes = server_process.memory_info().rss
    connection.settimeout(0.5)
    # Send about 100 MiB, unless the server stops reading or closes the connection first.
    with suppress(TimeoutError, ConnectionError):
        connection.sendall(prefix)
        for _ in range(100):
            connection.sendall(repeated_data * (MEBIBYTE // len(repeated_data)))
            assert server_process.memory_info().rss - initial_rss_bytes < 60 * MEBIBYTE


def test_protocol_rejects_oversized_headers_and_names_the_limit(connection):
    connection.sendall(UNTERMINATED_HEADERS + b"Cookie: " + b"a" * (MAX_HEADER_BYTES + 1))
    response = connection.recv(1000)
    assert response.startswith(b"HTTP/1.1 400")
    assert b"64 KB" in response


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"CONNECT x:1 HTTP/1.1\r\n\r\n", id="CONNECT"),
        pytest.param(b"\x16\x03\x01", id="TLS handshake"),
        pytest.param(build_headers(b"A b"), id="malformed header"),
    ],
)
def test_protocol_rejects_invalid_http_and_closes_connection(data, connection):
    connection.sendall(data)
    with connection.makefile("rb") as response_stream:
        assert read_status_code(response_stream) == 400
        assert response_stream.read() == b""
