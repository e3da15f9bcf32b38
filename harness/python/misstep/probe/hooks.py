"""Subscribes the recorder to PyTorch: once, at its import, and to no effect until a run is activated."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import torch
from torch import nn

from misstep import devices, sites
from misstep.attach import cuda_on_cpu, dynamo, frameworks, libraries, python, pytorch
from misstep.attach.points import Function, arguments_of
from misstep.probe import active, backward, collectives, data_hooks, ending, losses, save_hooks
from misstep.probe.active import hook, if_active
from misstep.probe.buffers import InBackward
from misstep.probe.compiled import hooks as compiled
from misstep.probe.plan import Plan
from misstep.probe.run import Run, builds_graph, can_read_values
from misstep.probe.sharded import hooks as sharded_hooks
from misstep.probe.tracked_optimizer import is_pytorchs_own
from misstep.probe.unobserved import unobserved

_STOCK_LAYERS = {nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh}
_HOOKS_OF_ALL_MODULES = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


def activate(plan: Plan) -> None:
    run = active.run = Run(plan)
    cuda_on_cpu.configure(plan.redirect, plan.pretend)
    collectives.activate(run.recorder)
    ending.on_finish(run.recorder.finish)
    ending.before_finish(lambda: run.recorder.operations.save(run.recorder.channel.rank))
    ending.before_finish(lambda: plan.mark("pretended") if cuda_on_cpu.pretended() else None)
    ending.before_finish(lambda: plan.mark("too-few-gpus") if _lacks_gpus() else None)
    # A GPU's own thread has no line of the script's on its stack, and holds on to a failed pass's graph for a while.
    torch._C._set_multithreading_enabled(False)
    if devices.most():
        devices.prefer_deterministic_algorithms()
    run.recorder.comes_next(0)
    compiled.activate(run)
    run.recorder.graphs.attach()
    run.__enter__()  # type: ignore[no-untyped-call]


def _lacks_gpus() -> bool:
    """Whether there are some, and fewer than ranks."""
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), active.run.recorder.channel.ranks if active.run else 1)
    return ranks > 1 and 0 < devices.most() < ranks


def install() -> None:
    frameworks.install_cuda_on_cpu()
    collectives.install()
    compiled.install()
    sharded_hooks.install()
    data_hooks.install()
    save_hooks.install()
    _follow_modules()
    _follow_autograd()
    _follow_optimizers()
    _follow_scalers()
    _follow_clipping()
    _follow_metrics()
    _follow_setup()


def _follow_setup() -> None:
    @hook(python.THREAD_START, pytorch.LOADER_ITER, pytorch.OPTIMIZER_INIT)
    def before(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if run.recorder.batch is None:
            with unobserved():
                run.recorder.moments.in_setup()
        return original(*args, **kwargs)


def _is_stock_layer(module: torch.nn.Module) -> bool:
    """Its call runs nothing of the script's, and makes no loss."""
    if type(module) not in _STOCK_LAYERS or any(_HOOKS_OF_ALL_MODULES):
        return False
    own = vars(module)
    return not (own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own)


