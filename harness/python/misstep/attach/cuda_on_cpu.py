"""Runs a script that was written for CUDA on a machine without a GPU, in real fp16 and with a real scaler."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from misstep import sites
from misstep.attach import pytorch
from misstep.attach.points import Function, Point, arguments_of

OPERATIONS = {"to", "cuda", "pin_memory", "device", "type"}
# The GPU that a script is told of is an A100, which has bf16 and room for whatever the script asks.
_MEMORY_BYTES = 80 << 30
_MAJOR, _MINOR = 8, 0
_LEAST_MILLISECONDS = 1e-3  # Scripts divide by the time between two events.
active = False
_pretend = False
_pretended = False
_used = False
_is_available = torch.cuda.is_available


def configure(enabled: bool, pretend: bool) -> None:
    """`pretend`: the user's own code, and no library, is told that CUDA is there."""
    global active, _pretend
    active = enabled and not _is_available()
    _pretend = active and pretend


def used() -> bool:
    return _used


def pretended() -> bool:
    return _pretended


def note() -> None:
    global _used
    _used = True
    _replace_classes()


def on_cpu(device: Any) -> Any:
    if active and (type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))):
        note()
        return "cpu"
    return device


def _type_on_cpu(kind: Any) -> Any:
    """For `torch.cuda.FloatTensor` and its like, or their names."""
    if not (active and isinstance(kind, (str, type)) and "torch.cuda." in str(kind)):
        return kind
    note()
    return "torch." + (kind if isinstance(kind, str) else kind.__name__).rpartition(".")[2]


def rewrite(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """For a function mode to call on each of OPERATIONS, and on whatever has a `device`."""
    if name in ("cuda", "pin_memory"):
        note()
        return (lambda tensor: tensor), args[:1], {}
    if name == "device":
        return func, ("cuda", args[0]) if args and type(args[0]) is int else args, kwargs
    if name == "type" and len(args) > 1:
        args = (args[0], _type_on_cpu(args[1]), *args[2:])
    if name == "to" and len(args) > 1:
        args = (args[0], on_cpu(args[1]), *args[2:])
    return func, args, {**kwargs, "device": on_cpu(kwargs["device"])} if "device" in kwargs else kwargs


class Mode(TorchFunctionMode):
    """For a user that has no function mode of its own from which to call `rewrite`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in OPERATIONS or "device" in kwargs:
            func, args, kwargs = rewrite(func, name, args, kwargs)
        return func(*args, **kwargs)


def install() -> None:
    _patch_placement()
    _patch_ranks()
    _patch_precision()
    _patch_runtime()


def _patch_placement() -> None:
    @Point("torch.nn", "Module.to").around
    def to(original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, args, kwargs = rewrite(None, "to", (module, *args), kwargs)
        return original(*args, **kwargs)

    @Point("torch", "set_default_device").around
    def set_default_device(original: Function, device: Any) -> None:
        original(on_cpu(device))

    @Point("torch", "set_default_tensor_type").around
    def set_default_tensor_type(original: Function, kind: Any) -> None:
        original(_type_on_cpu(kind))

    @Point("torch.serialization", "default_restore_location").around
    def restore(original: Function, storage: Any, location: Any) -> Any:
        return original(storage, on_cpu(location))


def _patch_ranks() -> None:
    @pytorch.INIT_PROCESS_GROUP.around
    def init_process_group(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        if active and "nccl" in str(bound.arguments["backend"]).lower():
            note()
            bound.arguments["backend"] = "gloo"
        if active and "device_id" in bound.arguments:
            bound.arguments["device_id"] = None
        return original(*bound.args, **bound.kwargs)

    @pytorch.DDP_INIT.around
    def wrap(original: Function, *args: Any, **kwargs: Any) -> None:
        bound = arguments_of(original, args, kwargs)
        if active and bound.arguments["device_ids"]:
            note()
            bound.arguments.update(device_ids=None, output_device=None)
        original(*bound.args, **bound.kwargs)

    @pytorch.BARRIER.around
    def barrier(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{key: value for key, value in kwargs.items() if not active or key != "device_ids"})


def _patch_precision() -> None:
    @Point("torch", "autocast.__init__").around
    def autocast(original: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if active and device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
            if kwargs.get("enabled", args[0] if args else True):
                note()
                # oneDNN has no recurrent layers in half precision on most processors.
                torch._C._set_mkldnn_enabled(False)
        original(self, device_type, dtype, *args, **kwargs)

    @pytorch.SCALER_INIT.around
    def scaler(original: Function, *args: Any, **kwargs: Any) -> None:
        bound = arguments_of(original, args, kwargs)
        if active and bound.arguments["enabled"]:
            # In newer versions the default is None, which stands for the accelerator.
            bound.arguments["device"] = on_cpu(bound.arguments["device"] or "cuda")
        original(*bound.args, **bound.kwargs)


class _Clock:
    """Stands in for an event or a stream."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def record(self, *args: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, other: _Clock) -> float:
        return max(1e3 * (other._time - self._time), _LEAST_MILLISECONDS)

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class _StandsForGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(on_cpu(device))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


@functools.cache
def _replace_classes() -> None:
    """Classes that are written in C++ cannot be patched. Only a script that has turned to CUDA gets others."""
    vars(torch)["Generator"] = _StandsForGenerator("Generator", (), {})
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))


