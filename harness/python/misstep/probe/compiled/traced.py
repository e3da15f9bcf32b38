"""The probe's only code that `torch.compile` traces. What it reads of a run becomes a guard of the compiled code."""

from __future__ import annotations

from typing import Any

import torch

from misstep.attach.points import Function

_COMPARISONS = ("eq", "__eq__", "ne", "__ne__", "sub", "subtract", "__sub__")
_PRODUCTS = ("mul", "multiply", "__mul__", "__rmul__")
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class Where:
    in_model = False
    after_loss = False  # In this call of a model.
    redirects = False  # CUDA to the CPU.
    drops_out = True


where = Where()


def is_loss_function(name: str) -> bool:
    return name.endswith("_loss") or "entropy" in name or name == "kl_div"


def _asks_for_cuda(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    device = args[1] if name == "to" and len(args) > 1 else kwargs.get("device")
    kind = device.type if isinstance(device, torch.device) else device
    return name in ("cuda", "pin_memory") or isinstance(kind, int) or (isinstance(kind, str) and "cuda" in kind)


def _must_be_seen(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if is_loss_function(name):
        return True
    if not where.drops_out and ("dropout" in name or "attention" in name):
        return True
    if where.redirects and _asks_for_cuda(name, args, kwargs):
        return True
    # One of the factors may be the weights of a loss's elements.
    if name in _PRODUCTS and (where.after_loss or not where.in_model):
        return any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    # Around the model, these may be an update, a clip, an average of the weights or a metric.
    changes = name in _ASSIGNMENTS or "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
    return (changes or name in _COMPARISONS) and not where.in_model


def _is_of_one_number(args: Any) -> bool:
    """Such as a learned temperature, which is no loss."""
    return len(args) > 0 and isinstance(args[0], torch.nn.Parameter) and args[0].numel() == 1


def function_mode(when_run: Function) -> Function:
    """A `__torch_function__` that ends the graph at each operation that `when_run` must see."""

    def operation(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            where.after_loss |= is_loss_function(getattr(func, "__name__", ""))
            return when_run(mode, func, types, args, kwargs)
        name, keywords = getattr(func, "__name__", ""), kwargs or {}
        if _must_be_seen(name, args, keywords):
            torch._dynamo.graph_break()
        result = func(*args, **keywords)
        is_trained = name != "__get__" and isinstance(result, torch.Tensor) and result.requires_grad
        if is_trained and result.numel() == 1 and not _is_of_one_number(args):
            torch._dynamo.graph_break()
        return result

    return operation


def module_call(when_run: Function, pytorchs: Function) -> Function:
    """A `_call_impl` that ends the graph at the call of a model, and traces those of its layers."""

    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return when_run(module, *args, **kwargs)
        if not where.in_model and len(list(module.parameters())) > 0:
            torch._dynamo.graph_break()
        return pytorchs(module, *args, **kwargs)

    return call_module


def resume(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """After such an end no graph would begin in one of PyTorch's own modules, as in a `Sequential`."""
    return call(*args, **kwargs)
