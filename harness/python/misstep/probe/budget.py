"""Decides when a run has its evidence, from this rank's own counts. No clock has a say."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from misstep.probe.graphs import Graphs
from misstep.probe.plan import Plan
from misstep.probe.tracked_optimizer import TrackedOptimizer

# A loop that has not stepped by then never will, and waiting for its updates would not end.
_MOST_BATCHES_WITHOUT_UPDATES = 5000

# Work is in seconds of one CPU core, roughly, with the probe attached.
_WORK_PER_BATCH = 2e-3  # The events, and the walks over the stack and the graph.
_WORK_PER_TENSOR = 1e-4  # Python's share of a parameter or a saved tensor, whatever its size.
_WORK_PER_WEIGHT = 1.2e-8  # Adam's step, and the sketches of gradients and state: some 25 passes over memory.
_WORK_PER_ACTIVATION = 4e-9  # Elementwise operations, forward and backward.
_WORK_PER_PRODUCT = 1.2e-10  # A multiply-add forward and two backward, at 50 GFLOP/s.


class Budget:
    def __init__(self, plan: Plan, graphs: Graphs) -> None:
        self._plan = plan
        self._graphs = graphs
        self._work = 0.0

    def is_spent(self, batch: int, optimizers: Sequence[TrackedOptimizer]) -> bool:
        """Call it before each batch."""
        plan = self._plan
        if plan.work is not None and batch > 0:
            self._work += self._work_of_last_batch([parameter for each in optimizers for parameter in each.parameters])
        updates = max((each.progress for each in optimizers), default=0)
        spent = plan.work is not None and self._work >= plan.work and batch >= plan.least_batches
        if plan.settled_from is not None:
            spent = (
                spent and min((each.told_at for each in optimizers if each.updates), default=-1) >= plan.settled_from
            )
        return (batch >= plan.batches or spent) and (updates >= plan.updates or batch >= _MOST_BATCHES_WITHOUT_UPDATES)

    def _work_of_last_batch(self, parameters: Sequence[torch.Tensor]) -> float:
        tensors, activations = self._graphs.take_totals()
        weights = sum(parameter.numel() for parameter in parameters)
        # Each activation meets one row of a matrix, which is taken for square and of the average size.
        width = math.sqrt(weights / max(len(parameters), 1))
        return (
            _WORK_PER_BATCH
            + _WORK_PER_TENSOR * (len(parameters) + tensors)
            + _WORK_PER_WEIGHT * weights
            + (_WORK_PER_ACTIVATION + _WORK_PER_PRODUCT * width) * activations
        )
