"""What the history keeps of a set of tensors: a linear sketch, a norm, a count of non-finite elements and a digest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from misstep.probe import fold
from misstep.probe.channel import number

Summary = dict[str, Any]

_WIDTH = fold.WIDTH
_SLOTS = 32
_SMALL = 1 << 15  # Smaller tensors are gathered first, as a call costs more than their elements do.
_MASK = (1 << 64) - 1
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def count_nonfinite(tensor: torch.Tensor) -> int:
    flat = _plain(tensor)
    if not flat.is_floating_point() or flat.element_size() < 2 or math.isfinite(flat.sum()):
        return 0
    return flat.numel() - int(flat.isfinite().sum())


def digest(tensors: Iterable[tuple[int, torch.Tensor]]) -> int:
    """Changes with any bit of the numbered tensors. Zeros add nothing, so state that is merely created changes none."""
    total = 0
    for index, tensor in tensors:
        flat = _plain(tensor).contiguous()
        per_word = max(8 // flat.element_size(), 1)
        aligned = flat.numel() > 0 and flat.numel() % per_word == 0 and flat.storage_offset() % per_word == 0
        words = flat.view(torch.int64 if aligned else _WORDS[flat.element_size()])
        total += _mixed(index, int(words.sum()))
    return total & _MASK


def _mixed(index: int, words: int) -> int:
    return words * ((0x9E3779B97F4A7C15 * (2 * index + 1)) & _MASK)


def without_sketch(tensors: Sequence[tuple[int, torch.Tensor]]) -> Summary:
    squares, nonfinite, total = 0.0, 0, 0
    for index, tensor in tensors:
        flat = _plain(tensor)
        if fold.takes(flat) and flat.numel() % 2 == flat.storage_offset() % 2 == 0:
            square, words = fold.measure(flat)
            total += _mixed(index, words)
        else:
            total += digest([(index, flat)])
            flat = flat if flat.element_size() >= 4 or not flat.is_floating_point() else flat.float()
            square = float(flat @ flat) if flat.is_floating_point() else 0.0
        squares += square
        nonfinite += 0 if math.isfinite(square) else count_nonfinite(flat)
    return {"norm": number(math.sqrt(squares)), "nonfinite": nonfinite, "digest": f"{total & _MASK:016x}"}


def _fold_rows(flat: torch.Tensor, factors: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The sum of the squares, and in fp64 the sum of the rows, each times its factor."""
    if fold.takes(flat):
        return fold.rows(flat, factors)
    rows, rest = divmod(flat.numel(), _WIDTH)
    factors = factors[: rows + 1].to(flat.dtype)
    folded = factors[:rows] @ flat[: rows * _WIDTH].view(rows, _WIDTH)
    if rest:
        folded[:rest] += factors[rows] * flat[rows * _WIDTH :]
    return float(flat @ flat), folded.double()


class Sketcher:
    """Folds tensors shaped like `parameters` into 32 numbers, with factors that depend on the position alone."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._places: list[tuple[bool, int]] = []
        self._small_size = rows = 0
        for parameter in parameters:
            size = parameter.numel() * (2 if parameter.is_complex() else 1)
            self._places.append((size < _SMALL, self._small_size if size < _SMALL else rows))
            if size < _SMALL:
                self._small_size += size
            else:
                rows += -(-size // _WIDTH)
        self._small_row = rows
        small_rows = -(-self._small_size // _WIDTH)
        self._small_size = small_rows * _WIDTH
        # A generator of our own leaves the script's random numbers as they were.
        generator = torch.Generator().manual_seed(1)
        draws = torch.rand(_WIDTH + rows + small_rows, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
        factors = draws / 2 + draws.sign() * 0.75
        self._device = parameters[0].device
        self._columns = factors[:_WIDTH].sign().double()
        self._rows = factors[_WIDTH:].to(self._device)

    def begin(self) -> Sum:
        return Sum(self)

    def of(self, tensors: Iterable[torch.Tensor | None]) -> Summary:
        total = self.begin()
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                total.add(index, tensor)
        return total.summary()


class Sum:
    """The sketch of tensors that arrive one at a time, as in a backward pass."""

    def __init__(self, sketcher: Sketcher) -> None:
        self._sketcher = sketcher
        self._small: torch.Tensor | None = None
        self._folded: list[torch.Tensor] = []
        self._squares = 0.0
        self._nonfinite = 0
        self.count = 0

    def add(self, index: int, tensor: torch.Tensor) -> None:
        self.count += 1
        is_small, start = self._sketcher._places[index]
        flat = _plain(tensor).to(self._sketcher._device)
        if not is_small:
            self._fold(flat, start)
            return
        if self._small is None:
            self._small = torch.zeros(self._sketcher._small_size, dtype=torch.float32, device=flat.device)
        self._small[start : start + flat.numel()].add_(flat)

    def _fold(self, flat: torch.Tensor, row: int) -> None:
        factors = self._sketcher._rows[row:]
        square, folded = _fold_rows(flat if flat.element_size() >= 4 else flat.float(), factors)
        if not 1e-20 < square < 1e30:
            nonfinite = count_nonfinite(flat)
            self._nonfinite += nonfinite
            if nonfinite or not flat.any():
                return
            square, folded = _fold_rows(flat.double(), factors)  # Its squares overflow or vanish in fp32.
        self._squares += square
        self._folded.append(folded)

    def summary(self) -> Summary:
        if self._small is not None:
            self._fold(self._small, self._sketcher._small_row)
            self._small = None
        if self._nonfinite or not self._folded:
            return {"norm": "nan" if self._nonfinite else 0, "nonfinite": self._nonfinite, "digest": ""}
        columns = torch.stack(self._folded).sum(0).cpu() * self._sketcher._columns
        sketch = columns.view(-1, _SLOTS).sum(0).tolist()
        return {
            "norm": number(math.sqrt(self._squares)),
            "nonfinite": 0,
            "digest": f"{hash(tuple(sketch)) & _MASK:016x}",
            "sketch": [number(slot) for slot in sketch],
        }
