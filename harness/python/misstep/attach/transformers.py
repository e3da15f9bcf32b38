"""The Hugging Face Trainer. Its precision and its ranks are Accelerate's."""

from __future__ import annotations

from typing import Any

from misstep.attach.points import Point

TRAINING_STEPS = (Point("transformers.trainer", "Trainer.training_step"),)


def model_and_counters(trainer: Any) -> tuple[Any, list[Any]]:
    return trainer.model, [trainer, trainer.state]
