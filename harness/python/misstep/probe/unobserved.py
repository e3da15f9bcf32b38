"""Hides the probe's own tensor operations from the script, and from the probe."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from misstep.attach import dynamo

without_function_modes: Any = torch._C.DisableTorchFunction
# Above zero, the allocator neither counts nor refuses.
aside = ctypes.c_int()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the probe's own arithmetic, which no mode, autocast, compiler or graph of the script's must see."""
    had_grad = torch.is_grad_enabled()
    with without_function_modes(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        # `no_grad` costs several times as much, and this runs for every parameter of every batch.
        torch._C._set_grad_enabled(False)
        aside.value += 1
        compiler = dynamo.set_frame_callback(None)
        try:
            yield
        finally:
            dynamo.set_frame_callback(compiler)
            aside.value -= 1
            torch._C._set_grad_enabled(had_grad)
