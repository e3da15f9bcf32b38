"""Steps with no gradient before the first batch, by which distributed checkpoints make an optimizer's state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from misstep import sites
from misstep.probe import losses, summaries
from misstep.shards.pieces import local
from misstep.shards.registry import parameters_of


def is_idle(optimizer: torch.optim.Optimizer) -> bool:
    return not any(each.grad is not None and local(each.grad).any() for each in parameters_of(optimizer))


def _digest_of_state(optimizer: torch.optim.Optimizer) -> int:
    return summaries.digest(enumerate(losses.tensors_in(list(optimizer.state.values()))))


class EarlySteps:
    def __init__(self) -> None:
        self._left: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[int, str | None]]
        self._left = weakref.WeakKeyDictionary()

    def ended(self, optimizer: torch.optim.Optimizer) -> None:
        self._left[optimizer] = _digest_of_state(optimizer), sites.here()

    def lasting_in(self, optimizers: Iterable[torch.optim.Optimizer]) -> str | None:
        """The line of one that has changed the state, if nothing has been loaded over that."""
        for optimizer in optimizers:
            digest, source = self._left.get(optimizer, (0, None))
            if digest and digest == _digest_of_state(optimizer):
                return source or ""
        return None
