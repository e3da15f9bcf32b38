"""Follows the GradScaler that is in use: a script may build a new one each epoch, or one for each optimizer."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from misstep import sites
from misstep.probe.channel import number
from misstep.probe.loop_profile import LoopProfile


def scale_of(scaler: Any) -> float:
    # Not `get_scale()`: the script may be the first to ask, and should find the scaler as it left it.
    return 1.0 if scaler is None else float(scaler._init_scale if scaler._scale is None else scaler._scale)


class Scalers:
    """It is told of enabled scalers only."""

    def __init__(self, profile: LoopProfile, factor: float) -> None:
        self.current: Any = None  # The one that the next loss is expected to meet.
        self._profile = profile
        self._factor = factor
        self._ordinals = itertools.count()
        self._made: weakref.WeakKeyDictionary[Any, tuple[int, str | None]] = weakref.WeakKeyDictionary()
        self._any_used = False
        self._of_optimizer: dict[int, Any] = {}

    @property
    def scale(self) -> float:
        return scale_of(self.current)

    @property
    def in_use(self) -> bool:
        """A scaler makes its scale when it is first used."""
        return self.current is not None and self.current._scale is not None

    def double(self) -> None:
        scale = self.current._scale
        scale *= 2
        self.current._scale = scale

    def built(self, scaler: Any) -> None:
        scaler._init_scale *= self._factor
        self._made[scaler] = (next(self._ordinals), sites.here())
        if self.current is None or self.in_use or self._ordinal(scaler) == self._profile.first_scaler:
            self.current = scaler

    def loaded(self, scaler: Any) -> None:
        """A scale from an earlier run replaces the initial one. One that this run saved has the factor already."""
        if not self._any_used:
            scaler._init_scale *= self._factor

    def scales(self, scaler: Any) -> None:
        self.current, self._any_used = scaler, True
        if self._profile.first_scaler is None:
            self._profile.first_scaler = self._ordinal(scaler)

    def unscales(self, scaler: Any, optimizer_index: int) -> None:
        if not self.in_use:  # A subclass has scaled the loss in its own way.
            self.scales(scaler)
        self._of_optimizer[optimizer_index] = scaler
        self._profile.scalers.setdefault(str(optimizer_index), self._ordinal(scaler))

    def scale_for(self, optimizer_index: int) -> float:
        """Before its first step, that of the scaler which served it in the clean run."""
        if optimizer_index in self._of_optimizer:
            return scale_of(self._of_optimizer[optimizer_index])
        expected = self._profile.scalers.get(str(optimizer_index))
        return scale_of(next((each for each, made in self._made.items() if made[0] == expected), self.current))

    def keys_for(self, optimizer_index: int) -> dict[str, Any]:
        if optimizer_index not in self._of_optimizer:
            return {}
        scaler = self._of_optimizer[optimizer_index]
        ordinal, source = self._made[scaler]
        return {"scale": number(scale_of(scaler)), "scaler": ordinal, "scaler_made_at": source}

    def _ordinal(self, scaler: Any) -> int:
        if scaler not in self._made:  # It was copied or unpickled.
            self._made[scaler] = (next(self._ordinals), None)
        return self._made[scaler][0]
