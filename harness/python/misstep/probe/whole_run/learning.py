"""Follows each trainable parameter until it has had a gradient and has moved, which most have after one update."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from misstep import sites
from misstep.probe import losses, summaries
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.models import Models
from misstep.probe.optimizers import Optimizers
from misstep.probe.plan import Plan
from misstep.probe.tracked_optimizer import precision_of
from misstep.probe.unobserved import unobserved
from misstep.shards import registry
from misstep.shards.pieces import local
from misstep.shards.registry import parameters_of
from misstep.shards.weight import Weight

_MOST_COUNTED = 8  # As in history/whole_run_events.h.
_NAMES_SENT = 3
_LAST_SEARCH = 1024  # The last backward pass before which new parameters are looked for.
_PASSES_WALKED = (1, 2, 32, 512)  # It takes the whole graph. A GAN has two kinds of pass.
_WITHOUT_SLOPE = re.compile(r"(Round|Sign|Sgn|Floor|Ceil|Trunc)(?=Backward)")


def _is_power_of_two(count: int) -> bool:
    return count & (count - 1) == 0


@dataclass
class _Parameter:
    tensor: torch.Tensor
    name: str
    in_model: bool
    training: bool
    weights: list[Weight]  # Those in it, if it is sharded.
    words: int = 0
    gradients: int = 0
    steps: int = 0
    nonzero: bool = False
    moved: bool = False
    behind: str | None = None
    was_reached: bool = False  # By backward, since the last update.

    def leaf(self) -> torch.Tensor | None:
        return self.weights[0].leaf() if self.weights else self.tensor

    def values(self) -> list[torch.Tensor]:
        held = [weight.values() for weight in self.weights]
        return [piece.values for piece in held if piece is not None] if held else [self.tensor]

    def measure(self) -> int:
        return sum(summaries.measure(each).words for each in self.values())


@dataclass
class _Optimizer:
    source: str | None
    calls: int = 0
    smallest: torch.Tensor | None = None  # The parameter whose state is looked at.


class Learning:
    def __init__(self, plan: Plan, profile: LoopProfile, models: Models, optimizers: Optimizers, is_on: bool) -> None:
        self._is_on = is_on
        self._plan = plan
        self._profile = profile
        self._models = models
        self._optimizers = optimizers
        self._all: dict[int, _Parameter] = {}  # By identity, as are the next two.
        self._open: dict[int, _Parameter] = {}
        self._resets: Counter[int] = Counter()
        self._built: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._left: dict[int, tuple[type, int, int]] = {}  # By such a smallest parameter, if its last step left state.
        self._passes = self._updates = 0
        self._has_spoilt = False
        self._index = registry.Index()

    def built(self, optimizer: torch.optim.Optimizer) -> None:
        self._built[optimizer] = _Optimizer(sites.here())

    def model_called(self, root: torch.nn.Module) -> None:
        """For the first time. Within a pass, FSDP takes the parameters out of their modules."""
        if self._is_on and registry.has_wrappers():
            self._index = registry.Index()
            self._take_in(root)

    @contextlib.contextmanager
    def backward(self, roots: list[torch.Tensor]) -> Iterator[None]:
        self._passes += 1
        handles = []
        with unobserved():
            if self._is_on and self._passes <= _LAST_SEARCH and _is_power_of_two(self._passes):
                self._index = registry.Index()
                self._search()
                if self._passes in _PASSES_WALKED:
                    self._search_under(roots)
                self._look_behind(roots)
            for each in self._open.values():
                leaf = each.leaf()
                if leaf is not None and leaf.requires_grad and not (each.nonzero and each.gradients >= _MOST_COUNTED):
                    handles.append(leaf.register_hook(functools.partial(_gradient_arrives, each)))  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def step_begins(self, optimizer: torch.optim.Optimizer, is_sound: bool) -> None:
        record = self._built.get(optimizer)
        if not self._is_on or record is None:
            return
        record.calls += 1
        if not is_sound:
            return
        for group in optimizer.param_groups if self._open else ():
            for each in filter(None, map(self._open.get, map(id, group["params"]))):
                each.steps += each.nonzero and each.tensor.grad is not None and bool(group.get("lr", 1))
        if record.smallest is None:
            with_gradient = (each for each in parameters_of(optimizer) if each.grad is not None)
            record.smallest = min(with_gradient, key=torch.Tensor.numel, default=None)
        # Weights that have been loaded since, as in a new round or fold, may well start with a new state.
        smallest = record.smallest
        if smallest is None or _has_state(optimizer, smallest):
            return
        if self._left.pop(id(smallest), None) == _situation(optimizer, smallest):
            self._resets.update(map(id, parameters_of(optimizer)))

    def step_ended(self, optimizer: torch.optim.Optimizer) -> None:
        record = self._built.get(optimizer)
        if record is not None and record.smallest is not None and _has_state(optimizer, record.smallest):
            self._left[id(record.smallest)] = _situation(optimizer, record.smallest)

    def updated(self) -> None:
        """After an update with a finite gradient."""
        self._updates += 1
        for each in self._open.values():
            each.gradients += each.was_reached
            each.was_reached = False
        if _is_power_of_two(self._updates):
            self._settle()

    def groups(self) -> list[dict[str, Any]]:
        """At the end. Parameters that fared alike go together."""
        self._settle()
        holders: dict[int, dict[Any, int]] = {}
        for optimizer in (each for tracked in self._optimizers.tracked for each in tracked.optimizers):
            for identity, times in Counter(map(id, parameters_of(optimizer))).items():
                holders.setdefault(identity, {})[optimizer] = times
        parts = (part for tracked in self._optimizers.tracked for part in tracked.masters)
        masters = {id(part.weight): self._all.get(id(part.master)) for part in parts}
        first = next(
            (self._built[each].source for held in holders.values() for each in held if each in self._built), None
        )
        groups: dict[tuple[Any, ...], list[str]] = {}
        for identity, each in self._all.items():
            if each.weights and each.weights[0].ranks_if_first() is None:
                continue  # Another rank tells of it.
            keys = self._keys_of(each, holders.get(identity, {}), masters.get(identity))
            groups.setdefault(tuple({**keys, "source": keys["source"] or first}.items()), []).append(each.name)
        self._note_starved()
        return [{"names": names[:_NAMES_SENT], "count": len(names), **dict(keys)} for keys, names in groups.items()]

    def spoil_starved(self) -> None:
        """They turn to NaN if their module is called for training. One under `no_grad` or in eval mode is frozen."""
        tracked = self._optimizers.tracked
        if not self._plan.spoils or self._has_spoilt or not tracked:
            return
        self._has_spoilt = True
        places = {(lane, index) for lane, index in self._profile.starved}
        starved = {
            id(p) for each in tracked for index, p in enumerate(each.parameters) if (each.index, index) in places
        }

        def spoil(module: torch.nn.Module, _: Any) -> None:
            if torch.is_grad_enabled() and module.training:
                with unobserved():
                    for parameter in module.parameters(recurse=False):
                        if id(registry.Index().behind(parameter)) in starved:
                            local(parameter).data.fill_(math.nan)

        for module in self._models.all_built():
            if not starved.isdisjoint(map(id, module.parameters(recurse=False))):
                module.register_forward_pre_hook(spoil)

    def _keys_of(self, each: _Parameter, holders: dict[Any, int], master: _Parameter | None) -> dict[str, Any]:
        records = [self._built[optimizer] for optimizer in holders if optimizer in self._built]
        # A weight in half precision may take many of its master's steps to show one.
        moved = each.moved or (master is not None and master.moved)
        is_settled = moved and each.nonzero
        counts = {"gradients": each.gradients, "calls": sum(record.calls for record in records), "steps": each.steps}
        return {
            "precision": precision_of(values.dtype for values in each.values()),
            "in_model": each.in_model,
            "training": each.training,
            "optimizers": len(holders),
            "listed": max(holders.values(), default=0),
            **{name: _MOST_COUNTED if is_settled else min(count, _MOST_COUNTED) for name, count in counts.items()},
            "nonzero": each.nonzero,
            "resets": min(self._resets[id(each.tensor)], _MOST_COUNTED),
            "moved": moved,
            "zeros": not moved and each.tensor.dim() > 1 and each.words == 0,
            "behind": each.behind,
            "source": records[-1].source if records else None,
        }

    def _note_starved(self) -> None:
        starved = {key for key, each in self._open.items() if each.in_model and not (each.gradients or each.moved)}
        places = [
            [tracked.index, index]
            for tracked in self._optimizers.tracked
            for index, parameter in enumerate(tracked.parameters)
            if id(parameter) in starved
        ]
        if places and self._updates:
            self._profile.starved = places
            self._plan.mark("starved")

    def _search(self) -> None:
        for root in self._models.roots():
            self._take_in(root)
        held = [each for tracked in self._optimizers.tracked for each in tracked.parameters]
        if not any(id(each) not in self._all and each.requires_grad for each in held):
            return
        wanted = set(map(id, held))
        for module in self._models.all_built():  # Not called yet, or only for its tensors.
            if any(id(each) in wanted and id(each) not in self._all for each in module.parameters()):
                self._take_in(module, wanted)
        for index, each in enumerate(held):
            self._add(each, f"the optimizer's tensor {index}", in_model=False, training=True)

    def _search_under(self, roots: list[torch.Tensor]) -> None:
        """A layer or a parameter in a plain list is no part of its model, and is used all the same."""
        leaves = (each for each in losses.leaves_under(roots) if isinstance(each, torch.nn.Parameter))
        strays = {id(each): each for each in leaves if id(each) not in self._all and not self._index.manages(each)}
        for module in self._models.all_built() if strays else ():
            for name, tensor in module.named_parameters(
                prefix=f"an unregistered {type(module).__name__}", recurse=False
            ):
                if id(tensor) in strays:
                    self._add(tensor, name, in_model=True, training=module.training)
        for each in strays.values():
            self._add(each, f"an unregistered parameter of shape {list(each.shape)}", in_model=True, training=True)

    def _take_in(self, root: torch.nn.Module, wanted: set[int] | None = None) -> None:
        is_wrapper = isinstance(root, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel))
        model: Any = root.module if is_wrapper else root
        for path, module in model.named_modules(prefix=type(model).__name__):
            for name, tensor in module._parameters.items():
                if tensor is not None and (wanted is None or id(tensor) in wanted):
                    self._add(tensor, f"{path}.{name}", in_model=True, training=module.training)

    def _add(self, tensor: torch.Tensor, name: str, in_model: bool, training: bool) -> None:
        tensor = self._index.behind(tensor)
        if id(tensor) in self._all or torch.nn.parameter.is_lazy(tensor):
            return
        weights = self._index.weights_of(tensor) if self._index.manages(tensor) else []
        # Master weights need not require a gradient.
        is_trained = tensor.is_leaf and not tensor.is_meta and (tensor.requires_grad or not in_model)
        if is_trained and (weights or tensor.numel()):
            each = _Parameter(tensor, name.replace("._fsdp_wrapped_module", ""), in_model, training, weights)
            each.words = each.measure()
            self._all[id(tensor)] = self._open[id(tensor)] = each

    def _settle(self) -> None:
        for identity, each in list(self._open.items()):
            each.moved = each.moved or each.measure() != each.words
            if each.moved and each.nonzero:
                del self._open[identity]

    def _look_behind(self, roots: list[torch.Tensor]) -> None:
        flat = [each for each in self._open.values() if each.gradients and not each.nonzero]
        if not flat:
            return
        nodes = list(losses.nodes_down_to(roots, lambda node: _WITHOUT_SLOPE.match(node.name()) is not None))
        blocking = next(filter(None, (_WITHOUT_SLOPE.match(node.name()) for node in nodes)), None)
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        used = set(map(id, losses.leaves_under(roots))) if blocking else set()
        for each in flat:
            if blocking and id(each.leaf()) in used - reached:
                each.behind = blocking[0].lower()


def _gradient_arrives(each: _Parameter, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        each.was_reached = True
        with unobserved():
            if len(each.weights) == 1:
                gradient = each.weights[0].piece_of_leaf(gradient).values
            each.nonzero = each.nonzero or bool((gradient._values() if gradient.is_sparse else local(gradient)).any())


def _has_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> bool:
    return any(value is not None for value in optimizer.state.get(parameter, {}).values())


def _situation(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> tuple[type, int, int]:
    return (
        type(optimizer),
        sum(len(group["params"]) for group in optimizer.param_groups),
        summaries.measure(parameter).words,
    )
