"""What the engine asks of one run."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any


def selects(selection: Any, number: int) -> bool:
    if isinstance(selection, list):
        return number in selection
    return bool(selection["from"] <= number <= selection.get("to", number))


@dataclass
class Plan:
    folder: str
    faults: list[dict[str, Any]]
    redirect: bool
    pretend: bool  # The script's own code is told that CUDA is there.
    learned: str | None  # The folder of the clean run.
    scale_factor: float
    trace_batch: int | None
    # The run ends after so many batches and updates or, once it has had `least_batches`, after so many seconds.
    batches: int
    updates: int
    least_batches: int
    seconds: float

    @staticmethod
    def load(folder: str) -> Plan:
        with open(os.path.join(folder, "plan.json"), encoding="utf-8") as file:
            keys = json.load(file)
        scenario = keys.pop("scenario")
        return Plan(folder=folder, faults=scenario["faults"], redirect=scenario["redirect"], **keys)

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def mark(self, name: str, text: str = "") -> None:
        """Leaves a file, whole, for the engine or the other ranks."""
        temporary = self.path(f".{name}.{os.getpid()}")
        with open(temporary, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(temporary, self.path(name))
