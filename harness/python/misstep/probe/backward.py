"""Records a backward pass: what entered the loss and, for each optimizer, the gradient before it and its own."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from misstep import sites
from misstep.probe import linearity, losses
from misstep.probe.channel import number
from misstep.probe.gradient_hooks import GradientHooks
from misstep.probe.recorder import Recorder
from misstep.probe.summaries import Sum
from misstep.probe.tracked_optimizer import TrackedOptimizer
from misstep.probe.unobserved import unobserved
from misstep.shards.pieces import local

_MANY_PARAMETERS = 256  # From so many on, a hook for each costs a good part of the pass.
_PASSES_BETWEEN_TRIALS = 32


def _drain_engine() -> None:
    """A failed pass leaves its tasks, and so its graph, in the engine's queue. That is not the script's doing."""
    with torch.enable_grad():
        leaf = torch.zeros((), requires_grad=True, device="cpu")
        root: Any = leaf + 0
        root.grad_fn._set_sequence_nr(0)  # Last in line.
        torch.autograd.grad(root, leaf)


def backward(recorder: Recorder, roots: list[torch.Tensor], call: Callable[[], None]) -> None:
    """Records one call of `backward()`."""
    with unobserved():
        terms = losses.terms_under(roots)
        term = recorder.backward_begins(terms, roots)
        if recorder.batch is not None and recorder.batch.number == 0:
            # Activation checkpointing hides the saved tensors, which otherwise show the precision.
            recorder.graphs.types |= losses.types_under(roots)
    recording = BackwardPass(recorder)
    recording.add_loss(term, terms, roots)
    try:
        with recording.running(roots):
            call()
    finally:
        recording.send()


class BackwardPass:
    """It may be run in several parts, as a pipeline runs its micro-batches."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._arrived = 0
        self._on_trial: list[TrackedOptimizer] = []
        self._term: losses.Term | None = None
        self._terms = 0
        self._linear = True
        self._parts: list[losses.Term] = []
        self._seeds: list[float] = []
        self._handles: list[Any] = []
        self._completed, self._anomaly = True, False
        self._source = sites.here()
        self._cleared_at, recorder.cleared_at = recorder.cleared_at, None
        recorder.recomputed = False
        with unobserved():
            self._gradients = [
                (tracked, tracked.gradient_before_pass(), tracked.begin_pass())
                for tracked in recorder.optimizers.tracked
                if recorder.batch
            ]
            for tracked, before, _ in self._gradients:
                tracked.backward_begins(before)

    def add_loss(
        self, term: losses.Term | None, terms: list[tuple[losses.Term, Any]], roots: list[torch.Tensor]
    ) -> None:
        """`term` is the one of the `terms` under `roots` that stands for the loss."""
        self._term = self._term or term
        parts = [(each, node) for each, node in terms if term is not None and each.site == term.site]
        # Sums over the chunks of a batch are one term.
        self._terms = len(terms) - (len(parts) - 1 if term is not None and term.is_sum else 0)
        self._linear &= linearity.is_linear(roots, [node for _, node in parts])
        self._linear &= not any(part.is_opaque for part, _ in parts)
        for part, node in parts:
            self._handles.append(node.register_prehook(functools.partial(self._seed_arrives, len(self._parts))))
            self._parts.append(part)
            self._seeds.append(0.0)

    def _hook_gradients(self) -> GradientHooks:
        hooks = GradientHooks()
        for tracked, _, added in self._gradients:
            tracked.find_leaves(added)
            if self._needs_no_hooks(tracked):
                hooks.read_afterwards(tracked.sources, added)
                continue
            at_once = functools.partial(self._gradient_arrives, tracked, added)
            hooks.add(tracked.sources, added, at_once, all_at_once=self._recorder.injector.has_due)
        return hooks

    def _needs_no_hooks(self, tracked: TrackedOptimizer) -> bool:
        """A hook of the script's may change `.grad` within the pass. A pass with ours shows whether one does."""
        recorder = self._recorder
        is_special = (
            recorder.injector.has_due or recorder.channel.ranks > 1 or tracked.buffers is not None or tracked.is_sharded
        )
        if is_special or len(tracked.sources) < _MANY_PARAMETERS or any(p.grad is not None for p in tracked.sources):
            return False
        if tracked.passes_on_trust == 0:
            self._on_trial.append(tracked)
            return False
        tracked.passes_on_trust -= 1
        return True

    @contextlib.contextmanager
    def running(self, roots: list[torch.Tensor]) -> Iterator[None]:
        recorder = self._recorder
        with unobserved():
            hooks = self._hook_gradients()
        recorder.in_backward = True
        recorder.followed = [tracked.buffers for tracked, _, _ in self._gradients if tracked.buffers is not None]
        self._completed = False
        try:
            with recorder.whole_run.learning.backward(roots):
                yield
            self._completed = True
        except RuntimeError as error:
            self._anomaly = "returned nan values" in str(error)
            raise
        finally:
            recorder.in_backward = False
            with unobserved():
                hooks.finish()
                if not self._completed:
                    _drain_engine()

    def send(self, completed: bool = True, **keys: Any) -> None:
        """With further `keys` for its events."""
        while self._handles:
            self._handles.pop().remove()
        with unobserved():
            self._record(completed and self._completed, keys)

    def _seed_arrives(self, index: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if gradients[0] is not None and gradients[0].numel() == 1:
            self._seeds[index] += float(local(gradients[0]).detach())

    def _gradient_arrives(
        self, tracked: TrackedOptimizer, added: Sum, index: int, gradient: torch.Tensor | None
    ) -> Any:
        if gradient is None:
            return None
        self._arrived += 1
        if self._arrived >= min(2, len(tracked.sources)):
            self._recorder.allocate("backward")
        is_target = self._recorder.injector.has_due and self._is_target(tracked) and tracked.may_strike(gradient)
        spoilt = self._recorder.injector.gradient(gradient, after_reduce=False) if is_target else None
        with unobserved():
            added.add(index, gradient if spoilt is None else spoilt)
        return spoilt

    def _is_target(self, tracked: TrackedOptimizer) -> bool:
        """Successive batches strike the optimizers in turn, of those that get a gradient in every batch."""
        recorder = self._recorder
        if len(recorder.optimizers.tracked) == 1 or not recorder.plan.faults or recorder.batch is None:
            return bool(recorder.plan.faults)
        earlier = [each.batches_with_gradient - {recorder.batch.number} for each in recorder.optimizers.tracked]
        if not tracked.batches_with_gradient - {recorder.batch.number} and any(earlier):
            return True  # It may have taken over from the others, as in the next fold or stage.
        steady = [
            each
            for each, batches in zip(recorder.optimizers.tracked, earlier)
            if batches and batches >= set().union(*earlier)
        ]
        return not steady or tracked is steady[recorder.batch.number % len(steady)]

    def _record(self, completed: bool, keys: dict[str, Any]) -> None:
        recorder = self._recorder
        batch, term = recorder.batch, self._term
        if batch is None:
            return
        parts = list(zip(self._parts, self._seeds))
        measured = recorder.divisors.measure(parts, recorder.scalers.scale) if parts else None
        seed = math.nan if measured is None else measured.seed
        recorder.send_loss(measured if term is not None and batch.term and term.site == batch.term.site else None)
        recorder.batches.end_forward()
        recorder.operations.backward_ended()
        recorder.whole_run.backward_ended(batch, len(recorder.optimizers.tracked))
        for tracked, before, added in self._gradients:
            if added.count == 0 and completed:
                continue
            tracked.batches_with_gradient.add(batch.number)
            tracked.gradient_changed(batch.number)
            own = added.summary()
            if tracked in self._on_trial and own["digest"] and own == tracked.gradient():
                tracked.passes_on_trust = _PASSES_BETWEEN_TRIALS
            recorder.channel.send(
                "backward",
                lane=tracked.index,
                completed=completed,
                seed=number(seed),
                before=before,
                added=own,
                **tracked.keys_after_pass(added),
                site=term and term.site,
                terms=self._terms,
                linear=None if self._linear else False,
                recomputed=recorder.recomputed or None,
                cleared_at=self._cleared_at,
                source=self._source,
                **keys,
            )
            if own["nonfinite"]:
                recorder.found_nonfinite("backward")
        if self._anomaly:
            recorder.found_nonfinite("backward")
        for tracked, _, _ in self._gradients[:1] if recorder.injector.has_due else ():
            for gradient in tracked.own_gradients():
                spoilt = recorder.injector.gradient(gradient, after_reduce=True)
                if spoilt is not None:
                    gradient.copy_(spoilt)
