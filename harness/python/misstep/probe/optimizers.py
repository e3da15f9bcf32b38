"""The script's optimizers. Those that share parameters, as a wrapper and the one inside it do, are tracked as one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

from misstep.probe import local, losses, masters
from misstep.probe.channel import Channel
from misstep.probe.models import Models
from misstep.probe.plan import Plan
from misstep.probe.tracked_optimizer import TrackedOptimizer, parameters_of


class Optimizers:
    def __init__(self, plan: Plan, channel: Channel, models: Models, make: Callable[[int], TrackedOptimizer]) -> None:
        self.tracked: list[TrackedOptimizer] = []
        self._plan = plan
        self._channel = channel
        self._models = models
        self._make = make
        self._indices = itertools.count()
        self._built: list[weakref.ref[torch.optim.Optimizer]] = []
        self._taken_in: dict[int, list[int]] = {}  # By its place in `_built`: its parameters' identities.
        self._searched: set[tuple[str | None, int]] = set()  # Each a loss's site and a tracked optimizer.

    def built(self, optimizer: torch.optim.Optimizer) -> None:
        self._built.append(weakref.ref(optimizer))

    def track(self) -> None:
        """Takes in the optimizers and the parameters that are new."""
        for place, reference in enumerate(self._built):
            optimizer = reference()
            parameters = [] if optimizer is None else parameters_of(optimizer)
            identities = list(map(id, parameters))
            if optimizer is None or self._taken_in.get(place) == identities:
                continue
            ready = [parameter for parameter in parameters if not torch.nn.parameter.is_lazy(parameter)]
            if len(ready) == len(parameters):
                self._taken_in[place] = identities
            self._take_in(ready, optimizer)

    def track_under(self, roots: list[torch.Tensor], site: str | None) -> None:
        """Before a backward pass. Without any optimizer, the leaves under `roots` are updated by hand."""
        self.track()
        if roots and not self.tracked:
            self._take_in(losses.leaves_under(roots), None)
        new = [each for each in self.tracked if (site, each.index) not in self._searched and each.last_batch < 0]
        self._searched.update((site, each.index) for each in new)
        leaves = losses.leaves_under(roots) if new else []
        owned = set().union(*(each.identities for each in self.tracked)) if new else set()
        if all(id(leaf) in owned for leaf in leaves):
            return
        weights = {id(each): each for each in (*self._models.parameters_called(), *reversed(leaves))}
        for tracked in new:
            unowned = [each for identity, each in weights.items() if identity not in owned and each.requires_grad]
            if parts := masters.find(tracked.parameters, set(map(id, leaves)), unowned):
                tracked.use_masters(parts)
                owned |= tracked.identities

    def holding(self, parameters: Sequence[torch.Tensor]) -> list[TrackedOptimizer]:
        return [each for each in self.tracked if any(id(parameter) in each.identities for parameter in parameters)]

    def find(self, optimizer: torch.optim.Optimizer) -> TrackedOptimizer | None:
        first = id(optimizer.param_groups[0]["params"][0]) if optimizer.param_groups[0]["params"] else None
        return next((each for each in self.tracked if optimizer in each.optimizers or first in each.identities), None)

    def bytes(self) -> int:
        return sum(each.bytes() for each in self.tracked)

    def _take_in(self, parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
        own = local.find(self._plan.local, self._models.all_built()) if self._channel.ranks > 1 else set()
        shared = [parameter for parameter in parameters if id(parameter) not in own]
        if shared:
            tracked = next(iter(self.holding(shared)), None)
            if tracked is None:
                self.tracked.append(tracked := self._make(next(self._indices)))
            tracked.extend(shared, optimizer)
        for tracked in self.tracked[:1]:
            tracked.local.update((id(parameter), parameter) for parameter in parameters if id(parameter) in own)
