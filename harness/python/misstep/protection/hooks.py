"""Subscribes the protector to PyTorch. A failure of its own makes it stand aside, and never reaches the script."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from misstep import devices
from misstep.attach import frameworks, loop, python, pytorch
from misstep.attach.points import Function, arguments_of
from misstep.protection.followers import Followers
from misstep.protection.protector import OutOfPatience, Protector
from misstep.protection.ranks import Parted, Ranks
from misstep.protection.saves import Saves
from misstep.protection.settings import Settings
from misstep.watch.contents import parameters_of
from misstep.watch.launch import Launch

_without_function_modes: Any = torch._C.DisableTorchFunction
_hooks: Hooks | None = None


def activate(settings: Settings, launch: Launch | None) -> None:
    global _hooks
    if _hooks is None:
        _hooks = Hooks(settings, launch)
        _hooks.install()
    else:
        _hooks.protector.log.sum_up()
        _hooks.begin(settings, launch)


class Hooks:
    def __init__(self, settings: Settings, launch: Launch | None) -> None:
        self._ranks = Ranks()
        self._schedulers: set[type] = set()
        self._scaler: Any = None  # While it steps.
        self._steps = 0
        self._depth = 0  # One optimizer's step may call another's.
        self._in_closure = False
        self._follows_moves = False
        self.begin(settings, launch)

    def begin(self, settings: Settings, launch: Launch | None) -> None:
        if launch is not None:
            launch.note_script()
        self.listening = True
        self.protector = Protector(settings, launch, self._ranks)
        self._followers = Followers()
        self._saves = Saves(self.protector.log, self._weights)

    def install(self) -> None:
        loop.subscribe(self)
        register_optimizer_step_pre_hook(self._step_begins)
        register_optimizer_step_post_hook(self._step_ended)
        pytorch.SCALER_STEP.around(self._scaler_step)
        pytorch.TOTAL_NORM.around(self._total_norm)
        pytorch.AVERAGE_UPDATE.around(self._update_average)
        pytorch.MODULE_LOAD.around(self._load)
        pytorch.DDP_INIT.around(self._wrap_model)
        pytorch.JOIN.around(self._join)
        for point in (pytorch.SAVE, *frameworks.SAVES):
            point.around(self._save)
        for point, what in frameworks.SHARDING.items():
            point.around(functools.partial(self._shard, what))
        atexit.register(lambda: self.protector.log.sum_up())

    def _do(self, work: Callable[..., Any], *arguments: Any, otherwise: Any = None) -> Any:
        if not self.listening:
            return otherwise
        had_grad = torch.is_grad_enabled()
        try:
            with _without_function_modes():
                torch._C._set_grad_enabled(False)  # `no_grad` costs several times as much.
                return work(*arguments)
        except Exception as error:
            self.on_error(error)
            return otherwise
        finally:
            torch._C._set_grad_enabled(had_grad)

    def _stand_aside(self, reason: str) -> None:
        if self.listening:
            self.listening, self.protector.log.is_aside = False, True
            self.protector.hidden.put_back()
            self.protector.log.say(f"the run goes on unprotected: {reason}")

    # What `loop.Listener` asks for.

    def on_error(self, error: Exception) -> None:
        self._stand_aside(str(error) if isinstance(error, Parted) else f"{type(error).__name__}: {error}")

    def on_capture(self) -> None:
        self._stand_aside("it captures a CUDA graph, whose replays cannot be seen")

    def on_call(self, call: loop.Call) -> None:
        if isinstance(call.model, torch.nn.parallel.DistributedDataParallel):
            self._ranks.wrapped(call.model)
        with _without_function_modes():
            self.protector.evidence.called(call)
        # A copy that is made under either of these could not be used outside it.
        if not torch.is_inference_mode_enabled() and torch._C._functorch.peek_interpreter_stack() is None:
            self._do(self.protector.buffers.call_begins, call.model)

    def on_fetch(self, batch: Any, indices: Any, dataset: Any) -> None:
        self._do(self.protector.evidence.batches.on_fetch, batch, indices, dataset)

    def on_read(self, caller: FrameType, is_test: bool) -> None:
        batches = self.protector.evidence.batches
        batches.was_read |= bool(batches.candidates)

    def on_scale(self, scaler: Any, loss: Any) -> None:
        self._do(self.protector.evidence.scaled, loss)

    def before_backward(self, losses: list[torch.Tensor], caller: FrameType) -> None:
        if not self._in_closure:  # A step that has raised has not ended.
            self._depth = 0
            self.protector.hidden.forget()
        passes = self.protector.log.passes
        if passes & (passes - 1) == 0:  # Ever more rarely.
            self._do(self._find_schedulers)
        self._do(self.protector.backward_begins, losses)

    def after_backward(self, error: Exception | None) -> None: ...
    def before_scale_update(self, scaler: Any) -> None: ...
    def before_step(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None: ...
    def after_step(self, optimizer: torch.optim.Optimizer) -> None: ...
    def on_exit(self, traceback: TracebackType | None) -> None: ...

    # The update.

    def _step_begins(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._steps += 1
        self._depth += 1
        if not self.listening or self._depth > 1:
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
                self._do(self.protector.step_goes_on)
            else:
                is_judged = True
                self._judge(optimizer)
            return loss

        return (args, {**kwargs, "closure": judged}) if "closure" in kwargs else ((args[0], judged, *args[2:]), kwargs)

    def _judge(self, optimizer: torch.optim.Optimizer) -> None:
        if devices.is_capturing():
            return self.on_capture()
        if torch._C._current_graph_task_id() != -1:
            return self._stand_aside("its optimizer steps inside the backward pass")
        try:
            self._do(self.protector.step_begins, optimizer, self._scaler)
        except OutOfPatience:  # A notebook lives on.
            self._depth = 0
            raise

    def _step_ended(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._depth = max(self._depth - 1, 0)
            if self._depth == 0:
                self._do(self.protector.hidden.put_back)

    def _scaler_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled() or torch.compiler.is_compiling():
            return original(scaler, optimizer, *args, **kwargs)
        steps, self._scaler = self._steps, scaler
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler = None
        if self._steps == steps and self._do(_has_overflowed, scaler, optimizer):
            self._do(self.protector.overflowed, optimizer, scaler)
        return result

    def _total_norm(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        norm = original(tensors, *args, **kwargs)
        if isinstance(tensors, list) and tensors and not torch.compiler.is_compiling():
            self._do(self.protector.norm_taken, tensors[0], norm)
        return norm

    def _find_schedulers(self) -> None:
        """Each class may have a `step` of its own, and the script may define more."""
        waiting: list[type] = [torch.optim.lr_scheduler.LRScheduler]
        while waiting:
            kind = waiting.pop()
            waiting += kind.__subclasses__()
            if "step" in vars(kind) and kind not in self._schedulers:
                self._schedulers.add(kind)
                pytorch.step_of(kind).around(self._schedule)

    def _schedule(self, original: Function, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(original, scheduler, *args, **kwargs)
        # With an argument it is told where the run is, or a metric. Its constructor takes a step too.
        is_told = any(each is not None for each in (*args, *kwargs.values()))
        if is_told or getattr(scheduler, "_step_count", None) == 0 or torch.compiler.is_compiling():
            return step()
        account = (
            self._do(self.protector.accounts.open, scheduler.optimizer) if hasattr(scheduler, "optimizer") else None
        )
        if account is None:
            return step()
        if not self._followers.is_held(scheduler, account):
            account.rates = None
        return self._followers.call(scheduler, account, step)

    def _update_average(self, original: Function, average: Any, /, model: Any) -> Any:
        account = None if torch.compiler.is_compiling() else self._do(self.protector.accounts.holder_of, model)
        step = functools.partial(original, average, model)
        return step() if account is None else self._followers.call(average, account, step)

    # Models and files.

    def _load(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.protector.buffers.accept(self.protector.buffers.in_use())
        return original(*args, **kwargs)

    def _wrap_model(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        self._ranks.wrapped(model)

    def _join(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._ranks.may_be_uneven = True
        return original(*args, **kwargs)

    def _shard(self, what: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._stand_aside(f"it uses {what}, under which no rank has the whole gradient")
        return original(*args, **kwargs)

    def _weights(self) -> list[torch.Tensor]:
        trained = [each for optimizer in self.protector.accounts.optimizers() for each in parameters_of(optimizer)]
        return [*trained, *self.protector.buffers.all()]

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        (_, contents), (name, target), *_ = bound.arguments.items()
        bound.arguments[name] = self._do(self._saves.target_of_save, contents, target, otherwise=target)
        if self._saves.has_spoiled and not self._follows_moves:  # A healthy run's `os` stays as it is.
            self._follows_moves = True
            for point in (*python.RENAMES, python.COPY_FILE):
                point.around(self._move)
        return original(*bound.args, **bound.kwargs)

    def _move(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs.keys() - {"follow_symlinks"}:
            args = (args[0], self._do(self._saves.target_of_move, *args, otherwise=args[1]))
        return original(*args, **kwargs)


def _has_overflowed(scaler: Any, optimizer: Any) -> bool:
    """Otherwise the optimizer was called, and is one that has no hooks."""
    return any(map(bool, scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()))
