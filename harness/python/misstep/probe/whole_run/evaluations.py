"""Finds a script's evaluations: calls of a model with no backward pass, whose outputs are scored against targets.

Outputs are followed through the script's operations. Those that enter the training's graph are a teacher's or a
target's, and those that are never scored are samples. A score against the targets of a training loss is a statistic of
the training.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from misstep import sites
from misstep.probe import losses, summaries
from misstep.probe.batches import Batch
from misstep.probe.channel import Channel, number
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.plan import Plan
from misstep.probe.unobserved import unobserved
from misstep.probe.whole_run.metric_faults import MetricFaults
from misstep.probe.whole_run.modes import Layers
from misstep.probe.whole_run.targets import Targets
from misstep.shards import pieces

_COMPARISONS = {
    **dict.fromkeys(("eq", "__eq__"), "match"),
    **dict.fromkeys(("ne", "__ne__"), "mismatch"),
    **dict.fromkeys(("sub", "subtract", "__sub__"), "difference"),
}
_EXPORTS = {"numpy", "tolist", "__array__", "item"}
_WITH_GRAPH = " with a graph"  # Ends a site's key, as one line may train with a graph and evaluate without.


@dataclass
class _Calls:
    """Those at one site, since the last batch began."""

    source: str | None
    layers: Layers = field(default_factory=Layers)
    inputs: set[str] = field(default_factory=set)
    sampled: bool = False
    on_training_batch: bool = False
    scores: int = 0
    total: float = 0
    has_loss: bool = False
    is_summed_up: bool = False  # Its scores have become one number.
    left_pytorch: bool = False


class _Derived(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    site: str
    is_score: bool


class Evaluations:
    def __init__(self, plan: Plan, channel: Channel, profile: LoopProfile, is_on: bool) -> None:
        self._faults = MetricFaults(plan, channel)
        self.is_on = is_on or self._faults.are_planned
        self.is_following = False
        self.changed_its_mind = False  # What it has sent as an evaluation was a part of the training.
        self._channel = channel
        self._profile = profile
        self._is_learned = plan.learned is not None
        # The cases were chosen by these, so they stand.
        self._settled = {site for site, evaluates in profile.evaluates.items() if evaluates}
        self._batch: int | None = None
        self._calls: dict[str, _Calls] = {}
        self._calling: str | None = None
        self._derived: dict[int, _Derived] = {}
        self._sent = 0
        self._targets = Targets()
        self._is_after_backward = False

    @property
    def is_in_call(self) -> bool:
        return self._calling is not None

    @property
    def count(self) -> int:
        """With the one that is under way."""
        return self._sent + bool(self._scored())

    def batch_begins(self, last: Batch | None, number: int) -> None:
        self.end(last)
        self._batch, self._is_after_backward = number, False
        self._targets.batch_begins()

    def call_begins(self, inputs: list[torch.Tensor], builds_graph: bool) -> None:
        self._calling = None
        for origin in filter(None, map(self._origin_of, inputs) if self._derived else ()):
            # A sampler takes a difference too, and feeds it to the model again.
            if builds_graph or origin.is_score:
                self._disown(origin.site)
        if self._batch is None or (builds_graph and not self._is_after_backward):
            return
        stack = sites.current()
        site = sites.key(stack) + _WITH_GRAPH * builds_graph
        if self._profile.evaluates.get(site, True):
            self._calling, self.is_following = site, True
            self._calls.setdefault(site, _Calls(sites.source(stack)))

    def call_ended(
        self, model: torch.nn.Module, inputs: list[torch.Tensor], output: Any, layers: Layers, batch: Batch | None
    ) -> None:
        site, self._calling = self._calling, None
        if site is None or batch is None:
            return
        calls = self._calls[site]
        calls.layers.add(layers)
        if True in layers.dropout | layers.batch_norm:
            data = f"{summaries.digest(enumerate(inputs)):016x}"
            calls.on_training_batch |= data == batch.opening.data
            dropouts = (each for each in model.modules() if isinstance(each, torch.nn.modules.dropout._DropoutNd))
            calls.sampled |= data in calls.inputs or (not model.training and any(each.training for each in dropouts))
            calls.inputs.add(data)
        for tensor in losses.tensors_in(output):
            self._follow(tensor, site, is_score=False)
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._disown(site))

    def loss_called(self, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.requires_grad:
            self._targets.entered_loss(_target_of(args, kwargs))

    def operation(self, name: str, args: Any, kwargs: dict[str, Any], result: Any, in_model: bool) -> Any:
        """After any of the script's. Gives what the script goes on with."""
        is_loss = losses.is_loss_function(name) and isinstance(result, torch.Tensor)
        if in_model:
            site = self._calling
            return self._score(site, "loss", result, _target_of(args, kwargs)) if is_loss and site else result
        operands = list(losses.tensors_in((args, kwargs)))
        origins = list(map(self._origin_of, operands))
        origin = max(filter(None, origins), key=lambda each: each.is_score, default=None)
        if origin is None:
            return result
        made = list(losses.tensors_in(args[0] if name == "__setitem__" else result))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in made):
            joins_other_graph = any(each.requires_grad and not of for each, of in zip(operands, origins))
            trained = {of.site for of in origins if of and (joins_other_graph or not of.site.endswith(_WITH_GRAPH))}
            for site in trained:
                self._disown(site)
            if trained:
                return result
        calls, is_score = self._calls.get(origin.site), origin.is_score
        if calls is not None and name in _EXPORTS:
            calls.left_pytorch = True
        kind = "loss" if is_loss else _kind_of_comparison(name, operands, origins, result)
        if calls is not None and kind is not None and not is_score:
            target = _target_of(args, kwargs) if is_loss else operands[origins.index(None)]
            result = self._score(origin.site, kind, result, target)
            made, is_score = [result], True
        for tensor in made:
            self._follow(tensor, origin.site, is_score)
            if calls is not None and is_score and tensor.numel() == 1:
                calls.is_summed_up = True
        return result

    def scored_outside(self) -> None:
        """A library has compared two arrays. No fault can reach that score."""
        for calls in self._calls.values():
            calls.is_summed_up |= calls.left_pytorch

    def backward_begins(self, roots: list[torch.Tensor]) -> None:
        """Before a batch may be found to begin here, which would end an evaluation."""
        for origin in filter(None, map(self._origin_of, roots)):
            self._disown(origin.site)

    def backward_ended(self) -> None:
        self._is_after_backward = True
        for site in self._targets.backward_ended():
            self._disown(site)
        self._derived.clear()
        self.is_following = False

    def end(self, batch: Batch | None) -> None:
        scored, self._calls = self._scored(), {}
        if not scored or batch is None:
            return
        self._sent += 1
        self._faults.evaluation_ended(batch.number)
        layers = Layers()
        for site, calls in scored.items():
            self._profile.evaluates[site] = True
            if calls.sampled:
                calls.layers.dropout.discard(True)
            layers.add(calls.layers)
        scores = sum(each.scores for each in scored.values())
        in_training_mode = [each for each in scored.values() if True in each.layers.dropout | each.layers.batch_norm]
        self._channel.send(
            "metric",
            batch=batch.number,
            value=number(sum(each.total for each in scored.values()) / scores if scores else math.nan),
            has_loss=any(each.has_loss for each in scored.values()),
            **layers.keys(),
            source=[*in_training_mode, *scored.values()][0].source,
        )

    def _scored(self) -> dict[str, _Calls]:
        return {
            site: calls
            for site, calls in self._calls.items()
            if calls.is_summed_up and not calls.on_training_batch and self._profile.evaluates.get(site, True)
        }

    def _score(self, site: str, kind: str, score: torch.Tensor, target: Any) -> torch.Tensor:
        calls = self._calls[site]
        with unobserved():
            if self._targets.scored(target, site):
                self._disown(site)
            own = pieces.local(score)
            if self._is_learned and self._profile.evaluates.get(site) and self._batch is not None:
                struck = self._faults.strike((site, calls.scores), kind, own, self._batch)
                own, score = struck, score if struck is own else pieces.placed_like(struck, score)
            calls.total += float((own.abs() if kind == "difference" else own).float().mean())
        calls.scores += 1
        calls.has_loss |= score.is_floating_point()
        calls.is_summed_up |= kind == "loss"
        return score

    def _disown(self, site: str) -> None:
        if site in self._settled:
            return
        self.changed_its_mind |= self._profile.evaluates.get(site, False)
        self._profile.evaluates[site] = False

    def _follow(self, tensor: torch.Tensor, site: str, is_score: bool) -> None:
        identity = id(tensor)
        self._derived[identity] = _Derived(
            weakref.ref(tensor, lambda _: self._derived.pop(identity, None)), site, is_score
        )

    def _origin_of(self, tensor: torch.Tensor) -> _Derived | None:
        derived = self._derived.get(id(tensor))
        return derived if derived is not None and derived.tensor() is tensor else None


def _target_of(args: Any, kwargs: dict[str, Any]) -> Any:
    """In a loss function's call."""
    return args[1] if len(args) > 1 else kwargs.get("target")


def _kind_of_comparison(
    name: str, operands: list[torch.Tensor], origins: list[_Derived | None], result: Any
) -> str | None:
    """Of an output with a target, which has a value for each of its samples."""
    if name not in _COMPARISONS or len(operands) != 2 or all(origins) or not isinstance(result, torch.Tensor):
        return None
    target = operands[origins.index(None)]
    fits = result.dim() > 0 and target.dim() == result.dim() and len(target) == len(result)
    kind = _COMPARISONS[name]
    return kind if fits and (kind != "difference" or result.is_floating_point()) else None
