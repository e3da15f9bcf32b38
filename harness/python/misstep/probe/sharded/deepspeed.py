"""The step of DeepSpeed's ZeRO."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from misstep.attach.deepspeed import LossScale
from misstep.probe.run import Run
from misstep.probe.unobserved import unobserved
from misstep.shards.deepspeed import Partitions

_LEAST_CLIP = 1 - 1e-5  # Anything nearer to 1 is the rounding of the unscaling.


def step(run: Run, partitions: Partitions, call: Callable[[], Any]) -> Any:
    """Its clip is measured: the factor by which the wrapped optimizer gets less than the unscaled gradient."""
    zero, recorder = partitions.optimizer, run.recorder
    tracked, scale = recorder.optimizers.find(zero.optimizer), float(zero.loss_scale)
    if tracked is not None and isinstance(recorder.scalers.current, LossScale):
        recorder.scalers.unscales(recorder.scalers.current, tracked.index)
    with unobserved():
        partitions.gather()
        norms = {group: _norm_of(flat) / scale for group, flat in partitions.gradients.items()}

    def measure_clip(*_: Any) -> None:
        with unobserved():
            for group, master in enumerate(partitions.masters):
                if tracked is not None and master.grad is not None and 0 < norms.get(group, 0) < math.inf:
                    factor = _norm_of(master.grad) / norms[group]
                    tracked.clipped_within_step(factor if factor < _LEAST_CLIP else 1)

    handle = zero.optimizer.register_step_pre_hook(measure_clip)
    try:
        return run.steps.step_within(call, zero.optimizer, 1 / scale)
    finally:
        handle.remove()
        partitions.release()


def _norm_of(flat: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(flat, dtype=torch.float64))
