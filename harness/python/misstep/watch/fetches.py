"""Tells which of a data set's items a batch is made of.

A framework may fetch several batches ahead, so the last fetch need not be the batch's. It is known by its tensors.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from misstep.capsule.snapshot import tensors_in

_MOST_FETCHES = 128  # A window's batches, and as many again that are fetched ahead.
_COPIED_BYTES = 16 << 10  # Labels and tokens, by which a batch is still known once it has moved to a GPU.


class _Fetch(NamedTuple):
    number: int
    indices: list[int]
    tensors: list[weakref.ref[torch.Tensor]]
    copies: list[torch.Tensor]

    def likeness(self, tensors: list[torch.Tensor]) -> tuple[bool, int]:
        """Whether one of them is its own, and how many of its elements they equal."""
        own = {id(reference()) for reference in self.tensors}
        equal = (
            copy
            for copy in self.copies
            if any(
                each.numel() == copy.numel() and torch.equal(each.reshape(copy.shape).to(copy), copy)
                for each in tensors
            )
        )
        return any(id(each) in own for each in tensors), sum(copy.numel() for copy in equal)


def _in_whole_set(indices: Any, dataset: Any) -> list[int] | None:
    """`random_split` and `Subset` number their items anew."""
    listed = indices if isinstance(indices, (list, tuple)) else [indices]
    if not all(hasattr(index, "__index__") and getattr(index, "ndim", 0) == 0 for index in listed):
        return None
    while type(dataset) is torch.utils.data.Subset:
        listed, dataset = [dataset.indices[index] for index in listed], dataset.dataset
    return list(map(int, listed))


class Fetches:
    def __init__(self) -> None:
        self.count = 0
        self._recent: deque[_Fetch] = deque(maxlen=_MOST_FETCHES)

    def add(self, batch: Any, indices: Any, dataset: Any) -> None:
        self.count += 1
        if (listed := _in_whole_set(indices, dataset)) is not None:
            tensors = [each for each in tensors_in(batch) if each.layout is torch.strided and not each.is_nested]
            copies = [each.detach().clone() for each in tensors if each.nbytes <= _COPIED_BYTES]
            self._recent.append(_Fetch(self.count, listed, list(map(weakref.ref, tensors)), copies))

    def indices_of(self, count: int, arguments: Any, variables: Any) -> list[int] | None:
        """For a batch that began after `count` fetches. Nothing unless one of those is more like it than any other."""
        earlier = [fetch for fetch in self._recent if fetch.number <= count]
        for held in (arguments, variables):
            tensors = [each for each in tensors_in(held) if each.layout is torch.strided and not each.is_nested]
            likenesses = [fetch.likeness(tensors) for fetch in earlier]
            best = max(likenesses, default=(False, 0))
            found = [fetch.indices for fetch, likeness in zip(earlier, likenesses) if likeness == best]
            if any(best) and found.count(found[0]) == len(found):
                return found[0]
        return None
