"""Calls harness/native/allocator/, which counts and limits what the script's tensors really allocate on the CPU."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from misstep.probe.unobserved import aside
from misstep.shards.pieces import local

# The library depends on the layout of c10's allocators and errors, which is the same in these releases.
_ALIKE = range(210, 217)
_NO_LIMIT = 2**63 - 1
_Callback = ctypes.CFUNCTYPE(None)


def _load() -> Any:
    try:
        library = ctypes.CDLL(os.environ["MISSTEP_ALLOCATOR_LIBRARY"])
    except (KeyError, OSError):
        return None
    major, minor = map(int, torch.__version__.split(".")[:2])
    versions = {library.misstep_torch_version(), 100 * major + minor}
    if len(versions) > 1 and not versions <= set(_ALIKE):
        return None
    library.misstep_install.restype = ctypes.c_bool
    library.misstep_set_limit.argtypes = [ctypes.c_int64]
    library.misstep_take_peak.restype = ctypes.c_int64
    library.misstep_count_only.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


class Allocator:
    def __init__(self, library: Any, callback: Any) -> None:
        self._library = library
        self._callback = callback  # The library has only its address.

    @staticmethod
    def install(on_refusal: Callable[[], None]) -> Allocator | None:
        """Nothing if misstep was installed without it, or for another PyTorch."""
        library, callback = _load(), _Callback(on_refusal)
        is_installed = library is not None and library.misstep_install(ctypes.byref(aside), callback)
        return Allocator(library, callback) if is_installed else None

    def limit(self, most_bytes: float) -> None:
        """Until the next call, or the first refusal."""
        self._library.misstep_set_limit(int(min(most_bytes, _NO_LIMIT)))

    def take_peak(self) -> int:
        return int(self._library.misstep_take_peak())

    def count_only(self, tensors: Iterable[torch.Tensor]) -> None:
        """Of all that has been allocated so far."""
        plain = (
            each
            for each in map(local, tensors)
            if not torch.nn.parameter.is_lazy(each) and each.layout == torch.strided
        )
        blocks = sorted(each.untyped_storage().data_ptr() for each in plain if type(each.data) is torch.Tensor)
        self._library.misstep_count_only((ctypes.c_void_p * len(blocks))(*blocks), len(blocks))
