"""Lightning's Trainer and Fabric, under both of the names that each is installed as."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from misstep.attach import cuda_on_cpu
from misstep.attach.points import Function, Point, arguments_of

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_CONNECTORS = {
    **{f"{package}.trainer.connectors.accelerator_connector": "_AcceleratorConnector" for package in _TRAINERS},
    **{f"{package}.connector": "_Connector" for package in _FABRICS},
}

TRAINING_STEPS = tuple(Point(f"{package}.strategies.strategy", "Strategy.training_step") for package in _TRAINERS)
UPDATES = tuple((f"{package}.loops.optimization.automatic", "run") for package in _TRAINERS)
SAVES = tuple(Point(f"{package}.utilities.cloud_io", "_atomic_save") for package in _FABRICS)


def model_and_counters(strategy: Any) -> tuple[Any, list[Any]]:
    loop = strategy.lightning_module.trainer.fit_loop
    steps = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
    manual_steps = loop.epoch_loop.manual_optimization.optim_step_progress.total
    return strategy.lightning_module, [steps, manual_steps, loop.epoch_progress.current]


def follow_cuda_on_cpu() -> None:
    for module, connector in _CONNECTORS.items():
        Point(module, f"{connector}.__init__").around(_choose_cpu)
        Point(module, f"{connector}._check_and_init_precision").around(functools.partial(_keep_fp16, module))
        Point(module, f"{connector}._check_strategy_and_fallback").around(_allow_fsdp)
    for package in (*_TRAINERS, *_FABRICS):
        Point(f"{package}.strategies.deepspeed", "DeepSpeedStrategy.setup_environment").around(_allow_deepspeed)
    for package in _FABRICS:
        Point(f"{package}.strategies.deepspeed", "_validate_device_index_selection").around(_unless_on_cpu)


def _unless_on_cpu(original: Function, *args: Any) -> None:
    if not cuda_on_cpu.active:
        original(*args)


def _allow_fsdp(original: Function, connector: Any) -> None:
    """It refuses FSDP unless it has chosen CUDA."""
    chosen = connector._accelerator_flag
    if cuda_on_cpu.active and chosen == "cpu":
        connector._accelerator_flag = "cuda"
    try:
        original(connector)
    finally:
        connector._accelerator_flag = chosen


def _allow_deepspeed(original: Function, strategy: Any) -> None:
    """All that it adds to its base class is a refusal of the CPU."""
    if not cuda_on_cpu.active:
        return original(strategy)  # type: ignore[no-any-return]
    cuda_on_cpu.note()
    kind: Any = next(each for each in type(strategy).__mro__ if each.__name__ == "DDPStrategy")
    kind.setup_environment(strategy)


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
    has_own = any(kind.__name__ in ("FSDPStrategy", "DeepSpeedStrategy") for kind in type(connector.strategy).__mro__)
    if not cuda_on_cpu.active or asked != "16-mixed" or plugin is not None or has_own:
        return original(connector)
    cuda_on_cpu.note()
    return sys.modules[module].MixedPrecision("16-mixed", "cpu", sys.modules["torch"].GradScaler("cpu"))
