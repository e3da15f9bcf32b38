"""`torch.compile`, which reads the bytecode of whatever it meets, and so of misstep's functions too."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from misstep.attach.points import Function, Point

COMPILE = Point("torch", "compile")
OPTIMIZE = Point("torch._dynamo.eval_frame", "_optimize")
# It is handed a graph of PyTorch's functions, and gives the function that the backend has made of it.
BACKEND = Point("torch._dynamo.output_graph", "OutputGraph.call_user_compiler")
# It builds a program with one kind of vector instructions, and starts a Python to see whether that loads.
VECTOR_TEST = Point("torch._inductor.cpu_vec_isa", "VecISA.check_build")

# With None, no function is compiled. It gives the earlier callback.
set_frame_callback: Function = torch._C._dynamo.eval_frame.set_eval_frame

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _part(name: str) -> Any:
    return importlib.import_module(f"torch._dynamo.{name}")


def never_trace(paths: Iterable[str], but: Iterable[str]) -> None:
    """A call of a function in these files or folders of misstep's ends the graph, and runs as it is written."""
    rules = _part("trace_rules")
    traced = "|".join(re.escape(os.path.join(_PACKAGE, path)) for path in but)
    ours = re.compile(f"(?!{traced})(?:{'|'.join(re.escape(os.path.join(_PACKAGE, path)) for path in paths)})")
    check_file = rules.check_file
    rules.check_file = lambda name, *args, **kwargs: (
        rules.SkipResult(True, "misstep") if name and ours.match(name) else check_file(name, *args, **kwargs)
    )


def never_begin_at(function: Function) -> Function:
    """It is traced only as a part of its caller."""
    _part("eval_frame").skip_code(function.__code__)
    return function


def set_stance(stance: Any) -> Any:
    """Also inside a compiled function, where the public one refuses. It takes a name, or what it has given before."""
    frames = _part("eval_frame")
    earlier, frames._stance = frames._stance, frames.DynamoStance(stance) if isinstance(stance, str) else stance
    return earlier


def is_tracing() -> bool:
    """Whether tensors stand for values that they do not hold: under `torch.export`, or while a graph is compiled."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """For the functions that are called from a compiled one."""
    earlier = set_frame_callback(None)
    try:
        yield
    finally:
        set_frame_callback(earlier)
