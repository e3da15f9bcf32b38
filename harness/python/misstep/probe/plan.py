"""What the engine asks of one run."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

METRIC_FAULTS = ("nan_metric", "flat_metric")
_SEED_STRIDE = 7919  # A rerun's seed is the next number, and must not be another rank's.


def seed_of_rank(seed: int, rank: int) -> int:
    return (seed + _SEED_STRIDE * rank) % 2**32


def selects(selection: Any, number: int) -> bool:
    if isinstance(selection, list):
        return number in selection
    return bool(selection["from"] <= number <= selection.get("to", number))


@dataclass
class Plan:
    folder: str
    faults: list[dict[str, Any]]
    redirect: bool
    declares_ema: bool
    loss: str | None = None  # The FILE:LINE that the user has named.
    local: Sequence[str] = ()  # Patterns for the parameters that are a rank's own.
    protects_as: dict[str, Any] | None = None  # Under `protect`, the trainer's keys.
    pretend: bool = True  # The script's own code is told that CUDA is there.
    learned: str | None = None  # The folder of the clean run.
    scale_factor: float = 1
    trace_batch: int | None = None
    logs_from: int | None = None  # The batch from which each operation's values are logged.
    compiles: bool = True  # `torch.compile` does its work.
    spoils: bool = False  # The parameters that got no gradient in the clean run are filled with NaN.
    worsens: bool = False  # Where a fault strikes the metric, that gets a little worse instead.
    # Once it has had `updates`, the run ends after `batches` or, from `least_batches` on, after so much work.
    batches: int = 0
    updates: int = 0
    least_batches: int = 0
    work: float | None = None
    settled_from: int | None = None  # Work does not end it before a telling update at this batch or later.
    awaits_moments: bool = False  # A cheap loop goes on further, to its first save and its first epoch's end.
    prepares_up_to: int | None = None  # It stops, before this batch at the latest, for cases to be forked from it.
    # A data loader with so many batches ends after so many. With `shortens_all`, so does any other that is longer.
    shortens_from: int | None = None
    shortens_to: int = 0
    shortens_all: bool = False
    digests_rows: bool = False  # Each sample gets a digest, and dropout is off, for a comparison of rank counts.
    batch_factor: float = 1  # On the batch size of each DataLoader.

    @staticmethod
    def load(folder: str) -> Plan:
        with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
            keys = json.load(file)
        scenario = keys["scenario"]
        keys.update({name: scenario[name] for name in ("faults", "redirect", "loss", "local") if name in scenario})
        trainer = scenario.get("trainer") or {}
        keys.update(folder=folder, declares_ema=trainer.get("ema") is not None)
        keys.update(protects_as=trainer if scenario.get("protect") else None)
        return Plan(**{field.name: keys[field.name] for field in fields(Plan) if field.name in keys})

    @property
    def is_clean(self) -> bool:
        """It has no faults, and no case with any will be forked from it."""
        return not self.faults and self.prepares_up_to is None

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    @contextlib.contextmanager
    def address(self, name: str) -> Iterator[str]:
        """Of a socket in the folder. Through a descriptor, because it may have no more than 107 bytes."""
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{name}"
        finally:
            os.close(folder)

    def mark(self, name: str, text: str = "") -> None:
        """Leaves a file, whole, for the engine or a later run."""
        temporary = self.path(f".{name}.{os.getpid()}")
        with open(temporary, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(temporary, self.path(name))
