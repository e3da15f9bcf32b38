"""Hands each parameter's gradient of one backward pass to a sketch, after any hook of the script's own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from misstep.probe.summaries import Sum

_KEY = "misstep"


class GradientHooks:
    """A model may have thousands of small tensors. No Python runs for those: their gradients wait for the end."""

    def __init__(self) -> None:
        self._tables: list[dict[Any, Any]] = []
        self._waiting: list[tuple[Sum, list[list[torch.Tensor | None]]]] = []
        self._unhooked: list[tuple[Sum, Sequence[torch.Tensor]]] = []

    def read_afterwards(self, parameters: Sequence[torch.Tensor], total: Sum) -> None:
        """For parameters that have no gradient yet, so that what the pass leaves is its own."""
        self._unhooked.append((total, parameters))

    def add(
        self, parameters: Sequence[torch.Tensor], total: Sum, at_once: Callable[..., Any], all_at_once: bool
    ) -> None:
        """`at_once` gets the parameter's index and its gradient, and may replace that."""
        arrived: list[list[torch.Tensor | None]] = [[] for _ in parameters]
        self._waiting.append((total, arrived))
        for index, (parameter, is_small) in enumerate(zip(parameters, total.are_small)):
            if not parameter.requires_grad:
                continue
            if parameter._backward_hooks is None:
                parameter.register_hook(print).remove()  # type: ignore[no-untyped-call]
            # PyTorch reads this table at each call. A handle would cost more than the hook.
            table: Any = parameter._backward_hooks
            table[_KEY] = arrived[index].append if is_small and not all_at_once else functools.partial(at_once, index)
            self._tables.append(table)

    def finish(self) -> None:
        for table in self._tables:
            table.pop(_KEY, None)
        for total, arrived in self._waiting:
            for gradients in itertools.zip_longest(*arrived):
                total.add_all(gradients)
        for total, parameters in self._unhooked:
            total.add_all([parameter.grad for parameter in parameters])
        self._waiting, self._unhooked = [], []
