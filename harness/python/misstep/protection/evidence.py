"""Keeps what a window began with, so that a skip leaves a capsule. It reads no tensor until one is saved."""

from __future__ import annotations

import itertools
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from misstep.attach.loop import Call
from misstep.protection.ranks import first_of_all
from misstep.watch import lending, limits
from misstep.watch.batches import Batch, Batches
from misstep.watch.contents import Incident
from misstep.watch.graph import Graph
from misstep.watch.launch import Launch
from misstep.watch.saving import rank_and_count, save_as, why_not_saved

_MOST_CAPSULES = 3  # Each holds the weights.
_MOST_PASSES = 4096  # Of one window.


class BadLoss(NamedTuple):
    rank: int
    batch: int
    value: str


class Cause(NamedTuple):
    kind: str
    text: str
    key: Hashable | None = None  # Of its capsule, if it gets one.
    loss: BadLoss | None = None
    spike_limit: float | None = None  # The norm that it has exceeded.


class _Pass(NamedTuple):
    batch: int
    loss: torch.Tensor
    call: weakref.ref[Batch] | None  # A GAN's batch has several, under one number.


def _kept(loss: torch.Tensor) -> torch.Tensor:
    """A copy, as a mean may be a view of all that it was taken over. It is made when memory is at its fullest."""
    try:
        return loss.clone()
    except torch.OutOfMemoryError:
        return loss


class Evidence:
    def __init__(self, folder: str, launch: Launch | None) -> None:
        self.batches = Batches()
        self._folder = folder
        self._launch = launch
        self._losses: deque[torch.Tensor] = deque(maxlen=limits.RECENT)
        self._window: deque[_Pass] = deque(maxlen=_MOST_PASSES)
        self._norms: deque[tuple[int, float]] = deque(maxlen=limits.RECENT)
        self._has_ended = False
        self._unscaled: torch.Tensor | None = None
        self.passes = 0
        self._precision = "fp32"
        self._capsules: dict[Hashable, str] = {}  # By cause: what the log says of it.

    @property
    def batch(self) -> int:
        """The number of the last one."""
        return (self.batches.begun or self.passes) - 1

    def called(self, call: Call) -> None:
        self._begin_window()
        self.batches.on_call(call)

    def scaled(self, loss: Any) -> None:
        self._unscaled = loss.detach() if isinstance(loss, torch.Tensor) else None

    def backward_begins(self, losses: list[torch.Tensor]) -> None:
        self._begin_window()
        call = self.batches.settle(losses)
        if self.passes % limits.REPLAN_EVERY == 0 and losses:
            self._precision = Graph(losses).precision()
        self.passes += 1
        unscaled, self._unscaled = self._unscaled, None
        for loss in losses if unscaled is None else [unscaled]:
            if loss.numel() == 1 and loss.is_floating_point():
                self._losses.append(_kept(loss.detach()))
                self._window.append(_Pass(self.batch, self._losses[-1], weakref.ref(call) if call else None))

    def window_ends(self, norm: float | None) -> None:
        """More optimizers may step on it."""
        if norm is not None and not self._has_ended:
            self._norms.append((self.batch, norm))
        self._has_ended = True

    def lend_shards(self) -> None:
        if self._launch is not None and not lending.has_started():
            lending.start(self._folder, self._name_of_run())

    def _name_of_run(self) -> str:
        return first_of_all("run", time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}"))

    def bad_loss(self) -> BadLoss | None:
        """The window's first, on this rank."""
        bad = self._passes_from_bad_loss()
        return BadLoss(rank_and_count()[0], bad[0].batch, str(bad[0].loss.item())) if bad else None

    def capsule(self, cause: Cause, window: int, scale: float, optimizers: list[Any]) -> str:
        """Saves one if the cause is new, and gives the words for the log. All ranks call it alike."""
        if self._launch is None:
            return "no capsule is saved in a test"
        key, loss = cause.key, cause.loss
        if key not in self._capsules and len(self._capsules) < _MOST_CAPSULES:
            path = os.path.join(self._folder, f"capsule-{self._name_of_run()}-window{window}.safetensors")
            try:
                if loss is None or loss.rank == rank_and_count()[0]:
                    save_as(path, self._incident(cause, window, scale, optimizers), self.batches, self._launch)
                self._capsules[key] = f"the capsule of an earlier one is {path}"
                return f"its capsule is {path}"
            except Exception as error:
                self._capsules[key] = why_not_saved(self._folder, error)
        return self._capsules.get(key, f"no more than {_MOST_CAPSULES} capsules are saved")

    def _incident(self, cause: Cause, window: int, scale: float, optimizers: list[Any]) -> Incident:
        loss, is_spike = cause.loss, cause.spike_limit is not None
        last = self.batch if loss is None else loss.batch
        batches: list[Batch] = [batch for batch in self.batches.window if batch.number <= last]
        bad, *later = self._passes_from_bad_loss() if loss else [None]
        if bad and bad.call and (call := bad.call()) is not None and call in batches:
            batches = batches[: batches.index(call) + 1]
        losses = [each.item() for each in self._losses]
        return Incident(
            trigger="spike" if is_spike else "gradient" if loss is None else "loss",
            # Only a window of one batch reaches its step when that batch is replayed alone.
            stage="backward" if loss or is_spike else "step" if len(batches) == 1 and scale == 1 else "scaler",
            batch=last,
            window=window,
            precision=self._precision,
            scale=scale,
            losses=losses[: max(len(losses) - len(later), 0)],
            norms=list(self._norms),
            batches=batches,
            suspects=len(batches) if loss is None else 1,
            optimizers=optimizers,
            update=None,
            spike_limit=cause.spike_limit,
        )

    def _passes_from_bad_loss(self) -> list[_Pass]:
        return list(itertools.dropwhile(lambda each: math.isfinite(each.loss.item()), self._window))

    def _begin_window(self) -> None:
        if self._has_ended:
            self._has_ended = False
            self.batches.window.clear()
            self._window.clear()
