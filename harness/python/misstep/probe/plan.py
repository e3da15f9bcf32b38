"""What the engine asks of one run."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, fields
from typing import Any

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
    follows_ema: bool  # The scenario declares one, or has no faults and so shows whether there is one.
    pretend: bool = True  # The script's own code is told that CUDA is there.
    learned: str | None = None  # The folder of the clean run.
    scale_factor: float = 1
    trace_batch: int | None = None
    # Once it has had `updates`, the run ends after `batches` or, from `least_batches` on, after so much work.
    batches: int = 0
    updates: int = 0
    least_batches: int = 0
    work: float | None = None

    @staticmethod
    def load(folder: str) -> Plan:
        with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
            keys = json.load(file)
        scenario = keys["scenario"]
        follows_ema = (scenario.get("trainer") or {}).get("ema") is not None or not scenario["faults"]
        keys.update(folder=folder, faults=scenario["faults"], redirect=scenario["redirect"], follows_ema=follows_ema)
        return Plan(**{field.name: keys[field.name] for field in fields(Plan) if field.name in keys})

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def mark(self, name: str, text: str = "") -> None:
        """Leaves a file, whole, for the engine or a later run."""
        temporary = self.path(f".{name}.{os.getpid()}")
        with open(temporary, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(temporary, self.path(name))
