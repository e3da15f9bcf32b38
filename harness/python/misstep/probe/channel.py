"""The way from a process to the engine. Only a process that trains ever opens it."""

from __future__ import annotations

import json
import math
import os
import socket
import sys
import threading
from typing import Any

from misstep.probe.plan import Plan


def number(value: float) -> float | str:
    """JSON has no NaN."""
    return value if math.isfinite(value) else repr(value)


class Channel:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self.closed = False
        self.rank = int(os.environ.get("RANK", "0"))
        self.ranks = int(os.environ.get("WORLD_SIZE", "1"))
        os.register_at_fork(after_in_child=self._forked)

    @property
    def opened(self) -> bool:
        return self._socket is not None

    def send(self, kind: str, /, **keys: Any) -> None:
        if self.closed:
            return
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(None)
            # Through a descriptor, because a socket's path may have no more than 107 bytes.
            folder = os.open(self._plan.folder, os.O_RDONLY)
            self._socket.connect(f"/proc/self/fd/{folder}/events.socket")
            os.close(folder)
            self.send("hello", ranks=self.ranks, torch=str(sys.modules["torch"].__version__))
        event = {"rank": self.rank, "type": kind, **{key: value for key, value in keys.items() if value is not None}}
        line = json.dumps(event, separators=(",", ":"), ensure_ascii=False) + "\n"
        with self._lock:
            self._socket.sendall(line.encode(errors="replace"))

    def _forked(self) -> None:
        # A data loader's worker must neither speak for the rank nor keep its socket open.
        if self._socket is not None:
            self._socket.close()
            self.closed = True