_ACCELERATOR_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(("set_device_index", "set_device_idx", "set_stream", "synchronize", "empty_cache")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats")),
    **dict.fromkeys(("current_device_index", "current_device_idx", "memory_allocated", "max_memory_allocated"), 0),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
    "get_memory_info": (_MEMORY_BYTES, _MEMORY_BYTES),
    "memory_stats": dict,
    "current_stream": _Clock,
}


def _patch_runtime() -> None:
    properties = SimpleNamespace(
        name="CPU", total_memory=_MEMORY_BYTES, major=_MAJOR, minor=_MINOR, multi_processor_count=1
    )
    nothing = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated")
    zero = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    answers: dict[str, Any] = {
        **dict.fromkeys((*nothing, "set_rng_state", "set_rng_state_all", "set_per_process_memory_fraction")),
        **dict.fromkeys(zero, 0),
        "is_bf16_supported": True,
        "get_device_name": "CPU",
        "get_device_capability": (_MAJOR, _MINOR),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "memory_summary": "",
        "get_rng_state": torch.ByteTensor,
        "get_rng_state_all": list,
        "current_stream": _Clock,
        "stream": contextlib.nullcontext,
    }

    def answer_with(answer: Any) -> Function:
        def answered(original: Function, *args: Any, **kwargs: Any) -> Any:
            # A library that has not been sent to CUDA asks these to find out whether there is any.
            if not active or not (_used or _asked_by_user() or answer is None):
                return original(*args, **kwargs)
            return answer() if isinstance(answer, type) else answer

        return answered

    for name, answer in answers.items():
        Point("torch.cuda", name).around(answer_with(answer))
    for name in ("range_push", "range_pop", "mark"):
        Point("torch.cuda.nvtx", name).around(answer_with(None))

    @Point("torch.cuda", "device.__init__").around
    def select(original: Function, self: Any, device: Any) -> None:
        original(self, -1 if active else device)  # A negative index selects nothing.

    for name, answer in _ACCELERATOR_ANSWERS.items():
        Point("torch.accelerator", name).around(answer_with(answer))
    for module in ("torch.cuda", "torch.accelerator"):
        Point(module, "is_available").around(functools.partial(_if_pretending, lambda: True))
        Point(module, "device_count").around(_count_devices)
    Point("torch.accelerator", "current_accelerator").around(
        functools.partial(_if_pretending, lambda: torch.device("cuda"))
    )


def _if_pretending(answer: Function, original: Function, *args: Any, **kwargs: Any) -> Any:
    if not (_pretend and _asked_by_user()):
        return original(*args, **kwargs)
    global _pretended
    _pretended = True
    torch.cuda.Event = torch.cuda.Stream = _Clock  # type: ignore[misc,assignment]
    _replace_classes()
    return answer()


def _count_devices(original: Function) -> Any:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if _pretend and _asked_by_user() else original()


def _asked_by_user() -> bool:
    frame = sys._getframe(1)
    while frame.f_back is not None and sites.is_scaffolding(frame.f_code.co_filename):
        frame = frame.f_back
    return sites.is_users(frame.f_code.co_filename)
