"""How a run ends: by itself, by an exception, or because the probe ends it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from misstep import sites
from misstep.attach import python, system_exit
from misstep.attach.points import Function
from misstep.probe import errors
from misstep.probe.plan import Plan

_MOST_REASON_CHARACTERS = 300  # A reason is one line of a report.
_exit = os._exit
_finish: Callable[..., None] | None = None
_plan: Plan | None = None
_is_forked = False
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


def watch_system_exit() -> None:
    """Call it once the process is known to train. The server sees a forked run's SystemExit by itself."""
    if not _is_forked:
        system_exit.watch(lambda request: finished(request) if request.code else None)


def watch_exits(plan: Plan, is_forked: bool) -> None:
    global _plan, _is_forked
    _plan, _is_forked = plan, is_forked
    atexit.register(finished, None)

    @python.EXCEPTHOOK.around
    def uncaught(original: Function, kind: type, error: BaseException, trace: Any) -> None:
        # `init_process_group` collects the text to print it afterwards, and this rank may be killed before that.
        with contextlib.redirect_stderr(sys.__stderr__):
            original(kind, error, trace)
        finished(error)

    @python.EXIT_AT_ONCE.around
    def exit_at_once(original: Function, code: int) -> None:
        finished(SystemExit(code))
        original(code)

    @python.PROCESS_RUN.around
    def run(original: Function, process: Any) -> None:
        try:
            original(process)
        except BaseException as error:
            # torch.multiprocessing turns any error into an exit, and prints nothing.
            if (cause := errors.behind_exit(error)) is not error:
                traceback.print_exception(type(cause), cause, cause.__traceback__)
            finished(error)
            raise
        finished(None)


def finished(error: BaseException | None) -> None:
    _wind_up()
    if _finish is None:
        return
    if error is None or (isinstance(error, SystemExit) and not error.code):
        _finish("completed", "", None)
        return
    error = errors.behind_exit(error)
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    source = sites.source(tuple(place for place in places if not sites.is_scaffolding(place[0])))
    text = f"{type(error).__name__}: {error}".strip().splitlines()[0][:_MOST_REASON_CHARACTERS]
    _finish(errors.ending_of(error), text, source)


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
