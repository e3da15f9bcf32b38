"""Finds the buffers in which a script gathers its gradient, where its step reads those and not `.grad`.

Elementwise operations are followed from each `.grad`. Its buffer is the first tensor that it is added to after a
backward pass or, failing that, the last copy of it. The checker verifies that the buffers hold the window's gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from misstep.probe import elementwise
from misstep.probe.elementwise import address_of
from misstep.probe.unobserved import unobserved


class Buffers:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._parameters = {address_of(parameter) for parameter in parameters}
        self.tensors: list[torch.Tensor | None] = [None] * len(parameters)
        # Since the last backward pass began. The first two are by address.
        self._gradients: dict[int, int] = {}
        self._derived: dict[int, int] = {}
        self._summed: set[int] = set()
        self.took_gradient = False
        self.gave_back = False  # The script has written `.grad` since, and so means its step to read that.

    def backward_begins(self) -> None:
        self._gradients, self._derived, self._summed = {}, {}, set()
        self.took_gradient = self.gave_back = False

    def operation(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if name not in ("__get__", "__set__"):
            for effect in elementwise.effects_of(name, args, kwargs, result):
                self._follow(*effect)
        elif getattr(func.__self__, "__name__", "") == "grad" and id(args[0]) in self._indices:
            self.gave_back |= name == "__set__" and args[1] is not None
            if result is not None:
                self._gradients[address_of(result)] = self._derived[address_of(result)] = self._indices[id(args[0])]

    def _follow(self, kind: str, written: torch.Tensor, read: list[Any]) -> None:
        address = address_of(written)
        alike = [
            address_of(each) for each in read if isinstance(each, torch.Tensor) and each.numel() == written.numel()
        ]
        index = next((self._derived[each] for each in alike if each in self._derived), None)
        others = [each for each in alike if each not in self._derived and each not in self._parameters]
        # A new tensor may lie where a gradient was that has been freed.
        if address in self._gradients and (kind == "copy" or alike[:1] == [address]):
            self.gave_back |= kind == "copy" or len(alike) > 1
            return
        self._gradients.pop(address, None)
        self._derived.pop(address, None)
        if index is None or not address or address in self._parameters or index in self._summed:
            return
        self._derived[address] = index
        if kind == "add" and others:
            self._summed.add(index)
        if index in self._summed or kind in elementwise.COPIES or self.tensors[index] is None:
            self.tensors[index], self.took_gradient = written.detach(), True


class InBackward(TorchFunctionMode):
    """A script may move each gradient in a hook, where the run's own mode sees nothing."""

    def __init__(self, followed: list[Buffers]) -> None:
        super().__init__()
        self._followed = followed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with unobserved():
            for buffers in self._followed:
                buffers.operation(func, getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result
