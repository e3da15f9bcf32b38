"""Tells a score against the batch that is trained on, made before or after its step, from one against other data."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

_MOST_KEPT = 16  # More than one batch has.


class _Target(NamedTuple):
    """Equal under any view of the same elements. It does not keep their memory."""

    storage: weakref.ref[torch.UntypedStorage]
    offset: int
    size: int
    version: int  # A buffer may be filled anew for each batch.


def _target(tensor: Any) -> _Target | None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or not torch._C._has_storage(tensor):
        return None
    version = 0 if tensor.is_inference() else tensor._version
    return _Target(weakref.ref(tensor.untyped_storage()), int(tensor.storage_offset()), tensor.numel(), version)


class Targets:
    def __init__(self) -> None:
        self._in_graph: deque[_Target] = deque(maxlen=_MOST_KEPT)
        self._trained: deque[_Target] = deque(maxlen=_MOST_KEPT)
        self._scored: deque[tuple[_Target, str]] = deque(maxlen=_MOST_KEPT)

    def batch_begins(self) -> None:
        """An attack on held-out data makes a loss with a graph too, which no backward pass of the training follows."""
        self._in_graph.clear()

    def entered_loss(self, tensor: Any) -> None:
        if target := _target(tensor):
            self._in_graph.append(target)

    def backward_ended(self) -> list[str]:
        """Gives the sites that had scored against this pass's targets."""
        sites = [site for target, site in self._scored if target in self._in_graph]
        self._trained += self._in_graph
        self._in_graph.clear()
        self._scored.clear()
        return sites

    def scored(self, tensor: Any, site: str) -> bool:
        """Says whether it has been trained on."""
        target = _target(tensor)
        if target is not None:
            self._scored.append((target, site))
        return target in self._trained
