"""Where an operation ran: its line of source and its module."""

from __future__ import annotations

import gc
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

from misstep import sites

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PLUMBING = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_WRAPPERS = (
    "FullyShardedDataParallel",
    "DistributedDataParallel",
    "DataParallel",
    "OptimizedModule",
    "CheckpointWrapper",
    "DeepSpeedEngine",
)
_UPDATERS = ("torch.optim", "torch.nn.utils.clip_grad", "torch.amp.grad_scaler")
_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep
_DYNAMO_WRAPPERS = ("_compile.py", "eval_frame.py")
_START_FOLDER = os.getcwd()


@cache
def is_plumbing(file: str) -> bool:
    """Whether a file is PyTorch's, Python's or misstep's, and so never the line to show."""
    if file.startswith((*_PLUMBING, "<frozen")):
        return True
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file[len(_STANDARD_LIBRARY) :].split(os.sep)[0]


def source_text(file: str, line: int) -> str:
    relative = os.path.relpath(file, _START_FOLDER)
    return f"{file if relative.startswith('..') else relative}:{line}"


class Place(NamedTuple):
    line: tuple[str, int] | None
    module: torch.nn.Module | None
    #: The user's line that led there, if `line` is an installed library's.
    caller: tuple[str, int] | None = None

    @property
    def source(self) -> str | None:
        if self.line is not None and self.caller is not None:
            return sites.source((self.caller, self.line))
        return source_text(*self.line) if self.line else None


def _starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def user_frame() -> FrameType | None:
    """The innermost frame that is not plumbing. Inside a backward pass, only a frame within that pass counts."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = None if _starts_backward(frame) else frame.f_back
    return frame


def current_place() -> Place:
    user = user_frame()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = None if _starts_backward(frame) else frame.f_back
    caller = user
    while caller is not None and not sites.is_users(caller.f_code.co_filename):
        caller = None if _starts_backward(caller) else caller.f_back
    line, calling = ((each.f_code.co_filename, each.f_lineno) if each else None for each in (user, caller))
    return Place(line, frame.f_locals["self"] if frame else None, None if caller is user else calling)


def called_by_optimizer() -> bool:
    """For a dispatch mode to ask: whether one of PyTorch's optimizers has called the operation itself."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.endswith(_DYNAMO_WRAPPERS):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OPTIMIZERS)


def in_update() -> bool:
    """Whether the caller runs for an optimizer, a clip or a scaler. A closure's own code comes first, and does not."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_UPDATERS):
            return True
        if not is_plumbing(frame.f_code.co_filename) and frame.f_code.co_name != "step":
            return False
        frame = frame.f_back
    return False


def library_calls() -> Iterator[tuple[str, str]]:
    """The module and the name of each of PyTorch's functions, out to the nearest layer's call or line of the script."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        if frame.f_code is _MODULE_CALL or _starts_backward(frame):
            return
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


class ModuleNames:
    """Of the modules that are alive now."""

    def __init__(self) -> None:
        # A module does not know its parent, and the parent need not be on the stack, as in Lightning's `training_step`.
        self._parents = {
            id(child): ("" if type(parent).__name__ in _WRAPPERS else name, parent)
            for parent in sorted(
                (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)),
                key=lambda each: type(each).__name__ not in _WRAPPERS,
            )
            for name, child in vars(parent).get("_modules", {}).items()
        }

    def path_of(self, module: torch.nn.Module) -> str:
        """As `named_modules` of the whole model gives it, without its wrappers."""
        names: list[str] = []
        seen: set[int] = set()
        while id(module) in self._parents and id(module) not in seen:
            seen.add(id(module))
            name, module = self._parents[id(module)]
            names.insert(0, name)
        return ".".join(filter(None, names))

    def of(self, module: torch.nn.Module) -> str:
        """A module that has no parent is named by its class."""
        return self.path_of(module) or type(module).__name__
