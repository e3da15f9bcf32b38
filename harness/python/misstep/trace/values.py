"""What a tensor holds, as far as finding a non-finite value needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

NAN, PLUS, MINUS = 1, 2, 4
_CHECKED = frozenset((torch.float32, torch.float16, torch.bfloat16, torch.float64))


def flatten(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from flatten(value)
        else:
            yield value


def dense(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's numbers, or None if they cannot be read."""
    # Arithmetic on a distributed tensor would start a collective that no other rank joins.
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        return tensor._values()
    return tensor if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested) else None


def kinds_in(value: Any) -> int:
    """Which of NAN, PLUS and MINUS a tensor or a number holds."""
    if isinstance(value, float):
        return 0 if math.isfinite(value) else NAN if math.isnan(value) else PLUS if value > 0 else MINUS
    if not isinstance(value, torch.Tensor) or value.dtype not in _CHECKED:
        return 0
    numbers = dense(value)
    # A sum is the fastest pass that PyTorch has. It can overflow by itself, so it only ever clears a tensor.
    if numbers is None or math.isfinite(numbers.sum().item()):
        return 0
    low, high = torch.aminmax(numbers)
    return kinds_in(low.item()) | kinds_in(high.item())


def describe(value: Any) -> dict[str, Any]:
    """A tensor's type and shape, the range of its finite values, and a count of the others."""
    if not isinstance(value, torch.Tensor):
        return {"value": value}
    facts: dict[str, Any] = {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    numbers = dense(value)
    if numbers is None or numbers.is_complex() or numbers.is_quantized:
        return facts
    if numbers.dtype not in _CHECKED:
        numbers = numbers.float()
    finite = numbers[numbers.isfinite()]
    facts["min"], facts["max"] = (finite.min().item(), finite.max().item()) if finite.numel() else (None, None)
    facts["nan"] = int(numbers.isnan().sum())
    facts["inf"] = numbers.numel() - finite.numel() - facts["nan"]
    return facts


def bad_indices(tensor: torch.Tensor, masked: bool) -> list[list[int]]:
    """For each dimension, the indices at which the tensor is not finite. If `masked`, minus infinity is in order."""
    if tensor.layout is not torch.strided:
        return []
    bad = tensor.isnan() | (tensor.isposinf() if masked else tensor.isinf())
    return [
        bad.movedim(dimension, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        for dimension, size in enumerate(bad.shape)
    ]
