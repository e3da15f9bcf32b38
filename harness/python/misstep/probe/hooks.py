"""Subscribes the recorder to PyTorch: once, at its import, and to no effect until a run is activated."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from misstep import devices, sites
from misstep.attach import cuda_on_cpu, frameworks, indices, libraries, python, pytorch
from misstep.attach.points import Function, Point, arguments_of
from misstep.probe import collectives, ending, losses
from misstep.probe.backward import BackwardPass
from misstep.probe.buffers import InBackward
from misstep.probe.plan import Plan
from misstep.probe.run import Run, builds_graph, can_read_values
from misstep.probe.tracked_optimizer import is_pytorchs_own
from misstep.probe.unobserved import aside, unobserved
from misstep.probe.whole_run import workers

_STOCK_LAYERS = {nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh}
_HOOKS_OF_ALL_MODULES = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)

_run: Run | None = None


def activate(plan: Plan) -> None:
    global _run
    _run = Run(plan)
    cuda_on_cpu.configure(plan.redirect, plan.pretend)
    collectives.activate(_run.recorder)
    ending.on_finish(_run.recorder.finish)
    ending.before_finish(lambda: plan.mark("pretended") if cuda_on_cpu.pretended() else None)
    ending.before_finish(lambda: plan.mark("too-few-gpus") if _lacks_gpus() else None)
    # A GPU's own thread has no line of the script's on its stack, and holds on to a failed pass's graph for a while.
    torch._C._set_multithreading_enabled(False)
    if devices.most():
        devices.prefer_deterministic_algorithms()
    _run.recorder.origin.start_before(0)
    _run.recorder.graphs.attach()
    _run.__enter__()  # type: ignore[no-untyped-call]


def _lacks_gpus() -> bool:
    """Whether there are some, and fewer than ranks."""
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), _run.recorder.channel.ranks if _run else 1)
    return ranks > 1 and 0 < devices.most() < ranks


def install() -> None:
    frameworks.install_cuda_on_cpu()
    collectives.install()
    _refuse_sharding()
    _follow_modules()
    _follow_autograd()
    _follow_optimizers()
    _follow_scalers()
    _follow_clipping()
    _follow_data()
    _shorten_data()
    _follow_saves()
    _follow_metrics()
    _follow_setup()


def _refuse_sharding() -> None:
    """No rank would hold the whole gradient, which the ledger must see."""

    def give_up(what: str, /, *args: Any, **kwargs: Any) -> None:
        ending.give_up(f"the script uses {what} (at {sites.here()}), which the probe cannot follow")

    for point, what in frameworks.SHARDING.items():
        point.around(functools.partial(give_up, what))


def _if_active(replacement: Function) -> Function:
    """`replacement(run, original, ...)` is called only in the thread of an active run."""

    def if_active(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run = _run
        if run is None or run.recorder.channel.closed:
            return original(*args, **kwargs)
        if run.thread != threading.get_ident() and not run.recorder.in_backward:
            return original(*args, **kwargs)
        if torch.is_grad_enabled() and devices.is_capturing():
            ending.give_up(f"the script captures a CUDA graph (at {sites.here()}), whose replays the probe cannot see")
        return replacement(run, original, *args, **kwargs)

    return if_active


def _hook(*points: Point) -> Callable[[Function], None]:
    def subscribe(replacement: Function) -> None:
        for point in points:
            point.around(_if_active(replacement))

    return subscribe


def _follow_setup() -> None:
    @_hook(python.THREAD_START, pytorch.LOADER_ITER, pytorch.OPTIMIZER_INIT)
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
    @_hook(*pytorch.MODULE_BUILT)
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
            recorder.origin.start_before(recorder.batch.number if recorder.batch else 0)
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
            output = original(module, *args, **kwargs)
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
        followed = _if_active(call)

        def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Most calls are of inner modules, which matter only while a fault waits for one.
            if _run is not None and (not _run.module_depth or _run.recorder.injector.awaits_modules):
                return followed(original, module, *args, **kwargs)
            if _run is None or not _is_stock_layer(module) or not _run.step_aside():
                return original(module, *args, **kwargs)
            try:
                return original(module, *args, **kwargs)
            finally:
                _run.come_back()

        return call_module


def _follow_autograd() -> None:
    @_hook(pytorch.BACKWARD)
    def backward(run: Run, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(original, tensors, *args, **kwargs)
        if run.recorder.in_backward:  # Reentrant checkpointing.
            run.recorder.recomputed = True
            call()
            return
        with unobserved():
            run.steps.end_clamping()
        with run.aside():
            BackwardPass(run.recorder, list(losses.tensors_in(tensors))).run(call)
        run.recorder.origin.start_before(run.recorder.batch.number + 1 if run.recorder.batch else 0)

    @_hook(pytorch.BACKWARD_ENGINE)
    def engine(run: Run, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Newer versions take every mode off the stack on the way here."""
        is_seen = any(isinstance(mode, InBackward) for mode in torch.overrides._get_current_function_mode_stack())  # type: ignore[no-untyped-call]
        if is_seen or not (run.recorder.in_backward and run.recorder.followed):
            return original(*args, **kwargs)
        with InBackward(run.recorder.followed):
            return original(*args, **kwargs)

    @_hook(pytorch.RECOMPUTE)
    def recompute(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> None:
        run.recorder.recomputed = True
        original(*args, **kwargs)

    @pytorch.FUNCTION_APPLY.around
    def apply(original: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        result = original(cls, *args, **kwargs)
        return result if _run is None else _run.made(cls.__name__, args, kwargs, result)

    # torch.func refuses to run under hooks on saved tensors, so ours step aside.
    aside: list[bool] = []

    @_hook(pytorch.SAVED_TENSOR_HOOKS_DISABLE)
    def disable(run: Run, original: Function, *args: Any) -> None:
        if not aside:
            aside.append(True)
            run.recorder.graphs.detach()
        original(*args)

    @_hook(pytorch.SAVED_TENSOR_HOOKS_ENABLE)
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

    @_hook(*pytorch.ZERO_GRAD)
    def zero_grad(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.cleared_at = sites.here()
        with run.aside():
            return original(*args, **kwargs)

    @_hook(pytorch.SCHEDULER_STEP)
    def schedule(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.scheduled_at = sites.here() if run.recorder.batch else None
        return original(*args, **kwargs)

    @_hook(pytorch.OPTIMIZER_INIT)
    def construct(run: Run, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        run.recorder.optimizers.built(optimizer)
        run.recorder.whole_run.learning.built(optimizer)
        kind: type = type(optimizer)
        if kind not in followed:
            followed.add(kind)
            _hook(pytorch.step_of(kind))(step)


def _follow_scalers() -> None:
    @_hook(pytorch.SCALER_INIT)
    def construct(run: Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler._enabled:
            run.recorder.scalers.built(scaler)

    @_hook(pytorch.SCALER_LOAD)
    def load(run: Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler._enabled:
            run.recorder.scalers.loaded(scaler)

    @_hook(pytorch.SCALER_SCALE)
    def scale(run: Run, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled:
            run.recorder.scalers.scales(scaler)
        return original(scaler, *args, **kwargs)

    @_hook(pytorch.SCALER_UNSCALE)
    def unscale(run: Run, original: Function, scaler: Any, optimizer: Any) -> Any:
        run.steps.unscales(scaler, optimizer)
        return original(scaler, optimizer)

    @_hook(pytorch.SCALER_STEP)
    def step(run: Run, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, scaler, optimizer, *args, **kwargs)
        if not scaler._enabled:
            return call()
        run.steps.unscales(scaler, optimizer)
        return run.steps.scaler_step(call, optimizer)


def _follow_clipping() -> None:
    @_hook(*pytorch.CLIPS)
    def clip(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments["parameters"]
        parameters = bound.arguments["parameters"] = [given] if isinstance(given, torch.Tensor) else list(given)
        by_norm = "max_norm" in bound.arguments
        limit = float(bound.arguments["max_norm" if by_norm else "clip_value"])
        with run.aside():
            return run.steps.clip(lambda: original(*bound.args, **bound.kwargs), parameters, limit, by_norm)


def _follow_data() -> None:
    passes = itertools.count()
    indices.install()

    @_hook(pytorch.LOADER_ITER)
    def iterate(run: Run, original: Function, loader: Any) -> Any:
        iterator = original(loader)
        iterator._misstep_pass = (id(loader.dataset), next(passes))
        iterator._misstep_yielded = 0
        iterator._misstep_listed = run.recorder.whole_run.loaders.pass_begins(
            loader, run.recorder.shortening.is_cut(iterator)
        )
        return iterator

    @_hook(pytorch.LOADER_NEXT)
    def draw(run: Run, original: Function, iterator: Any) -> Any:
        recorder = run.recorder
        if torch.is_grad_enabled() and recorder.injector.ends_data():
            raise StopIteration
        is_known = hasattr(iterator, "_misstep_pass")
        # A data set may call modules of its own, and runs ahead of the batches.
        run.module_depth += 1
        aside.value += 1  # What it allocates is the host's.
        try:
            item = original(iterator)
        except StopIteration:
            if is_known:
                recorder.epochs.ran_out(iterator._misstep_pass[0])
                recorder.whole_run.loaders.ran_out(iterator._misstep_listed)
            raise
        finally:
            run.module_depth -= 1
            aside.value -= 1
        if is_known:
            asked = indices.last(iterator)
            dataset, number = iterator._misstep_pass
            if torch.is_grad_enabled():
                recorder.epochs.drew(dataset, number, iterator._misstep_yielded)
            if iterator._misstep_yielded == 0:
                recorder.epochs.measured(dataset, iterator._dataset, asked, recorder.channel.ranks)
            iterator._misstep_yielded += 1
            with unobserved():
                recorder.whole_run.loaders.drew(iterator._misstep_listed, iterator, item, asked)
        return item

    @pytorch.LOADER_FETCH.around
    def fetch(original: Function, fetcher: Any, asked: Any) -> Any:
        if _run is None or not _run.recorder.whole_run.loaders.is_on:
            return original(fetcher, asked)
        return workers.fetch(_run.recorder.plan, functools.partial(original, fetcher, asked), fetcher)


def _shorten_data() -> None:
    """In any thread, since a script may fetch ahead in one of its own."""

    @pytorch.LOADER_LENGTH.around
    def length(original: Function, loader: Any) -> int:
        whole: int = original(loader)
        return whole if _run is None else _run.recorder.shortening.length(loader.dataset, whole)

    @pytorch.LOADER_PASS_LENGTH.around
    def length_of_pass(original: Function, iterator: Any) -> int:
        whole: int = original(iterator)
        return whole if _run is None else _run.recorder.shortening.length(iterator._dataset, whole)

    def begin(original: Function, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if _run is not None:
            _run.recorder.shortening.pass_begins(iterator, loader)
        original(iterator, loader, *args, **kwargs)

    pytorch.LOADER_PASS_INIT.around(begin)
    pytorch.LOADER_RESET.around(begin)

    @pytorch.LOADER_INDEX.around
    def next_index(original: Function, iterator: Any) -> Any:
        if _run is not None:
            _run.recorder.shortening.count_batch(iterator)
        return original(iterator)


def _follow_saves() -> None:
    @_hook(pytorch.SAVE)
    def save(run: Run, original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, f, *args, **kwargs)
        if run.recorder.batch is not None and not hasattr(f, "getbuffer"):
            run.recorder.saved(obj, f)

    @_hook(*frameworks.SAVES)
    def save_by_library(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        contents, path, *_ = arguments_of(original, args, kwargs).arguments.values()
        if run.recorder.batch is None:
            return original(*args, **kwargs)
        # It may write under another name, so a file of this one need never be half written.
        run.recorder.injector.saved(None)
        run.recorder.checkpoints.writing_begins()
        result = original(*args, **kwargs)
        run.recorder.saved(contents, path)
        return result

    @_hook(pytorch.MODULE_STATE)
    def take(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        if run.recorder.batch is not None and len(args) == 1 and "destination" not in kwargs:
            with unobserved():
                run.recorder.whole_run.kept_states.taken(state, run.recorder.batch.number)
        return state

    @_hook(pytorch.MODULE_LOAD)
    def load(run: Run, original: Function, module: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if run.recorder.batch is not None:
            with unobserved():
                run.recorder.whole_run.kept_states.used(state_dict, run.recorder.batch.number, into=module)
        return original(module, state_dict, *args, **kwargs)

    @_hook(python.COPY_FILE)
    def copy(run: Run, original: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
        result = original(src, dst, **kwargs)
        if run.recorder.batch is not None:
            run.recorder.copied(src, dst)
        return result


def _follow_metrics() -> None:
    @_hook(libraries.SCIKIT_LEARN_PAIRS)
    def pairs(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        run.recorder.whole_run.evaluations.scored_outside()
        return original(*args, **kwargs)
