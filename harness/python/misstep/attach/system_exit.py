"""Sees the SystemExit that ends a Python. No hook is told of it, and `atexit` runs when it is gone."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_FREE_TOOLS = (3, 4)  # The numbers that `sys.monitoring` keeps for no kind of tool.


def watch(callback: Callable[[SystemExit], None]) -> None:
    """Call it from within the script. `callback` runs as the exception leaves the outermost frame."""
    monitoring = getattr(sys, "monitoring", None)
    tool = next((tool for tool in _FREE_TOOLS if monitoring.get_tool(tool) is None), None) if monitoring else None
    if monitoring is None or tool is None:
        _trace_outermost_frame(callback)
        return

    def unwinds(code: Any, offset: int, error: BaseException) -> None:
        if isinstance(error, SystemExit) and sys._getframe(1).f_back is None and _in_main_thread():
            callback(error)

    monitoring.use_tool_id(tool, "misstep")
    monitoring.register_callback(tool, monitoring.events.PY_UNWIND, unwinds)
    monitoring.set_events(tool, monitoring.events.PY_UNWIND)


def _trace_outermost_frame(callback: Callable[[SystemExit], None]) -> None:
    """Before Python 3.12. It slows every call a little, and gives way to a debugger."""
    if sys.gettrace() is not None or not _in_main_thread():
        return
    outermost = sys._getframe()
    while outermost.f_back is not None:
        outermost = outermost.f_back
    exits: list[SystemExit] = []

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and isinstance(argument[1], SystemExit):
            exits[:] = [argument[1].with_traceback(argument[2])]
        elif event == "return" and exits and not _returns(frame):
            callback(exits.pop())
        elif event == "exception" and sys.exc_info()[1] not in exits:
            exits.clear()  # The script has caught the exit, and is not just in a `finally` on its way out.
        return trace

    outermost.f_trace, outermost.f_trace_lines = trace, False
    sys.settrace(lambda *_: None)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _returns(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
