"""Subscribes the recorder to `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from misstep.attach import cuda_on_cpu, dynamo, pytorch
from misstep.attach.points import Function, arguments_of
from misstep.probe import active
from misstep.probe.compiled import traced
from misstep.probe.run import Run
from misstep.probe.whole_run import modes

# The first replays CUDA graphs, which the probe cannot see. The others choose kernels by a clock.
_MODES_LEFT_OUT = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_KERNELS = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")  # As the engine has set it, for all runs.
_OURS = ("probe/", "shards/", "trace/", "sites.py", "devices.py", "imports.py", "attach/")
# `protect` runs under the probe as it does alone.
_TRACED = ("probe/compiled/traced.py", "attach/points.py", "attach/loop.py")


class _State:
    backend: str | None = None  # Of the last call of `torch.compile`.
    stance: Any = None  # The script's own, while a batch is not compiled.


_state = _State()


def install() -> None:
    @dynamo.COMPILE.around
    def choose_mode(original: Function, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") in _MODES_LEFT_OUT:
            kwargs["mode"] = None
        if "triton.cudagraphs" in (kwargs.get("options") or ()):
            kwargs["options"] = {**kwargs["options"], "triton.cudagraphs": False}
        return original(*args, **kwargs)

    @dynamo.OPTIMIZE.around
    def optimize(original: Function, rebuild: Any, /, backend: Any = "inductor", **options: Any) -> Any:
        if _state.backend is None:
            _prepare()
        _state.backend = str(getattr(backend, "compiler_name", None) or getattr(backend, "__name__", backend))
        if active.run is not None:
            activate(active.run)
        return original(rebuild, backend, **{**options, "nopython": False})

    @dynamo.VECTOR_TEST.around
    def test_once(original: Function, instructions: Any, code: str) -> bool:
        """Every run would spend ten seconds on these."""
        name = hashlib.sha256(f"{type(instructions).__name__} {code}".encode()).hexdigest()
        passed = Path(_KERNELS, f"vectors-{name}")
        if not passed.exists() and original(instructions, code):
            passed.parent.mkdir(exist_ok=True)
            passed.touch()
        return passed.exists()

    @dynamo.BACKEND.around
    def compile_graph(original: Function, output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        layers = list(_layers_in(graph))
        compiled = original(output, graph, *args, **kwargs)
        if active.run is not None:
            active.run.recorder.compiler = active.run.recorder.compiler or _state.backend
        followed = active.if_active(functools.partial(_run_graph, layers))
        return lambda *inputs: followed(compiled, *inputs)


def activate(run: Run) -> None:
    """A library may have called `torch.compile` before the run began, as it was imported."""
    if _state.backend is None:
        return
    run.recorder.operations.is_compiled = True
    traced.where.redirects, traced.where.drops_out = cuda_on_cpu.active, not run.recorder.plan.digests_rows
    if run.recorder.plan.compiles:
        run.recorder.plan.mark("compiled")
    else:
        dynamo.set_stance("force_eager")


def call_model(run: Run, original: Function, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Of an outermost module. A fault in one of its layers takes a batch that is not compiled."""
    was_in_model, traced.where.in_model, traced.where.after_loss = traced.where.in_model, True, False
    try:
        if _state.backend is None or run.recorder.in_backward:
            return original(model, *args, **kwargs)
        _compile_again()
        if run.recorder.injector.awaits_modules:
            _state.stance = dynamo.set_stance("force_eager")
            with dynamo.switched_off():
                return original(model, *args, **kwargs)
        if type(model).__module__.startswith("torch.nn.modules."):
            return traced.resume(original, model, *args, **kwargs)
        return original(model, *args, **kwargs)
    finally:
        traced.where.in_model = was_in_model


@contextlib.contextmanager
def in_backward() -> Iterator[None]:
    """What activation checkpointing runs again must be compiled as it was the first time."""
    was_in_model, traced.where.in_model, traced.where.after_loss = traced.where.in_model, True, False
    try:
        yield
    finally:
        traced.where.in_model = was_in_model
        _compile_again()


def _compile_again() -> None:
    if _state.stance is not None:
        dynamo.set_stance(_state.stance)
        _state.stance = None


def _prepare() -> None:
    dynamo.never_trace(_OURS, but=_TRACED)
    dynamo.never_begin_at(inspect.getattr_static(torch.nn.Module, "zero_grad"))  # All of `Point.around` share its code.
    operation = traced.function_mode(Run.__torch_function__)
    Run.__torch_function__ = dynamo.never_begin_at(operation)  # type: ignore[method-assign]
    pytorch.MODULE_CALL_IMPL.wrap(lambda ours: dynamo.never_begin_at(traced.module_call(ours, inspect.unwrap(ours))))


def _layers_in(graph: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The calls that show the mode of dropout and BatchNorm."""
    for part in graph.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if (name := getattr(node.target, "__name__", "")) in modes.OPERATIONS:
                # A rate that changes is an input of the graph.
                args, kwargs = torch.fx.node.map_arg((node.args, dict(node.kwargs)), lambda _: 1)
                is_python = inspect.isfunction(node.target)
                yield name, args, dict(arguments_of(node.target, args, kwargs).arguments if is_python else kwargs)


def _run_graph(layers: list[tuple[str, Any, dict[str, Any]]], run: Run, compiled: Function, /, *inputs: Any) -> Any:
    for layer in layers:
        run.recorder.whole_run.modes.operation(*layer)
    with run.aside():
        outputs = compiled(*inputs)
    evaluations = run.recorder.whole_run.evaluations
    if evaluations.is_following and not run.module_depth:
        evaluations.operation("compiled", inputs, {}, outputs, in_model=False)
    return outputs
