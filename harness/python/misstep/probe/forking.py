"""Forks a case from this process for each request of the engine's.

The engine connects once for each case, and sends a line of JSON. It gets back "exit WAIT_STATUS" when the case has
ended. If it hangs up first, the case is killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import warnings
from collections.abc import Callable
from typing import Any

from misstep.probe import ending, spawning


def serve(listener: socket.socket, before_fork: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Returns only in a forked case, which has the environment and the output that its request names."""
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    wakeup = signal.set_wakeup_fd(waker.fileno())
    selector = selectors.PollSelector()
    selector.register(listener, selectors.EVENT_READ)
    selector.register(wake, selectors.EVENT_READ)
    cases: dict[int, socket.socket] = {}
    while True:
        for key, _ in selector.select():
            if key.fileobj is wake:
                wake.recv(4096)
            elif key.fileobj is not listener:
                selector.unregister(key.fileobj)
                _kill(key.data)
            else:
                connection = listener.accept()[0]
                with connection.makefile("rb") as lines:
                    request: dict[str, Any] = json.loads(lines.readline().decode(errors="surrogateescape"))
                before_fork(request)
                pid = _fork()
                if pid == 0:
                    signal.set_wakeup_fd(wakeup)
                    signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)
                    for held in (listener, wake, waker, connection, *cases.values()):
                        held.close()
                    _enter(request)
                    return request
                cases[pid] = connection
                selector.register(connection, selectors.EVENT_READ, pid)
        for pid in list(cases):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                _kill(pid)
                with contextlib.suppress(KeyError):
                    selector.unregister(cases[pid])
                with cases.pop(pid) as connection, contextlib.suppress(OSError):
                    connection.sendall(b"exit %d\n" % status)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _fork() -> int:
    spawning.prepare_to_fork()
    ending.flush()
    # Python warns of any thread, also of those in a library's pool, which starts new ones.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _enter(request: dict[str, Any]) -> None:
    # First, as it tells the file shadow that this run's folder is ours to write in.
    os.environ.update(request["environment"])
    output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
