"""Reads patterns of overflows as JSON, and prints the scales that a real scaler uses, and whether it then stopped."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import torch

NOT_INSTALLED = 77
sys.path.append(str(Path(sys.prefix, "scalers")))


def load(package, file, stand_ins):
    """The one file, since the packages around these classes need a GPU's libraries."""
    found = importlib.util.find_spec(package)
    if found is None:
        sys.exit(NOT_INSTALLED)
    spec = importlib.util.spec_from_file_location("scaler", Path(list(found.submodule_search_locations)[0]) / file)
    module = sys.modules["scaler"] = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
    return module


def deepspeed():
    neighbours = ["deepspeed", "deepspeed.runtime", "deepspeed.runtime.utils", "deepspeed.utils"]
    stand_ins = {name: mock.MagicMock() for name in neighbours}
    stand_ins["deepspeed.runtime.config_utils"] = mock.MagicMock(DeepSpeedConfigObject=object)
    module = load("deepspeed", "runtime/fp16/loss_scaler.py", stand_ins)

    def make():
        scaler = module.DynamicLossScaler(
            init_scale=16, scale_window=3, min_scale=1, delayed_shift=2, consecutive_hysteresis=False
        )
        return lambda: scaler.cur_scale, scaler.update_scale

    return make


def megatron():
    module = load("megatron", "core/optimizer/grad_scaler.py", {})
    tensor = torch.tensor

    def make():
        with mock.patch("torch.tensor", lambda *args, device, **kwargs: tensor(*args, **kwargs)):
            scaler = module.DynamicGradScaler(
                16, 1, growth_factor=2, backoff_factor=0.5, growth_interval=3, hysteresis=2
            )
        return lambda: scaler.scale.item(), scaler.update

    return make


def trace(make, overflows):
    scale, update = make()
    scales = []
    for overflow in overflows:
        scales.append(scale())
        try:
            update(overflow)
        except Exception as error:
            assert "minimum" in str(error)
            return scales, True
    return scales, False


maker = {"deepspeed": deepspeed, "megatron": megatron}[sys.argv[1]]()
print(json.dumps([trace(maker, pattern) for pattern in json.load(sys.stdin)]))
