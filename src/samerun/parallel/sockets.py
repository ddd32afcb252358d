"""Unix sockets between the ranks of one Linux host, for small messages.

Through gloo, every message also wakes a thread at each end, which takes fifty times as long if no core is free.
"""

import secrets
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch.distributed as dist

_ACCEPT_TIMEOUT = 60.0  # seconds


class LocalSockets:
    """For each distance d, a connection to rank - d and one from rank + d."""

    timeout: float | None = None

    def __init__(self, outgoing: dict[int, socket.socket], incoming: dict[int, socket.socket]) -> None:
        self._outgoing = outgoing
        self._incoming = incoming
        for connection in (*outgoing.values(), *incoming.values()):
            connection.setblocking(False)

    @classmethod
    def connect(cls, rank: int, distances: list[int], gather: Callable[[Any], list[Any]]) -> "LocalSockets | None":
        """A collective. Returns `None` unless every rank can reach the others."""
        # An abstract socket leaves no file behind, but any process on the host can connect, hence the password.
        name, password = f"\0samerun-{secrets.token_hex(16)}", secrets.token_bytes(16)
        with socket.socket(socket.AF_UNIX) as listener, ExitStack() as cleanup:
            with suppress(OSError):
                listener.bind(name)
                listener.listen()
            addresses, outgoing = gather((name, password)), {}
            with suppress(OSError):
                for number, distance in enumerate(distances):
                    connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                    connection.connect(addresses[rank - distance][0])
                    connection.sendall(addresses[rank - distance][1] + bytes([number]))
                    outgoing[distance] = connection
            if not all(gather(len(outgoing) == len(distances))):
                return None
            listener.settimeout(_ACCEPT_TIMEOUT)
            incoming: dict[int, socket.socket] = {}
            while len(incoming) < len(distances):
                connection = listener.accept()[0]
                with suppress(OSError):
                    handshake = connection.recv(len(password) + 1, socket.MSG_DONTWAIT)
                    if secrets.compare_digest(handshake[:-1], password):
                        incoming[distances[handshake[-1]]] = connection
                        continue
                connection.close()
            cleanup.pop_all()
        return cls(outgoing, incoming)

    def send_recv(self, distance: int, to_send: memoryview, to_fill: memoryview) -> None:
        """Send and receive at the same time, since two long blocking sends would deadlock."""
        outgoing, incoming = self._outgoing[distance], self._incoming[distance]
        try:
            while True:
                if to_send:
                    with suppress(BlockingIOError):
                        to_send = to_send[outgoing.send(to_send, socket.MSG_NOSIGNAL) :]
                if to_fill:
                    with suppress(BlockingIOError):
                        if not (count := incoming.recv_into(to_fill)):
                            raise ConnectionResetError("Connection closed by peer")
                        to_fill = to_fill[count:]
                if not (to_send or to_fill):
                    return
                self._wait({outgoing: select.POLLOUT * bool(to_send), incoming: select.POLLIN * bool(to_fill)})
        except OSError as error:
            raise dist.DistNetworkError(str(error)) from None

    def _wait(self, events: dict[socket.socket, int]) -> None:
        poll = select.poll()
        for connection, event in events.items():
            if event:
                poll.register(connection, event)
        if not poll.poll(self.timeout and min(1000 * self.timeout, 2**31 - 1)):
            raise TimeoutError(f"No answer in {self.timeout:g} seconds")
