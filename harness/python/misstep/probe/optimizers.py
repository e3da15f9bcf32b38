"""The script's optimizers. Those that share parameters, as a wrapper and the one inside it do, are tracked as one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import torch

from misstep.probe import losses, masters, own_parameters
from misstep.probe.models import Models
from misstep.probe.plan import Plan
from misstep.probe.sharded.optimizer import ShardedOptimizer
from misstep.probe.tracked_optimizer import Surroundings, TrackedOptimizer
from misstep.shards import pieces, registry
from misstep.shards.registry import parameters_of


class Optimizers:
    def __init__(self, plan: Plan, models: Models, around: Surroundings) -> None:
        self.tracked: list[TrackedOptimizer] = []
        self._plan = plan
        self._around = around
        self._models = models
        self.inference = own_parameters.Inference(around.profile, around.is_learned)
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
        self.inference.look_under(roots)
        if roots and not self.tracked:
            self._take_in(list(map(registry.Index().behind, losses.leaves_under(roots))), None)
        new = [each for each in self.tracked if (site, each.index) not in self._searched and each.last_batch < 0]
        new = [each for each in new if not each.is_sharded]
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

    def cleared(self, owner: torch.optim.Optimizer | torch.nn.Module) -> None:
        if any(each.is_sharded for each in self.tracked):
            held = list(owner.parameters()) if isinstance(owner, torch.nn.Module) else parameters_of(owner)
            for tracked in self.holding(held):
                tracked.cleared()

    def holding(self, parameters: Sequence[torch.Tensor]) -> list[TrackedOptimizer]:
        return [each for each in self.tracked if any(id(parameter) in each.identities for parameter in parameters)]

    def find(self, optimizer: torch.optim.Optimizer) -> TrackedOptimizer | None:
        first = id(optimizer.param_groups[0]["params"][0]) if optimizer.param_groups[0]["params"] else None
        return next((each for each in self.tracked if optimizer in each.optimizers or first in each.identities), None)

    def update_is_sound(self) -> None:
        if self.inference.is_open:
            self.inference.first_update(self._keyed(), self._around.channel.rank)

    def _keyed(self) -> dict[str, torch.Tensor]:
        """Each parameter under a key that is the same on every rank, and in every run."""
        built = ((place, optimizer) for place, each in enumerate(self._built) if (optimizer := each()) is not None)
        return {f"{place} {index}": each for place, one in built for index, each in enumerate(parameters_of(one))}

    def bytes(self) -> int:
        return sum(each.bytes() for each in self.tracked)

    def _is_sharded(self) -> bool:
        """Beside one that is, an optimizer of whole weights must be read in step with the other ranks too."""
        built = (parameters_of(optimizer) for reference in self._built if (optimizer := reference()) is not None)
        held = itertools.chain(*built, self._models.parameters_called())
        return registry.has_wrappers() or any(map(pieces.is_distributed, held))

    def _take_in(self, parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
        own: set[int] = set()
        if self._around.channel.ranks > 1:
            own = own_parameters.named(self._plan.local, self._models.all_built())
            own |= self.inference.own_among(self._keyed(), self._around.channel.rank)
        shared = [parameter for parameter in parameters if id(parameter) not in own]
        if shared:
            tracked = next(iter(self.holding(shared)), None)
            if tracked is None:
                kind = ShardedOptimizer if self._is_sharded() else TrackedOptimizer
                self.tracked.append(tracked := kind(next(self._indices), self._around))
            tracked.extend(shared, optimizer)
            if tracked.is_sharded or registry.is_zero_redundancy(optimizer):
                self._plan.mark("parts")
        for tracked in self.tracked[:1]:
            tracked.split_by_hand = self.inference.team
            tracked.local.update((id(parameter), parameter) for parameter in parameters if id(parameter) in own)
