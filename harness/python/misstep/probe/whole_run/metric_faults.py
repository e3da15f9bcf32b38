"""What `nan_metric` and `flat_metric` do to an evaluation's scores: its losses, differences and matches."""

from __future__ import annotations

import math
from typing import Any

import torch

from misstep.probe.channel import Channel
from misstep.probe.plan import METRIC_FAULTS, Plan, selects

Key = tuple[str, int]  # The site of the model's call, and which of its scores in this evaluation.

# For each evaluation. It is far above rounding, and too little to be taken for a run that diverges.
_WORSE_BY = 0.02
_MOST_ELEMENTS_KEPT = 1 << 24


def _worse(score: torch.Tensor, kind: str, times: int) -> torch.Tensor:
    if kind == "difference":
        return score * (1 + _WORSE_BY * times)
    if kind == "loss":
        return score + score.abs() * (_WORSE_BY * times)
    right = score if kind == "match" else ~score
    right = right & (right.flatten().cumsum(0).view_as(right) > times)
    return right if kind == "match" else ~right


def _selects_any(selection: Any, after: int, last: int) -> bool:
    if isinstance(selection, list):
        return any(after < batch <= last for batch in selection)
    return bool(selection["from"] <= last and selection.get("to", last) > after)


class MetricFaults:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self._faults = {index: fault for index, fault in enumerate(plan.faults) if fault["kind"] in METRIC_FAULTS}
        self._worsens = plan.worsens
        self._channel = channel
        self._last: dict[Key, torch.Tensor] = {}  # Of the evaluations that were not struck.
        self._kept: dict[Key, torch.Tensor] = {}
        self._elements = 0
        self._evaluated_at = -1
        self._striking: str | None = None
        self._struck = 0

    @property
    def are_planned(self) -> bool:
        return bool(self._faults)

    def strike(self, key: Key, kind: str, score: torch.Tensor, batch: int) -> torch.Tensor:
        """Gives what the script goes on with."""
        fault = self._striking or self._begin(batch)
        if fault is None:
            self._elements += score.numel()
            if self._faults and self._elements <= _MOST_ELEMENTS_KEPT:
                self._kept[key] = score.clone()
            return score
        if fault == "nan_metric" and score.is_floating_point() and not self._worsens:
            return score * math.nan
        last = self._last.get(key)
        if last is None or last.shape != score.shape or last.dtype != score.dtype:
            # There is nothing to repeat, and it must not improve.
            return _worse(score, kind, max(score.numel(), round(1 / _WORSE_BY)) + self._struck)
        return last.clone() if fault == "flat_metric" and not self._worsens else _worse(last, kind, self._struck)

    def evaluation_ended(self, batch: int) -> None:
        self._last.update(self._kept)
        self._kept, self._elements, self._evaluated_at, self._striking = {}, 0, batch, None

    def _begin(self, batch: int) -> str | None:
        for index, fault in self._faults.items():
            if selects(fault["rank"], self._channel.rank) and _selects_any(fault["batch"], self._evaluated_at, batch):
                self._channel.send("fault", index=index, kind=fault["kind"], batch=batch)
                self._striking = self._striking or fault["kind"]
        self._struck += self._striking is not None
        return self._striking
