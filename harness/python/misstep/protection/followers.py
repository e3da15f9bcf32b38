"""Holds what follows the updates when there was none: a scheduler, or an average of the weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from misstep.protection.account import Account


class Followers:
    def __init__(self) -> None:
        self._applied_at_last_call: dict[int, int] = {}  # By identity.

    def call(self, follower: object, account: Account, step: Callable[[], Any]) -> bool:
        """Calls `step` unless a skip is all that has happened since the last time, and says whether it has.

        One that steps once an epoch has updates behind it even if the epoch's last window is skipped.
        """
        identity = id(follower)
        if account.is_skipped and self._applied_at_last_call.get(identity, 0) == account.applied:
            return False
        step()
        # Only now, as its `step` may call that of its base class.
        if identity not in self._applied_at_last_call:
            weakref.finalize(follower, self._applied_at_last_call.pop, identity, None)
        self._applied_at_last_call[identity] = account.applied
        return True
