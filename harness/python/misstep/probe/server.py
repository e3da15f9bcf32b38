"""Stands in for `python SCRIPT`: does the script's imports once, and then forks it for each case."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import runpy
import socket
import sys
import tempfile
import threading
import types
from typing import Any, NoReturn

from misstep import probe
from misstep.imports import after_import
from misstep.probe import ending, forking, preload, spawning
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
    request = forking.serve(listener, functools.partial(_import_journal, set()))
    gc.enable()
    _run_case(request, is_module)


def _import_journal(imported: set[str], request: dict[str, Any]) -> None:
    if request["journal"] not in imported and os.path.exists(request["journal"]):
        imported.add(request["journal"])
        preload.from_journal(request["journal"])
    gc.freeze()


def _run_case(request: dict[str, Any], is_module: bool) -> NoReturn:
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
