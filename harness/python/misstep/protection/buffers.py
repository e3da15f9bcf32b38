"""Keeps the buffers that a window's forward passes began with, such as BatchNorm's running statistics."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from misstep.watch import limits

_Slot = tuple[dict[str, Any], str]  # A module's dictionary of buffers, and a key in it.


def _is_plain(buffer: Any) -> bool:
    return type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_inference()


@dataclass
class _Kept:
    slots: list[_Slot] = field(default_factory=list)
    copies: list[torch.Tensor] = field(default_factory=list)
    tensors: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    #: By slot: the identity and the version of each large buffer, or None once that has changed.
    large: dict[tuple[int, str], tuple[int, int] | None] = field(default_factory=dict)
    takes: int = 0

    def take(self, model: torch.nn.Module) -> None:
        if self.takes < limits.WARM_UP_CALLS or self.takes % limits.REPLAN_EVERY == 0 or not self._fits():
            slots: list[_Slot] = [(module._buffers, key) for module in model.modules() for key in module._buffers]
            slots = [(holder, key) for holder, key in slots if self._may_change(holder, key)]
            self.slots, self.copies = slots, [torch.empty_like(holder[key]) for holder, key in slots]
        self.takes += 1
        buffers = [holder[key] for holder, key in self.slots]
        self.tensors = list(map(weakref.ref, buffers))
        if buffers:
            torch._foreach_copy_(self.copies, buffers)

    def put_back(self) -> None:
        for (holder, key), copy, tensor in zip(self.slots, self.copies, self.tensors):
            buffer: Any = holder.get(key)
            if id(buffer) == id(tensor()) and _are_alike(buffer, copy):
                # Through `data`, since a graph that is yet to be used may have saved it, and would check its version.
                buffer.data.copy_(copy)
            elif _are_alike(buffer, copy):
                holder[key] = copy.clone()

    def _fits(self) -> bool:
        return all(_are_alike(holder.get(key), copy) for (holder, key), copy in zip(self.slots, self.copies))

    def _may_change(self, holder: dict[str, Any], key: str) -> bool:
        buffer = holder[key]
        if not _is_plain(buffer) or buffer.numel() <= limits.SMALL_BUFFER:
            return _is_plain(buffer)
        now = (id(buffer), buffer._version)
        if self.large.setdefault((id(holder), key), now) != now:
            self.large[id(holder), key] = None
        return self.large[id(holder), key] is None


def _are_alike(buffer: Any, copy: torch.Tensor) -> bool:
    """One that has grown is a cache, whose owner may have noted its new size."""
    return _is_plain(buffer) and (buffer.shape, buffer.dtype, buffer.device) == (copy.shape, copy.dtype, copy.device)


class Buffers:
    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}  # By identity, since a module may define equality and have no hash.
        self._open: dict[int, weakref.ref[torch.nn.Module]] = {}  # Those that have been called since they were kept.

    def call_begins(self, model: torch.nn.Module) -> None:
        identity = id(model)
        if identity in self._open or not model.training:
            return
        if identity not in self._kept:
            self._kept[identity] = _Kept()
            weakref.finalize(model, self._drop, identity)
        self._kept[identity].take(model)
        if self._kept[identity].slots:
            self._open[identity] = weakref.ref(model)

    def in_use(self) -> list[torch.nn.Module]:
        return [model for reference in self._open.values() if (model := reference()) is not None]

    def all(self) -> list[torch.Tensor]:
        return [holder[key] for kept in self._kept.values() for holder, key in kept.slots if _is_plain(holder.get(key))]

    def accept(self, models: list[torch.nn.Module]) -> None:
        for model in models:
            self._open.pop(id(model), None)

    def put_back(self) -> None:
        # One model may be a part of another, and the earlier copy is the one that counts.
        for identity in reversed(list(self._open)):
            self._kept[identity].put_back()

    def _drop(self, identity: int) -> None:
        self._kept.pop(identity, None)
        self._open.pop(identity, None)
