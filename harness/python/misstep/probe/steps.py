"""Records what happens between a window's last backward pass and its end: clipping, the scaler and the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from misstep import sites
from misstep.probe import ending
from misstep.probe.channel import number
from misstep.probe.lanes import Lane
from misstep.probe.recorder import Recorder
from misstep.probe.summaries import Summary
from misstep.probe.unobserved import unobserved


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._busy = False  # Inside a step or a clip that is being recorded already.
        self._begun = 0
        self._clamped: dict[int, tuple[Lane, Summary, str | None]] = {}

    def step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.in_backward:
            ending.give_up(f"the optimizer steps inside the backward pass, at {sites.here()}")
        if self._busy:
            return step(optimizer, *args, **kwargs)
        closure = kwargs.get("closure", args[0] if args else None)
        lanes: list[Lane | None] = []
        if callable(closure):
            # The gradient is final when the closure returns. L-BFGS calls it often, and moves the weights in between.
            @functools.wraps(closure)
            def followed(*closure_args: Any, **closure_kwargs: Any) -> Any:
                self._busy = False
                result = closure(*closure_args, **closure_kwargs)
                lanes.append(self._begin(optimizer))
                self._busy = True
                return result

            args, kwargs = (
                (args, {**kwargs, "closure": followed}) if "closure" in kwargs else ((followed, *args[1:]), kwargs)
            )
        else:
            lanes.append(self._begin(optimizer))
        self._busy = True
        try:
            return step(optimizer, *args, **kwargs)
        finally:
            self._busy = False
            if lanes and lanes[-1] is not None:
                with unobserved():
                    lanes[-1].end_step()

    def unscales(self, scaler: Any, optimizer: Any) -> None:
        lane = self._recorder.find_lane(optimizer) if scaler._enabled else None
        if lane is not None:
            self._recorder.scalers.unscales(scaler, lane.index)

    def scaler_step(self, step: Callable[[], Any], optimizer: Any) -> Any:
        """A scaler that refuses a window does not call an ordinary optimizer, and the window has ended all the same."""
        begun = self._begun
        result = step()
        if self._begun == begun:
            lane = self._begin(optimizer, refused=True)
            if lane is not None:
                with unobserved():
                    lane.end_step()
        return result

    def clip(self, clip: Callable[[], Any], parameters: list[torch.Tensor], limit: float, by_norm: bool) -> Any:
        if self._busy or self._recorder.batch is None or self._recorder.in_backward:
            return clip()
        lanes = [lane for lane in self._recorder.lanes if any(id(p) in lane.identities for p in parameters)]
        with unobserved():
            self.end_clamping()
            self._recorder.close_windows()
            befores = [lane.gradient() for lane in lanes]
        self._busy = True
        try:
            return clip()
        finally:
            self._busy = False
            with unobserved():
                for lane, before in zip(lanes, befores):
                    self._send_clip(lane, before, sites.here(), limit, by_norm)

    def in_place(self, target: Any, clamps: bool) -> None:
        """Before an operation that changes `target`, which may be clipping or a step that is written by hand."""
        recorder = self._recorder
        lanes = [lane for lane in recorder.lanes if (clamps or lane.by_hand) and not lane.stepping]
        first = target[0] if isinstance(target, (list, tuple)) and target else target
        if self._busy or not lanes or recorder.in_backward or not isinstance(first, torch.Tensor):
            return
        with unobserved():
            for lane in lanes:
                if clamps and lane.index not in self._clamped and _among(first, [p.grad for p in lane.parameters]):
                    self._clamped[lane.index] = (lane, lane.gradient(), sites.here())
                elif lane.by_hand and _among(first, list(lane.parameters)):
                    self.end_clamping()
                    lane.begin_step()

    def end_clamping(self) -> None:
        for lane, before, source in self._clamped.values():
            self._send_clip(lane, before, source, None, by_norm=False)
        self._clamped.clear()

    def _send_clip(self, lane: Lane, before: Summary, source: str | None, limit: float | None, by_norm: bool) -> None:
        keys = {"by_norm": by_norm, "limit": None if limit is None else number(limit), "source": source}
        self._recorder.channel.send("clip", lane=lane.index, before=before, after=lane.gradient(), **keys)

    def _begin(self, optimizer: Any, refused: bool = False) -> Lane | None:
        recorder = self._recorder
        self._begun += 1
        with unobserved():
            lane = recorder.lane_of(optimizer)
            if lane is None:
                return None
            self.end_clamping()
            recorder.send_loss()
            if lane.stepping:
                recorder.close_windows()
            recorder.allocate("update")
            # A fused optimizer is handed the scale and the verdict, and is called on a bad window too.
            scale, found = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
            multiplier = 1.0 if scale is None else float(1 / scale.double())
            lane.begin_step(multiplier, refused or (found is not None and bool(found)))
        return lane


def _among(tensor: torch.Tensor, others: list[torch.Tensor | None]) -> bool:
    if tensor.layout != torch.strided:
        return False
    address = tensor.data_ptr()
    return any(other is not None and other.layout == torch.strided and other.data_ptr() == address for other in others)
