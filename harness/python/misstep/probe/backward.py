"""Records a backward pass: what entered the loss and, for each optimizer, the gradient before it and its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from misstep import sites
from misstep.probe import linearity, losses
from misstep.probe.channel import number
from misstep.probe.recorder import Recorder
from misstep.probe.summaries import Sum
from misstep.probe.tracked_optimizer import TrackedOptimizer
from misstep.probe.unobserved import unobserved


def _drain_engine() -> None:
    """A failed pass leaves its tasks, and so its graph, in the engine's queue. That is not the script's doing."""
    with torch.enable_grad():
        leaf = torch.zeros((), requires_grad=True, device="cpu")
        root: Any = leaf + 0
        root.grad_fn._set_sequence_nr(0)  # Last in line.
        torch.autograd.grad(root, leaf)


class BackwardPass:
    def __init__(self, recorder: Recorder, roots: list[torch.Tensor]) -> None:
        self._recorder = recorder
        self._handles: list[Any] = []
        self._seed = 0.0
        self._arrived = 0
        with unobserved():
            terms = losses.terms_under(roots)
            self._term = recorder.backward_begins(terms, roots)
            self._terms = len(terms)
            self._gradients = [
                (tracked, tracked.gradient(), tracked.sketcher.begin())
                for tracked in recorder.optimizers.tracked
                if recorder.batch
            ]
        self._source = sites.here()
        self._cleared_at, recorder.cleared_at = recorder.cleared_at, None
        nodes = [node for term, node in terms if self._term is not None and term.site == self._term.site]
        self._linear = linearity.is_linear(roots, nodes)
        self._handles += [node.register_prehook(self._seed_arrives) for node in nodes]
        # Anew for each pass, so that these come after any hook of the script's own.
        for tracked, _, added in self._gradients:
            for index, parameter in enumerate(tracked.parameters):
                if parameter.requires_grad:
                    hook = functools.partial(self._gradient_arrives, tracked, added, index)
                    self._handles.append(parameter.register_hook(hook))  # type: ignore[no-untyped-call]

    def run(self, backward: Callable[[], None]) -> None:
        recorder = self._recorder
        recorder.in_backward, recorder.recomputed = True, False
        completed = anomaly = False
        try:
            backward()
            completed = True
        except RuntimeError as error:
            anomaly = "returned nan values" in str(error)
            raise
        finally:
            recorder.in_backward = False
            for handle in self._handles:
                handle.remove()
            with unobserved():
                if not completed:
                    _drain_engine()
                self._record(completed, anomaly)

    def _seed_arrives(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if gradients[0] is not None and gradients[0].numel() == 1:
            self._seed += float(gradients[0].detach())

    def _gradient_arrives(
        self, tracked: TrackedOptimizer, added: Sum, index: int, gradient: torch.Tensor | None
    ) -> Any:
        if gradient is None:
            return None
        self._arrived += 1
        if self._arrived >= min(2, len(tracked.parameters)):
            self._recorder.allocate("backward")
        spoilt = self._recorder.injector.gradient(gradient, after_reduce=False) if self._is_target(tracked) else None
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

    def _record(self, completed: bool, anomaly: bool) -> None:
        recorder = self._recorder
        batch, term = recorder.batch, self._term
        if batch is None:
            return
        units = recorder.divisors.units_of(term, self._seed / (recorder.scalers.scale or 1)) if term else None
        seed = math.nan if term is None else self._seed * (units or 0) if term.is_sum else self._seed
        recorder.send_loss(units if term is not None and batch.term and term.site == batch.term.site else None)
        recorder.batches.end_forward()
        for tracked, before, added in self._gradients:
            if added.count == 0 and completed:
                continue
            tracked.batches_with_gradient.add(batch.number)
            own = added.summary()
            recorder.channel.send(
                "backward",
                lane=tracked.index,
                completed=completed,
                seed=number(seed),
                before=before,
                added=own,
                after=tracked.gradient() if recorder.channel.ranks > 1 else None,
                site=term and term.site,
                terms=self._terms,
                linear=None if self._linear else False,
                recomputed=recorder.recomputed or None,
                cleared_at=self._cleared_at,
                source=self._source,
            )
            if own["nonfinite"]:
                recorder.found_nonfinite("backward")
        if anomaly:
            recorder.found_nonfinite("backward")
        for parameter in (p for tracked, _, _ in self._gradients[:1] for p in tracked.parameters if p.grad is not None):
            assert parameter.grad is not None
            spoilt = recorder.injector.gradient(parameter.grad, after_reduce=True) if recorder.plan.faults else None
            if spoilt is not None:
                parameter.grad.copy_(spoilt)
