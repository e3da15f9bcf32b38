"""An optimizer's state as numbered tensors and plain numbers, in which some optimizers count their steps."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from misstep.probe.summaries import Numbered

SLOTS_PER_PARAMETER = 16  # More entries than an optimizer keeps for one, so that each has a number of its own.


class OptimizerState:
    """A model may have thousands of parameters, so their entries are numbered only when the names change."""

    def __init__(self) -> None:
        self._names: list[tuple[Any, ...]] = []
        self._slots: list[int] = []

    def read(
        self, optimizers: Sequence[torch.optim.Optimizer], parameters: Sequence[torch.Tensor]
    ) -> tuple[Numbered, list[tuple[int, float]]]:
        states: list[Any] = []
        for optimizer in optimizers:
            by_identity = dict(zip(map(id, optimizer.state), optimizer.state.values()))
            states += map(by_identity.get, map(id, parameters), itertools.repeat({}))
        if (names := list(map(tuple, states))) != self._names:
            self._names = names
            self._slots = [
                SLOTS_PER_PARAMETER * (index % len(parameters)) + sorted(own, key=str).index(name)
                for index, own in enumerate(names)
                for name in own
            ]
        values = list(itertools.chain.from_iterable(map(operator.methodcaller("values"), states)))
        entries = list(zip(self._slots, values))
        are_tensors = list(map(isinstance, values, itertools.repeat(torch.Tensor)))
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        others = [(-1 - index, group.get("step")) for index, group in enumerate(groups)]
        others += itertools.compress(entries, map(operator.not_, are_tensors))
        numbers = [(slot, value) for slot, value in others if isinstance(value, (int, float))]
        return list(itertools.compress(entries, are_tensors)), numbers
