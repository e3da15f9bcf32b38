"""DeepSpeed, whose engine takes over the backward pass and the step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point

ENGINE_INIT = Point("deepspeed.runtime.engine", "DeepSpeedEngine.__init__")
# Each tests the gradient, unscales and clips it, and calls the optimizer that it wraps once for each group.
ZERO_STEPS = (
    Point("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.step"),
    Point("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3.step"),
)
SCALE_LOSS = Point("deepspeed.runtime.base_optimizer", "ZeROOptimizer.scale_if_loss")
ZERO_CONFIG = Point("deepspeed.runtime.config", "get_zero_config")
ZERO_INIT = Point("deepspeed.runtime.zero.partition_parameters", "Init.__init__")


class LossScale:
    """Shows a ZeRO optimizer's loss scaler as a GradScaler."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer  # It gets another scaler when a checkpoint is loaded.
        self._at_first = self._scale

    @staticmethod
    def of(optimizer: Any) -> LossScale | None:
        return LossScale(optimizer) if getattr(optimizer, "dtype", None) is torch.float16 else None

    @property
    def _scale(self) -> float:
        return float(self._optimizer.loss_scaler.cur_scale)

    @_scale.setter
    def _scale(self, scale: float) -> None:
        self._optimizer.loss_scaler.cur_scale = scale

    _init_scale = _scale

    def get_scale(self) -> float:
        """As it was when this was made, for a step changes it."""
        return self._at_first

    def has_overflowed(self) -> bool:
        """In the last step, on any rank."""
        return bool(self._optimizer.overflow)


@contextlib.contextmanager
def as_overflow(optimizer: Any) -> Iterator[None]:
    """Its step clears the gradient and leaves the loss scale alone, and the engine then holds its scheduler."""
    optimizer.overflow = True
    optimizer.check_overflow = optimizer._update_scale = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del optimizer.check_overflow, optimizer._update_scale


def follow_cuda_on_cpu() -> None:
    """Its operations for a CPU would be compiled on first use, which takes minutes and a compiler."""

    @Point("deepspeed.comm.torch", "build_shm_op").around
    def share_memory(original: Function) -> Any:
        return None if cuda_on_cpu.active else original()

    @Point("deepspeed.runtime.engine", "DeepSpeedEngine._configure_basic_optimizer").around
    def choose_optimizer(original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cuda_on_cpu.active and engine.optimizer_name() in ("adam", "adamw") and engine.optimizer_params():
            engine.optimizer_params()["torch_adam"] = True
        return original(engine, *args, **kwargs)

    @Point("deepspeed.runtime.engine", "DeepSpeedEngine._set_distributed_vars").around
    def choose_device(original: Function, engine: Any, args: Any) -> None:
        """Lightning gives it its device's index, and a CPU has none."""
        original(engine, None if cuda_on_cpu.active and getattr(args, "device_rank", 0) is None else args)

    def gather_in_order(original: Function, *args: Any, **kwargs: Any) -> Any:
        """ZeRO 3 waits only for the last of several. NCCL finishes them in order, and Gloo's threads do not."""
        work = original(*args, **kwargs)
        if cuda_on_cpu.active and work is not None:
            work.wait()
        return work

    for name in ("all_gather", "all_gather_into_tensor"):
        Point("deepspeed.comm.torch", f"TorchBackend.{name}").around(gather_in_order)

    @Point("deepspeed.accelerator.cpu_accelerator", "CPU_Accelerator.is_fp16_supported").around
    def allow_fp16(original: Function, accelerator: Any) -> Any:
        return cuda_on_cpu.active or original(accelerator)
