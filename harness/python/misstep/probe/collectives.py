"""Announces every collective before it is entered, and keeps the ranks' meeting off the network."""

from __future__ import annotations

import itertools
import os
import threading
from typing import Any

import torch

from misstep.imports import after_import
from misstep.probe import losses, redirect, sites
from misstep.probe.patching import Function, arguments_of, around
from misstep.probe.recorder import Recorder, without_function_modes

# Where all ranks pass tensors of one type and size: the position of such an argument.
_OPERATIONS = {
    "allreduce_": 0,
    "allreduce_coalesced_": 0,
    "broadcast_": 0,
    "reduce_": 0,
    "_allgather_base_": 1,
    "_reduce_scatter_base_": 1,
    "gather_": 1,
    "scatter_": 0,
    "allgather_": None,
    "allgather_coalesced_": None,
    "allgather_into_tensor_coalesced_": None,
    "reduce_scatter_": None,
    "reduce_scatter_tensor_coalesced_": None,
    "alltoall_": None,
    "alltoall_base_": None,
    "barrier": None,
    "monitored_barrier_": None,
}
_recorder: Recorder | None = None
_libraries: list[Any] = []
_groups = itertools.count()


def activate(recorder: Recorder) -> None:
    global _recorder
    _recorder = recorder


def install() -> None:
    if not torch.distributed.is_available():
        return

    @around(torch.distributed, "init_process_group", torch.distributed.distributed_c10d)
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments
        redirect.process_group(given)
        rank = given["rank"] if given["rank"] >= 0 else int(os.environ.get("RANK", -1))
        ranks = given["world_size"] if given["world_size"] > 0 else int(os.environ.get("WORLD_SIZE", -1))
        if _recorder is not None and rank >= 0 and ranks > 0:
            # Cases run side by side, and would fight over a port that the script names.
            store = torch._C._distributed_c10d.FileStore(_recorder.plan.path(f"store.{next(_groups)}"), ranks)
            given.update(init_method=None, store=store, rank=rank, world_size=ranks)
            if ranks > 1:
                _recorder.channel.rank, _recorder.channel.ranks = rank, ranks
                _announce("init_process_group", [])
                _intercept()
        return original(*bound.args, **bound.kwargs)

    def note_join(module: Any) -> None:
        @around(module.Join, "__enter__")
        def enter(original: Function, join: Any) -> Any:
            if _recorder is not None:
                _recorder.joins = True
            return original(join)

    after_import("torch.distributed.algorithms.join", note_join)


def _intercept() -> None:
    """In the dispatcher, which DDP's own C++ goes through too. Wrappers in Python would see next to none of it."""
    if _libraries:
        return
    _libraries.append(torch.library.Library("c10d", "IMPL"))  # type: ignore[no-untyped-call]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel_for(name: str, position: int | None) -> Function:
        operation = getattr(torch.ops.c10d, name).default
        group_at = next(i for i, argument in enumerate(operation._schema.arguments) if argument.name == "process_group")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with without_function_modes():
                size = torch.distributed.ProcessGroup.unbox(args[group_at]).size()
                if _recorder is not None and size == _recorder.channel.ranks:
                    _announce(name.strip("_"), [] if position is None else list(losses.tensors_in(args[position])))
                return operation.redispatch(keys & below, *args, **kwargs)

        return kernel

    for name, position in _OPERATIONS.items():
        if hasattr(torch.ops.c10d, name):
            _libraries[0].impl(name, kernel_for(name, position), "BackendSelect", with_keyset=True)


def _announce(operation: str, tensors: list[torch.Tensor]) -> None:
    assert _recorder is not None
    # One that a backend starts from a thread of its own has no fixed place among the others.
    if threading.current_thread() is threading.main_thread() or _recorder.in_backward:
        dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else "nothing"
        count = sum(tensor.numel() for tensor in tensors)
        _recorder.channel.send("collective", op=operation, purpose="", dtype=dtype, count=count, source=sites.here())
