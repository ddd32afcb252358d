"""Direct connections between the ranks of one Linux host.

Through gloo, every message also wakes a thread at each end, which takes fifty times as long if no core is free.
"""

import secrets
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch.distributed as dist

_PATIENCE = 60.0  # seconds for a connection that has been made already


class Wires:
    """For each of some distances, one connection to the rank that far before this one, and one from the rank after."""

    timeout: float | None = None

    def __init__(self, outgoing: dict[int, socket.socket], incoming: dict[int, socket.socket]) -> None:
        self._outgoing = outgoing
        self._incoming = incoming
        for wire in (*outgoing.values(), *incoming.values()):
            wire.setblocking(False)

    @classmethod
    def between(cls, rank: int, distances: list[int], gather: Callable[[Any], list[Any]]) -> "Wires | None":
        """All ranks call this together. `None` unless each can reach the others."""
        # An abstract name leaves no file behind. Anyone on the host can see it, so a caller must know the password.
        name, password = f"\0samerun-{secrets.token_hex(16)}", secrets.token_bytes(16)
        with socket.socket(socket.AF_UNIX) as door, ExitStack() as unless_kept:
            with suppress(OSError):
                door.bind(name)
                door.listen()
            addresses, outgoing = gather((name, password)), {}
            with suppress(OSError):
                for number, distance in enumerate(distances):
                    wire = unless_kept.enter_context(socket.socket(socket.AF_UNIX))
                    wire.connect(addresses[rank - distance][0])
                    wire.sendall(addresses[rank - distance][1] + bytes([number]))
                    outgoing[distance] = wire
            if not all(gather(len(outgoing) == len(distances))):
                return None
            door.settimeout(_PATIENCE)
            incoming: dict[int, socket.socket] = {}
            while len(incoming) < len(distances):
                wire = door.accept()[0]
                with suppress(OSError):
                    greeting = wire.recv(len(password) + 1, socket.MSG_DONTWAIT)
                    if secrets.compare_digest(greeting[:-1], password):
                        incoming[distances[greeting[-1]]] = wire
                        continue
                wire.close()
            unless_kept.pop_all()
        return cls(outgoing, incoming)

    def swap(self, distance: int, leaving: memoryview, arriving: memoryview) -> None:
        """Both at once, or two long messages would wait for each other."""
        outgoing, incoming = self._outgoing[distance], self._incoming[distance]
        try:
            while True:
                if leaving:
                    with suppress(BlockingIOError):
                        leaving = leaving[outgoing.send(leaving, socket.MSG_NOSIGNAL) :]
                if arriving:
                    with suppress(BlockingIOError):
                        if not (count := incoming.recv_into(arriving)):
                            raise ConnectionResetError("Connection closed by peer")
                        arriving = arriving[count:]
                if not (leaving or arriving):
                    return
                self._wait({outgoing: select.POLLOUT * bool(leaving), incoming: select.POLLIN * bool(arriving)})
        except OSError as error:
            raise dist.DistNetworkError(str(error)) from None

    def _wait(self, events: dict[socket.socket, int]) -> None:
        poll = select.poll()
        for wire, event in events.items():
            if event:
                poll.register(wire, event)
        if not poll.poll(self.timeout and min(1000 * self.timeout, 2**31 - 1)):
            raise TimeoutError(f"No answer in {self.timeout:g} seconds")
