"""Connect the Spark driver and its tasks in a full mesh of TCP connections.

A process's *rank* is its index, as in MPI. The driver is the *root* process: it has rank 0 and
holds no rows. The tasks have the ranks from 1 upward.

Spark's own collective operations take 0.1 to 1 s, and each sweep of the Gibbs sampler needs three
for each block of levels. The collective communication libraries that are small enough to install on
executors offer only all-reduce, which would send every task the data of every level that occurs in
more than one partition. This module therefore implements all-to-all.

The mesh is set up in three steps:

1. The root listens on a random port, and passes a `RendezvousInfo` to the tasks through Spark.
2. Each task connects to the root and reports its own address. The root replies with all addresses.
3. Each task connects to the tasks of lower rank, and accepts connections from those of higher rank.

A task listens only on the address through which it reaches the driver, and every process stops
listening once it is connected to all the others. A connection must start with the job's random
token. All later messages are raw arrays or JSON, so no received data is unpickled.
"""

import hmac
import math
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec
import numpy as np

from bayesctr_common.distributed.communicator import ROOT_RANK, Communicator

CONNECT_TIMEOUT_SECONDS = 60

_HANDSHAKE_TIMEOUT_SECONDS = 5
_ACCEPT_POLL_SECONDS = 0.1
_TOKEN_BYTES = 32
_LENGTH_PREFIX_BYTES = 8
_INITIAL_RECEIVE_BUFFER_BYTES = 8
_MAX_NONBLOCKING_BYTES = 16_384
"""Largest array size that is assumed to fit in the socket buffers, so that it is sent inline."""

Address = tuple[str, int]
"""A host and a TCP port."""


class RendezvousInfo(NamedTuple):
    """The information that a task needs to connect to the other processes.

    Attributes:
        root_address: Address at which the root accepts connections.
        token: Random secret that authenticates each connection.
        task_count: Number of tasks, which excludes the root.
    """

    root_address: Address
    token: bytes
    task_count: int


