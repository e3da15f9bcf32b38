"""What the clean run learns of the loop, for the runs that inject into it."""

from __future__ import annotations

import glob
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from misstep.probe.plan import Plan


@dataclass
class LoopProfile:
    # By site: the fewest and the most times that one batch passed it.
    openers: dict[str, list[int]] = field(default_factory=dict)  # Module calls that begin a batch.
    anchors: dict[str, list[int]] = field(default_factory=dict)  # Losses that make a batch.
    companions: list[str] = field(default_factory=list)  # Further losses of the same batch, as in a GAN.
    named: dict[str, bool] = field(default_factory=dict)  # Losses at the line that the user has named.
    # The models that have buffers, in the order of their first calls, each with the buffers that begin non-finite.
    models: dict[str, list[str]] = field(default_factory=dict)
    divisors: dict[str, int] = field(default_factory=dict)  # By a sum's site: which of `Term.units` divides it.
    first_scaler: int | None = None  # The ordinal of the scaler that the first loss met.
    # By tracked optimizer: the ordinal of the first that stepped it.
    scalers: dict[str, int] = field(default_factory=dict)
    # By tracked optimizer.
    by_hand: dict[str, bool] = field(default_factory=dict)  # Its weights change with no call of `step`.
    buffered: dict[str, bool] = field(default_factory=dict)  # Its step reads buffers of the script's own.
    precisions: dict[str, str] = field(default_factory=dict)  # Of its gradients, if it has master weights.
    stages: dict[str, list[list[int]]] = field(default_factory=dict)  # By that and a pipeline's stage: its shapes.
    first_data: dict[str, str] = field(default_factory=dict)  # By rank: the digest of its first batch.
    # By rank, and by a parameter's optimizer and place in it: what tells whether it is the rank's own.
    traits: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    has_average: bool = False  # Of the weights.
    # By the site of a call that may have no backward pass, where it is known.
    evaluates: dict[str, bool] = field(default_factory=dict)
    # Parameters with no gradient: by optimizer, and place in it.
    starved: list[list[int]] = field(default_factory=list)
    peaks: dict[str, list[int]] = field(default_factory=dict)  # By rank: the bytes as estimated, and as measured.
    # The loop that may count epochs, as its file, lines and variable, and whether the step is in a loop inside that.
    epoch_loop: list[Any] | None = None
    steps_in_inner_loop: bool | None = None

    @staticmethod
    def load(plan: Plan) -> LoopProfile:
        """All ranks' together, since a process may not know its rank yet."""
        profile, companions = LoopProfile(), []
        for path in sorted(glob.glob(os.path.join(glob.escape(plan.learned), "sites.*"))) if plan.learned else []:
            with open(path, encoding="utf-8") as file:
                keys = json.load(file)
            for name, value in keys.items():
                known = getattr(profile, name)
                vars(profile)[name] = {**known, **value} if isinstance(known, dict) else value
            companions += keys["companions"]
        profile.companions = companions
        return profile

    def save(self, plan: Plan, rank: int) -> None:
        plan.mark(f"sites.{rank}", json.dumps(asdict(self)))


def widen(counts: dict[str, list[int]], site: str, count: int) -> None:
    low, high = counts.get(site, (count, count))
    counts[site] = [min(low, count), max(high, count)]
