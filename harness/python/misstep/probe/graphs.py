"""Counts the tensors that autograd saves, for as long as they live."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from misstep.probe.unobserved import unobserved


class Segment:
    """What one stretch of forward computation saved, parameters aside."""

    def __init__(self) -> None:
        self.saved_bytes = 0
        self.live_bytes = 0
        self.live_tensors = 0


class _Saved:
    __slots__ = ("bytes", "graphs", "parameter", "segment", "storage", "tensor", "version")

    def __init__(self, graphs: Graphs, tensor: torch.Tensor, storage: int) -> None:
        # Detached, or an output would hold its own graph in a cycle that nothing frees.
        self.tensor = tensor.detach()
        self.parameter = tensor if not storage and tensor.is_leaf else None
        self.version = tensor._version
        self.graphs = graphs
        self.storage = storage
        if storage:
            self.segment = graphs.segment
            self.bytes = tensor.numel() * tensor.element_size()
            self.segment.saved_bytes += self.bytes
            self.segment.live_bytes += self.bytes
            self.segment.live_tensors += 1

    def __del__(self) -> None:
        if self.storage:
            self.segment.live_bytes -= self.bytes
            self.segment.live_tensors -= 1
            self.graphs.release(self.storage)


def _instead(parameter: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
    """PyTorch 2.6 takes a parameter's hooks away when its stand-in is freed. Data of another type parts the two."""
    if stand_in.requires_grad and type(stand_in) is torch.Tensor and stand_in.layout is torch.strided:
        with unobserved():
            stand_in.data = stand_in.new_empty(0, dtype=torch.half if stand_in.dtype is torch.double else torch.double)
    return parameter


class Graphs:
    def __init__(self, on_growth: Callable[[int], None]) -> None:
        self._on_growth = on_growth  # Gets the bytes that would be alive, and may refuse them by raising.
        self._storages: dict[int, list[int]] = {}
        self.segment = Segment()
        self.live_bytes = 0
        self.types: set[torch.dtype] = set()
        self._tensors_saved = self._activations_saved = 0
        self._unpacked: list[torch.Tensor | None] | None = None

    def take_totals(self) -> tuple[int, int]:
        """Since the last call: how many tensors were saved, and the elements of those that are no parameters."""
        totals = self._tensors_saved, self._activations_saved
        self._tensors_saved = self._activations_saved = 0
        return totals

    def new_segment(self) -> Segment:
        self.segment = Segment()
        return self.segment

    def attach(self) -> None:
        torch._C._autograd._push_saved_tensors_default_hooks(self._pack, self._unpack)

    def detach(self) -> None:
        torch._C._autograd._pop_saved_tensors_default_hooks()

    def with_own_parameters(self, read: Callable[[], Any]) -> Any:
        """A custom function's `saved_tensors`. Under any hook they are new objects, without a library's attributes."""
        earlier, self._unpacked = self._unpacked, []
        try:
            tensors, parameters = read(), self._unpacked
        finally:
            self._unpacked = earlier
        if len(parameters) != sum(each is not None for each in tensors):  # The script has hooks of its own.
            return tensors
        left = iter(parameters)
        return tuple(each if each is None or (own := next(left)) is None else _instead(own, each) for each in tensors)

    def release(self, storage: int) -> None:
        entry = self._storages[storage]
        entry[0] -= 1
        if entry[0] == 0:
            self.live_bytes -= self._storages.pop(storage)[1]

    def _pack(self, tensor: torch.Tensor) -> Any:
        self.types.add(tensor.dtype)
        self._tensors_saved += 1
        base = tensor if tensor._base is None else tensor._base
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or (base.is_leaf and base.requires_grad):
            return _Saved(self, tensor, 0)
        self._activations_saved += tensor.numel()
        storage = tensor.untyped_storage()
        address = storage._cdata
        if address not in self._storages:
            self._on_growth(self.live_bytes + storage.nbytes())
            self._storages[address] = [0, storage.nbytes()]
            self.live_bytes += storage.nbytes()
        self._storages[address][0] += 1
        return _Saved(self, tensor, address)

    def _unpack(self, saved: Any) -> torch.Tensor:
        if self._unpacked is not None:
            self._unpacked.append(saved.parameter)
        tensor: torch.Tensor = saved.tensor
        # PyTorch leaves this test out under hooks, and a script that fails alone must not pass here.
        if tensor._version != saved.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{list(tensor.shape)} is at version {tensor._version}; expected version {saved.version} instead"
            )
        return tensor
