"""Records what goes on beside the batches and the updates: parameters, modes, evaluations and data."""

from __future__ import annotations

from typing import Any

import torch

from misstep.probe import losses
from misstep.probe.batches import Batch
from misstep.probe.channel import Channel
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.models import Models
from misstep.probe.optimizers import Optimizers
from misstep.probe.plan import Plan
from misstep.probe.unobserved import unobserved
from misstep.probe.whole_run.evaluations import Evaluations
from misstep.probe.whole_run.kept_losses import KeptLosses
from misstep.probe.whole_run.kept_states import KeptStates
from misstep.probe.whole_run.learning import Learning
from misstep.probe.whole_run.loaders import Loaders
from misstep.probe.whole_run.modes import Modes


class WholeRun:
    """Only a run without faults is looked at, and one with faults in its metric for its evaluations."""

    def __init__(
        self, plan: Plan, channel: Channel, profile: LoopProfile, models: Models, optimizers: Optimizers
    ) -> None:
        self._is_on = is_on = plan.is_clean
        self.learning = Learning(plan, profile, models, optimizers, is_on)
        self.modes = Modes(channel)
        self.evaluations = Evaluations(plan, channel, profile, is_on)
        self.loaders = Loaders(plan, channel, is_on)
        self.kept_states = KeptStates()
        self.kept_losses = KeptLosses(is_on)
        self._channel = channel

    def batch_begins(self, last: Batch | None, number: int) -> int | None:
        """Gives the count of earlier batches whose losses are alive, if it has taken one."""
        self.evaluations.batch_begins(last, number)
        self.learning.spoil_starved()
        count = self.kept_losses.count()
        self.kept_losses.add(last.term if last else None)
        return count

    def call_begins(self, args: Any, kwargs: Any) -> None:
        """Of an outermost module with parameters."""
        self.modes.call_begins()
        if self.evaluations.is_on:
            builds_graph = torch.is_grad_enabled()
            with unobserved():
                self.evaluations.call_begins(losses.inputs_of(args, kwargs), builds_graph)

    def call_ended(self, model: torch.nn.Module, args: Any, kwargs: Any, output: Any, batch: Batch | None) -> None:
        if not self.evaluations.is_on:
            return
        builds_graph = torch.is_grad_enabled()
        with unobserved():
            if self._is_on:
                self.modes.call_ended(model, output, builds_graph)
            if self.evaluations.is_in_call:
                self.evaluations.call_ended(model, losses.inputs_of(args, kwargs), output, self.modes.seen, batch)

    def backward_ended(self, batch: Batch, optimizers: int) -> None:
        self.modes.backward_ended(batch.number)
        self.evaluations.backward_ended()
        self.loaders.trained(batch.number, optimizers)

    def finish(self, batch: Batch | None) -> None:
        self.evaluations.end(batch)
        self.loaders.finish()
        for keys in self.learning.groups():
            self._channel.send("parameters", **keys)
