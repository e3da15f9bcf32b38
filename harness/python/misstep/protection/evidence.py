"""Keeps what a window began with, so that a skip leaves a capsule. It reads no tensor until one is saved."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from misstep.attach.loop import Call
from misstep.protection.ranks import first_of_all
from misstep.watch.batches import Batch, Batches
from misstep.watch.contents import Incident
from misstep.watch.graph import Graph
from misstep.watch.launch import Launch
from misstep.watch.saving import rank_and_count, save_as

_MOST_CAPSULES = 3  # Each holds the weights.
_RECENT = 200
_MOST_PASSES = 4096  # Of one window.
_PRECISION_EVERY = 256  # Backward passes. It takes a walk through the graph.


class BadLoss(NamedTuple):
    rank: int
    batch: int
    value: str


class Evidence:
    def __init__(self, folder: str, launch: Launch | None) -> None:
        self.batches = Batches()
        self._folder = folder
        self._launch = launch
        self._losses: deque[torch.Tensor] = deque(maxlen=_RECENT)
        self._window: deque[tuple[int, torch.Tensor]] = deque(maxlen=_MOST_PASSES)  # Batch numbers, and losses.
        self._norms: deque[tuple[int, float]] = deque(maxlen=_RECENT)
        self._has_ended = False
        self._unscaled: torch.Tensor | None = None
        self._passes = 0
        self._precision = "fp32"
        self._capsules: dict[Hashable, str] = {}  # By cause: what the log says of it.

    @property
    def batch(self) -> int:
        """The number of the last one."""
        return (self.batches.begun or self._passes) - 1

    def called(self, call: Call) -> None:
        self._begin_window()
        self.batches.on_call(call)

    def scaled(self, loss: Any) -> None:
        self._unscaled = loss.detach() if isinstance(loss, torch.Tensor) else None

    def backward_begins(self, losses: list[torch.Tensor]) -> None:
        self._begin_window()
        self.batches.settle(losses)
        if self._passes % _PRECISION_EVERY == 0 and losses:
            self._precision = Graph(losses).precision()
        self._passes += 1
        unscaled, self._unscaled = self._unscaled, None
        for loss in losses if unscaled is None else [unscaled]:
            if loss.numel() == 1 and loss.is_floating_point():
                # A copy, as a mean may be a view of all that it was taken over.
                self._losses.append(loss.detach().clone())
                self._window.append((self.batch, self._losses[-1]))

    def window_ends(self, norm: float | None) -> None:
        """More optimizers may step on it."""
        if norm is not None and not self._has_ended:
            self._norms.append((self.batch, norm))
        self._has_ended = True

    def bad_loss(self) -> BadLoss | None:
        """The window's first, on this rank."""
        values = ((batch, loss.item()) for batch, loss in self._window)
        bad = (BadLoss(rank_and_count()[0], batch, str(value)) for batch, value in values if not math.isfinite(value))
        return next(bad, None)

    def capsule(self, cause: Hashable, loss: BadLoss | None, window: int, scale: float, optimizers: list[Any]) -> str:
        """Saves one if the cause is new, and gives the words for the log. All ranks call it alike."""
        if self._launch is None:
            return "no capsule is saved in a test"
        if cause not in self._capsules and len(self._capsules) < _MOST_CAPSULES:
            run = first_of_all("run", time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}"))
            path = os.path.join(self._folder, f"capsule-{run}-window{window}.safetensors")
            try:
                if loss is None or loss.rank == rank_and_count()[0]:
                    save_as(path, self._incident(loss, window, scale, optimizers), self.batches, self._launch)
                self._capsules[cause] = f"the capsule of an earlier one is {path}"
                return f"its capsule is {path}"
            except Exception as error:
                reason = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
                self._capsules[cause] = f"no capsule could be saved in {self._folder}: {reason}"
        return self._capsules.get(cause, f"no more than {_MOST_CAPSULES} capsules are saved")

    def _incident(self, loss: BadLoss | None, window: int, scale: float, optimizers: list[Any]) -> Incident:
        last = self.batch if loss is None else loss.batch
        batches: list[Batch] = [batch for batch in self.batches.window if batch.number <= last]
        later = sum(number > last for number, _ in self._window)
        losses = [each.item() for each in self._losses]
        return Incident(
            trigger="gradient" if loss is None else "loss",
            # Only a window of one batch reaches its step when that batch is replayed alone.
            stage="backward" if loss is not None else "step" if len(batches) == 1 and scale == 1 else "scaler",
            batch=last,
            window=window,
            precision=self._precision,
            scale=scale,
            losses=losses[: len(losses) - later],
            norms=list(self._norms),
            batches=batches,
            suspects=len(batches) if loss is None else 1,
            optimizers=optimizers,
            update=None,
        )

    def _begin_window(self) -> None:
        if self._has_ended:
            self._has_ended = False
            self.batches.window.clear()
            self._window.clear()
