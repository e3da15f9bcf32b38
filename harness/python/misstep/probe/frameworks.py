"""The little that is particular to a framework: keeping fp16 where it would drop it, and what cannot be followed."""

from __future__ import annotations

import os
from typing import Any

import torch

from misstep.imports import after_import
from misstep.probe import ending, redirect, sites
from misstep.probe.patching import Function, arguments_of, around

# These shard the gradient or the optimizer's state, so no rank holds what the ledger must see.
_SHARDING = (
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "__init__", "FSDP"),
    ("torch.distributed.fsdp", None, "fully_shard", "FSDP"),
    ("torch.distributed._composable.fsdp", None, "fully_shard", "FSDP"),
    ("torch.distributed.tensor.parallel", None, "parallelize_module", "tensor parallelism"),
    ("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer", "__init__", "ZeRO"),
    ("deepspeed", None, "initialize", "DeepSpeed's engine (ZeRO)"),
)


def install() -> None:
    for module, class_name, function, what in _SHARDING:
        _refuse(module, class_name, function, what)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        connector = f"{package}.trainer.connectors.accelerator_connector"
        after_import(connector, lambda module: _adapt_lightning(module, module._AcceleratorConnector))
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.connector", lambda module: _adapt_lightning(module, module._Connector))
    after_import("accelerate.accelerator", _adapt_accelerate)
    after_import("accelerate.state", _adapt_accelerate_state)


def _refuse(module_name: str, class_name: str | None, function: str, what: str) -> None:
    def give_up(*args: Any, **kwargs: Any) -> None:
        ending.give_up(f"the script uses {what} (at {sites.here()}), which the probe cannot follow")

    after_import(module_name, lambda module: around(getattr(module, class_name or "", module), function)(give_up))


def _adapt_lightning(module: Any, connector: type) -> None:
    @around(connector, "__init__")
    def construct(original: Function, *args: Any, **kwargs: Any) -> None:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments
        if redirect.active:
            if given["accelerator"] in ("gpu", "cuda"):
                redirect.note()
                given["accelerator"] = "cpu"
            if given["devices"] in ("auto", -1, "-1"):
                given["devices"] = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            elif isinstance(given["devices"], (list, tuple)):
                given["devices"] = len(given["devices"])
        original(*bound.args, **bound.kwargs)

    # Left alone, it turns 16-mixed into bf16 on a CPU.
    @around(connector, "_check_and_init_precision")
    def choose_precision(original: Function, self: Any) -> Any:
        asked = getattr(self, "_precision_flag", None) or getattr(self, "_precision_input", None)
        plugin = getattr(self, "_precision_plugin_flag", None) or getattr(self, "_precision_instance", None)
        if not redirect.active or asked != "16-mixed" or plugin is not None:
            return original(self)
        redirect.note()
        return module.MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu"))


def _adapt_accelerate(module: Any) -> None:
    # Left alone, it and the Hugging Face Trainer run fp16 as fp32 with no scaler on a CPU.
    @around(module.Accelerator, "__init__")
    def construct(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if redirect.active and self.state.mixed_precision == "fp16" and self.scaler is None:
            redirect.note()
            options = self.scaler_handler.to_kwargs() if self.scaler_handler is not None else {}
            self.native_amp, self.scaler = True, torch.GradScaler("cpu", **options)


def _adapt_accelerate_state(module: Any) -> None:
    # Unless it is told to use the CPU, each rank that finds no GPU trains alone.
    @around(module.PartialState, "__init__")
    def construct(original: Function, self: Any, cpu: bool = False, **kwargs: Any) -> None:
        original(self, cpu or (redirect.active and int(os.environ.get("WORLD_SIZE", "1")) > 1), **kwargs)
