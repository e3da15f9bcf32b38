"""Forks the ranks that a script starts with `torch.multiprocessing.spawn`, which would each import PyTorch anew."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import multiprocessing.spawn
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from misstep.attach import pytorch
from misstep.attach.points import Function, arguments_of
from misstep.probe.plan import seed_of_rank


def _devices() -> Any:
    """It imports PyTorch, which the script has done by now."""
    return importlib.import_module("misstep.devices")


def _gnu_openmp() -> Iterator[ctypes.CDLL]:
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        libraries = {line.split(maxsplit=5)[-1].strip() for line in maps if "libgomp" in line}
    for library in libraries:
        with contextlib.suppress(OSError):
            yield ctypes.CDLL(library)


def can_stop_openmp() -> bool:
    """The one in pip's PyTorch 2.6 cannot."""
    return all(hasattr(library, "omp_pause_resource_all") for library in _gnu_openmp())


def prepare_to_fork() -> None:
    """After a tensor operation GNU OpenMP has threads, and would wait for them in the child for ever."""
    for library in _gnu_openmp():
        with contextlib.suppress(AttributeError):
            library.omp_pause_resource_all(1)


def fork_instead(seed: int) -> None:
    @pytorch.START_PROCESSES.around
    def start(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments
        if given["start_method"] == "spawn" and not _devices().started():
            given.update(start_method="fork", fn=functools.partial(_as_if_spawned, given["fn"], seed))
            prepare_to_fork()
        return original(*bound.args, **bound.kwargs)


def _as_if_spawned(function: Function, seed: int, index: int, *args: Any) -> Any:
    """A spawned process has generators of its own, and runs the script's top level again."""
    seed = seed_of_rank(seed, index + 1)
    random.seed(seed)
    _devices().seed_all(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
    main = sys.modules["__main__"]
    if getattr(main, getattr(function, "__name__", ""), None) is function and main.__spec__ is None:
        path, main.__file__ = os.path.abspath(main.__file__ or ""), None
        multiprocessing.spawn.import_main_path(path)
        function = getattr(sys.modules["__main__"], function.__name__)
    return function(index, *args)
