"""Attaches the recorder to PyTorch. The patches go in once, at its import, and do nothing until a run is activated."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from misstep.imports import after_import
from misstep.probe import collectives, ending, frameworks, losses, redirect, sites, summaries
from misstep.probe.backward import BackwardPass
from misstep.probe.patching import Function, arguments_of, around
from misstep.probe.plan import Plan
from misstep.probe.recorder import Recorder, unobserved
from misstep.probe.steps import Steps

_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "isnan", "isinf", "isfinite"}
_CLAMPS = ("clamp", "clip", "_foreach_clamp")
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__"}


def _changes_values(func: Any, name: str) -> bool:
    if name == "__set__":
        return bool(func.__self__.__name__ == "data")
    return name in _ASSIGNMENTS or (name[-1:] == "_" and name[-2:] != "__" and name != "requires_grad_")


def _can_read_values() -> bool:
    """Under a transform of torch.func none can be."""
    return torch._C._functorch.peek_interpreter_stack() is None


def _builds_graph(recorder: Recorder) -> bool:
    return torch.is_grad_enabled() and _can_read_values() and not recorder.in_backward and not recorder.channel.closed


class _Run(TorchFunctionMode):
    """Sees every operation that the script calls, and none that those call in turn."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.recorder = Recorder(plan)
        self.steps = Steps(self.recorder)
        self.thread = threading.get_ident()
        self.module_depth = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if redirect.active and (name in redirect.OPERATIONS or "device" in kwargs):
            func, args, kwargs = redirect.rewrite(func, name, args, kwargs)
        if name == "__get__":
            return func(*args, **kwargs)
        recorder = self.recorder
        if name in _READS:
            recorder.value_read()
        elif args and name[-1:] == "_" and _changes_values(func, name):
            self.steps.in_place(args[0], name.startswith(_CLAMPS))
        elif name in ("cross_entropy", "nll_loss") and len(args) > 1 and args[0].requires_grad:
            args = (args[0], recorder.injector.labels(args[1], kwargs.get("ignore_index", -100)), *args[2:])
        result = func(*args, **kwargs)
        if recorder.averages and not (recorder.in_backward or (self.module_depth and torch.is_grad_enabled())):
            with unobserved():
                recorder.averages.operation(name, args, kwargs, result)
        return self.made(name, args, kwargs, result)

    def made(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        is_scalar = isinstance(result, torch.Tensor) and result.requires_grad and result.numel() == 1
        if is_scalar and _builds_graph(self.recorder):
            return self.recorder.scalar_made(name, args, kwargs, result)
        return result


_run: _Run | None = None


def activate(plan: Plan) -> None:
    global _run
    _run = _Run(plan)
    redirect.configure(plan.redirect, plan.pretend)
    collectives.activate(_run.recorder)
    ending.on_finish(_run.recorder.finish)
    ending.before_finish(lambda: plan.mark("pretended") if redirect.pretended() else None)
    _run.recorder.origin.start_before(0)
    _run.recorder.graphs.attach()
    _run.__enter__()  # type: ignore[no-untyped-call]


def install() -> None:
    redirect.install()
    collectives.install()
    frameworks.install()
    for patch in (_patch_modules, _patch_autograd, _patch_optimizers, _patch_scaler, _patch_clipping, _patch_data):
        patch()


def _hook(owner: Any, name: str, *aliases: Any) -> Callable[[Function], None]:
    """Like `around`, for `replacement(run, original, ...)`, which is called only in the thread of an active run."""

    def patch(replacement: Function) -> None:
        @around(owner, name, *aliases)
        def if_active(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            run = _run
            if run is None or run.recorder.channel.closed:
                return original(*args, **kwargs)
            if run.thread != threading.get_ident() and not run.recorder.in_backward:
                return original(*args, **kwargs)
            return replacement(run, original, *args, **kwargs)

    return patch


def _patch_modules() -> None:
    def build(run: _Run, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        run.recorder.models.built(module)

    for name in ("__init__", "__setstate__"):
        _hook(torch.nn.Module, name)(build)

    @_hook(torch.nn.Module, "_call_impl")
    def call(run: _Run, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = run.recorder
        recorder.recomputed |= recorder.in_backward and torch.is_grad_enabled()
        if run.module_depth == 0 and not recorder.models.has_parameters(module):
            return original(module, *args, **kwargs)  # A transform, a metric or a criterion begins no batch.
        if run.module_depth == 0 and _builds_graph(recorder):
            swaps = recorder.module_called(module, list(losses.tensors_in((args, kwargs), depth=4)))
            recorder.origin.start_before(recorder.batch.number if recorder.batch else 0)
            if swaps:
                args = tuple(swaps.get(id(arg), arg) for arg in args)
                kwargs = {key: swaps.get(id(arg), arg) for key, arg in kwargs.items()}
        buffers = None
        if recorder.batch is None and run.module_depth == 0 and module.training and _can_read_values():
            with unobserved():
                buffers = recorder.models.measure(module)
        run.module_depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            run.module_depth -= 1
        if buffers:
            with unobserved():
                recorder.models.moved(module, buffers)
        batch = recorder.batch
        if (
            recorder.injector.awaits_modules
            and batch
            and (recorder.in_backward or not (batch.backward_passes or batch.hits))
        ):
            return recorder.injector.activation(module, output)
        return output


def _patch_autograd() -> None:
    @_hook(torch.autograd, "backward")
    def backward(run: _Run, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(original, tensors, *args, **kwargs)
        if run.recorder.in_backward:  # Reentrant checkpointing.
            run.recorder.recomputed = True
            call()
            return
        with unobserved():
            run.steps.end_clamping()
        BackwardPass(run.recorder, list(losses.tensors_in(tensors))).run(call)
        run.recorder.origin.start_before(run.recorder.batch.number + 1 if run.recorder.batch else 0)

    def recompute(run: _Run, original: Function, /, *args: Any, **kwargs: Any) -> None:
        run.recorder.recomputed = True
        original(*args, **kwargs)

    after_import(
        "torch.utils.checkpoint",
        lambda module: _hook(getattr(module, "_recomputation_hook", None), "__enter__")(recompute),
    )

    # A class method, written in Python or, in newer versions, in C++.
    apply = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply_and_tag(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        result = apply.__get__(None, cls)(*args, **kwargs)
        return result if _run is None else _run.made(cls.__name__, args, kwargs, result)

    torch.autograd.Function.apply = classmethod(apply_and_tag)  # type: ignore[assignment,method-assign]

    # torch.func refuses to run under hooks on saved tensors, so ours step aside.
    aside: list[bool] = []

    @_hook(torch._C._autograd, "_saved_tensors_hooks_disable")
    def disable(run: _Run, original: Function, *args: Any) -> None:
        if not aside:
            aside.append(True)
            run.recorder.graphs.detach()
        original(*args)

    @_hook(torch._C._autograd, "_saved_tensors_hooks_enable")
    def enable(run: _Run, original: Function) -> None:
        original()
        if aside:
            aside.clear()
            run.recorder.graphs.attach()


def _patch_optimizers() -> None:
    patched: set[type] = set()

    def step(run: _Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return run.steps.step(original, *args, **kwargs)

    def zero_grad(run: _Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.cleared_at = sites.here()
        return original(*args, **kwargs)

    for owner in (torch.optim.Optimizer, torch.nn.Module):
        _hook(owner, "zero_grad")(zero_grad)

    @_hook(torch.optim.lr_scheduler.LRScheduler, "step")
    def schedule(run: _Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.scheduled_at = sites.here() if run.recorder.batch else None
        return original(*args, **kwargs)

    @_hook(torch.optim.Optimizer, "__init__")
    def construct(run: _Run, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        run.recorder.optimizers.append(weakref.ref(optimizer))
        if type(optimizer) not in patched:
            patched.add(type(optimizer))
            _hook(type(optimizer), "step")(step)


def _patch_scaler() -> None:
    scaler_class = torch.amp.GradScaler  # type: ignore[attr-defined]

    @_hook(scaler_class, "__init__")
    def construct(run: _Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler._enabled:
            run.recorder.scalers.built(scaler)

    @_hook(scaler_class, "load_state_dict")
    def load(run: _Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler._enabled:
            run.recorder.scalers.loaded(scaler)

    @_hook(scaler_class, "scale")
    def scale(run: _Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled:
            run.recorder.scalers.scales(scaler)
        return original(scaler, *args, **kwargs)

    @_hook(scaler_class, "unscale_")
    def unscale(run: _Run, original: Function, scaler: Any, optimizer: Any) -> Any:
        run.steps.unscales(scaler, optimizer)
        return original(scaler, optimizer)

    @_hook(scaler_class, "step")
    def step(run: _Run, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, scaler, optimizer, *args, **kwargs)
        if not scaler._enabled:
            return call()
        run.steps.unscales(scaler, optimizer)
        return run.steps.scaler_step(call, optimizer)


def _patch_clipping() -> None:
    def clip(run: _Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments["parameters"]
        parameters = bound.arguments["parameters"] = [given] if isinstance(given, torch.Tensor) else list(given)
        by_norm = "max_norm" in bound.arguments
        limit = float(bound.arguments["max_norm" if by_norm else "clip_value"])
        return run.steps.clip(lambda: original(*bound.args, **bound.kwargs), parameters, limit, by_norm)

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _hook(torch.nn.utils, name, torch.nn.utils.clip_grad)(clip)
    _hook(torch.nn.utils, "clip_grads_with_norm_")(clip)


def _patch_data() -> None:
    loaders = torch.utils.data.dataloader
    passes = itertools.count()

    @_hook(loaders.DataLoader, "__iter__")
    def iterate(run: _Run, original: Function, loader: Any) -> Any:
        iterator = original(loader)
        iterator._misstep_pass = (id(loader.dataset), next(passes))
        iterator._misstep_yielded = 0
        return iterator

    @_hook(loaders._BaseDataLoaderIter, "__next__")
    def draw(run: _Run, original: Function, iterator: Any) -> Any:
        if torch.is_grad_enabled() and run.recorder.injector.ends_data():
            raise StopIteration
        # A data set may call modules of its own, and runs ahead of the batches.
        run.module_depth += 1
        try:
            item = original(iterator)
        except StopIteration:
            if hasattr(iterator, "_misstep_pass"):
                run.recorder.epochs.ran_out(iterator._misstep_pass[0])
            raise
        finally:
            run.module_depth -= 1
        if hasattr(iterator, "_misstep_pass"):
            if torch.is_grad_enabled():
                dataset, number = iterator._misstep_pass
                run.recorder.epochs.drew(dataset, number, iterator._misstep_yielded)
            iterator._misstep_yielded += 1
        return item

    @_hook(torch, "save")
    def save(run: _Run, original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, f, *args, **kwargs)
        if run.recorder.batch is not None and not hasattr(f, "getbuffer"):
            with unobserved():
                nonfinite = sum(summaries.count_nonfinite(tensor) for tensor in losses.tensors_in(obj, depth=5))
                run.recorder.close_windows()
            run.recorder.injector.saved(f)
            run.recorder.checkpoints.saved(f, nonfinite, sites.here())
