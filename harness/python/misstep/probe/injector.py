"""The effect of each fault on a script."""

from __future__ import annotations

import functools
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from misstep.probe import preemption
from misstep.probe.channel import Channel
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.models import Models
from misstep.probe.plan import METRIC_FAULTS, Plan, selects
from misstep.probe.scalers import Scalers
from misstep.probe.tracked_optimizer import TrackedOptimizer
from misstep.shards import pieces, registry
from misstep.shards.pieces import local

_WEIGHT_DRIFT = 0.01  # Far above rounding, and too little to upset the training.
_LARGE_INPUT_FACTOR = 1e4  # Inputs of order one stay finite in fp16, and their products do not.
_OVERFLOWING_SEED = 2.0**40  # Far beyond fp16's 65504, and far within fp32 and bf16.
_LOSS_SPIKE_FACTOR = 1000.0  # As in harness/scenario/fault.h.
_LEAST_SCALE = 1e-20  # A scale that has collapsed must not make the factor itself overflow fp32.
_OF_LOSS = ("nan_loss", "inf_loss", "loss_spike", "grad_overflow")
# A bad batch is bad on all the ranks that work on it together.
_OF_BATCH = (*_OF_LOSS, "degenerate_batch", "rank_short")


class Injector:
    def __init__(self, plan: Plan, channel: Channel, models: Models, scalers: Scalers, profile: LoopProfile) -> None:
        self._profile = profile
        self._twins: tuple[int, ...] | None = None  # The ranks that compute this one's activations too.
        self._plan = plan
        self._channel = channel
        self._models = models
        self._scalers = scalers
        self._batch = -1
        self._indexed: list[dict[str, Any]] | None = None
        self._by_batch: dict[int | None, list[int]] = {}  # Ranges are under None.
        self._due: dict[int, dict[str, Any]] = {}
        self._fired: set[int] = set()
        self._lasting: dict[int, float] = {}  # Overflows that go on, each with the scale at which it began.
        self._kills_in_save: int | None = None
        self._kills_at: float = math.inf  # The batch with which a preemption's grace period is over.
        self._owes_sigterm = False
        self.struck_module: torch.nn.Module | None = None
        self.awaits_modules = False
        self.limit: float = math.inf

    @property
    def troubled(self) -> bool:
        return any(self._due[index]["kind"] not in ("memory_limit", "rank_stall") for index in self._fired)

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def begin_batch(self, batch: int, optimizers: list[TrackedOptimizer]) -> None:
        self._batch, self._fired, self.struck_module, self.limit = batch, set(), None, math.inf
        if self._twins is None and optimizers:
            self._twins = self._find_twins(optimizers)
        self._due = {index: self._plan.faults[index] for index in self._lasting} | dict(self._planned_for(batch))
        self.awaits_modules = any(self._waiting("nan_activation"))
        for index, fault in self._waiting("memory_limit"):
            self.limit = min(self.limit, fault["bytes"])
            self._fire(index)
        for index, fault in self._waiting("rank_stall"):
            self._fire(index)
            time.sleep(fault["seconds"])
        for index, fault in self._waiting("rank_drift"):
            if fault["what"] == "scale" and self._scalers.in_use:
                self._scalers.double()
                self._fire(index)
            elif fault["what"] == "weights" and optimizers:
                optimizers[0].own_values().add_(_WEIGHT_DRIFT)
                self._fire(index)
        for index, fault in self._waiting("rank_kill", "restart"):
            if fault.get("during") == "save":
                self._kills_in_save = index
            else:
                self._die(index)
        if batch >= self._kills_at:
            preemption.kill()
        for index, fault in self._waiting("preempt") if self._kills_at == math.inf else ():
            self._fire(index)
            self._kills_at, self._owes_sigterm = batch + fault["grace"], True
            self._kills_in_save = index if fault["during"] == "save" else self._kills_in_save

    def _find_twins(self, optimizers: list[TrackedOptimizer]) -> tuple[int, ...]:
        """Experts are split over a mesh as a tensor-parallel layer is, and their ranks have batches of their own."""
        team = {rank for each in optimizers for rank in each.computes_with()}
        seen, own = self._profile.first_data, self._channel.rank
        return tuple(sorted({own, *(rank for rank in team if seen.get(str(rank)) == seen.get(str(own)))}))

    def _ranks_struck_with(self, kind: str) -> tuple[int, ...]:
        twins = self._twins or (self._channel.rank,)
        if kind in _OF_BATCH:
            return pieces.across(twins, registry.pipeline())
        return twins if kind == "nan_activation" else (self._channel.rank,)

    def loss_is_elsewhere(self, struck: bool) -> None:
        """On a pipeline's last stage, where it has been `struck` by whatever was due."""
        for index, _ in self._waiting(*_OF_LOSS) if struck else ():
            self._fire(index)

    def send_signals(self) -> None:
        """After `begin_batch`, once the probe has stepped back, since the script's own handler will run."""
        if self._owes_sigterm:
            self._owes_sigterm = False
            preemption.send_sigterm()
            if self._batch >= self._kills_at:
                preemption.kill()

    def ends_data(self) -> bool:
        """Whether the loader must say that it has nothing for the next batch."""
        for index, fault in self._planned_for(self._batch + 1):
            if fault["kind"] == "rank_short" and index not in self._fired:
                self._due[index] = fault
                self._fire(index, self._batch + 1)
                return True
        return False

    def inputs(self, tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Replacements for the model's inputs, by their identity."""
        for index, fault in self._waiting("degenerate_batch"):
            floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.dim() > 0]
            if fault["how"] in ("zeros", "large") and floats:
                self._fire(index)
                changed = floats[0].clone()
                rows = [row for row in range(len(changed)) if selects(fault["samples"], row)]
                changed[rows] *= 0 if fault["how"] == "zeros" else _LARGE_INPUT_FACTOR
                return {id(floats[0]): changed}
        return {}

    def labels(self, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
        for index, fault in self._waiting("degenerate_batch"):
            if fault["how"] == "no_labels" and not target.is_floating_point():
                self._fire(index)
                return torch.full_like(target, ignore_index)
        return target

    def activation(self, module: torch.nn.Module, output: Any) -> Any:
        first = output[0] if type(output) is tuple and output else output
        if not isinstance(first, torch.Tensor) or not first.is_floating_point():
            return output
        for index, fault in self._waiting("nan_activation"):
            name = "." + self._models.name_of(module)
            if name.endswith("." + fault["module"]) if fault["module"] else self._models.has_parameters(module):
                self.struck_module = module
                self._fire(index)
        # Every call of the module in this batch is struck, so that activation checkpointing recomputes the same.
        if module is not self.struck_module:
            return output
        return first + math.nan if first is output else (first + math.nan, *output[1:])

    def loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Call it at the batch's first pass through its loss."""
        for index, fault in self._waiting("grad_overflow"):
            enough = _OVERFLOWING_SEED / max(self._scalers.scale, _LEAST_SCALE)
            factor = enough if fault["factor"] is None else float(fault["factor"])
            loss.register_hook(functools.partial(self._overflow, index, factor))  # type: ignore[no-untyped-call]
            loss = loss + 0  # The gradient that enters the loss is measured here, before the fault.
        for index, fault in self._waiting("loss_spike"):
            self._fire(index)
            loss = loss * (_LOSS_SPIKE_FACTOR if fault["factor"] is None else fault["factor"])
        for index, fault in self._waiting("nan_loss", "inf_loss"):
            self._fire(index)
            loss = loss * math.nan if fault["kind"] == "nan_loss" else loss + math.inf
        return loss

    def _overflow(self, index: int, factor: float, gradient: torch.Tensor) -> torch.Tensor:
        # Only now is it certain which scaler the loss has met.
        if index in self._lasting and self._scalers.scale < self._lasting[index]:
            del self._lasting[index]
            if index not in dict(self._planned_for(self._batch)):
                self._due.pop(index, None)
        if index not in self._due:
            return gradient if self._plan.faults[index].get("lasting") else gradient * factor
        self._fire(index)
        if self._due[index].get("lasting") and self._scalers.in_use:
            self._lasting.setdefault(index, self._scalers.scale)
        return gradient * factor

    def gradient(self, gradient: torch.Tensor, after_reduce: bool) -> torch.Tensor | None:
        """A copy with one bad element, if one is due."""
        if not self._due or (gradient._values() if gradient.is_sparse else local(gradient)).numel() == 0:
            return None
        for index, fault in self._waiting("nan_grad", "inf_grad"):
            if fault["after_reduce"] == after_reduce:
                self._fire(index)
                spoilt = gradient.clone()
                values = spoilt._values() if spoilt.is_sparse else local(spoilt)
                values[(0,) * values.dim()] = math.nan if fault["kind"] == "nan_grad" else math.inf
                return spoilt
        return None

    def allocate(self, phase: str, total_bytes: int = 0) -> None:
        """Raises as an allocator would, if a failure is due or the budget is spent."""
        cause = f"{total_bytes} bytes exceed the limit of {self.limit}" if total_bytes > self.limit else None
        for index, fault in self._waiting("alloc_failure"):
            if fault["phase"] == phase and cause is None:
                self._fire(index)
                cause = "an allocation failed"
        if cause is not None:
            self._channel.send("out_of_memory", phase=phase)
            # Handlers test for either the type or these words.
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory (injected by misstep): {cause}")

    def saved(self, file: Any) -> None:
        """If a kill is due in a save, leaves half of the file that was just saved, if there is one, and dies."""
        if self._kills_in_save is None:
            return
        if isinstance(file, (str, os.PathLike)):
            os.truncate(file, os.path.getsize(file) // 2)
        elif file is not None:
            file.flush()
            file.truncate(file.tell() // 2)
        self._die(self._kills_in_save)

    def _die(self, index: int) -> None:
        if self._plan.faults[index]["kind"] != "preempt":
            self._fire(index)
        preemption.kill()

    def _planned_for(self, batch: int) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._indexed is not self._plan.faults:
            self._indexed, self._by_batch = self._plan.faults, defaultdict(list)
            for index, fault in enumerate(self._indexed):
                if fault["kind"] in METRIC_FAULTS:
                    continue
                for key in set(fault["batch"]) if isinstance(fault["batch"], list) else [None]:
                    self._by_batch[key].append(index)
        for index in sorted(self._by_batch.get(batch, []) + self._by_batch[None]):
            fault = self._plan.faults[index]
            ranks = self._ranks_struck_with(fault["kind"])
            is_ours = fault["kind"] == "preempt" or any(selects(fault["rank"], rank) for rank in ranks)
            if selects(fault["batch"], batch) and is_ours:
                yield index, fault

    def _waiting(self, *kinds: str) -> list[tuple[int, dict[str, Any]]]:
        return [(i, fault) for i, fault in self._due.items() if fault["kind"] in kinds and i not in self._fired]

    def _fire(self, index: int, batch: int | None = None) -> None:
        if index not in self._fired:
            self._fired.add(index)
            kind = self._plan.faults[index]["kind"]
            self._channel.send("fault", index=index, kind=kind, batch=self._batch if batch is None else batch)
