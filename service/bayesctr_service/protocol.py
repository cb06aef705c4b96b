"""Extend uvicorn's HTTP/1.1 protocol with a fast path for POST /predict, and with resource limits.

For each request, uvicorn creates a task, an event and a timer, and writes to the socket twice. The
fast path instead handles a keep-alive /predict request inside the parser's callbacks, with one
write. Any other request takes uvicorn's ASGI path. So does a /predict request that fails a check of
`_can_use_fast_path`, for example because it has invalid headers or a chunked body.

Compared with uvicorn's own protocol calling the same handler through ASGI, the fast path serves 39%
more /predict requests per second with 1 candidate, and 15% more with 100 candidates. Each result is
the median of 14 interleaved one-second measurements. The measurements use the serving benchmark's
`avazu` model and requests, with the server on one core and the load generator wrk (16 loopback
connections) on another.

The protocol also adds three limits that uvicorn lacks: on the size of the headers, on the number of
queued pipelined requests, and on the lifetime of a stalled connection.

This is the only module that uses uvicorn's private APIs. When upgrading uvicorn, review it and
`bayesctr.runtime.http_server`, which starts uvicorn's process supervisor directly.
"""

import asyncio
import math
from collections.abc import Sized

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from bayesctr_service.routes.predict import PredictHandler

MAX_HEADER_BYTES = 64 << 10
"""Approximate limit on the combined size of a request's URL and headers.

The limit is checked after each socket read, and only if the headers are still incomplete.
"""
_FAST_PATH_REQUEST_LINE = (b"POST", b"/predict", "1.1")
"""Method, URL and HTTP version that a request must have to take the fast path."""


class _PipelineFlowControl(FlowControl):
    """Flow control that keeps reading paused until the queue of pipelined requests is empty.

    uvicorn resumes reading after every response, and one read can queue thousands of requests, so
    its queue could grow without limit.
    """

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class PredictHttpProtocol(HttpToolsProtocol):
    """Protocol for one client connection. Pass the class as uvicorn's `http` option.

    The application must be a `ServiceApp`, without middleware around it. All public methods
    override callbacks of asyncio, httptools or uvicorn.

    uvicorn's `deadline` attribute is the time after which the connection must close. It is
    infinite until the server starts to shut down.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Initialize the state of a new connection and start its idle timer.

        Args:
            transport: Transport of the connection.
        """
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._predict_handler: PredictHandler = self.app.predict_handler
        self._fast_path_chunks: list[bytes] | None = None
        """Body chunks of the current request, or None unless that request is on the fast path."""
        self._header_byte_count = 0
        """Size of the socket reads after the last one that completed headers or had body data."""
        self._has_recent_request = True
        """Whether a request's headers were completed since the last call of `_abort_if_idle`."""
        self._abort_if_idle()  # This first call only starts the timer.

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the idle timer.

        Args:
            exc: Error that closed the connection, or None for a normal close.
        """
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def _abort_if_idle(self) -> None:
        """Abort the connection if it is idle, and schedule the next call of this method.

        A connection is idle if no request's headers were completed since the previous call.
        """
        if not self._has_recent_request:
            self.transport.abort()  # `close` would wait forever for a client that does not read.
        self._has_recent_request = False
        self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._abort_if_idle)

    def data_received(self, data: bytes | memoryview) -> None:
        """Feed the parser, and respond with 400 to invalid HTTP or to oversized headers.

        Args:
            data: Bytes read from the socket.
        """
        self._unset_keepalive_if_required()
        self._header_byte_count += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                body_offset = upgrade.args[0]
                data = self._decline_upgrade() + data[body_offset:]
            except HttpParserError:
                self.send_400_response("The request is not valid HTTP/1.1.")
                return
        if self._header_byte_count > MAX_HEADER_BYTES:
            self.send_400_response(f"The URL and headers exceed {MAX_HEADER_BYTES >> 10} KB.")

    def _decline_upgrade(self) -> bytes:
        """Reset the parser, and return the request line and headers without the `Upgrade` header.

        The parser skips the body of an upgrade request, so the caller must parse the request again
        without that header. `curl --http2` and Java's HttpClient send `Upgrade` to request HTTP/2.
        """
        method = self.parser.get_method()
        http_version = self.parser.get_http_version().encode()
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
        header_lines = b"".join(
            b"%s: %s\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"
        )
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, http_version, header_lines)

    def on_headers_complete(self) -> None:
        """Route the request to the fast path or to uvicorn's ASGI path.

        An upgrade request takes neither path until `data_received` has parsed it again without its
        `Upgrade` header. A CONNECT request is rejected.
        """
        self._has_recent_request = True
        self._header_byte_count = 0
        if self._can_use_fast_path():
            self._fast_path_chunks = []
        elif not self.parser.should_upgrade():
            super().on_headers_complete()
        elif self.parser.get_method() == b"CONNECT":
            # CONNECT is an upgrade even without the `Upgrade` header, so `data_received` would
            # parse it again forever.
            raise HttpParserError

    def _can_use_fast_path(self) -> bool:
        """Return whether this is a valid keep-alive /predict request that can be handled now."""
        parser = self.parser
        if (parser.get_method(), self.url, parser.get_http_version()) != _FAST_PATH_REQUEST_LINE:
            return False
        if not parser.should_keep_alive() or parser.should_upgrade() or self.expect_100_continue:
            return False
        if self.cycle is not None and not self.cycle.response_complete:
            return False  # Responses must be sent in the order of their requests.
        if self.flow.write_paused or self.deadline < math.inf:
            return False  # The send buffer is full, or the server is shutting down.
        try:
            content_length = self._predict_handler.validate_headers(self.headers)
        except HTTPException:
            return False  # The ASGI path sends the error response.
        return content_length > 0  # The length is 0 for a chunked or empty body.

    def on_body(self, body: bytes) -> None:
        """Buffer a chunk of the request body.

        Args:
            body: The next chunk.
        """
        self._header_byte_count = 0
        if self._fast_path_chunks is None:
            super().on_body(body)
        else:
            self._fast_path_chunks.append(body)

    def on_message_complete(self) -> None:
        """Handle a completely received request. On the fast path, also write its response."""
        if self._fast_path_chunks is None:
            if not self.parser.should_upgrade():
                super().on_message_complete()
            return
        request_body = b"".join(self._fast_path_chunks)
        self._fast_path_chunks = None
        status_code, headers, response_body = self._predict_handler.handle_request(request_body)

        headers = self.server_state.default_headers + headers
        is_shutting_down = self.deadline < math.inf
        if is_shutting_down:
            headers.append((b"connection", b"close"))
        header_lines = b"\r\n".join(map(b": ".join, headers))
        status_line = STATUS_LINE[status_code]
        self.transport.write(b"%s%s\r\n\r\n%s" % (status_line, header_lines, response_body))
        if is_shutting_down:
            self.transport.close()

    def shutdown(self) -> None:
        """Close the connection, after responding to the request in progress if there is one."""
        if self._fast_path_chunks is None:
            super().shutdown()
        else:
            self.deadline = 0  # `on_message_complete` then closes the connection.
