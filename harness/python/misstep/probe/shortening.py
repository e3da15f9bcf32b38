"""Ends a data loader's passes early where the plan asks for that, and finds out in the clean run whether it may."""

from __future__ import annotations

import ast
import contextlib
from typing import Any

from torch.utils import data

from misstep import sites
from misstep.probe.plan import Plan

_LEFT = "_misstep_batches_left"
_MOST_LOADERS = 16  # Each keeps its data set alive.


def _is_modulo(test: ast.expr) -> bool:
    """Such as `(i + 1) % n == 0`."""
    if isinstance(test, ast.UnaryOp):
        return _is_modulo(test.operand)
    left = test.left if isinstance(test, ast.Compare) else test
    return isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod)


class Shortening:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._is_learning = plan.learned is None
        # By data set.
        self._loaders: dict[int, Any] = {}
        self._measured: set[int] = set()  # The script has asked for its loader's length.
        self._steps_by_modulo: bool | None = None
        self._is_asking = False

    def length(self, dataset: Any, whole: int) -> int:
        """Of a loader or of its iterator, as the script is to see it."""
        if self._is_asking:
            return whole
        self._measured.add(id(dataset))
        plan = self._plan
        is_cut = plan.shortens_from is not None and (whole == plan.shortens_from or plan.shortens_all)
        return min(whole, plan.shortens_to) if is_cut else whole

    def pass_begins(self, iterator: Any, loader: Any) -> None:
        if self._is_learning and len(self._loaders) < _MOST_LOADERS and id(loader.dataset) not in self._loaders:
            # A copy without its workers, as the script may drop the loader itself.
            self._loaders[id(loader.dataset)] = kept = object.__new__(data.DataLoader)
            vars(kept).update(vars(loader), _iterator=None)
        whole = None if self._plan.shortens_from is None else self._whole_length(loader)
        if whole is not None and self.length(loader.dataset, whole) < whole:
            vars(iterator)[_LEFT] = self._plan.shortens_to

    def is_cut(self, iterator: Any) -> bool:
        return _LEFT in vars(iterator)

    def count_batch(self, iterator: Any) -> None:
        """Before the sampler is asked for one."""
        if self.is_cut(iterator):
            if vars(iterator)[_LEFT] == 0:
                raise StopIteration
            vars(iterator)[_LEFT] -= 1

    def stepped(self, opener: sites.Stack) -> None:
        """A step that a remainder must allow does not come because the epoch is at its end."""
        if self._is_learning and self._steps_by_modulo is None:
            tests = sites.tests_within_loop(opener, sites.current())
            self._steps_by_modulo = any(not each.orelse and _is_modulo(each.test) for each in tests)

    def follows_loader(self, training: int | None) -> bool:
        return training in self._measured or bool(self._steps_by_modulo)

    def keys(self, training: int | None) -> dict[str, Any]:
        """For the run's end. Only then is the sampler asked for its length, as it may draw numbers to find that."""
        if training not in self._loaders:
            return {}
        follows = self.follows_loader(training)
        return {"epoch_batches": self._whole_length(self._loaders[training]), "follows_loader": follows}

    def _whole_length(self, loader: Any) -> int | None:
        self._is_asking = True
        try:
            with contextlib.suppress(Exception):  # The script may never ask, and so may have any `__len__`, or none.
                return data.DataLoader.__len__(loader)
            return None
        finally:
            self._is_asking = False
