"""Notices a `state_dict()` that is kept as if it were a copy. Its tensors are the model's, and go on changing."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from misstep import sites
from misstep.attach import cuda_on_cpu
from misstep.probe import losses

_DEPTH = 3  # A state in a checkpoint, in a list.


class _Taken(NamedTuple):
    tensor: weakref.ref[torch.Tensor]  # The last, as a frozen part mostly comes first.
    version: int
    batch: int
    source: str | None


class KeptStates:
    def __init__(self) -> None:
        self.stale: dict[str, Any] | None = None
        self._taken: list[_Taken] = []

    def taken(self, state: Mapping[str, Any], batch: int) -> None:
        """During the training. One from before it may be meant as a view."""
        last = next((each for each in reversed(list(state.values())) if _is_weight(each)), None)
        # On the GPU that the script asks for, `.cpu()` would copy.
        if last is not None and not cuda_on_cpu.used():
            self._taken = [each for each in self._taken if each.tensor() is not None]
            self._taken.append(_Taken(weakref.ref(last), last._version, batch, sites.here()))

    def used(self, contents: Any, batch: int, into: torch.nn.Module | None = None) -> None:
        """It is saved, or loaded `into` a model. To load a view into another model is to copy the present weights."""
        for each in self._taken:
            tensor = each.tensor()
            if self.stale is not None or tensor is None or tensor._version == each.version:
                continue
            owners = [tensor] if into is None else filter(_is_plain, (*into.parameters(), *into.buffers()))
            is_own = any(owner.data_ptr() == tensor.data_ptr() for owner in owners)
            if is_own and any(tensor is part for part in losses.tensors_in(contents, depth=_DEPTH)):
                self.stale = {"taken_after": each.batch, "used_after": batch, "source": each.source}


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _is_weight(value: Any) -> bool:
    """With `keep_vars` a state has the parameters themselves, which says that it is a view."""
    return _is_plain(value) and value.is_floating_point() and not (value.requires_grad or value.is_inference())
