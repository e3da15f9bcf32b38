"""Hugging Face Accelerate, which their Trainer runs on too."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import torch

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point, arguments_of

UPDATES = (("accelerate.optimizer", "step"),)


def follow_cuda_on_cpu() -> None:
    Point("accelerate.accelerator", "Accelerator.__init__").around(_keep_fp16)
    Point("accelerate.state", "AcceleratorState.__init__").around(_keep_fsdp)
    Point("accelerate.state", "PartialState.__init__").around(_keep_ranks_together)
    Point("accelerate.utils.dataclasses", "is_cuda_available").around(_allow_synced_states)


def _allow_synced_states(original: Function) -> bool:
    """The FSDP plugin alone asks, and refuses `sync_module_states` on a CPU."""
    if not cuda_on_cpu.active:
        return bool(original())
    cuda_on_cpu.note()
    return True


def _keep_fp16(original: Function, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    """Left alone, it runs fp16 as fp32 with no scaler on a CPU."""
    original(accelerator, *args, **kwargs)
    has_scaler = accelerator.scaler is not None or accelerator.distributed_type == "DEEPSPEED"
    if cuda_on_cpu.active and accelerator.state.mixed_precision == "fp16" and not has_scaler:
        cuda_on_cpu.note()
        options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler is not None else {}
        kind = torch.GradScaler
        if accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2:
            kind = importlib.import_module("torch.distributed.fsdp.sharded_grad_scaler").ShardedGradScaler
        accelerator.native_amp, accelerator.scaler = True, kind("cpu", **options)


def _keep_fsdp(original: Function, state: Any, /, *args: Any, **kwargs: Any) -> None:
    """Left alone, it wraps the model in DDP on a CPU, and says nothing."""
    original(state, *args, **kwargs)
    given = arguments_of(original, (state, *args), kwargs).arguments
    plugin = given["fsdp_plugin"]
    if not cuda_on_cpu.active or given["cpu"] or plugin is None or state.distributed_type != "MULTI_CPU":
        return
    cuda_on_cpu.note()
    state.distributed_type, state.fsdp_plugin = type(state.distributed_type).FSDP, plugin
    sys.modules["accelerate.state"].PartialState._shared_state["distributed_type"] = state.distributed_type
    if state.mixed_precision != "no":
        plugin.set_mixed_precision(state.mixed_precision)


def _keep_ranks_together(original: Function, state: Any, /, cpu: bool = False, **kwargs: Any) -> None:
    """Unless it is told to use the CPU, each rank that finds no GPU trains alone."""
    original(state, cpu or (cuda_on_cpu.active and int(os.environ.get("WORLD_SIZE", "1")) > 1), **kwargs)
