"""Holds what follows the updates when there was none: a scheduler, or an average of the weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from misstep.protection.account import Account


class _LastCall(NamedTuple):
    applied: int = 0  # Updates before it.
    result: Any = None
    has_stepped: bool = False  # It calls the optimizer itself, and to hold it would be to end the training.


class Followers:
    def __init__(self) -> None:
        self._last: dict[int, _LastCall] = {}  # By identity.

    def is_held(self, follower: object, account: Account) -> bool:
        """If a skip is all that has happened since its last call. One that steps once an epoch has updates behind it,
        even if the epoch's last window is skipped."""
        last = self._last.get(id(follower), _LastCall())
        return account.is_skipped and last.applied == account.applied and not last.has_stepped

    def call(self, follower: object, account: Account, step: Callable[[], Any]) -> Any:
        """Calls `step` unless it is held, and gives its latest result."""
        identity, windows = id(follower), account.windows
        if not self.is_held(follower, account):
            result = step()
            # Only now, as its `step` may call that of its base class.
            if identity not in self._last:
                weakref.finalize(follower, self._last.pop, identity, None)
            self._last[identity] = _LastCall(account.applied, result, account.windows > windows)
        return self._last.get(identity, _LastCall()).result