class TcpCommunicator(Communicator):
    """A communicator whose operations raise `ConnectionError` once any process has disconnected.

    To connect, the root calls the constructor, `create_rendezvous` and `accept_tasks`, and each
    task calls `connect_task`.

    Args:
        process_rank: Rank of this process.
        task_count: Number of tasks, which excludes the root.
        bind_host: Local IPv4 or IPv6 address to listen on.

    Attributes:
        bytes_sent: Total size in bytes of the arrays that `all_to_all` has sent to other processes.
    """

    def __init__(self, process_rank: int, task_count: int, bind_host: str) -> None:
        self.process_rank = process_rank
        self.process_count = task_count + 1
        self.worker_ranks = range(1, task_count + 1)
        self.bytes_sent = 0
        self._connections: dict[int, _Connection] = {}
        self._send_executor = ThreadPoolExecutor(1, thread_name_prefix="tcp-sender")
        family = socket.AF_INET6 if ":" in bind_host else socket.AF_INET
        # Port 0 lets the operating system select a free port.
        self._listener = socket.create_server(
            (bind_host, 0), family=family, backlog=self.process_count
        )
        self._listener.settimeout(_ACCEPT_POLL_SECONDS)
        self._port: int = self._listener.getsockname()[1]

    def create_rendezvous(self, advertised_host: str) -> RendezvousInfo:
        """On the root, create the information that the tasks need to connect.

        Args:
            advertised_host: Host name or address at which the tasks can reach the root.

        Returns:
            The argument for `accept_tasks` and `connect_task`, with a new token.
        """
        return RendezvousInfo(
            root_address=(advertised_host, self._port),
            token=secrets.token_bytes(_TOKEN_BYTES),
            task_count=len(self.worker_ranks),
        )

    def accept_tasks(self, rendezvous: RendezvousInfo, on_poll: Callable[[], None]) -> None:
        """On the root, wait for all tasks to connect, and then send them each other's addresses.

        Args:
            rendezvous: Result of `create_rendezvous`.
            on_poll: Called before each `accept`, about ten times per second. It can raise to abort.
        """
        addresses = self._accept_connections(rendezvous.token, on_poll)
        for connection in self._connections.values():
            connection.send_json(addresses)

    @classmethod
    def connect_task(cls, rendezvous: RendezvousInfo, process_rank: int) -> TcpCommunicator:
        """On a task, connect to the root and to all other tasks.

        Args:
            rendezvous: Result of the root's `create_rendezvous`.
            process_rank: Rank of this task, from 1 to the number of tasks.

        Returns:
            A connected communicator, which the caller must close.

        Raises:
            TimeoutError: If another process does not connect within `CONNECT_TIMEOUT_SECONDS`.
            OSError: If a connection fails.
        """
        root_socket = socket.create_connection(rendezvous.root_address, CONNECT_TIMEOUT_SECONDS)
        local_host = root_socket.getsockname()[0]
        communicator = cls(process_rank, rendezvous.task_count, local_host)
        with ExitStack() as cleanup_on_failure:
            cleanup_on_failure.callback(communicator.close)
            communicator._join_mesh(root_socket, local_host, rendezvous.token)
            cleanup_on_failure.pop_all()
        return communicator

    def all_to_all(
        self, outgoing: Sequence[np.ndarray], reuse_buffer: bool = False
    ) -> list[np.ndarray]:
        """Send one array to each process, and receive one array from each.

        In step k, each process sends to `process_rank + k` and receives from `process_rank - k`,
        modulo the process count, so that each send has a matching receive in the same step.

        Args:
            outgoing: One array for each destination rank, as in `Communicator.all_to_all`.
            reuse_buffer: Whether to receive into buffers that the next call with
                `reuse_buffer=True` overwrites.

        Returns:
            One array for each source rank.

        Raises:
            ConnectionError: If another process has disconnected.
        """
        other_ranks = [
            (self.process_rank + step) % self.process_count for step in range(1, self.process_count)
        ]
        byte_counts = [outgoing[rank].nbytes for rank in other_ranks]
        self.bytes_sent += sum(byte_counts)

        def send_arrays() -> None:
            for rank in other_ranks:
                self._connections[rank].send_array(outgoing[rank])

        # If all processes blocked in sending before any of them received, they would deadlock.
        # Arrays that may block are therefore sent from another thread.
        send_future = None
        if max(byte_counts) > _MAX_NONBLOCKING_BYTES:
            send_future = self._send_executor.submit(send_arrays)
        else:
            send_arrays()
        incoming = list(outgoing)
        for rank in reversed(other_ranks):
            incoming[rank] = self._connections[rank].receive_array(outgoing[rank], reuse_buffer)
        if send_future:
            send_future.result()
        return incoming

    def shutdown_sockets(self) -> None:
        """Shut down the existing connections, so that I/O fails at both ends. It is thread-safe."""
        for connection in list(self._connections.values()):
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Disconnect from the other processes, and release the sockets and the sending thread."""
        self.shutdown_sockets()
        self._listener.close()
        self._send_executor.shutdown()
        self._connections.clear()

    def _join_mesh(self, root_socket: socket.socket, local_host: str, token: bytes) -> None:
        """Register this task with the root, and then connect it to the other tasks."""

        def send_handshake(remote_rank: int, remote_socket: socket.socket) -> None:
            remote_socket.sendall(token)
            self._connections[remote_rank] = _Connection(remote_socket)
            self._connections[remote_rank].send_json((self.process_rank, (local_host, self._port)))

        send_handshake(ROOT_RANK, root_socket)
        address_json = self._connections[ROOT_RANK].receive_json()
        addresses = msgspec.json.decode(address_json, type=dict[int, Address])
        self.host_process_count = sum(host == local_host for host, _ in addresses.values())
        for rank in range(1, self.process_rank):
            send_handshake(rank, socket.create_connection(addresses[rank], CONNECT_TIMEOUT_SECONDS))

        deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"the other tasks did not connect within {CONNECT_TIMEOUT_SECONDS} s"
                )

        self._accept_connections(token, check_deadline)
        # The timeouts apply only to connecting. A collective operation may wait for any duration.
        for connection in self._connections.values():
            connection.socket.settimeout(None)

    def _accept_connections(self, token: bytes, on_poll: Callable[[], None]) -> dict[int, Address]:
        """Accept connections until all processes are connected.

        A connection that does not start with `token` is dropped. Return the listening address of
        each accepted process, by rank.
        """
        addresses = {}
        while len(self._connections) < self.process_count - 1:
            on_poll()
            with suppress(TimeoutError, ConnectionError):
                client_socket, _ = self._listener.accept()
                connection = _Connection(client_socket)
                client_socket.settimeout(_HANDSHAKE_TIMEOUT_SECONDS)
                if not hmac.compare_digest(connection.read_bytes(len(token)), token):
                    continue
                handshake_json = connection.receive_json()
                rank, address = msgspec.json.decode(handshake_json, type=tuple[int, Address])
                client_socket.settimeout(None)
                self._connections[rank] = connection
                addresses[rank] = address
        self._listener.close()
        return addresses


class _Connection:
    """A TCP connection that carries arrays, each preceded by the length of its first axis."""

    def __init__(self, tcp_socket: socket.socket) -> None:
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = tcp_socket
        self._reader = tcp_socket.makefile("rb")
        self._reusable_buffer = np.empty(_INITIAL_RECEIVE_BUFFER_BYTES, np.uint8)

    def send_array(self, array: np.ndarray) -> None:
        length_prefix = len(array).to_bytes(_LENGTH_PREFIX_BYTES)
        payload = np.ascontiguousarray(array).reshape(-1).data
        if array.nbytes > _MAX_NONBLOCKING_BYTES:  # Two calls avoid copying a large payload.
            self.socket.sendall(length_prefix)
            self.socket.sendall(payload)
        else:
            self.socket.sendall(length_prefix + payload)

    def receive_array(self, template: np.ndarray, reuse_buffer: bool = False) -> np.ndarray:
        """Receive an array with `template.dtype` and the shape `(n, *template.shape[1:])`."""
        length = int.from_bytes(self.read_bytes(_LENGTH_PREFIX_BYTES))
        shape = (length, *template.shape[1:])
        if reuse_buffer:
            byte_count = math.prod(shape) * template.itemsize
            if len(self._reusable_buffer) < byte_count:
                self._reusable_buffer = np.empty(byte_count, np.uint8)
            array = np.ndarray(shape, template.dtype, self._reusable_buffer)
        else:
            array = np.empty(shape, template.dtype)
        self._read_into(array)
        return array

    def send_json(self, value: object) -> None:
        self.send_array(np.frombuffer(msgspec.json.encode(value), np.uint8))

    def receive_json(self) -> bytes:
        """Receive the undecoded text of a `send_json` call."""
        return self.receive_array(np.empty(0, np.uint8)).tobytes()

    def read_bytes(self, byte_count: int) -> bytes:
        """Read exactly `byte_count` bytes that have no length prefix."""
        buffer = np.empty(byte_count, np.uint8)
        self._read_into(buffer)
        return buffer.tobytes()

    def _read_into(self, array: np.ndarray) -> None:
        """Fill `array` from the socket, or raise `ConnectionError` if the stream ends first."""
        if self._reader.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:
            raise ConnectionError("another process closed its connection")
