"""Respond to each HTTP request with the request's body.

This server's throughput is an upper bound for bayesctr's service, which uses the same interpreter,
event loop and HTTP parser.
"""

import argparse
import asyncio

import httptools
import uvloop


class EchoProtocol(asyncio.Protocol):
    """The handler of one connection. asyncio and the httptools parser call its methods."""

    def connection_made(self, transport):
        """Create the parser for the connection of `transport`."""
        self._transport = transport
        self._body_chunks = []
        self.on_body = self._body_chunks.append  # The parser's callback for each body chunk.
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        """Parse the received bytes `data`."""
        self._parser.feed_data(data)

    def on_message_complete(self):
        """Write the response to the request that was just parsed."""
        body = b"".join(self._body_chunks)
        self._body_chunks.clear()
        self._transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )


async def run_server(port):
    """Serve on `port` of 127.0.0.1 until the process is terminated."""
    server = await asyncio.get_running_loop().create_server(EchoProtocol, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True, help="TCP port on 127.0.0.1.")
    uvloop.run(run_server(parser.parse_args().port))