def _follow_modules() -> None:
    @hook(*pytorch.MODULE_BUILT)
    def build(run: Run, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        run.recorder.models.built(module)

    def call(run: Run, original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = run.recorder
        recorder.recomputed |= recorder.in_backward and torch.is_grad_enabled()
        if run.module_depth == 0 and not recorder.models.has_parameters(module):
            return original(module, *args, **kwargs)  # A transform, a metric or a criterion begins no batch.
        if run.module_depth == 0 and builds_graph(recorder):
            swaps = recorder.module_called(module, losses.inputs_of(args, kwargs))
            recorder.comes_next(recorder.batch.number if recorder.batch else 0)
            if swaps:
                args = tuple(swaps.get(id(arg), arg) for arg in args)
                kwargs = {key: swaps.get(id(arg), arg) for key, arg in kwargs.items()}
        buffers = None
        is_outermost = run.module_depth == 0 and not recorder.in_backward and can_read_values()
        if is_outermost:
            recorder.whole_run.call_begins(args, kwargs)
        if recorder.batch is None and is_outermost and module.training:
            with unobserved():
                buffers = recorder.models.measure(module)
        run.module_depth += 1
        try:
            enter = functools.partial(compiled.call_model, run, original) if run.module_depth == 1 else original
            output = enter(module, *args, **kwargs)
        finally:
            run.module_depth -= 1
        if buffers:
            with unobserved():
                recorder.models.moved(module, buffers)
        batch = recorder.batch
        if is_outermost:
            recorder.whole_run.call_ended(module, args, kwargs, output, batch)
        if (
            recorder.injector.awaits_modules
            and batch
            and (recorder.in_backward or not (batch.backward_passes or batch.hits))
        ):
            return recorder.injector.activation(module, output)
        return output

    @pytorch.MODULE_CALL_IMPL.wrap
    def wrap(original: Function) -> Function:
        followed = if_active(call)

        def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Most calls are of inner modules, which matter only while a fault waits for one.
            if active.run is not None and (not active.run.module_depth or active.run.recorder.injector.awaits_modules):
                return followed(original, module, *args, **kwargs)
            if active.run is None or not _is_stock_layer(module) or not active.run.step_aside():
                return original(module, *args, **kwargs)
            try:
                return original(module, *args, **kwargs)
            finally:
                active.run.come_back()

        return call_module


def _follow_autograd() -> None:
    @hook(pytorch.BACKWARD)
    def run_backward(run: Run, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(original, tensors, *args, **kwargs)
        if run.recorder.in_backward:  # Reentrant checkpointing, or a pipeline's stage.
            run.recorder.recomputed |= torch._C._current_graph_task_id() != -1
            call()
            return
        with unobserved():
            run.steps.end_clamping()
        with run.aside(), compiled.in_backward():
            backward.backward(run.recorder, list(losses.tensors_in(tensors)), call)
        run.recorder.comes_next(run.recorder.batch.number + 1 if run.recorder.batch else 0)

    @hook(pytorch.BACKWARD_ENGINE)
    def engine(run: Run, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Newer versions take every mode off the stack on the way here."""
        is_seen = any(isinstance(mode, InBackward) for mode in torch.overrides._get_current_function_mode_stack())  # type: ignore[no-untyped-call]
        if is_seen or not (run.recorder.in_backward and run.recorder.followed):
            return original(*args, **kwargs)
        with InBackward(run.recorder.followed):
            return original(*args, **kwargs)

    @hook(pytorch.RECOMPUTE)
    def recompute(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> None:
        run.recorder.recomputed = True
        original(*args, **kwargs)

    @pytorch.FUNCTION_APPLY.around
    def apply(original: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if active.run is None or dynamo.is_tracing():
            return original(cls, *args, **kwargs)
        inference = active.run.recorder.optimizers.inference
        inference.last_collective = None
        result = original(cls, *args, **kwargs)
        if inference.is_open:
            inference.function_applied(result)
        return active.run.made(cls.__name__, args, kwargs, result)

    def saved_tensors(read: Function) -> Any:
        return read() if active.run is None else active.run.recorder.graphs.with_own_parameters(read)

    pytorch.around_saved_tensors(saved_tensors)

    # torch.func refuses to run under hooks on saved tensors, so ours step aside.
    aside: list[bool] = []

    @hook(pytorch.SAVED_TENSOR_HOOKS_DISABLE)
    def disable(run: Run, original: Function, *args: Any) -> None:
        if not aside:
            aside.append(True)
            run.recorder.graphs.detach()
        original(*args)

    @hook(pytorch.SAVED_TENSOR_HOOKS_ENABLE)
    def enable(run: Run, original: Function) -> None:
        original()
        if aside:
            aside.clear()
            run.recorder.graphs.attach()


def _follow_optimizers() -> None:
    followed: set[type] = set()

    def step(run: Run, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A closure or a hook runs the script's own code.
        hooks = any(vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
        is_plain = is_pytorchs_own(optimizer) and not (hooks or any(map(callable, (*args, *kwargs.values()))))
        with run.aside() if is_plain else contextlib.nullcontext():
            return run.steps.step(original, optimizer, *args, **kwargs)

    @hook(*pytorch.ZERO_GRAD)
    def zero_grad(run: Run, original: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.cleared_at = sites.here()
        with run.aside():
            run.recorder.optimizers.cleared(owner)
            return original(owner, *args, **kwargs)

    @hook(pytorch.SCHEDULER_STEP)
    def schedule(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.scheduled_at = sites.here() if run.recorder.batch else None
        return original(*args, **kwargs)

    @hook(pytorch.OPTIMIZER_INIT)
    def construct(run: Run, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        run.recorder.optimizers.built(optimizer)
        run.recorder.whole_run.learning.built(optimizer)
        kind: type = type(optimizer)
        if kind not in followed:
            followed.add(kind)
            hook(pytorch.step_of(kind))(step)


def _follow_scalers() -> None:
    @hook(pytorch.SCALER_INIT)
    def construct(run: Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler._enabled:
            run.recorder.scalers.built(scaler)

    @hook(pytorch.SCALER_LOAD)
    def load(run: Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler._enabled:
            run.recorder.scalers.loaded(scaler)

    @hook(pytorch.SCALER_SCALE)
    def scale(run: Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled:
            run.recorder.scalers.scales(scaler)
        return original(scaler, *args, **kwargs)

    @hook(pytorch.SCALER_UNSCALE)
    def unscale(run: Run, original: Function, scaler: Any, optimizer: Any) -> Any:
        run.steps.unscales(scaler, optimizer)
        return original(scaler, optimizer)

    @hook(pytorch.SCALER_STEP)
    def step(run: Run, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, scaler, optimizer, *args, **kwargs)
        if not scaler._enabled:
            return call()
        run.steps.unscales(scaler, optimizer)
        return run.steps.scaler_step(call, optimizer)


def _follow_clipping() -> None:
    @hook(*pytorch.CLIPS)
    def clip(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments["parameters"]
        parameters = bound.arguments["parameters"] = [given] if isinstance(given, torch.Tensor) else list(given)
        by_norm = "max_norm" in bound.arguments
        limit = float(bound.arguments["max_norm" if by_norm else "clip_value"])
        with run.aside():
            return run.steps.clip(lambda: original(*bound.args, **bound.kwargs), parameters, limit, by_norm)


def _follow_metrics() -> None:
    @hook(libraries.SCIKIT_LEARN_PAIRS)
    def pairs(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.whole_run.evaluations.scored_outside()
        return original(*args, **kwargs)
