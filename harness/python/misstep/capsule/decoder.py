"""Lays what a capsule holds over the script's live data."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from misstep import devices
from misstep.capsule import Capsule
from misstep.capsule.encoder import Node
from misstep.capsule.snapshot import SKIPPED, snapshot
from misstep.shards.pieces import is_distributed, local

#: Stands for a variable that the script has not set yet.
ABSENT: Any = object()


class Mismatch(Exception):
    """The script is not the one that the capsule is from."""


class Decoder:
    def __init__(
        self,
        capsule: Capsule,
        on_model: Callable[[int, torch.nn.Module], None],
        retype: Callable[[torch.dtype], torch.dtype],
    ) -> None:
        self._capsule = capsule
        self._on_model = on_model
        self._retype = retype
        self._loaded: dict[str, torch.Tensor] = {}
        self.restores_weights = True
        #: While set, it is given each tensor and each list of numbers, with its node, and may change it in place.
        self.edit: Callable[[Any, Node], None] | None = None

    def load(self, node: Node) -> torch.Tensor:
        # Once for each name, so that what was one tensor is one again.
        if node["tensor"] not in self._loaded:
            tensor = self._capsule.tensor(node["tensor"])
            if self.edit:
                self.edit(tensor, node)
            device = torch.device(node["device"])
            if device.index is None or device.index >= devices.count(device.type):
                device = torch.device("cpu")
            self._loaded[node["tensor"]] = tensor.to(device, self._retype(tensor.dtype))
        return self._loaded[node["tensor"]]

    def restore_weight(self, node: Node, parameter: torch.Tensor, name: str) -> None:
        saved = self._capsule.tensor(node["tensor"])
        if torch.nn.parameter.is_lazy(parameter):
            parameter.materialize(saved.shape)
        if saved.shape != parameter.shape:
            raise Mismatch(f"{name} has the shape {list(parameter.shape)}, and had {list(saved.shape)}")
        parameter.grad = None
        if parameter.dtype == self._retype(saved.dtype) or is_distributed(parameter):
            local(parameter).data.copy_(saved)
        else:
            parameter.data = saved.to(parameter.device, self._retype(saved.dtype))
        parameter.requires_grad_(node["requires_grad"])

    def merge(self, node: Node, live: Any = ABSENT) -> Any:
        """The value to use in place of `live`. Mutable containers are changed in place, for whoever else holds them."""
        if node is None:
            return live
        if "value" in node:
            return node["value"]
        if "tensor" in node:
            return self._tensor(node, live)
        if "list" in node:
            return self._sequence(node, live)
        if "dict" in node:
            return self.merge_into(node["dict"], live if isinstance(live, MutableMapping) else {})
        if "fields" in node and hasattr(live, "__dict__") and not isinstance(live, type):
            self.merge_into(node["fields"], vars(live))
        elif "generator" in node and isinstance(live, torch.Generator):
            live.set_state(self._capsule.tensor(node["generator"]))
        elif "model" in node and isinstance(live, torch.nn.Module):
            self._on_model(node["model"], live)
        return live

    def merge_into(self, members: list[Any], target: Any) -> Any:
        for key, node in members:
            live = target.get(key, ABSENT)
            # Data replaces only data, and never a function, a class or one of Python's own attributes.
            if str(key).startswith("__") or (callable(live) and snapshot(live) is SKIPPED):
                continue
            merged = self.merge(node, live)
            if merged is not live:
                target[key] = merged
        return target

    def _tensor(self, node: Node, live: Any) -> Any:
        if isinstance(live, torch.nn.Parameter):
            if self.restores_weights and live.shape == self.load(node).shape:
                self.restore_weight(node, live, node["tensor"])
            return live
        saved = self.load(node)
        if node.get("array"):
            return saved.numpy() if "numpy" in sys.modules else live
        if isinstance(live, torch.Tensor) and live.requires_grad:
            # It has its place in a graph or in an optimizer.
            if live.shape == saved.shape:
                live.data = saved
                return live
        elif isinstance(live, torch.Tensor) and not node["constant"]:
            # In `y - model(x)`, Python has fetched `y` before the batch began.
            with contextlib.suppress(RuntimeError):
                live.data = saved
        return saved.requires_grad_() if node["requires_grad"] else saved

    def _sequence(self, node: Node, live: Any) -> Any:
        old = list(live) if isinstance(live, (list, tuple)) else []
        items = [self.merge(item, old[i] if i < len(old) else ABSENT) for i, item in enumerate(node["list"])]
        if any(item is ABSENT for item in items):
            return live
        if self.edit:
            self.edit(items, node)
        if isinstance(live, list):
            live[:] = items
            return live
        if isinstance(live, tuple):
            return type(live)(*items) if hasattr(live, "_fields") else type(live)(items)
        return items
