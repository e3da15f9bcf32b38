"""The script's models, as far as they are called in training: their modules' names, and their buffers."""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from misstep.probe import summaries
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.summaries import Measure, Summary
from misstep.probe.tracked_optimizer import TrackedOptimizer

_Slot = tuple[int, str]  # A module's identity, and its buffer's name.


def _saved_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of its own that a checkpoint would hold."""
    for name, buffer in module._buffers.items():
        if not (buffer is None or name in module._non_persistent_buffers_set or torch.nn.parameter.is_lazy(buffer)):
            yield name, buffer


class Models:
    def __init__(self, profile: LoopProfile) -> None:
        self.mixes_samples = False
        self.missed_buffers = False  # States were sent before a model with buffers was known.
        self._profile = profile
        self._built: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._ordinals = itertools.count()
        self._roots: weakref.WeakKeyDictionary[torch.nn.Module, None] = weakref.WeakKeyDictionary()
        self._new_roots: list[tuple[torch.nn.Module, list[str]]] = []
        self._buffered: dict[int, list[tuple[str, torch.nn.Module]]] = {}  # By the model's place in `profile.models`.
        self._before_and_after_forward: dict[_Slot, tuple[Measure, int]] = {}

    def has_parameters(self, module: torch.nn.Module) -> bool:
        return next(module.parameters(), None) is not None

    def built(self, module: torch.nn.Module) -> None:
        self._built[next(self._ordinals)] = module

    def all_built(self) -> list[torch.nn.Module]:
        return list(self._built.values())

    def roots(self) -> list[torch.nn.Module]:
        return list(self._roots)

    def parameters_called(self) -> list[torch.Tensor]:
        return [parameter for root in self._roots for parameter in root.parameters()]

    def called(self, root: torch.nn.Module) -> bool:
        """Says whether it is new."""
        if root in self._roots:
            return False
        self._roots[root] = None
        if any(module._buffers for module in root.modules()):
            # Masks and the like are non-finite from the start, and are left out.
            masks = [
                f"{path}.{name}"
                for path, module in root.named_modules()
                for name, buffer in _saved_buffers(module)
                if summaries.count_nonfinite(buffer)
            ]
            self._new_roots.append((root, masks))
        return True

    def name_of(self, module: torch.nn.Module) -> str:
        for root in self._roots:
            for name, candidate in root.named_modules():
                if candidate is module and name not in ("", "module"):
                    return str(name).removeprefix("module.").replace("_fsdp_wrapped_module.", "")
        return type(module).__name__

    def cover_called(self, optimizers: Sequence[TrackedOptimizer], is_late: bool) -> None:
        """Before any state is taken. `is_late`: a window's state has been sent."""
        for root, masks in self._new_roots:
            description = self._describe(root, optimizers)
            if description not in self._profile.models:
                self._profile.models[description] = masks
                self.missed_buffers |= is_late
            self._cover(description, root)
        self._new_roots.clear()

    def cover_known(self, optimizers: Sequence[TrackedOptimizer]) -> None:
        """Finds the models that the clean run called, before this run does."""
        wanted = {description for index, description in enumerate(self._profile.models) if index not in self._buffered}
        kinds = {description.partition(" ")[0] for description in wanted}
        for module in list(self._built.values()) if wanted else []:
            if type(module).__name__ in kinds and (description := self._describe(module, optimizers)) in wanted:
                self._cover(description, module)

    def measure(self, root: torch.nn.Module) -> dict[_Slot, Measure]:
        """The model's buffers as they were before the forward passes that have run so far."""
        return {
            (id(module), name): self._unmoved((id(module), name), buffer)
            for module in root.modules()
            for name, buffer in _saved_buffers(module)
        }

    def moved(self, root: torch.nn.Module, before: dict[_Slot, Measure]) -> None:
        """After a forward pass that precedes the first batch's beginning, as a generator's does in a GAN."""
        for module in root.modules():
            for name, buffer in _saved_buffers(module):
                if (slot := (id(module), name)) in before:
                    self._before_and_after_forward[slot] = (before[slot], summaries.measure(buffer).words)

    def training_begins(self) -> None:
        self._before_and_after_forward.clear()

    def buffers(self) -> Summary:
        found: dict[_Slot, torch.Tensor] = {}
        for index, masks in enumerate(self._profile.models.values()):
            for path, module in self._buffered.get(index, ()):
                for name, buffer in _saved_buffers(module):
                    if not masks or f"{path}.{name}" not in masks:
                        found[id(module), name] = buffer
        return summaries.combine(enumerate(self._unmoved(slot, buffer) for slot, buffer in found.items()))

    def _unmoved(self, slot: _Slot, buffer: torch.Tensor) -> Measure:
        now = summaries.measure(buffer)
        before, after = self._before_and_after_forward.get(slot, (now, None))
        return before if after == now.words else now  # Otherwise a checkpoint has been loaded since.

    def _cover(self, description: str, root: torch.nn.Module) -> None:
        modules = [(path, module) for path, module in root.named_modules() if module._buffers]
        self._buffered[list(self._profile.models).index(description)] = modules
        self.mixes_samples |= any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for _, module in modules)

    def _describe(self, root: torch.nn.Module, optimizers: Sequence[TrackedOptimizer]) -> str:
        """Names a model alike in every run, though a resumed one may build it at another line, or unpickle it."""
        # Within a pass, a sharded model has other tensors in the place of its parameters.
        whole = (tracked for tracked in optimizers if not tracked.is_sharded)
        places = {
            id(each): (tracked.index, index) for tracked in whole for index, each in enumerate(tracked.parameters)
        }

        def traits(module: torch.nn.Module) -> Any:
            first_trained = next((places[id(each)] for each in module.parameters() if id(each) in places), None)
            return first_trained, [(path, type(part).__name__) for path, part in module.named_modules()]

        own = traits(root)
        # Copies that no optimizer trains differ only in the order in which they were built.
        earlier = itertools.takewhile(lambda module: module is not root, list(self._built.values()))
        copy = 0 if own[0] else sum(type(module) is type(root) and traits(module) == own for module in earlier)
        return f"{type(root).__name__} {hashlib.sha256(repr(own).encode()).hexdigest()[:12]} {copy}"
