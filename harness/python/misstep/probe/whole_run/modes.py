"""The mode in which a model's dropout and BatchNorm run, as their operations show it. A module's flag may mislead."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from misstep import sites
from misstep.probe import losses
from misstep.probe.channel import Channel

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
# By operation: the place of `dropout_p` among its arguments.
_ATTENTIONS = {"multi_head_attention_forward": 10, "scaled_dot_product_attention": 4}
OPERATIONS = {*_DROPOUTS, *_ATTENTIONS, "batch_norm"}


def without_dropout(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of one of OPERATIONS."""
    if name in _ATTENTIONS and len(args) > _ATTENTIONS[name]:
        return (*args[: _ATTENTIONS[name]], 0.0, *args[_ATTENTIONS[name] + 1 :]), kwargs
    return args, {key: 0.0 if key in ("p", "dropout_p") else value for key, value in kwargs.items()}


def _name_of(modes: set[bool]) -> str:
    return "absent" if not modes else "mixed" if len(modes) > 1 else "on" if True in modes else "off"


@dataclass
class Layers:
    """Whether those that ran were in training mode."""

    dropout: set[bool] = field(default_factory=set)
    batch_norm: set[bool] = field(default_factory=set)

    def add(self, other: Layers) -> None:
        self.dropout |= other.dropout
        self.batch_norm |= other.batch_norm

    def keys(self) -> dict[str, Any]:
        return {"dropout": _name_of(self.dropout), "batch_norm": _name_of(self.batch_norm)}


class Modes:
    def __init__(self, channel: Channel) -> None:
        self.seen = Layers()  # In the last call of a model.
        self._channel = channel
        self._evaluations = 0  # Calls without a graph, or in eval mode.
        self._evaluations_at: dict[str, int] = {}  # By site, at its last call.
        self._sent: dict[str, dict[str, Any]] = {}  # By site.
        self._reached: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}  # By a backward pass.

    def operation(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in _ATTENTIONS:
            if kwargs.get("dropout_p", args[_ATTENTIONS[name]] if len(args) > _ATTENTIONS[name] else 0) > 0:
                self.seen.dropout.add(bool(kwargs.get("training", True)))
        elif "training" not in kwargs:
            pass  # It is not the one of torch.nn.functional.
        elif name != "batch_norm":
            if kwargs.get("p", 1) > 0:
                self.seen.dropout.add(bool(kwargs["training"]))
        elif len(args) > 1 and args[1] is not None:  # Without running statistics it has no modes.
            self.seen.batch_norm.add(bool(kwargs["training"]))

    def call_begins(self) -> None:
        self.seen = Layers()

    def call_ended(self, model: torch.nn.Module, output: Any, builds_graph: bool) -> None:
        evaluations = self._evaluations
        self._evaluations += not (builds_graph and model.training)
        if not builds_graph or not (self._evaluations_at or self.seen.dropout or self.seen.batch_norm):
            return
        stack = sites.current()
        site = sites.key(stack)
        if site not in self._evaluations_at and not (self.seen.dropout or self.seen.batch_norm):
            return
        after_evaluation = self._evaluations_at.get(site, evaluations) < evaluations
        self._evaluations_at[site] = self._evaluations
        mode = {"training": model.training, **self.seen.keys()}
        if self._sent.get(site) == mode:
            return
        trainable = sum(parameter.requires_grad for parameter in model.parameters())
        rest = {"trainable": trainable, "after_evaluation": after_evaluation, "source": sites.source(stack)}
        # It is training only if backward comes this way: an evaluation may lack `no_grad`.
        for tensor in losses.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: self._reached.__setitem__(site, (mode, rest)))

    def backward_ended(self, batch: int) -> None:
        for site, (mode, rest) in self._reached.items():
            self._sent[site] = mode
            self._channel.send("mode", batch=batch, site=site, **mode, **rest)
        self._reached.clear()
