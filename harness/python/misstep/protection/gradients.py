"""Measures an optimizer's gradient with one wait for the device, and hides it from the optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from misstep.shards.pieces import local
from misstep.trace.values import dense, kinds_in

# On a CPU, `dot` is several times as fast as a norm, and a call of it costs more than a tensor of this size does.
_SMALL_TENSOR = 1 << 12
_HALVES = (torch.float16, torch.bfloat16)


def norm_of(parameters: Iterable[torch.Tensor]) -> float:
    """It is not finite if an element is not, or if the squares overflow, as they would in Adam's second moment."""
    return norm_beside(parameters, [])[0]


def norm_beside(parameters: Iterable[torch.Tensor], scalars: list[torch.Tensor]) -> list[float]:
    """The norm, and then the values of `scalars`, which come back in the same wait."""
    return norm_of_tensors((parameter.grad for parameter in parameters), scalars)


def norm_of_tensors(tensors: Iterable[torch.Tensor | None], scalars: list[torch.Tensor]) -> list[float]:
    alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in tensors:
        gradient = gradient if gradient is None else local(gradient)
        if gradient is not None and type(gradient) is not torch.Tensor:  # Arithmetic on it may start a collective.
            raise TypeError(f"a gradient is a {type(gradient).__name__}, and no plain tensor")
        if gradient is not None and (gradient.layout is torch.strided or (gradient := dense(gradient)) is not None):
            alike.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    squares = [_square_sum(gradients) for gradients in alike.values()]
    wanted = [*squares, *(each.float().reshape(()) for each in scalars)]
    if not wanted:
        return [0]
    home = next((each.device for each in wanted if not each.is_cpu), wanted[0].device)
    values = torch.stack([each.to(home, non_blocking=True) for each in wanted]).tolist()
    return [math.sqrt(sum(values[: len(squares)])), *values[len(squares) :]]


def _square_sum(gradients: list[torch.Tensor]) -> torch.Tensor:
    """Of tensors with one type, on one device."""
    first, squares = gradients[0], []
    if first.is_cpu and first.dtype is torch.float32:
        flat = [each.view(-1) for each in gradients if each.numel() > _SMALL_TENSOR and each.is_contiguous()]
        gradients = [each for each in gradients if each.numel() <= _SMALL_TENSOR or not each.is_contiguous()]
        squares = [torch.dot(each, each) for each in flat]
    if gradients:
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32 if first.dtype in _HALVES else None)
        squares.append(torch.stack(norms).square().sum())
    return torch.stack(squares).sum().float()


def spoiled_among(parameters: Sequence[torch.Tensor]) -> list[int]:
    """The places of those whose gradient is not finite. It waits for the device for each."""
    return [place for place, parameter in enumerate(parameters) if kinds_in(parameter.grad)]


class Hidden:
    """An optimizer leaves a parameter without a gradient alone. Zeros would still move Adam, and decay the weights."""

    def __init__(self) -> None:
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []

    def hide(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._gradients.append((parameter, parameter.grad))
                parameter.grad = None

    def put_back(self) -> None:
        """DDP's buckets, and a loop that zeroes in place, count on the very same tensors."""
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self.forget()

    def forget(self) -> None:
        self._gradients.clear()
