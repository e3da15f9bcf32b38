"""Tells of every collective before it is entered.

It does so in the dispatcher, which DDP's own C++ goes through too. Wrappers in Python would see next to none of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from misstep.attach.points import Function

#: Gets the operation's name, its group, and the argument that all ranks pass alike, if there is one.
Subscriber = Callable[[str, Any, Any], None]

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
_subscribers: list[Subscriber] = []
_libraries: list[Any] = []  # A library's kernels go when it does.


def subscribe(subscriber: Subscriber) -> None:
    if subscriber not in _subscribers:
        _subscribers.append(subscriber)
    if _libraries:
        return
    _libraries.append(torch.library.Library("c10d", "IMPL"))  # type: ignore[no-untyped-call]
    for name, position in _OPERATIONS.items():
        if hasattr(torch.ops.c10d, name):
            _libraries[0].impl(name, _kernel_for(name, position), "BackendSelect", with_keyset=True)


def _kernel_for(name: str, position: int | None) -> Function:
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    operation = getattr(torch.ops.c10d, name).default
    group_at = next(i for i, argument in enumerate(operation._schema.arguments) if argument.name == "process_group")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call]
            group = torch.distributed.ProcessGroup.unbox(args[group_at])
            for subscriber in _subscribers:
                subscriber(name.strip("_"), group, None if position is None else args[position])
            return operation.redispatch(keys & below, *args, **kwargs)

    return kernel
