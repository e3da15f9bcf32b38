"""Counts the earlier batches whose autograd nodes are alive. A loss's term lives in its node, and so shows that."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from misstep.probe.losses import Term

_FIRST_COUNT = 10  # More than a short window holds.
_LAST_COUNT = 2560  # More than any does.
_DEPTH = 32  # Of the nodes under a loss that are watched. A deep model would cost a walk through all its layers.


class KeptLosses:
    def __init__(self, is_on: bool) -> None:
        self._terms: list[weakref.ref[Term]] = []
        self._next_count = _FIRST_COUNT if is_on else _LAST_COUNT + 1

    def add(self, term: Term | None) -> None:
        if term is not None and self._next_count <= _LAST_COUNT:
            self._terms.append(weakref.ref(term))

    def watch_under(self, term: Term, node: Any) -> None:
        """Lets the term live in a node far down too, which a kept output or activation keeps alive."""
        if self._next_count > _LAST_COUNT:
            return
        for _ in range(_DEPTH):
            under = next((each for each, _ in node.next_functions if each and not hasattr(each, "variable")), None)
            if under is None:
                break
            node = under
        node.metadata["misstep.term above"] = term

    def count(self) -> int | None:
        """Nothing, unless the count has doubled. What only a cycle holds must go first, and that takes long."""
        self._terms = [term for term in self._terms if term() is not None]
        if len(self._terms) < self._next_count:
            return None
        self._next_count *= 2
        gc.collect()
        return sum(term() is not None for term in self._terms)
