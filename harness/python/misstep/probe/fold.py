"""Calls harness/native/sketch/, which reads a tensor once where PyTorch's operations read it twice."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch

WIDTH = 256
# It runs on one thread. With more than these, PyTorch's two passes are the quicker.
_MOST_THREADS = 2


def _load() -> Any:
    try:
        function = ctypes.CDLL(os.environ["MISSTEP_FOLD_LIBRARY"]).misstep_fold
    except (KeyError, OSError):
        return None
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_void_p] * 3]
    function.restype = ctypes.c_double
    return function


_fold = _load()


def takes(flat: torch.Tensor) -> bool:
    if _fold is None or type(flat) is not torch.Tensor or torch.get_num_threads() > _MOST_THREADS:
        return False
    # Autograd has zeros with no memory behind them, and views that are negated only as they are read.
    in_memory = flat.is_cpu and flat.is_contiguous() and not (flat._is_zerotensor() or flat.is_neg())
    return flat.dtype == torch.float32 and in_memory and not torch._C._functorch.is_functorch_wrapped_tensor(flat)


def measure(flat: torch.Tensor) -> tuple[float, int]:
    """The sum of the squares, and that of the elements taken in pairs as 64-bit integers."""
    words = ctypes.c_uint64()
    return _fold(flat.data_ptr(), flat.numel(), None, None, ctypes.byref(words)), words.value


def rows(flat: torch.Tensor, factors: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The sum of the squares, and that of the rows, each times its factor."""
    assert factors.dtype == torch.float32 and factors.is_cpu and factors.numel() * WIDTH >= flat.numel()
    columns = torch.zeros(WIDTH, dtype=torch.float64, device="cpu")
    words = ctypes.c_uint64()
    return _fold(flat.data_ptr(), flat.numel(), factors.data_ptr(), columns.data_ptr(), ctypes.byref(words)), columns
