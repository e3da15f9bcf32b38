"""Starts and ends the log, and measures each parameter after the backward pass and around the step."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from misstep.probe.batches import Batch
from misstep.probe.models import Models
from misstep.probe.operations.follower import Follower, mark_of
from misstep.probe.operations.table import Row, Table
from misstep.probe.operations.values import Values, numbers_of
from misstep.probe.plan import Plan
from misstep.probe.scalers import Scalers
from misstep.probe.unobserved import unobserved
from misstep.shards import pieces, registry
from misstep.trace.places import ModuleNames, Place, current_place


class OperationLog:
    """It does nothing unless the plan asks for it."""

    def __init__(self, plan: Plan, models: Models, scalers: Scalers) -> None:
        self.is_compiled = False  # The script asks for that. PyTorch compiles nothing under a dispatch mode.
        self._plan = plan
        self._models = models
        self._scalers = scalers
        self._table = Table()
        self._follower: Follower | None = None
        self._batches: list[Batch] = []
        self._before_step: dict[int, torch.Tensor] = {}

    def start_before(self, batch: int) -> None:
        if self._plan.logs_from is None or batch < self._plan.logs_from or self._follower is not None:
            return
        self._follower = Follower(self._table, lambda: self._scalers.scale or 1)
        self._follower.__enter__()  # type: ignore[no-untyped-call]
        register_optimizer_step_pre_hook(self._step_begins)
        register_optimizer_step_post_hook(self._step_ended)

    def batch_begins(self, batch: Batch) -> None:
        if self._plan.logs_from is not None and batch.number >= self._plan.logs_from:
            self._batches.append(batch)

    def micro_batch_begins(self) -> None:
        """Or its backward pass, in a pipeline."""
        self._table.count_anew()

    def backward_ended(self) -> None:
        if not self._batches:
            return
        self._table.keep_batch()
        place = current_place()
        for name, parameter in self._parameters():
            self._put("gradient", "backward", place, name, parameter.grad, 1 / (self._scalers.scale or 1))

    def save(self, rank: int) -> None:
        # A launcher, or a data loader's worker, ends too.
        if self._follower is None or not (self._batches or self._models.roots()) or torch.utils.data.get_worker_info():
            return
        # What follows the last backward pass belongs to the next window, unless the script never got to that pass.
        if not self._batches or not self._batches[-1].backward_passes:
            self._table.keep_batch()
        log = {
            "data": [batch.opening.data for batch in self._batches],
            "was_compiled": self.is_compiled,
            "operations": self._table.entries(),
        }
        self._plan.mark(f"operations-{rank}", json.dumps(log))

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        names, index = ModuleNames(), registry.Index()
        for module in dict.fromkeys(module for root in self._models.roots() for module in root.modules()):
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{names.path_of(module)}.{name}".lstrip("."), index.behind(parameter)

    def _put(self, stage: str, name: str, place: Place, parameter: str, tensor: Any, factor: float = 1) -> None:
        if numbers_of(tensor) is not None:
            self._table.put(Row(stage, name, place, 0, parameter=parameter, values=Values.of(tensor, factor)))

    def _step_begins(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        with unobserved():
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                self._before_step[id(parameter)] = pieces.local(parameter).clone()

    def _step_ended(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """Only now is the gradient of a closure known."""
        place, step = current_place(), f"{type(optimizer).__name__}.step"
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        with unobserved():
            for name, parameter in self._parameters() if self._batches else ():
                if id(parameter) not in stepped or (before := self._before_step.pop(id(parameter), None)) is None:
                    continue
                writer = (mark := mark_of(parameter.grad)) and mark.row
                edit = (writer.name, writer.place) if writer and writer.stage == "forward" else (step, place)
                self._put("clipped", *edit, name, parameter.grad)
                self._put("step", step, place, name, pieces.local(parameter).float() - before.float())
