"""Hugging Face Accelerate, which their Trainer runs on too."""

from __future__ import annotations

import os
from typing import Any

import torch

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point

UPDATES = (("accelerate.optimizer", "step"),)


def follow_cuda_on_cpu() -> None:
    Point("accelerate.accelerator", "Accelerator.__init__").around(_keep_fp16)
    Point("accelerate.state", "PartialState.__init__").around(_keep_ranks_together)


def _keep_fp16(original: Function, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    """Left alone, it runs fp16 as fp32 with no scaler on a CPU."""
    original(accelerator, *args, **kwargs)
    if cuda_on_cpu.active and accelerator.state.mixed_precision == "fp16" and accelerator.scaler is None:
        cuda_on_cpu.note()
        options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler is not None else {}
        accelerator.native_amp, accelerator.scaler = True, torch.GradScaler("cpu", **options)


def _keep_ranks_together(original: Function, state: Any, /, cpu: bool = False, **kwargs: Any) -> None:
    """Unless it is told to use the CPU, each rank that finds no GPU trains alone."""
    original(state, cpu or (cuda_on_cpu.active and int(os.environ.get("WORLD_SIZE", "1")) > 1), **kwargs)
