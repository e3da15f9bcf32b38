"""The run that is under way in this process, and subscriptions that only it is told of."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from misstep import devices, sites
from misstep.attach import dynamo
from misstep.attach.points import Function, Point
from misstep.probe import ending
from misstep.probe.run import Run

run: Run | None = None


def if_active(replacement: Function) -> Function:
    """`replacement(run, original, ...)` is called only in the thread of an active run."""

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if run is None or run.recorder.channel.closed:
            return original(*args, **kwargs)
        if run.thread != threading.get_ident() and not run.recorder.in_backward:
            return original(*args, **kwargs)
        if dynamo.is_tracing():
            return original(*args, **kwargs)
        if torch.is_grad_enabled() and devices.is_capturing():
            ending.give_up(f"the script captures a CUDA graph (at {sites.here()}), whose replays the probe cannot see")
        return replacement(run, original, *args, **kwargs)

    return call


def hook(*points: Point) -> Callable[[Function], None]:
    def subscribe(replacement: Function) -> None:
        for point in points:
            point.around(if_active(replacement))

    return subscribe
