"""Stands in for `python SCRIPT`: does the script's imports once, and then forks it for each case.

The engine connects once for each case, and sends a line of JSON. It gets back "exit WAIT_STATUS" when the case has
ended. If it hangs up first, the case is killed.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import runpy
import selectors
import signal
import socket
import sys
import tempfile
import threading
import types
from typing import Any, NoReturn

from misstep import probe
from misstep.imports import after_import
from misstep.probe import ending, preload, spawning
from misstep.probe.plan import Plan

_LISTENER = 3  # The engine has opened it, so that it can connect before the imports are done.


def main() -> None:
    words = sys.argv[1:]
    is_module = words[0] == "-m"
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    sys.argv = words[1:] if is_module else words
    listener = socket.socket(fileno=_LISTENER)
    listener.set_inheritable(False)
    # Collecting in the middle of PyTorch's import takes a fifth of its time, and in a case would copy every page.
    gc.disable()
    script = os.path.join(*words[1].split(".")) + ".py" if is_module else words[0]
    preload.from_source(script, set())
    if "torch" in sys.modules:
        with contextlib.suppress(Exception):
            importlib.import_module("torch._dynamo")  # Every optimizer imports it.
    request = _serve(listener)
    gc.enable()
    _run_case(request, is_module)


def _serve(listener: socket.socket) -> dict[str, Any]:
    """Returns only in a forked case."""
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    selector = selectors.PollSelector()
    selector.register(listener, selectors.EVENT_READ)
    selector.register(wake, selectors.EVENT_READ)
    cases: dict[int, socket.socket] = {}
    journals: set[str] = set()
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
                if request["journal"] not in journals and os.path.exists(request["journal"]):
                    journals.add(request["journal"])
                    preload.from_journal(request["journal"])
                pid = _fork()
                if pid == 0:
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for held in (listener, wake, waker, connection, *cases.values()):
                        held.close()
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
    gc.freeze()
    pid = os.fork()
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _run_case(request: dict[str, Any], is_module: bool) -> NoReturn:
    # First, as it tells the guard that this run's folder is ours to write in.
    os.environ.update(request["environment"])
    output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    tempfile.tempdir = None
    sys.argv += request["arguments"]
    plan = Plan.load(os.environ["MISSTEP_RUN"])
    if plan.learned is None:
        journal = preload.Journal()
        ending.before_finish(lambda: plan.mark("imports", journal.to_json()))
    seed = int(os.environ["MISSTEP_SEED"])
    after_import("torch", lambda _: spawning.fork_instead(seed))
    probe.begin_run(is_forked=True)
    error: BaseException | None = None
    try:
        _run_module() if is_module else _run_script()
        for thread in threading.enumerate():
            if thread is not threading.main_thread() and not thread.daemon:
                thread.join(timeout=1)
    except SystemExit as request_to_exit:
        error = request_to_exit
        if not isinstance(error.code, (int, type(None))):
            print(error.code, file=sys.stderr)
    except BaseException as uncaught:
        error = uncaught
        sys.__excepthook__(type(error), error, error.__traceback__)
    ending.finished(error)
    code = error.code if isinstance(error, SystemExit) else error
    os._exit(code if isinstance(code, int) else 0 if code is None else 1)


def _run_module() -> None:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _run_script() -> None:
    path = os.path.abspath(sys.argv[0])
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))
