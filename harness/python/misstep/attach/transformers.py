"""The Hugging Face Trainer. Its precision and its ranks are Accelerate's."""

from __future__ import annotations

from typing import Any

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point

TRAINING_STEPS = (Point("transformers.trainer", "Trainer.training_step"),)
UPDATES = (("transformers.trainer", "train"),)


def follow_cuda_on_cpu() -> None:
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        Point("transformers.training_args", name).around(_allow_precision)


def _allow_precision(original: Function) -> Any:
    """It refuses `bf16` and `tf32` without a GPU, and the first is TRL's default."""
    if not cuda_on_cpu.active:
        return original()
    cuda_on_cpu.note()
    return True


def model_and_counters(trainer: Any) -> tuple[Any, list[Any]]:
    return trainer.model, [trainer, trainer.state]
