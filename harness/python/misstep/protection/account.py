"""What has become of one optimizer's windows."""

from __future__ import annotations

import statistics
import weakref
from collections import deque
from typing import Any

import torch

from misstep.protection.settings import Settings
from misstep.watch import limits


class Account:
    def __init__(self, index: int, settings: Settings) -> None:
        self.index = index
        self.windows = 0
        self.applied = 0
        self.count = 0  # Of the skips that `patience` is about.
        self.is_skipped = False  # The last window.
        #: The other optimizers that stepped on the same backward passes the last time.
        self.partners: list[weakref.ref[torch.optim.Optimizer]] = []
        #: The learning rates at the last skip, unless a scheduler that is known has moved them since.
        self.rates: list[Any] | None = None
        self._settings = settings
        self._backoffs = 0
        self._norms: deque[float] = deque(maxlen=settings.spike_windows)

    @property
    def is_out_of_patience(self) -> bool:
        return self.count > self._settings.limit

    @property
    def may_back_off(self) -> bool:
        return self._backoffs < (limits.BACKOFFS_FROM_A_GOOD_SCALE if self.applied else limits.BACKOFFS_FROM_THE_START)

    @property
    def usual_norm(self) -> float | None:
        """Once there are enough windows to tell a spike by."""
        is_known = self._settings.spike_factor is not None and len(self._norms) >= self._settings.spike_windows
        return statistics.median(self._norms) if is_known else None

    def apply(self, norm: float | None) -> None:
        self.windows += 1
        self.applied += 1
        self.count = 0 if self._settings.resets else self.count
        self.is_skipped, self._backoffs = False, 0
        if norm is not None:
            self._norms.append(norm)

    def skip(self) -> None:
        self.windows += 1
        self.count += 1
        self.is_skipped = True

    def back_off(self) -> None:
        """It neither counts nor resets."""
        self.windows += 1
        self._backoffs += 1
        self.is_skipped = False


class Accounts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._all: weakref.WeakKeyDictionary[torch.optim.Optimizer, Account] = weakref.WeakKeyDictionary()
        self._opened = 0
        self._holders: dict[int, tuple[weakref.ref[torch.nn.Module], Account | None]] = {}  # By a model's identity.
        self._lookups = 0

    def open(self, optimizer: torch.optim.Optimizer) -> Account:
        account = self._all.get(innermost(optimizer))
        if account is None:
            account = self._all[innermost(optimizer)] = Account(self._opened, self._settings)
            self._opened += 1
            self._holders.clear()
        return account

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._all)

    def holder_of(self, model: torch.nn.Module) -> Account | None:
        self._lookups += 1
        if self._lookups % limits.REPLAN_EVERY == 0:
            self._holders.clear()
        known = self._holders.get(id(model))
        if known is None or known[0]() is not model:
            known = self._holders[id(model)] = (weakref.ref(model), self._find_holder(model))
        return known[1]

    def _find_holder(self, model: torch.nn.Module) -> Account | None:
        own = set(map(id, model.parameters()))
        for optimizer, account in self._all.items():
            if any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
                return account
        return None


def innermost(optimizer: Any) -> Any:
    """Frameworks hand the script a wrapper, and its scheduler may have either."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, torch.optim.Optimizer) and inner is not optimizer else optimizer
