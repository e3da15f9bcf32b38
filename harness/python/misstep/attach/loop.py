"""Tells a listener of a training loop's main moments. Nothing here runs for each operation, so it suits a real run."""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from misstep import devices
from misstep.attach import deepspeed, frameworks, indices, pytorch
from misstep.attach.points import Function


@dataclass
class Call:
    """A call of a module from outside any module, or of a framework's training step."""

    model: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType
    #: A framework's objects that count steps and epochs. None for a module's call.
    counters: list[Any] | None = None


class Listener(Protocol):
    def on_call(self, call: Call) -> None:
        """May replace the call's arguments."""

    def on_fetch(self, batch: Any, indices: Any, dataset: Any) -> None:
        """A data loader has given the script a batch. `indices`: what its sampler asked of `dataset`, if known."""

    def on_read(self, caller: FrameType, is_test: bool) -> None:
        """The script has turned a tensor into a Python value, as it must to test its loss. `is_test`: into a bool."""

    def on_scale(self, scaler: Any, loss: Any) -> None: ...
    def before_backward(self, losses: list[torch.Tensor], caller: FrameType) -> None: ...
    def after_backward(self, error: Exception | None) -> None: ...
    def before_scale_update(self, scaler: Any) -> None: ...
    def before_step(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None: ...
    def after_step(self, optimizer: torch.optim.Optimizer) -> None: ...
    def on_exit(self, traceback: TracebackType | None) -> None: ...

    def on_capture(self) -> None:
        """In place of any of the above while a CUDA graph is captured, when no tensor can be read."""

    def on_error(self, error: Exception) -> None:
        """One of the above has raised."""

    #: While false, the listener is not called.
    @property
    def listening(self) -> bool: ...


def has_overflowed(scaler: Any) -> bool:
    """For `before_scale_update`."""
    if isinstance(scaler, deepspeed.LossScale):
        return scaler.has_overflowed()
    flags = [state["found_inf_per_device"] for state in scaler._per_optimizer_states.values()]
    return any(flag.item() for devices in flags for flag in devices.values())


def subscribe(listener: Listener) -> None:
    _Subscription(listener).install()


class _Subscription:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        #: Inside a module, a backward pass or the listener itself, where no batch begins.
        self._inside = False
        self._in_backward = False
        self._in_zero_step = False  # It calls the optimizer that it wraps once for each group, or not at all.

    def install(self) -> None:
        pytorch.MODULE_CALL.wrap(self._wrap_module_call)
        pytorch.BACKWARD.wrap(self._wrap_backward)
        pytorch.SCALER_SCALE.wrap(self._wrap_scale)
        pytorch.SCALER_UPDATE.wrap(self._wrap_scale_update)
        deepspeed.SCALE_LOSS.around(self._scale_in_zero)
        for point in deepspeed.ZERO_STEPS:
            point.around(self._step_zero)
        indices.install()
        pytorch.LOADER_NEXT.wrap(self._wrap_loader)
        for point in (pytorch.TENSOR_TEST, *pytorch.TENSOR_READS):
            point.wrap(functools.partial(self._wrap_read, is_test=point is pytorch.TENSOR_TEST))
        for point, find in frameworks.TRAINING_STEPS.items():
            point.wrap(functools.partial(self._wrap_training_step, find=find))
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(lambda: self._tell(self._listener.on_exit, getattr(sys, "last_traceback", None)))

    def _tell(self, method: Callable[..., None], *arguments: Any) -> None:
        if not self._listener.listening:
            return
        was_inside, self._inside = self._inside, True
        try:
            self._listener.on_capture() if devices.is_capturing() else method(*arguments)
        except Exception as error:
            self._listener.on_error(error)
        finally:
            self._inside = was_inside

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or self._in_zero_step):
            self._tell(self._listener.before_step, optimizer, sys._getframe(1))

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or self._in_zero_step):
            self._tell(self._listener.after_step, optimizer)

    def _scale_in_zero(self, original: Function, zero: Any, loss: Any) -> Any:
        if scale := deepspeed.LossScale.of(zero):
            self._tell(self._listener.on_scale, scale, loss)
        return original(zero, loss)

    def _step_zero(self, original: Function, zero: Any, /, *args: Any, **kwargs: Any) -> Any:
        scale = deepspeed.LossScale.of(zero)
        self._tell(self._listener.before_step, zero.optimizer, sys._getframe(1))
        self._in_zero_step = True
        try:
            result = original(zero, *args, **kwargs)
        finally:
            self._in_zero_step = False
        self._tell(self._listener.after_step, zero.optimizer)
        if scale:
            self._tell(self._listener.before_scale_update, scale)
        return result

    def _wrap_module_call(self, original: Function) -> Function:
        def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._inside or torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            call = Call(module, args, kwargs, sys._getframe(1))
            self._tell(self._listener.on_call, call)
            self._inside = True
            try:
                return original(module, *call.args, **call.kwargs)
            finally:
                self._inside = False

        return call_module

    def _wrap_training_step(self, original: Function, find: Callable[[Any], Any]) -> Function:
        def training_step(framework: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                model, counters = find(framework)
            except AttributeError:
                # Another release of the framework. Its batches begin at the model's call, as a plain loop's do.
                return original(framework, *args, **kwargs)
            call = Call(model, args, kwargs, sys._getframe(1), counters)
            self._tell(self._listener.on_call, call)
            return original(framework, *call.args, **call.kwargs)

        return training_step

    def _wrap_backward(self, original: Function) -> Function:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # Reentrant checkpointing starts a backward pass within a backward pass.
            if self._in_backward or torch.compiler.is_compiling():
                return original(tensors, *args, **kwargs)
            given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
            losses = [loss for loss in given if isinstance(loss, torch.Tensor) and loss.requires_grad]
            self._tell(self._listener.before_backward, losses, sys._getframe(1))
            was_inside, self._inside, self._in_backward = self._inside, True, True
            try:
                result = original(tensors, *args, **kwargs)
            except Exception as error:
                self._tell(self._listener.after_backward, error)
                raise
            finally:
                self._inside, self._in_backward = was_inside, False
            self._tell(self._listener.after_backward, None)
            return result

        return backward

    def _wrap_scale(self, original: Function) -> Function:
        def scale(scaler: Any, outputs: Any) -> Any:
            if scaler.is_enabled() and not torch.compiler.is_compiling():
                self._tell(self._listener.on_scale, scaler, outputs)
            return original(scaler, outputs)

        return scale

    def _wrap_scale_update(self, original: Function) -> Function:
        def update(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            if scaler.is_enabled() and not torch.compiler.is_compiling():
                self._tell(self._listener.before_scale_update, scaler)
            return original(scaler, *args, **kwargs)

        return update

    def _wrap_loader(self, original: Function) -> Function:
        def fetch(iterator: Any) -> Any:
            batch = original(iterator)
            self._tell(self._listener.on_fetch, batch, indices.last(iterator), iterator._dataset)
            return batch

        return fetch

    def _wrap_read(self, original: Function, is_test: bool) -> Function:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self._inside and not torch.compiler.is_compiling():
                self._tell(self._listener.on_read, sys._getframe(1), is_test)
            return original(tensor, *args, **kwargs)

        return read
