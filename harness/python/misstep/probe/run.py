"""One run of the script, and the function mode through which it sees the script's operations."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from misstep.attach import cuda_on_cpu
from misstep.probe import losses
from misstep.probe.plan import Plan
from misstep.probe.recorder import Recorder
from misstep.probe.sharded.pipelines import Pipeline
from misstep.probe.steps import Steps
from misstep.probe.unobserved import unobserved
from misstep.probe.whole_run import modes

_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "isnan", "isinf", "isfinite"}
_PRODUCTS = {"mul", "multiply", "mul_", "__mul__", "__rmul__", "__imul__"}
_CLAMPS = ("clamp", "clip", "_foreach_clamp")
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__"}


def _changes_values(func: Any, name: str) -> bool:
    if name == "__set__":
        return bool(func.__self__.__name__ == "data")
    return name in _ASSIGNMENTS or (name[-1:] == "_" and name[-2:] != "__" and name != "requires_grad_")


def can_read_values() -> bool:
    """Under a transform of torch.func none can be."""
    return torch._C._functorch.peek_interpreter_stack() is None


def builds_graph(recorder: Recorder) -> bool:
    return torch.is_grad_enabled() and can_read_values() and not recorder.in_backward and not recorder.channel.closed


class Run(TorchFunctionMode):
    """Sees every operation that the script calls, and none that those call in turn."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.recorder = Recorder(plan)
        self.steps = Steps(self.recorder)
        self.thread = threading.get_ident()
        self.pipeline = Pipeline(self.recorder)
        self.module_depth = 0
        self.is_saving = False  # A library writes one checkpoint, with many calls of `torch.save`.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if cuda_on_cpu.active and (name in cuda_on_cpu.OPERATIONS or "device" in kwargs):
            func, args, kwargs = cuda_on_cpu.rewrite(func, name, args, kwargs)
        recorder = self.recorder
        evaluations = recorder.whole_run.evaluations
        if name == "__get__" and not (recorder.followed or evaluations.is_following):
            return func(*args, **kwargs)
        if name in _READS:
            recorder.value_read()
        elif args and name[-1:] == "_" and _changes_values(func, name):
            self.steps.in_place(args[0], name.startswith(_CLAMPS))
        elif isinstance(kwargs.get("out"), torch.Tensor):
            self.steps.in_place(kwargs["out"], clamps=False)
        elif name in ("cross_entropy", "nll_loss") and len(args) > 1 and args[0].requires_grad:
            args = (args[0], recorder.injector.labels(args[1], losses.ignored_label(kwargs)), *args[2:])
        elif name in modes.OPERATIONS:
            if recorder.plan.digests_rows:
                args, kwargs = modes.without_dropout(name, args, kwargs)
            recorder.whole_run.modes.operation(name, args, kwargs)
        result = func(*args, **kwargs)
        if evaluations.is_following and not recorder.in_backward and can_read_values():
            result = evaluations.operation(name, args, kwargs, result, in_model=self.module_depth > 0)
        if name in _PRODUCTS and isinstance(result, torch.Tensor):
            recorder.products.made(args, result)
        is_between_passes = not (recorder.in_backward or (self.module_depth and torch.is_grad_enabled()))
        if is_between_passes and (recorder.followed or recorder.averages.is_sought):
            with unobserved():
                if recorder.averages.is_sought:
                    recorder.averages.operation(name, args, kwargs, result)
                for buffers in recorder.followed:
                    buffers.operation(func, name, args, kwargs, result)
        if name == "__get__":
            return result
        result = self.made(name, args, kwargs, result)
        if evaluations.is_on and losses.is_loss_function(name) and builds_graph(recorder):
            evaluations.loss_called(args, kwargs, result)
        return result

    def step_aside(self) -> bool:
        """For PyTorch's own work, in which there is nothing to see. If it could, `come_back` must follow."""
        modes = torch._C._len_torch_function_stack()
        if modes == 0 or torch._C._get_function_stack_at(modes - 1) is not self:
            return False
        torch._C._pop_torch_function_stack()
        return True

    def come_back(self) -> None:
        torch._C._push_on_torch_function_stack(self)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        has_left = self.step_aside()
        try:
            yield
        finally:
            if has_left:
                self.come_back()

    def made(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        is_scalar = isinstance(result, torch.Tensor) and result.requires_grad and result.numel() == 1
        if is_scalar and builds_graph(self.recorder):
            return self.recorder.scalar_made(name, args, kwargs, result)
        return result
