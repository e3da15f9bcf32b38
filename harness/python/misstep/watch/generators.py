"""The states of the global random generators at a batch's start."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from misstep import devices

_FIRST_BATCHES = 8
_LOOK_EVERY = 64


def _numpy_state() -> tuple[bytes, int, int, float] | None:
    numpy_random = sys.modules.get("numpy.random")
    state = numpy_random.get_state(legacy=False) if numpy_random else None
    if not state or state["bit_generator"] != "MT19937":
        return None
    return state["state"]["key"].tobytes(), int(state["state"]["pos"]), int(state["has_gauss"]), float(state["gauss"])


_SELDOM_USED = {"python": random.getstate, "numpy": _numpy_state}


def all_states() -> dict[str, Any]:
    return {name: read() for name, read in _SELDOM_USED.items()}


class Generators:
    """Few forward passes draw from Python's generator or NumPy's, and reading those two takes longer than all else that
    a batch's start needs. So they are read now and then, and always once a forward pass has been seen to use them."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._batches = 0

    def capture(self) -> dict[str, Any]:
        states: dict[str, Any] = {"torch": torch.default_generator.get_state(), "gpus": devices.random_states()}
        looks = self._batches < _FIRST_BATCHES or self._batches % _LOOK_EVERY == 0
        for name in _SELDOM_USED if looks else self._used:
            states[name] = _SELDOM_USED[name]()
        return states

    def compare(self, states: dict[str, Any]) -> None:
        """At the end of the forward pass that began with `states`."""
        self._batches += 1
        for name, read in _SELDOM_USED.items():
            if name in states and name not in self._used and read() != states[name]:
                self._used.add(name)
