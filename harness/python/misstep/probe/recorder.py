"""Turns what the hooks see into a history, and gives the injector its moments."""

from __future__ import annotations

import math
import resource
from collections.abc import Callable
from typing import Any

import torch

from misstep import devices, sites
from misstep.attach import cuda_on_cpu
from misstep.probe import checkpoints, ending, generators, linearity, losses, preemption
from misstep.probe.batches import Batch, Batches, Opening
from misstep.probe.budget import Budget
from misstep.probe.buffers import Buffers
from misstep.probe.channel import Channel, number
from misstep.probe.divisors import Divisors, Measured
from misstep.probe.early_steps import EarlySteps
from misstep.probe.ema import Averages
from misstep.probe.epochs import Epochs
from misstep.probe.graphs import Graphs
from misstep.probe.injector import Injector
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.memory import Memory
from misstep.probe.models import Models
from misstep.probe.operations.log import OperationLog
from misstep.probe.optimizers import Optimizers
from misstep.probe.origin import Origin
from misstep.probe.plan import Plan
from misstep.probe.prepared import Moments
from misstep.probe.scalers import Scalers
from misstep.probe.shortening import Shortening
from misstep.probe.tracked_optimizer import Surroundings, TrackedOptimizer, precision_of
from misstep.probe.unobserved import unobserved, without_function_modes
from misstep.probe.whole_run import WholeRun
from misstep.shards.pieces import local

_UPDATES_THAT_ALLOCATE = 2  # An optimizer makes its state in its first step, which a scaler may refuse.


