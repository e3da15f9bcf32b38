"""DeepSpeed, whose engine takes over the backward pass and the step."""

from __future__ import annotations

from typing import Any

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point

ENGINE_INIT = Point("deepspeed.runtime.engine", "DeepSpeedEngine.__init__")
# Each tests the gradient, unscales and clips it, and calls the optimizer that it wraps once for each group.
ZERO_STEPS = (
    Point("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.step"),
    Point("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3.step"),
)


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

    @Point("deepspeed.accelerator.cpu_accelerator", "CPU_Accelerator.is_fp16_supported").around
    def allow_fp16(original: Function, accelerator: Any) -> Any:
        return cuda_on_cpu.active or original(accelerator)
