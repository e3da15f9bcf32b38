"""What a forward pass can change in a model: its buffers, and attributes such as a neuron's potential."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from misstep.capsule.snapshot import SKIPPED, outline, snapshot
from misstep.watch import limits

_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}


def attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    if type(module).__module__.startswith("deepspeed.runtime."):  # Its engine's are of the partitions, and no model's.
        return {"training": module.training}
    kept = {name: snapshot(value, 2, True) for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return {name: value for name, value in kept.items() if value is not SKIPPED}


class ModelState(NamedTuple):
    model: torch.nn.Module
    #: Where each of `values` was: a module's dictionary of attributes or of buffers, and the key.
    slots: list[tuple[dict[str, Any], str]]
    values: list[Any]


class ModelWatch:
    """Knows where a model keeps state, so that a batch need not go through all of its modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)
        self.has_parameters = next(model.parameters(), None) is not None
        self.constants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.first: dict[str, Any] | None = None
        self._calls = 0
        self._attributes: list[tuple[dict[str, Any], str]] = []
        self._buffers: list[tuple[dict[str, Any], str]] = []

    def _plan(self, model: torch.nn.Module) -> None:
        modules = dict(model.named_modules())
        if self.first is None:
            self.first = {name: outline(attributes_of(module), self.constants) for name, module in modules.items()}
        self._attributes, self._buffers = [], []
        for name, module in modules.items():
            if not type(module).__module__.startswith("torch."):
                first = self.first.get(name, {})
                # Text and flags that have not changed yet are settings, of which a large model has thousands.
                self._attributes += [
                    (module.__dict__, key)
                    for key, value in attributes_of(module).items()
                    if not (isinstance(value, (str, dict)) and first.get(key) == value) and key != "training"
                ]
            # A large one is saved as it is when the capsule is.
            self._buffers += [
                (module._buffers, key)
                for key, buffer in module._buffers.items()
                if buffer is not None
                and not torch.nn.parameter.is_lazy(buffer)
                and buffer.numel() <= limits.SMALL_BUFFER
            ]

    def now(self) -> ModelState:
        model = self._model()
        assert model is not None
        if self._calls < limits.WARM_UP_CALLS or self._calls % limits.REPLAN_EVERY == 0:
            self._plan(model)
        self._calls += 1
        values = [snapshot(holder.get(key, SKIPPED), 2, True) for holder, key in self._attributes]
        for holder, key in self._buffers:
            buffer = holder.get(key)
            values.append(SKIPPED if buffer is None else (buffer.detach() if buffer.requires_grad else buffer).clone())
        return ModelState(model, self._attributes + self._buffers, values)


_watches: dict[int, ModelWatch] = {}


def state_of(model: torch.nn.Module) -> ModelWatch:
    # By id, since a module may define equality and have no hash.
    watch = _watches.get(id(model))
    if watch is None:
        watch = _watches[id(model)] = ModelWatch(model)
        weakref.finalize(model, _watches.pop, id(model), None)
    return watch
