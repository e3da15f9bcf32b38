"""Subscribes the protector to PyTorch, and tells it of the models and the batches."""

from __future__ import annotations

import atexit
from types import FrameType, TracebackType
from typing import Any

import torch

from misstep.attach import loop, pytorch
from misstep.attach.points import Function
from misstep.protection.followers import Followers
from misstep.protection.protector import Protector
from misstep.protection.ranks import Ranks
from misstep.protection.saves import Saves
from misstep.protection.settings import Settings
from misstep.protection.shards import Shards
from misstep.protection.shield import Shield, without_function_modes
from misstep.protection.steps import Steps
from misstep.shards import registry
from misstep.watch.launch import Launch

_hooks: Hooks | None = None


def activate(settings: Settings, launch: Launch | None) -> None:
    global _hooks
    if launch is not None:
        launch.note_script()
    if _hooks is None:
        _hooks = Hooks(settings, launch)
        _hooks.install()
    else:
        _hooks.begin_again(settings, launch)


class Hooks:
    def __init__(self, settings: Settings, launch: Launch | None) -> None:
        self._ranks = Ranks()
        self._shards = Shards()
        self._shield = Shield(Protector(settings, launch, self._ranks, self._shards))
        self._steps = Steps(self._shield)
        self._followers = Followers(self._shield)

    def begin_again(self, settings: Settings, launch: Launch | None) -> None:
        self._shield.protector.sum_up()
        self._shield.protector, self._shield.is_up = Protector(settings, launch, self._ranks, self._shards), True
        self._followers.forget()

    def install(self) -> None:
        loop.subscribe(self)
        self._steps.install()
        self._followers.install()
        Saves(self._shield).install()
        pytorch.MODULE_LOAD.around(self._load)
        pytorch.DDP_INIT.around(self._wrap_model)
        pytorch.JOIN.around(self._join)
        registry.install(lambda layout: self._shield.stand_aside(f"it uses {layout}"))
        atexit.register(lambda: self._shield.protector.sum_up())

    # What `loop.Listener` asks for.

    @property
    def listening(self) -> bool:
        return self._shield.is_up

    def on_error(self, error: Exception) -> None:
        self._shield.failed(error)

    def on_capture(self) -> None:
        self._shield.sees_capture()

    def on_call(self, call: loop.Call) -> None:
        if isinstance(call.model, torch.nn.parallel.DistributedDataParallel):
            self._ranks.wrapped(call.model)
        with without_function_modes():
            self._shield.protector.evidence.called(call)
        # A copy that is made under either of these could not be used outside it.
        if not torch.is_inference_mode_enabled() and torch._C._functorch.peek_interpreter_stack() is None:
            self._shield.do(self._shield.protector.buffers.call_begins, call.model)

    def on_fetch(self, batch: Any, indices: Any, dataset: Any) -> None:
        self._shield.do(self._shield.protector.evidence.batches.on_fetch, batch, indices, dataset)

    def on_read(self, caller: FrameType, is_test: bool) -> None:
        batches = self._shield.protector.evidence.batches
        batches.was_read |= bool(batches.candidates)

    def on_scale(self, scaler: Any, loss: Any) -> None:
        self._shield.do(self._shield.protector.evidence.scaled, loss)

    def before_backward(self, losses: list[torch.Tensor], caller: FrameType) -> None:
        self._steps.backward_begins()
        passes = self._shield.protector.evidence.passes
        if passes & (passes - 1) == 0:  # Ever more rarely.
            self._shield.do(self._followers.find_schedulers)
        self._shield.do(self._shield.protector.backward_begins, losses)

    def after_backward(self, error: Exception | None) -> None: ...
    def before_scale_update(self, scaler: Any) -> None: ...
    def before_step(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None: ...
    def after_step(self, optimizer: torch.optim.Optimizer) -> None: ...
    def on_exit(self, traceback: TracebackType | None) -> None: ...

    # Models.

    def _load(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._shield.protector.buffers.accept(self._shield.protector.buffers.in_use())
        return original(*args, **kwargs)

    def _wrap_model(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        self._ranks.wrapped(model)

    def _join(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._ranks.may_be_uneven = True
        return original(*args, **kwargs)
