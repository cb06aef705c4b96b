"""Generate open-loop HTTP load: requests are scheduled at a fixed rate, regardless of latency.

Each latency is measured from the request's scheduled time, not from when it was sent. A server
stall therefore adds to the latency of every request that it delays, including requests that wait
in the generator for an idle connection.
"""

import select
import selectors
import socket
from contextlib import ExitStack
from time import perf_counter
from typing import NamedTuple

import httptools
import numpy as np

_RECEIVE_BUFFER_BYTES = 1 << 16


class LoadResult(NamedTuple):
    """The responses of one load test, as arrays with one element per request in scheduled order.

    Attributes:
        status_codes: HTTP status code, or 0 if no response arrived.
        latency_seconds: Time from the scheduled time to the response, or infinity if none arrived.
        has_retry_after: Whether the response had a Retry-After header.
    """

    status_codes: np.ndarray
    latency_seconds: np.ndarray
    has_retry_after: np.ndarray

    def compute_latency_percentile(self, percent, status_code=200):
        """Return a latency percentile in seconds, or NaN if no response has `status_code`.

        Args:
            percent: Percentile, from 0 to 100.
            status_code: HTTP status code of the responses to include.
        """
        latencies = self.latency_seconds[self.status_codes == status_code]
        return float(np.percentile(latencies, percent)) if len(latencies) else np.nan


def build_post_request(path, body):
    """Return the bytes of an HTTP/1.1 POST request.

    Args:
        path: Request path, such as "/predict".
        body: JSON body, as bytes.
    """
    header = (
        f"POST {path} HTTP/1.1\r\n"
        "Host: 127.0.0.1\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    return header.encode() + body


def generate_load(
    port, requests, requests_per_second, duration_seconds, connection_count=256, timeout_seconds=10
):
    """Send requests to a loopback port at a fixed rate, and return a `LoadResult`.

    Args:
        port: TCP port of the server on 127.0.0.1.
        requests: Serialized HTTP requests, which are sent in order, repeating as needed.
        requests_per_second: Rate at which requests are scheduled.
        duration_seconds: Length of the schedule.
        connection_count: Number of connections. Each has at most one request in flight, and is
            not replaced if the server closes it.
        timeout_seconds: Time to wait for responses after the end of the schedule.
    """
    request_count = round(requests_per_second * duration_seconds)
    result = LoadResult(
        status_codes=np.zeros(request_count, int),
        latency_seconds=np.full(request_count, np.inf),
        has_retry_after=np.zeros(request_count, bool),
    )
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        idle_connections = []
        for _ in range(connection_count):
            client_socket = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            idle_connections.append(_Connection(client_socket, selector, idle_connections, result))

        sent_count = 0
        start_time = perf_counter()
        deadline = start_time + duration_seconds + timeout_seconds
        while perf_counter() < deadline:
            # The selector has every open connection, whether it is idle or not.
            has_request_in_flight = len(idle_connections) < len(selector.get_map())
            if sent_count == request_count and not has_request_in_flight:
                break
            wakeup_time = deadline
            while idle_connections and sent_count < request_count:
                scheduled_time = start_time + sent_count / requests_per_second
                if scheduled_time > perf_counter():
                    wakeup_time = scheduled_time
                    break
                request = requests[sent_count % len(requests)]
                idle_connections.pop().send_request(request, sent_count, scheduled_time)
                sent_count += 1
            # Wait with select(), because the selector rounds its timeout up to a millisecond.
            readable, _, _ = select.select([selector], [], [], max(wakeup_time - perf_counter(), 0))
            if readable:
                for selector_key, event_mask in selector.select(timeout=0):
                    selector_key.data.handle_events(event_mask)
    return result


class _Connection:
    """A non-blocking HTTP connection. It adds itself to `idle_connections` after each response.

    The httptools parser calls the `on_*` methods, which record the response in `result`.
    """

    def __init__(self, client_socket, selector, idle_connections, result):
        client_socket.setblocking(False)
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(client_socket, selectors.EVENT_READ, self)
        self._socket = client_socket
        self._selector = selector
        self._idle_connections = idle_connections
        self._result = result
        self._parser = httptools.HttpResponseParser(self)

    def send_request(self, request, request_index, scheduled_time):
        """Start sending the bytes `request`, whose response is recorded at `request_index`."""
        self._unsent_bytes = request
        self._request_index = request_index
        self._scheduled_time = scheduled_time
        self.handle_events(selectors.EVENT_WRITE)

    def handle_events(self, event_mask):
        """Send or receive bytes, depending on the selector's `event_mask`."""
        try:
            if event_mask & selectors.EVENT_WRITE:
                sent_byte_count = self._socket.send(self._unsent_bytes)
                self._unsent_bytes = self._unsent_bytes[sent_byte_count:]
                next_event = selectors.EVENT_WRITE if self._unsent_bytes else selectors.EVENT_READ
                self._selector.modify(self._socket, next_event, self)
            elif data := self._socket.recv(_RECEIVE_BUFFER_BYTES):
                self._parser.feed_data(data)
            else:
                self._unregister()  # The server closed the connection.
        except ConnectionError:
            self._unregister()

    def _unregister(self):
        self._selector.unregister(self._socket)
        if self in self._idle_connections:
            self._idle_connections.remove(self)

    def on_header(self, name, _value):
        if name.lower() == b"retry-after":
            self._result.has_retry_after[self._request_index] = True

    def on_message_complete(self):
        self._result.status_codes[self._request_index] = self._parser.get_status_code()
        self._result.latency_seconds[self._request_index] = perf_counter() - self._scheduled_time
        self._idle_connections.append(self)
