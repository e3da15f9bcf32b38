"""Records what happens between a window's last backward pass and its end: clipping, the scaler and the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from misstep import sites
from misstep.attach import frameworks
from misstep.probe import early_steps, ending
from misstep.probe.channel import number
from misstep.probe.elementwise import address_of
from misstep.probe.recorder import Recorder
from misstep.probe.summaries import Summary
from misstep.probe.tracked_optimizer import TrackedOptimizer
from misstep.probe.unobserved import unobserved


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._busy = False  # Inside a step or a clip that is being recorded already.
        self._begun = 0
        self._clamped: dict[int, tuple[TrackedOptimizer, Summary, str | None]] = {}

    def step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.in_backward:
            ending.give_up(f"the optimizer steps inside the backward pass, at {sites.here()}")
        if self._busy:
            return step(optimizer, *args, **kwargs)
        closure = kwargs.get("closure", args[0] if args else None)
        if self._recorder.batch is None and not callable(closure):
            with unobserved():
                is_idle = early_steps.is_idle(optimizer)
            if is_idle:
                return self._step_early(functools.partial(step, optimizer, *args, **kwargs), optimizer)
        optimizers: list[TrackedOptimizer | None] = []
        if callable(closure):
            # The gradient is final when the closure returns. L-BFGS calls it often, and moves the weights in between.
            @functools.wraps(closure)
            def followed(*closure_args: Any, **closure_kwargs: Any) -> Any:
                self._busy = False
                result = closure(*closure_args, **closure_kwargs)
                optimizers.append(self._begin(optimizer))
                self._busy = True
                return result

            args, kwargs = (
                (args, {**kwargs, "closure": followed}) if "closure" in kwargs else ((followed, *args[1:]), kwargs)
            )
        else:
            optimizers.append(self._begin(optimizer))
        self._busy = True
        try:
            return step(optimizer, *args, **kwargs)
        finally:
            self._busy = False
            if optimizers and optimizers[-1] is not None:
                with unobserved():
                    optimizers[-1].end_step()
                    self._recorder.whole_run.learning.step_ended(optimizer)

    def _step_early(self, step: Callable[[], Any], optimizer: Any) -> Any:
        result = step()
        with unobserved():
            self._recorder.early_steps.ended(optimizer)
        return result

    def step_within(self, step: Callable[[], Any], optimizer: Any, multiplier: float) -> Any:
        """Of a wrapper that unscales the gradient by `multiplier`, and calls `optimizer` as often as it likes."""
        tracked = self._begin(optimizer, multiplier=multiplier)
        self._busy = True
        try:
            return step()
        finally:
            self._busy = False
            if tracked is not None:
                with unobserved():
                    tracked.end_step()

    def unscales(self, scaler: Any, optimizer: Any) -> None:
        tracked = self._recorder.optimizers.find(optimizer) if scaler._enabled else None
        if tracked is not None:
            self._recorder.scalers.unscales(scaler, tracked.index)

    def scaler_step(self, step: Callable[[], Any], optimizer: Any) -> Any:
        """A scaler that refuses a window does not call an ordinary optimizer, and the window has ended all the same."""
        begun = self._begun
        result = step()
        if self._begun == begun:
            tracked = self._begin(optimizer, refused=True)
            if tracked is not None:
                with unobserved():
                    tracked.end_step()
        return result

    def clip(self, clip: Callable[[], Any], parameters: list[torch.Tensor], limit: float, by_norm: bool) -> Any:
        if self._busy or self._recorder.batch is None or self._recorder.in_backward:
            return clip()
        optimizers = self._recorder.optimizers.holding(parameters)
        with unobserved():
            self.end_clamping()
            self._recorder.close_windows()
            befores = [(tracked.gradient_among(parameters), tracked.last_shard()) for tracked in optimizers]
        self._busy = True
        try:
            return clip()
        finally:
            self._busy = False
            with unobserved():
                for tracked, (before, shard) in zip(optimizers, befores):
                    looks = before, tracked.gradient_among(parameters)
                    self._send_clip(tracked, looks, sites.here(), limit, by_norm, shard if by_norm else None)

    def in_place(self, target: Any, clamps: bool) -> None:
        """Before an operation that changes `target`, which may be clipping or a step that is written by hand."""
        recorder = self._recorder
        optimizers = [
            tracked for tracked in recorder.optimizers.tracked if (clamps or tracked.by_hand) and not tracked.stepping
        ]
        first = target[0] if isinstance(target, (list, tuple)) and target else target
        if self._busy or not optimizers or recorder.in_backward or not isinstance(first, torch.Tensor):
            return
        with unobserved():
            for tracked in optimizers:
                if (
                    clamps
                    and tracked.index not in self._clamped
                    and _among(first, [p.grad for p in tracked.parameters])
                ):
                    self._clamped[tracked.index] = (tracked, tracked.gradient_among(tracked.parameters), sites.here())
                elif tracked.by_hand and tracked.last_batch >= 0 and tracked.is_weight(first):
                    self.end_clamping()
                    recorder.update_begins()
                    tracked.begin_step()

    def end_clamping(self) -> None:
        for tracked, before, source in self._clamped.values():
            self._send_clip(tracked, (before, tracked.gradient_among(tracked.parameters)), source, None, by_norm=False)
        self._clamped.clear()

    def _send_clip(
        self,
        tracked: TrackedOptimizer,
        looks: tuple[Summary, Summary],
        source: str | None,
        limit: float | None,
        by_norm: bool,
        shard: Summary | None = None,
    ) -> None:
        keys = {"by_norm": by_norm, "limit": None if limit is None else number(limit), "source": source}
        self._recorder.channel.send("clip", lane=tracked.index, before=looks[0], after=looks[1], shard=shard, **keys)
        tracked.gradient_changed(tracked.last_batch)

    def _begin(self, optimizer: Any, refused: bool = False, multiplier: float = 1) -> TrackedOptimizer | None:
        recorder = self._recorder
        self._begun += 1
        if self._begun == 1 and (framework := frameworks.owner_of_update(sites.frames())):
            recorder.plan.mark("framework", framework)
        with unobserved():
            tracked = recorder.stepped(optimizer)
            if tracked is None:
                return None
            tracked.step_is_called()
            self.end_clamping()
            recorder.update_begins()
            if tracked.stepping:
                recorder.close_windows()
            recorder.allocate("update")
            # A fused optimizer is handed the scale and the verdict, and is called on a bad window too.
            scale, found = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
            multiplier = multiplier if scale is None else float(1 / scale.double())
            tracked.begin_step(multiplier, refused or (found is not None and bool(found)), optimizer)
            if tracked.is_sound and recorder.channel.ranks > 1:
                recorder.optimizers.update_is_sound()
            recorder.whole_run.learning.step_begins(optimizer, tracked.is_sound)
        return tracked


def _among(tensor: torch.Tensor, others: list[torch.Tensor | None]) -> bool:
    address = address_of(tensor)
    return address != 0 and any(other is not None and address_of(other) == address for other in others)
