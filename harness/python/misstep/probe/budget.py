"""Decides when a run has its evidence, from this rank's own counts. No clock has a say."""

from __future__ import annotations

import math
from collections.abc import Sequence

from misstep.probe.epochs import Epochs
from misstep.probe.graphs import Graphs
from misstep.probe.plan import Plan
from misstep.probe.shortening import Shortening
from misstep.probe.tracked_optimizer import TrackedOptimizer

# A loop that has not stepped by then never will, and waiting for its updates would not end.
_MOST_BATCHES_WITHOUT_UPDATES = 5000

# A clean run may go on to an epoch's end that takes so much work, and gets a fifth more to show what follows it.
_WORK_OF_EPOCH = 10.0
_WORK_AFTER_EPOCH = 0.2
# Shortening cannot show the tail of a loop that accumulates and counts its batches by itself, so that is worth more.
_WORK_OF_EPOCH_WITH_TAIL = 30.0
_UPDATES_AFTER_MOMENT = 8
# Nothing tells when a loop will save. This is past the round numbers of steps that are usual.
_BATCHES_TO_FIRST_SAVE = 2100

# Work is in seconds of one CPU core, roughly, with the probe attached.
_WORK_PER_BATCH = 2e-3  # The events, and the walks over the stack and the graph.
_WORK_PER_TENSOR = 1e-4  # Python's share of a parameter or a saved tensor, whatever its size.
_WORK_PER_SHARD = 4e-3  # On all ranks of a small run together: its collectives, and DTensor's dispatch in the step.
_WORK_PER_WEIGHT = 1.2e-8  # Adam's step, and the sketches of gradients and state: some 25 passes over memory.
_WORK_PER_ACTIVATION = 4e-9  # Elementwise operations, forward and backward.
_WORK_PER_PRODUCT = 1.2e-10  # A multiply-add forward and two backward, at 50 GFLOP/s.


class Budget:
    def __init__(self, plan: Plan, graphs: Graphs, epochs: Epochs, shortening: Shortening) -> None:
        self._plan = plan
        self._graphs = graphs
        self._epochs = epochs
        self._shortening = shortening
        self._work = 0.0
        self._moments: dict[str, int] = {}  # The updates that came before the first of each kind.

    def is_spent(self, batch: int, optimizers: Sequence[TrackedOptimizer], has_saved: bool | None) -> bool:
        """Call it before each batch. `has_saved` is None where the ranks might not agree on it."""
        plan = self._plan
        if plan.work is not None and batch > 0:
            self._work += self._work_of_last_batch(optimizers)
        updates = max((each.progress for each in optimizers), default=0)
        if plan.awaits_moments and updates and self._awaits_moment(batch, updates, has_saved):
            return False
        spent = plan.work is not None and self._work >= plan.work and batch >= plan.least_batches
        if plan.settled_from is not None:
            spent = (
                spent and min((each.told_at for each in optimizers if each.updates), default=-1) >= plan.settled_from
            )
        return (batch >= plan.batches or spent) and (updates >= plan.updates or batch >= _MOST_BATCHES_WITHOUT_UPDATES)

    def _awaits_moment(self, batch: int, updates: int, has_saved: bool | None) -> bool:
        for kind, has_come in (("save", has_saved), ("epoch", self._epochs.has_turned)):
            if has_come:
                self._moments.setdefault(kind, updates)
        keeps_tail = batch < 2 * updates or self._shortening.follows_loader(self._epochs.training)
        most = _WORK_OF_EPOCH if keeps_tail else _WORK_OF_EPOCH_WITH_TAIL
        if self._work >= most * (1 + _WORK_AFTER_EPOCH):
            return False
        length = self._epochs.first_length
        return (
            any(updates < at + _UPDATES_AFTER_MOMENT for at in self._moments.values())
            or (length is not None and batch <= length and length * self._work <= batch * most)
            or (has_saved is False and batch < _BATCHES_TO_FIRST_SAVE and self._work < (self._plan.work or 0))
        )

    def _work_of_last_batch(self, optimizers: Sequence[TrackedOptimizer]) -> float:
        tensors, activations = self._graphs.take_totals()
        parameters = [shape for each in optimizers for shape in each.shapes]
        weights = sum(shape.numel() for shape in parameters)
        # Each activation meets one row of a matrix, which is taken for square and of the average size.
        width = math.sqrt(weights / max(len(parameters), 1))
        return (
            _WORK_PER_BATCH
            + _WORK_PER_TENSOR * (len(parameters) + tensors)
            + _WORK_PER_SHARD * sum(len(each.shapes) for each in optimizers if each.is_sharded)
            + _WORK_PER_WEIGHT * weights
            + (_WORK_PER_ACTIVATION + _WORK_PER_PRODUCT * width) * activations
        )
