"""Shows the protector each update at the moment that its gradient is final."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from misstep import devices
from misstep.attach import deepspeed, pytorch, sharding
from misstep.attach.points import Function
from misstep.protection.protector import OutOfPatience
from misstep.protection.shield import Shield
from misstep.shards import registry


class _Skipped(BaseException):
    """Leaves a step from inside its closure, with the closure's result."""


class Steps:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._scaler: Any = None  # While it steps.
        self._steps = 0
        self._depth = 0  # One optimizer's step may call another's.
        self._in_closure = False
        self._is_skipped = False  # The step that is under way.
        self._can_leave = False  # It is one that `_skippable` has wrapped.

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._step_begins)
        register_optimizer_step_post_hook(self._step_ended)
        pytorch.OPTIMIZER_HOOKS.around(lambda original, step: original(self._skippable(step)))
        pytorch.SCALER_STEP.around(self._scaler_step)
        pytorch.TOTAL_NORM.around(self._total_norm)
        sharding.FSDP1_CLIP.around(self._clip_shards)
        for point in deepspeed.ZERO_STEPS:
            point.around(self._step_zero)

    def backward_begins(self) -> None:
        if not self._in_closure:  # A step that has raised has not ended.
            self._depth = 0
            self._shield.protector.hidden.forget()

    def _skippable(self, step: Function) -> Function:
        """PyTorch's optimizers pass over a parameter without a gradient. Another may raise, or count the step."""
        if getattr(step, "__module__", "").startswith("torch.optim."):
            return step

        @functools.wraps(step)
        def unless_skipped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._depth != 1:
                return step(*args, **kwargs)
            self._can_leave = True
            try:
                return None if self._is_skipped else step(*args, **kwargs)
            except _Skipped as skipped:
                self._depth = 1
                return skipped.args[0]
            finally:
                self._can_leave = False

        return unless_skipped

    def _step_begins(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._steps += 1
        self._depth += 1
        self._is_skipped &= self._depth > 1
        if not self._shield.is_up or self._depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._judge(optimizer)
        is_judged = False

        # L-BFGS calls it again after it has moved the weights. What it does with those gradients is its own affair.
        @functools.wraps(closure)
        def judged(*closure_args: Any, **closure_kwargs: Any) -> Any:
            nonlocal is_judged
            self._in_closure = True
            try:
                loss = closure(*closure_args, **closure_kwargs)
            except BaseException:
                self._depth = 0
                raise
            finally:
                self._in_closure = False
            if is_judged:
                self._shield.do(self._shield.protector.step_goes_on)
            else:
                is_judged = True
                self._judge(optimizer)
                if self._is_skipped and self._can_leave:
                    raise _Skipped(loss)
            return loss

        return (args, {**kwargs, "closure": judged}) if "closure" in kwargs else ((args[0], judged, *args[2:]), kwargs)

    def _judge(self, optimizer: torch.optim.Optimizer) -> None:
        if devices.is_capturing():
            return self._shield.sees_capture()
        if torch._C._current_graph_task_id() != -1:
            return self._shield.stand_aside("its optimizer steps inside the backward pass")
        try:
            self._is_skipped = bool(self._shield.do(self._shield.protector.step_begins, optimizer, self._scaler))
        except OutOfPatience:  # A notebook lives on.
            self._depth = 0
            raise

    def _step_ended(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._depth = max(self._depth - 1, 0)
            if self._depth == 0:
                self._shield.do(self._shield.protector.hidden.put_back)

    def _scaler_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled() or torch.compiler.is_compiling():
            return original(scaler, optimizer, *args, **kwargs)
        steps, self._scaler = self._steps, scaler
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler = None
        if self._steps == steps and self._shield.do(_has_overflowed, scaler, optimizer):
            self._shield.do(self._shield.protector.overflowed, optimizer, scaler)
        return result

    def _step_zero(self, original: Function, zero: Any, /, *args: Any, **kwargs: Any) -> Any:
        zero.overflow = False  # Outside fp16 nothing else would take back that of the last skip.
        partitions, protector = registry.partitions_of(zero), self._shield.protector
        if partitions is None or not self._shield.is_up:
            return original(zero, *args, **kwargs)
        try:
            self._shield.do(partitions.gather)
            is_skipped = self._shield.do(protector.step_begins, zero.optimizer, deepspeed.LossScale.of(zero))
        finally:
            partitions.release()
            protector.hidden.put_back()
        self._depth = 1
        try:
            with deepspeed.as_overflow(zero) if is_skipped else contextlib.nullcontext():
                return original(zero, *args, **kwargs)
        finally:
            self._depth = 0

    def _total_norm(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        norm = original(tensors, *args, **kwargs)
        if isinstance(tensors, list) and tensors and not torch.compiler.is_compiling():
            self._shield.do(self._shield.protector.norm_taken, tensors[0], norm)
        return norm

    def _clip_shards(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm = original(model, *args, **kwargs)
        if (first := next((each.grad for each in model.parameters() if each.grad is not None), None)) is not None:
            self._shield.do(self._shield.protector.norm_taken, first, norm)
        return norm


def _has_overflowed(scaler: Any, optimizer: Any) -> bool:
    """Otherwise the optimizer was called, and is one that has no hooks."""
    return any(map(bool, scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()))
