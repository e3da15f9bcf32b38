"""The script's optimizers. Those that share parameters, as a wrapper and the one inside it do, are tracked as one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

from misstep.probe import losses
from misstep.probe.tracked_optimizer import TrackedOptimizer, parameters_of


class Optimizers:
    def __init__(self, make: Callable[[int], TrackedOptimizer]) -> None:
        self.tracked: list[TrackedOptimizer] = []
        self._make = make
        self._indices = itertools.count()
        self._built: list[weakref.ref[torch.optim.Optimizer]] = []

    def built(self, optimizer: torch.optim.Optimizer) -> None:
        self._built.append(weakref.ref(optimizer))

    def track(self, roots: list[torch.Tensor] | None = None) -> None:
        """Takes in those that were built since. Without any, the leaves under `roots` are updated by hand."""
        for optimizer in (alive for reference in self._built if (alive := reference()) is not None):
            parameters = parameters_of(optimizer)
            tracked = next(iter(self.holding(parameters)), None) or self._add()
            tracked.optimizers += [optimizer] * (optimizer not in tracked.optimizers)
            tracked.by_hand = False
            tracked.extend(parameters)
        if roots and not self.tracked:
            tracked = self._add()
            tracked.by_hand = True
            tracked.extend(losses.leaves_under(roots))
        self.tracked = [each for each in self.tracked if each.parameters]

    def holding(self, parameters: Sequence[torch.Tensor]) -> list[TrackedOptimizer]:
        return [each for each in self.tracked if any(id(parameter) in each.identities for parameter in parameters)]

    def find(self, optimizer: torch.optim.Optimizer) -> TrackedOptimizer | None:
        first = id(optimizer.param_groups[0]["params"][0]) if optimizer.param_groups[0]["params"] else None
        return next((each for each in self.tracked if optimizer in each.optimizers or first in each.identities), None)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for each in self.tracked for parameter in each.parameters]

    def bytes(self) -> int:
        return sum(each.bytes() for each in self.tracked)

    def _add(self) -> TrackedOptimizer:
        self.tracked.append(self._make(next(self._indices)))
        return self.tracked[-1]
