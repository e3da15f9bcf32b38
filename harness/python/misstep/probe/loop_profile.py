"""What the clean run learns of the loop, for the runs that inject into it."""

from __future__ import annotations

import glob
import json
import os
from dataclasses import asdict, dataclass, field

from misstep.probe.plan import Plan


@dataclass
class LoopProfile:
    # By site: the fewest and the most times that one batch passed it.
    openers: dict[str, list[int]] = field(default_factory=dict)  # Module calls that begin a batch.
    anchors: dict[str, list[int]] = field(default_factory=dict)  # Losses that make a batch.
    companions: list[str] = field(default_factory=list)  # Further losses of the same batch, as in a GAN.
    # The models that have buffers, in the order of their first calls, each with the buffers that begin non-finite.
    models: dict[str, list[str]] = field(default_factory=dict)
    divisors: dict[str, int] = field(default_factory=dict)  # By a sum's site: which of `Term.units` divides it.
    first_scaler: int | None = None  # The ordinal of the scaler that the first loss met.
    # By tracked optimizer: the ordinal of the first that stepped it.
    scalers: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def load(plan: Plan) -> LoopProfile:
        """All ranks' together, since a process may not know its rank yet."""
        profile = LoopProfile()
        for path in sorted(glob.glob(os.path.join(glob.escape(plan.learned), "sites.*"))) if plan.learned else []:
            with open(path, encoding="utf-8") as file:
                keys = json.load(file)
            profile.openers.update(keys["openers"])
            profile.anchors.update(keys["anchors"])
            profile.companions += keys["companions"]
            profile.models.update(keys["models"])
            profile.divisors.update(keys["divisors"])
            profile.first_scaler = keys["first_scaler"]
            profile.scalers.update(keys["scalers"])
        return profile

    def save(self, plan: Plan, rank: int) -> None:
        plan.mark(f"sites.{rank}", json.dumps(asdict(self)))


def widen(counts: dict[str, list[int]], site: str, count: int) -> None:
    low, high = counts.get(site, (count, count))
    counts[site] = [min(low, count), max(high, count)]
