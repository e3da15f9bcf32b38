"""Reads from an uncaught exception whether the run was stopped on purpose, or crashed."""

from __future__ import annotations

import dis
import inspect
import math
import os
import re
import sys
from types import FrameType, TracebackType
from typing import Any

from misstep import sites

# Errors of PyTorch's and Python's that a script asks for, or that are its way of noticing a bad value.
_ASKED_FOR = ("returned nan values", "is non-finite, so it cannot be clipped", "cannot convert float")
# A TypeError or a KeyError is a mistake in the call, whatever its values were.
_REJECTIONS = (ValueError, RuntimeError, AssertionError, ArithmeticError)
# These parts of PyTorch complain of the order in which they were called, and these words of autograd's state or shapes.
_STATEFUL = tuple(f"/torch/{part}" for part in ("amp/", "autograd/", "distributed/", "nn/parallel/", "optim/"))
_NOT_ABOUT_VALUES = re.compile(r"requires?[ _]grad|autograd|in-?place|must match the size|shapes cannot|is invalid for")
_NAMES_BAD_VALUE = re.compile(r"\b(nans?|infs?|infinity|non-finite|not finite)\b", re.IGNORECASE)
_DEPTH = 3  # The arguments, a `*args` among them, and a list of tensors in that.


def ending_of(error: BaseException) -> str:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out_of_memory"
    if error.__cause__ is not None and is_from_pytorch(error):  # A pipeline's stage wraps whatever its module raises.
        return ending_of(error.__cause__)
    if isinstance(error, (SystemExit, KeyboardInterrupt)) or any(words in str(error) for words in _ASKED_FOR):
        return "stopped"
    trace = _innermost(error)
    if trace is None:
        return "crashed"
    on_purpose = _is_raise(trace) and not is_from_pytorch(error)
    return "stopped" if on_purpose or _rejects_nonfinite(error, trace.tb_frame) else "crashed"


def behind_exit(error: BaseException) -> BaseException:
    """The error that a library, such as Hydra, has caught on its way out and turned into an exit. Or else this one."""
    trace = _innermost(error)
    by_library = trace is not None and not sites.is_users(trace.tb_frame.f_code.co_filename)
    cause = error.__context__
    return behind_exit(cause) if isinstance(error, SystemExit) and by_library and cause is not None else error


def is_from_pytorch(error: BaseException) -> bool:
    """Or from our own files, which stand between the script and PyTorch's C++."""
    trace = _innermost(error)
    file = "" if trace is None else trace.tb_frame.f_code.co_filename
    return sites.is_pytorchs(file) or sites.is_scaffolding(file)


def _innermost(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace


def _is_raise(trace: TracebackType) -> bool:
    """A `raise` or an `assert`. The frames that Cython makes up have no instructions."""
    code = trace.tb_frame.f_code.co_code
    return 0 <= trace.tb_lasti < len(code) and dis.opname[code[trace.tb_lasti]] == "RAISE_VARARGS"


def _rejects_nonfinite(error: BaseException, frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_stateful = sites.is_pytorchs(file) and any(part in file.replace(os.sep, "/") for part in _STATEFUL)
    if not isinstance(error, _REJECTIONS) or is_stateful or _NOT_ABOUT_VALUES.search(str(error)):
        return False
    if sites.is_users(file) or not file.endswith(".py"):
        # Compiled code has raised it, and only its words tell what it was given.
        return isinstance(error, ValueError) and _NAMES_BAD_VALUE.search(str(error)) is not None
    # An operation in C++ has no frame, but the function mode that called it has its arguments.
    given = inspect.getargvalues(frame)
    inputs = [given.locals.get(name) for name in (*given.args, given.varargs, given.keywords) if name]
    # A distribution validates what it has already stored.
    inputs += [value for value in getattr(given.locals.get("self"), "__dict__", {}).values() if _is_tensor(value)]
    return _has_nonfinite(inputs, _DEPTH)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _has_nonfinite(value: Any, depth: int) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    if _is_tensor(value):
        with sys.modules["torch"]._C.DisableTorchFunction():
            try:
                return not value.detach().isfinite().all()
            except RuntimeError:
                return False  # It has no values to read, or its device has failed.
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return depth > 0 and any(_has_nonfinite(item, depth - 1) for item in items)
