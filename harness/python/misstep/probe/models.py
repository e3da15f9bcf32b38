"""The script's models, as far as they are called in training: their modules' names, and their buffers."""

from __future__ import annotations

import weakref

import torch

from misstep.probe import summaries


class Models:
    def __init__(self) -> None:
        self._roots: weakref.WeakKeyDictionary[torch.nn.Module, None] = weakref.WeakKeyDictionary()
        self._buffered: dict[int, torch.nn.Module] = {}
        self._finite_at_first: dict[tuple[int, str], bool] = {}
        self.mixes_samples = False

    def has_parameters(self, module: torch.nn.Module) -> bool:
        return next(module.parameters(), None) is not None

    def called(self, root: torch.nn.Module) -> None:
        if root in self._roots:
            return
        self._roots[root] = None
        for module in root.modules():
            self.mixes_samples |= isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
            if module._buffers:
                self._buffered[id(module)] = module
        self.buffers()

    def name_of(self, module: torch.nn.Module) -> str:
        for root in self._roots:
            for name, candidate in root.named_modules():
                if candidate is module and name not in ("", "module"):
                    return str(name).removeprefix("module.")
        return type(module).__name__

    def buffers(self) -> list[tuple[int, torch.Tensor]]:
        """Those that a checkpoint would hold, but for masks and the like, which are non-finite from the start."""
        found = []
        for identity, module in self._buffered.items():
            for name, buffer in module._buffers.items():
                if buffer is None or name in module._non_persistent_buffers_set or torch.nn.parameter.is_lazy(buffer):
                    continue
                if (identity, name) not in self._finite_at_first:
                    self._finite_at_first[identity, name] = summaries.count_nonfinite(buffer) == 0
                if self._finite_at_first[identity, name]:
                    found.append(buffer)
        return list(enumerate(found))
