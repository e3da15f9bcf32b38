"""Which dimension of a batch counts its samples, and which samples a bad value is in."""

from __future__ import annotations

from typing import Any

import torch

from misstep.capsule.encoder import Node

_MAX_GUESSES = 3


class Samples:
    """Sees each of a batch's tensors as it is loaded, and replaces the samples `without` by one of the others."""

    def __init__(self, without: tuple[int, ...], size: int, is_first_batch: bool) -> None:
        self._without = without
        self._size = size
        self._is_first_batch = is_first_batch
        self._shapes: list[tuple[int, ...]] = []

    def edit(self, value: Any, node: Node) -> None:
        if node.get("constant") and not self._is_first_batch:
            return
        if isinstance(value, list):
            # Lengths, or one image each. A list of two is more likely the inputs and the labels.
            alike = len({(type(item), getattr(item, "dtype", None)) for item in value}) == 1
            if not alike or (len(value) <= 2 and not isinstance(value[0], int)):
                return
        shape = (len(value),) if isinstance(value, list) else tuple(value.shape[:2])
        if shape and isinstance(value, torch.Tensor):
            self._shapes.append(shape)
        if self._without and self._size in shape:
            rows = value if isinstance(value, list) else value.movedim(shape.index(self._size), 0)
            innocent = next(index for index in range(self._size) if index not in self._without)
            for index in self._without:
                rows[index] = rows[innocent]

    def batch_size(self) -> int:
        """The first input's first dimension, unless the other tensors share its second, as when time comes first."""
        if not self._shapes:
            return 0
        return max(self._shapes[0], key=lambda size: sum(size in shape for shape in self._shapes))

    def guesses(self, shape: list[int], bad_indices: list[list[int]]) -> list[list[int]]:
        size = self.batch_size()
        guesses = [indices for length, indices in zip(shape, bad_indices) if length == size]
        if size and bad_indices and shape[0] > size and shape[0] % size == 0:
            # Samples and positions, or samples and heads, are flattened into one dimension, in either order.
            guesses.append(sorted({index // (shape[0] // size) for index in bad_indices[0]}))
            guesses.append(sorted({index % size for index in bad_indices[0]}))
        return [guess for guess in guesses if 0 < len(guess) < size][:_MAX_GUESSES]
