"""Holds what follows the updates when there was none: a scheduler, or an average of the weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from misstep.attach import pytorch
from misstep.attach.points import Function
from misstep.protection.account import Account
from misstep.protection.shield import Shield


class _LastCall(NamedTuple):
    applied: int = 0  # Updates before it.
    result: Any = None
    has_stepped: bool = False  # It calls the optimizer itself, and to hold it would be to end the training.


class Followers:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._schedulers: set[type] = set()
        self._last: dict[int, _LastCall] = {}  # By identity.

    def install(self) -> None:
        pytorch.AVERAGE_UPDATE.around(self._update_average)

    def forget(self) -> None:
        self._last.clear()

    def find_schedulers(self) -> None:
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
            self._shield.do(self._shield.protector.accounts.open, scheduler.optimizer)
            if hasattr(scheduler, "optimizer")
            else None
        )
        if account is None:
            return step()
        if not self._is_held(scheduler, account):
            account.rates = None
        return self._call(scheduler, account, step)

    def _update_average(self, original: Function, average: Any, /, model: Any) -> Any:
        account = (
            None if torch.compiler.is_compiling() else self._shield.do(self._shield.protector.accounts.holder_of, model)
        )
        step = functools.partial(original, average, model)
        return step() if account is None else self._call(average, account, step)

    def _is_held(self, follower: object, account: Account) -> bool:
        """If a skip is all that has happened since its last call. One that steps once an epoch has updates behind it,
        even if the epoch's last window is skipped."""
        last = self._last.get(id(follower), _LastCall())
        return account.is_skipped and last.applied == account.applied and not last.has_stepped

    def _call(self, follower: object, account: Account, step: Callable[[], Any]) -> Any:
        """Calls `step` unless it is held, and gives its latest result."""
        identity, windows = id(follower), account.windows
        if not self._is_held(follower, account):
            result = step()
            # Only now, as its `step` may call that of its base class.
            if identity not in self._last:
                weakref.finalize(follower, self._last.pop, identity, None)
            self._last[identity] = _LastCall(account.applied, result, account.windows > windows)
        return self._last.get(identity, _LastCall()).result
