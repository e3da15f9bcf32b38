"""Lightning's Trainer and Fabric, under both of the names that each is installed as."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point, arguments_of

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_CONNECTORS = {
    **{f"{package}.trainer.connectors.accelerator_connector": "_AcceleratorConnector" for package in _TRAINERS},
    **{f"{package}.connector": "_Connector" for package in ("lightning.fabric", "lightning_fabric")},
}

TRAINING_STEPS = tuple(Point(f"{package}.strategies.strategy", "Strategy.training_step") for package in _TRAINERS)
UPDATES = tuple((f"{package}.loops.optimization.automatic", "run") for package in _TRAINERS)
SAVES = tuple(
    Point(f"{package}.utilities.cloud_io", "_atomic_save") for package in ("lightning.fabric", "lightning_fabric")
)


def model_and_counters(strategy: Any) -> tuple[Any, list[Any]]:
    loop = strategy.lightning_module.trainer.fit_loop
    steps = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
    manual_steps = loop.epoch_loop.manual_optimization.optim_step_progress.total
    return strategy.lightning_module, [steps, manual_steps, loop.epoch_progress.current]


def follow_cuda_on_cpu() -> None:
    for module, connector in _CONNECTORS.items():
        Point(module, f"{connector}.__init__").around(_choose_cpu)
        Point(module, f"{connector}._check_and_init_precision").around(functools.partial(_keep_fp16, module))


def _choose_cpu(original: Function, *args: Any, **kwargs: Any) -> None:
    bound = arguments_of(original, args, kwargs)
    given = bound.arguments
    if cuda_on_cpu.active:
        if given["accelerator"] in ("gpu", "cuda"):
            cuda_on_cpu.note()
            given["accelerator"] = "cpu"
        if given["devices"] in ("auto", -1, "-1"):
            given["devices"] = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        elif isinstance(given["devices"], (list, tuple)):
            given["devices"] = len(given["devices"])
    original(*bound.args, **bound.kwargs)


def _keep_fp16(module: str, original: Function, connector: Any) -> Any:
    """Left alone, it turns 16-mixed into bf16 on a CPU."""
    asked = getattr(connector, "_precision_flag", None) or getattr(connector, "_precision_input", None)
    plugin = getattr(connector, "_precision_plugin_flag", None) or getattr(connector, "_precision_instance", None)
    if not cuda_on_cpu.active or asked != "16-mixed" or plugin is not None:
        return original(connector)
    cuda_on_cpu.note()
    return sys.modules[module].MixedPrecision("16-mixed", "cpu", sys.modules["torch"].GradScaler("cpu"))
