"""The way from a process to the engine. Only a process that trains ever opens it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from misstep.probe.plan import Plan


def number(value: float) -> float | str:
    """JSON has no NaN."""
    return value if math.isfinite(value) else repr(value)


class Channel:
    def __init__(self, plan: Plan, on_open: Callable[[], None]) -> None:
        self._on_open = on_open
        self._plan = plan
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._held: list[str] = []  # What a prepared run has recorded, for each of its cases to send.
        self.closed = False
        self.before_next_event: Callable[[], None] | None = None
        self.rank = int(os.environ.get("RANK", "0"))
        self.ranks = int(os.environ.get("WORLD_SIZE", "1"))
        os.register_at_fork(after_in_child=self._forked)

    @property
    def opened(self) -> bool:
        return self._socket is not None or (bool(self._held) and self._plan.prepares_up_to is None)

    def has(self, descriptor: int) -> bool:
        return self._socket is not None and self._socket.fileno() == descriptor

    def send(self, kind: str, /, **keys: Any) -> None:
        if self.closed:
            return
        if self.before_next_event is not None:
            action, self.before_next_event = self.before_next_event, None
            action()
        event = {"rank": self.rank, "type": kind, **{key: value for key, value in keys.items() if value is not None}}
        line = json.dumps(event, separators=(",", ":"), ensure_ascii=False) + "\n"
        if self._plan.prepares_up_to is not None:
            self._held.append(line)
            return
        connection = self._socket or self._open()
        with self._lock:
            connection.sendall(line.encode(errors="replace"))

    def _open(self) -> socket.socket:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        with self._plan.address("events.socket") as address:
            self._socket.connect(address)
        self._on_open()
        self.send("hello", ranks=self.ranks, torch=str(sys.modules["torch"].__version__))
        self._socket.sendall("".join(self._held).encode(errors="replace"))
        return self._socket

    def wait_for_hang_up(self) -> None:
        """The engine sends nothing, so this returns only when it has closed its end."""
        assert self._socket is not None
        with contextlib.suppress(OSError):
            self._socket.recv(1)

    def _forked(self) -> None:
        # A data loader's worker must neither speak for the rank nor keep its socket open.
        if self._socket is not None:
            self._socket.close()
            self.closed = True
