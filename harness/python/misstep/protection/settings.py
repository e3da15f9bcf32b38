"""The keys of a scenario's `trainer` that `protect` follows. docs/reference.md has their meaning and their defaults."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_PATIENCE = {"limit": 10, "counts": "window", "reset": "clean"}
_SPIKE = {"factor": 10, "windows": 8}


@dataclass(frozen=True)
class Settings:
    folder: str
    limit: float = math.inf  # The run stops when the count of skips exceeds it.
    resets: bool = True  # An applied update sets that count to zero.
    spike_factor: float | None = None
    spike_windows: int = 0

    @staticmethod
    def of(trainer: Mapping[str, Any], folder: str | os.PathLike[str]) -> Settings:
        keys: dict[str, Any] = {"folder": os.path.abspath(folder)}
        if patience := _block("patience", trainer.get("patience", {}), _PATIENCE):
            limit = patience["limit"]
            _require(type(limit) is int and limit >= 0, "patience", limit, "a whole number from 0 on")
            _require(patience["counts"] == "window", "patience.counts", patience["counts"], "'window'")
            _require(patience["reset"] in ("clean", "never"), "patience.reset", patience["reset"], "'clean' or 'never'")
            keys.update(limit=limit, resets=patience["reset"] == "clean")
        if spike := _block("spike", trainer.get("spike"), _SPIKE):
            factor, windows = spike["factor"], spike["windows"]
            _require(type(factor) in (int, float) and factor > 1, "spike", factor, "a number above 1")
            _require(type(windows) is int and windows > 0, "spike.windows", windows, "a whole number from 1 on")
            keys.update(spike_factor=factor, spike_windows=windows)
        return Settings(**keys)


def _block(name: str, given: Any, defaults: dict[str, Any]) -> dict[str, Any] | None:
    """A plain value stands for the block's first key."""
    if given is None:
        return None
    given = given if isinstance(given, Mapping) else {next(iter(defaults)): given}
    for key in given:
        _require(key in defaults, f"a key of {name}", key, " or ".join(map(repr, defaults)))
    return {**defaults, **given}


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"misstep.protect: {name} must be {wanted}, and is {value!r}")
