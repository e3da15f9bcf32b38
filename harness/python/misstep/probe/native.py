"""Calls harness/native/sketch/, which reads a tensor once where PyTorch's operations read it twice."""

from __future__ import annotations

import ctypes
import operator
import os
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch

WIDTH = 256
# The digest's keys, as in the library. All are odd, so that no bit of a word is lost.
ROW_MULTIPLIER = 6364136223846793005  # Knuth's, for MMIX. A row's key is a power of it.
COLUMN_KEYS = [ctypes.c_int32(pow(ROW_MULTIPLIER, column + 1, 1 << 64) >> 32 | 1).value for column in range(WIDTH)]
# It runs on one thread. With more than these, PyTorch's two passes are the quicker.
_MOST_THREADS = 2
_BYTES = operator.attrgetter("nbytes")
_READABLE = {(kind, torch.float32, True, torch.strided) for kind in (torch.Tensor, torch.nn.Parameter)}


def _load() -> Any:
    try:
        library = ctypes.CDLL(os.environ["MISSTEP_FOLD_LIBRARY"])
        library.misstep_sketch.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_void_p] * 3]
        library.misstep_sketch.restype = ctypes.c_double
        library.misstep_digest.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        library.misstep_digest.restype = ctypes.c_uint64
        library.misstep_digest_all.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p]
        library.misstep_digest_all.restype = ctypes.c_uint64
        library.misstep_gather.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p]
    except (KeyError, OSError, AttributeError):
        return None
    return library


_library = _load()


def reads(flat: torch.Tensor) -> bool:
    """Whether `words` can be given this tensor, of any type."""
    if _library is None or type(flat) not in (torch.Tensor, torch.nn.Parameter):
        return False
    # Autograd has zeros with no memory behind them, and views that are negated only as they are read.
    in_memory = flat.is_cpu and flat.is_contiguous() and not (flat._is_zerotensor() or flat.is_neg())
    return in_memory and not torch._C._functorch.is_functorch_wrapped_tensor(flat)


def takes(flat: torch.Tensor) -> bool:
    """Whether `measure` and `rows` should be given it."""
    return flat.dtype == torch.float32 and torch.get_num_threads() <= _MOST_THREADS and reads(flat)


def words(flat: torch.Tensor) -> int:
    return int(_library.misstep_digest(flat.data_ptr(), flat.numel() * flat.element_size()))


def measure(flat: torch.Tensor) -> tuple[float, int]:
    """The sum of the squares, and what `words` gives."""
    total = ctypes.c_uint64()
    return _library.misstep_sketch(flat.data_ptr(), flat.numel(), None, None, ctypes.byref(total)), total.value


def rows(flat: torch.Tensor, factors: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The sum of the squares, and that of the rows, each times its factor."""
    assert factors.dtype == torch.float32 and factors.is_cpu and factors.numel() * WIDTH >= flat.numel()
    columns = torch.zeros(WIDTH, dtype=torch.float64, device="cpu")
    return _library.misstep_sketch(flat.data_ptr(), flat.numel(), factors.data_ptr(), columns.data_ptr(), None), columns


class Many:
    """Small tensors in fp32, for one call to read. A call for each would cost more than their elements do."""

    def __init__(self, tensors: Sequence[torch.Tensor], starts: array[int], numbers: Iterable[int]) -> None:
        self._tensors = tensors  # Their memory must last.
        self.sizes = array("Q", map(_BYTES, tensors))
        self._arrays = [starts, self.sizes, array("Q", numbers)]
        self._arguments = [*(each.buffer_info()[0] for each in self._arrays), len(tensors)]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], numbers: Iterable[int]) -> Many | None:
        """Nothing unless the library can read every one."""
        kinds = set(map(operator.attrgetter("__class__", "dtype", "is_cpu", "layout"), tensors))
        if _library is None or not tensors or not kinds <= _READABLE or any(map(torch.Tensor.is_neg, tensors)):
            return None
        if not all(map(torch.Tensor.is_contiguous, tensors)):
            tensors = [tensor.contiguous() for tensor in tensors]
        try:
            starts = array("Q", map(torch.Tensor.data_ptr, tensors))
        except RuntimeError:
            return None  # It is wrapped by a transform of torch.func.
        return None if 0 in starts else Many(tensors, starts, numbers)

    def still_reads(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether they are the ones that it was made of, and lie where they lay."""
        return (
            len(tensors) == len(self._tensors)
            and all(map(operator.is_, tensors, self._tensors))
            and array("Q", map(torch.Tensor.data_ptr, tensors)) == self._arrays[0]
            and array("Q", map(_BYTES, tensors)) == self.sizes
            and all(map(torch.Tensor.is_contiguous, tensors))
        )

    def measure(self) -> tuple[float, int]:
        """The sum of their squares, and their digest, to which each adds by its number."""
        squares = ctypes.c_double()
        words = _library.misstep_digest_all(*self._arguments, ctypes.byref(squares))
        return squares.value, words

    def add_to(self, total: torch.Tensor) -> None:
        """Each at the offset that its number gives."""
        assert total.dtype == torch.float32 and total.is_cpu
        _library.misstep_gather(*self._arguments, total.data_ptr())
