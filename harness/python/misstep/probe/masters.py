"""Master weights: an optimizer's own copies of the weights that the model computes with, as a rule in higher precision.

They are known by their values. One master may hold several weights, laid end to end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Part(NamedTuple):
    weight: torch.Tensor  # The model's, which gets the gradient.
    master: torch.Tensor
    start: int

    def gradient_of_master(self) -> torch.Tensor | None:
        gradient = self.master.grad
        return None if gradient is None else gradient.reshape(-1)[self.start : self.start + self.weight.numel()]


def _holds(master: torch.Tensor, start: int, weight: torch.Tensor) -> bool:
    part = master.detach().reshape(-1)[start : start + weight.numel()]
    if not 0 < weight.numel() == len(part) or weight.layout != torch.strided:
        return False
    flat = weight.detach().reshape(-1)
    return bool(part[0].to(flat) == flat[0]) and torch.equal(part.to(flat), flat)


def _parts_in(master: torch.Tensor, weights: list[torch.Tensor]) -> list[Part]:
    """Of equal weights, such as biases of zero, the first in the model's order is meant."""
    whole = next((each for each in weights if each.shape == master.shape and _holds(master, 0, each)), None)
    if whole is not None:
        return [Part(whole, master, 0)]
    parts: list[Part] = []
    start, left = 0, list(weights)
    while start < master.numel():
        found = next((index for index, weight in enumerate(left) if _holds(master, start, weight)), None)
        if found is None:
            return []
        parts.append(Part(left[found], master, start))
        start += left[found].numel()
        left = left[found + 1 :] + left[:found]
    return parts


def find(parameters: Sequence[torch.Tensor], direct: set[int], unowned: list[torch.Tensor]) -> list[Part] | None:
    """`direct`: the identities of the tensors that the loss uses. `unowned`: the models' weights in no optimizer."""
    parts: list[Part] = []
    copied: list[torch.Tensor] = []
    for parameter in parameters:
        found = [] if id(parameter) in direct else _parts_in(parameter, unowned)
        taken = {id(part.weight) for part in found}
        unowned = [weight for weight in unowned if id(weight) not in taken] if found else unowned
        copied += [part.weight for part in found]
        parts += found or [Part(parameter, parameter, 0)]
    # Tensors that are filled with one value may be equal by chance.
    return parts if any(id(weight) in direct and weight.min() != weight.max() for weight in copied) else None