class Recorder:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        profile = LoopProfile.load(plan)
        self.channel = Channel(plan, ending.watch_system_exit)
        self.models = Models(profile)
        self.epochs = Epochs(profile)
        self.shortening = Shortening(plan)
        self.divisors = Divisors(profile)
        self.scalers = Scalers(profile, plan.scale_factor)
        self.checkpoints = checkpoints.Checkpoints(self.channel)
        self.averages = Averages(plan.declares_ema or profile.has_average, is_sought=plan.is_clean)
        self.injector = Injector(plan, self.channel, self.models, self.scalers, profile)
        self.graphs = Graphs(self._graph_grows)
        self.batches = Batches(profile, self.graphs, plan.digests_rows)
        self.origin = Origin(plan, self.channel)
        self.operations = OperationLog(plan, self.models, self.scalers)
        self.compiler: str | None = None  # The backend of `torch.compile`, once that has compiled a graph.
        is_learned = plan.learned is not None
        around = Surroundings(self.channel, self.scalers, profile, is_learned, self.models.buffers, self.averages)
        self.optimizers = Optimizers(plan, self.models, around)
        self.whole_run = WholeRun(plan, self.channel, profile, self.models, self.optimizers)
        self.moments = Moments(plan, self.channel)
        self.early_steps = EarlySteps()
        self.products = losses.Products()
        self.followed: list[Buffers] = []
        self.cleared_at: str | None = None
        self.scheduled_at: str | None = None
        self.in_backward = False
        self.recomputed = False  # Activation checkpointing has rerun a forward part in this backward pass.
        self.joins = False  # The script handles uneven inputs with `Join`.
        self._budget = Budget(plan, self.graphs, self.epochs, self.shortening)
        self._last_loss = math.nan
        self._has_sent_window = False
        self._catches_sigterm = False  # A framework takes its handler away again as its training ends.
        self._started: set[int] = set()
        self._memory = Memory(profile, self._allocation_refused)

    @property
    def batch(self) -> Batch | None:
        return self.batches.current

    def comes_next(self, batch: int) -> None:
        """What traces from that batch on must begin before the lines that prepare it."""
        self.origin.start_before(batch)
        self.operations.start_before(batch)

    def module_called(self, module: torch.nn.Module, inputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """At an outermost module. Gives replacements for its inputs."""
        with unobserved():
            if self.models.called(module):
                self.whole_run.learning.model_called(module)
            opening = self.batches.at_module(inputs)
            if opening is None:
                return {}
            self.begin_batch(opening)
            self.origin.forget()
        self.injector.send_signals()
        return self.injector.inputs(inputs)

    def scalar_made(self, name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> torch.Tensor:
        with unobserved():
            term = losses.reduces(name, args, kwargs, result, self.products)
            if term is None and self.plan.loss is not None:
                term = losses.combines(name, result, self.plan.loss)
            if self.plan.learned is None and not self._has_sent_window and result.is_floating_point():
                losses.note_shares(term, args, result)
            if term is None:
                linearity.note_division(name, args, result, self._last_loss)
            else:
                self._last_loss = term.value
            opening = term and self.batches.at_term(term, list(losses.tensors_in(args)))
            if opening:
                self.begin_batch(opening)
        self.injector.send_signals()
        batch = self.batch
        if term is not None and batch is not None:
            is_anchor = term.site in self.batches.profile.anchors
            if not batch.struck and (is_anchor if self.plan.loss is None else term.site in self.batches.profile.named):
                with without_function_modes():
                    result = self.injector.loss(result)
                term.value = losses.value_of(result)
                batch.struck, batch.troubled = True, batch.troubled or self.injector.troubled
            if is_anchor:
                batch.hits += 1
                batch.term, batch.last_place, batch.tested = batch.term or term, term.stack, False
                batch.troubled |= self.injector.troubled
        if term is not None:
            term.attach(result)
        if batch is not None and batch.bad_scalar is None and result.is_floating_point():
            value = losses.value_of(result)
            if not math.isfinite(value):
                batch.bad_scalar, batch.troubled = value, True
        return result

    def value_read(self) -> None:
        if self.batch is not None:
            self.batch.tested = True
            self.batch.troubled |= self.injector.troubled
            if self.batch.hits or self.batch.troubled:
                self.batches.end_forward()

    def choose_term(self, terms: list[tuple[losses.Term, Any]], roots: list[torch.Tensor]) -> losses.Term | None:
        profile = self.batches.profile
        named = [pair for pair in terms if self.plan.loss is not None and pair[0].is_at(self.plan.loss)]
        learned = {*profile.anchors, *profile.companions}
        term = next((term for term, _ in terms if term.site in learned), None)
        term = term or (losses.principal(named or terms, roots) if terms else None)
        if term is not None and named:
            profile.named[term.site] = True
        return term

    def backward_begins(self, terms: list[tuple[losses.Term, Any]], roots: list[torch.Tensor]) -> losses.Term | None:
        """Gives the term that stands for this pass's loss."""
        self.whole_run.evaluations.backward_begins(roots)
        term = self.choose_term(terms, roots)
        self.optimizers.track_under(roots, None if term is None else term.site)
        if term is not None:
            self.whole_run.kept_losses.watch_under(term, next(node for each, node in terms if each is term))
            hits = sum(other.site == term.site for other, _ in terms)
            opening = self.batches.at_backward(term, hits)
            if opening is not None:
                batch = self.begin_batch(opening)
                batch.hits, batch.term = hits, term
        if self.batch is not None:
            self.close_windows()
            self.batch.last_place = sites.current()
            self.batch.backward_passes += 1
            self.batch.bad_scalar = next(
                (float(r) for r in map(local, roots) if r.numel() == 1 and not r.isfinite()), None
            )
        return term

    def send_loss(self, measured: Measured | None = None) -> None:
        """Once for each batch, when all is known of its loss: after its backward pass, or at its end."""
        batch = self.batch
        if batch is None or batch.term is None or "loss" in batch.sent:
            return
        batch.sent.add("loss")
        term = batch.term
        value, _, units, weighted = measured or (
            term.value / max(term.units[0] * term.is_sum, 1),
            0,
            term.units[0],
            None,
        )
        if math.isfinite(value) and batch.bad_scalar is not None:
            value = batch.bad_scalar
        precision = precision_of(self.graphs.types)
        noise = generators.digest_of_moved(batch.opening.torch_states, term.torch_states)
        keys = {"units": units, "weighted_units": weighted, "noise": noise, "source": sites.source(term.stack)}
        self.channel.send("loss", value=number(value), precision=precision, **keys)
        if not math.isfinite(value):
            self.found_nonfinite("forward")

    def found_nonfinite(self, phase: str) -> None:
        batch = self.batch
        if batch is None or "nonfinite" in batch.sent:
            return
        batch.sent.add("nonfinite")
        batch.troubled = True
        struck = self.injector.struck_module
        module = self.models.name_of(struck) if struck is not None else "loss" if phase == "forward" else None
        source = sites.source(batch.term.stack) if batch.term is not None and struck is None else None
        self.origin.report(batch.number, "forward" if struck is not None else phase, module, source)

    def stepped(self, optimizer: torch.optim.Optimizer) -> TrackedOptimizer | None:
        if self.batch is None:
            ending.give_up(
                f"the optimizer steps at {sites.here()}, and no loss was found before it: the probe needs "
                "`backward()` to be called on a scalar that PyTorch operations made"
            )
        return self.optimizers.find(optimizer)

    def update_begins(self) -> None:
        assert self.batch is not None
        self.epochs.stepped(self.batch.opening.stack)
        self.shortening.stepped(self.batch.opening.stack)
        self.send_loss()

    def send_starts(self) -> None:
        self.models.cover_called(self.optimizers.tracked, self._has_sent_window)
        for tracked in self.optimizers.tracked:
            if tracked.index not in self._started:
                self._started.add(tracked.index)
                self.models.cover_known(self.optimizers.tracked)
                self.channel.send(
                    "start",
                    lane=tracked.index,
                    device=tracked.parameters[0].device.type,
                    parameters=sum(shape.numel() for shape in tracked.shapes),
                    mixes_samples=self.models.mixes_samples,
                    precision=tracked.precision,
                    optimizer=tracked.name,
                    **tracked.hyperparameters(),
                    **tracked.layout_keys(),
                    compiler=self.compiler,
                    stepped_at=self.early_steps.lasting_in(tracked.optimizers),
                    state=tracked.state(),
                )

    def close_windows(self) -> None:
        self.send_starts()
        for tracked in self.optimizers.tracked:
            if tracked.stepping:
                if tracked.updates <= _UPDATES_THAT_ALLOCATE:
                    self._memory.state_bytes = self.optimizers.bytes()
                self._has_sent_window = True
                if tracked.is_sound:
                    self.whole_run.learning.updated()
                tracked.close_window(self._memory.window_peak())
                if tracked is self.optimizers.tracked[0]:
                    self._memory.window_ended()

    def saved(self, contents: Any, target: Any) -> None:
        assert self.batch is not None
        with unobserved():
            self.whole_run.kept_states.used(contents, self.batch.number)
            nonfinite = checkpoints.count_nonfinite(contents)
            has_weights = any(
                checkpoints.holds_weights(contents, each.trained_shapes) for each in self.optimizers.tracked
            )
        self._file_written(target, nonfinite, has_weights)

    def copied(self, source: Any, target: Any) -> None:
        if (nonfinite := self.checkpoints.nonfinite_in_weights_at(source)) is not None:
            self._file_written(target, nonfinite, has_weights=True, is_copy=True)

    def _file_written(self, target: Any, nonfinite: int, has_weights: bool, is_copy: bool = False) -> None:
        assert self.batch is not None
        with unobserved():
            self.close_windows()
        self.injector.saved(target)
        moment = {"batch": self.batch.number, "evaluations": self.whole_run.evaluations.count}
        self.checkpoints.saved(target, nonfinite, moment if has_weights else None, is_copy)

    def finish(self, how: str, reason: str, source: str | None, cut: bool = False) -> None:
        if not self.channel.opened or self.channel.closed:
            return
        self._memory.limit()
        self.checkpoints.send(tidied=True)
        with unobserved():
            self._end_batch()
            self.whole_run.finish(self.batch)
        peak_bytes = self._memory.finish(self.channel.rank)
        self._leave_marks()
        self.channel.send(
            "end",
            ending=how,
            reason=reason,
            peak_bytes=peak_bytes,
            cut=cut or None,
            source=source,
            redirected=cuda_on_cpu.used() or None,
            joins=self.joins or None,
            catches_sigterm=self._catches_sigterm or None,
            allocator=self._memory.is_measured,
            stale_state=self.whole_run.kept_states.stale,
            **self.shortening.keys(self.epochs.training),
        )
        self.channel.closed = True
        if self.channel.ranks > 1 and (cut or how != "completed"):
            # If this rank left, its peers would fail on a broken connection, or their launcher would end them.
            self.channel.wait_for_hang_up()

    def _leave_marks(self) -> None:
        """What the engine and later runs learn from this one, beside its history."""
        plan, profile = self.plan, self.batches.profile
        profile.save(plan, self.channel.rank)
        self.moments.save()
        plan.mark("peak-memory", str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10))
        misjudged = self.divisors.changed_its_mind or any(each.changed_its_mind for each in self.optimizers.tracked)
        misjudged |= self.whole_run.evaluations.changed_its_mind or self.optimizers.inference.changed_its_mind
        if self.batches.missed_some or self.models.missed_buffers or misjudged:
            plan.mark("missed-batches")
        if plan.loss is not None and profile.anchors and not profile.named:
            found = self.batch and self.batch.term and sites.source(self.batch.term.stack)
            plan.mark("gave-up", f"no loss is made at {plan.loss}, which --loss names; one is made at {found}")

    def _end_batch(self) -> bool:
        """Says whether a window has ended with it."""
        self.send_loss()
        for tracked in self.optimizers.tracked:
            tracked.notice_unseen_step()
        has_stepped = any(tracked.stepping for tracked in self.optimizers.tracked)
        self.close_windows()
        return has_stepped

    def begin_batch(self, opening: Opening, **keys: Any) -> Batch:
        """With further `keys` for its event."""
        self.checkpoints.send(tidied=True)
        self.optimizers.track()
        upcoming = 0 if self.batch is None else self.batch.number + 1
        self.moments.before_batch(upcoming, opens_window=self._end_batch() or upcoming == 0)
        # A rank that hangs never gets to its end, so what it has learned is also saved ever more rarely on the way.
        if self.plan.learned is None and upcoming > 0 and upcoming & (upcoming - 1) == 0:
            self.batches.profile.save(self.plan, self.channel.rank)
        has_saved = self.checkpoints.has_saved if self.channel.ranks == 1 else None
        if self._budget.is_spent(upcoming, self.optimizers.tracked, has_saved):
            ending.cut_short()
        if upcoming == 0 and devices.started():  # The script may have chosen otherwise as it set itself up.
            devices.prefer_deterministic_algorithms()
        if upcoming == 0:
            self._memory.training_begins(self.models, self.channel.rank)
        self._catches_sigterm = preemption.is_caught()
        held_losses = self.whole_run.batch_begins(self.batch, upcoming)
        batch = self.batches.begin(opening)
        self.models.training_begins()
        self.operations.batch_begins(batch)
        send: Callable[..., None] = self.channel.send
        send(
            "batch",
            batch=batch.number,
            samples=opening.samples,
            units=opening.samples,
            data=opening.data,
            scale=number(self.scalers.scale),
            epoch=self.epochs.current(opening.stack),
            position=self.epochs.position,
            random=opening.random,
            scheduled_at=self.scheduled_at,
            lr=number(self.optimizers.tracked[0].lr) if self.optimizers.tracked else None,
            rows=opening.rows,
            **keys,
        )
        self.batches.profile.first_data.setdefault(str(self.channel.rank), opening.data)
        source = sites.source(opening.stack)
        held = {**opening.held, "held_losses": held_losses}
        send("forward", first_sample=0, samples=opening.samples, units=opening.samples, **held, source=source)
        self._memory.state_bytes = self._memory.state_bytes or self.optimizers.bytes()
        self.injector.begin_batch(batch.number, self.optimizers.tracked)
        self._memory.limit(self.injector.limit)
        return batch

    def _graph_grows(self, live_bytes: int) -> None:
        if self.plan.faults:
            self.allocate("backward" if self.in_backward else "forward", self._memory.to_hold_against_limit(live_bytes))
        self._memory.graph_has(live_bytes)

    def _allocation_refused(self) -> None:
        assert self.batch is not None
        phase = "backward" if self.in_backward else "update" if self.batch.backward_passes else "forward"
        self.channel.send("out_of_memory", phase=phase)
        self._batch_failed(self.batch)

    def _batch_failed(self, batch: Batch) -> None:
        batch.failed = batch.troubled = True
        self.batches.end_forward()

    def allocate(self, phase: str, total_bytes: int = 0) -> None:
        if self.batch is None or not self.plan.faults:
            return
        try:
            self.injector.allocate(phase, total_bytes)
        except torch.cuda.OutOfMemoryError:
            self._batch_failed(self.batch)
            raise
