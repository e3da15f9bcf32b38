"""How a run ends: by itself, by an exception, or because the probe ends it."""

from __future__ import annotations

import atexit
import contextlib
import dis
import multiprocessing.process
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from misstep.probe import sites
from misstep.probe.patching import Function, around
from misstep.probe.plan import Plan

# Errors of PyTorch's and Python's that a script asks for, or that are its way of noticing a bad value.
_ASKED_FOR = ("returned nan values", "is non-finite, so it cannot be clipped", "cannot convert float")
_exit = os._exit
_finish: Callable[..., None] | None = None
_plan: Plan | None = None
_first: list[Callable[[], None]] = []


def on_finish(finish: Callable[..., None]) -> None:
    global _finish
    _finish = finish


def before_finish(action: Callable[[], None]) -> None:
    _first.append(action)


def _wind_up() -> None:
    flush()
    while _first:
        _first.pop()()


def watch_exits(plan: Plan) -> None:
    global _plan
    _plan = plan
    atexit.register(finished, None)

    @around(sys, "excepthook")
    def uncaught(original: Function, kind: type, error: BaseException, trace: Any) -> None:
        original(kind, error, trace)
        finished(error)

    @around(os, "_exit")
    def exit_at_once(original: Function, code: int) -> None:
        finished(SystemExit(code))
        original(code)

    @around(multiprocessing.process.BaseProcess, "run")
    def run(original: Function, process: Any) -> None:
        try:
            original(process)
        except BaseException as error:
            # torch.multiprocessing turns any error into an exit.
            cause = error.__context__ if isinstance(error, SystemExit) and _innermost(error)[0] else None
            if cause is not None:
                traceback.print_exception(type(cause), cause, cause.__traceback__)
            finished(cause or error)
            raise
        finished(None)


def finished(error: BaseException | None) -> None:
    _wind_up()
    if _finish is None:
        return
    if error is None or (isinstance(error, SystemExit) and not error.code):
        _finish("completed", "", None)
        return
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    source = sites.source(tuple(place for place in places if not sites.is_scaffolding(place[0])))
    text = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
    _finish(_kind_of(error), text, source)


def _kind_of(error: BaseException) -> str:
    in_pytorch, raised = _innermost(error)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out_of_memory"
    if isinstance(error, SystemExit) or (raised and not in_pytorch) or any(words in str(error) for words in _ASKED_FOR):
        return "stopped"
    return "crashed"


def _innermost(error: BaseException) -> tuple[bool, bool]:
    """Whether it came from PyTorch's files or ours, and whether from a `raise` or an `assert`."""
    trace = error.__traceback__
    if trace is None:
        return False, False
    while trace.tb_next is not None:
        trace = trace.tb_next
    code = trace.tb_frame.f_code
    in_pytorch = sites.is_pytorchs(code.co_filename) or sites.is_scaffolding(code.co_filename)
    return in_pytorch, dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def cut_short() -> NoReturn:
    """Not by an exception, which the script might catch and answer by saving a checkpoint."""
    _wind_up()
    assert _finish is not None
    _finish("completed", "", None, cut=True)
    _exit(0)


def give_up(reason: str) -> NoReturn:
    flush()
    assert _plan is not None
    _plan.mark("gave-up", reason)
    _exit(0)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
