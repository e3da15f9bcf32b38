"""Learns what a summed loss is divided by: its elements, those that are not zero, its samples or its weights."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from misstep.probe.loop_profile import LoopProfile
from misstep.probe.losses import Term

# With more, almost any factor is nearly one over a whole number, and would pass for a window's share.
_MOST_BATCHES_PER_WINDOW = 64
_HALF_PRECISION_ERROR = 1e-3  # The relative spacing of fp16, through which a seed may have passed.


def _batches_sharing(share: float) -> int | None:
    """The whole number that `share` is one over."""
    if not 1 / (_MOST_BATCHES_PER_WINDOW + 0.5) < share <= 1 + _HALF_PRECISION_ERROR:
        return None
    # It is rounded twice: by the units and by the batches.
    return round(1 / share) if abs(1 / share - round(1 / share)) < 2 * _HALF_PRECISION_ERROR / share else None


class Measured(NamedTuple):
    """A loss as a mean over its units."""

    value: float
    seed: float  # The gradient that entered that mean.
    units: int
    weighted_units: float | None


@dataclass
class _Votes:
    passes: int = 0
    fits: Counter[tuple[int, int]] = field(default_factory=Counter)  # By candidate, and batches in a window.
    contradicted: set[int] = field(default_factory=set)  # The candidates that differ from some answer so far.
    seed: float = 0
    running: dict[int, tuple[float, int]] = field(default_factory=dict)  # By candidate: a sum of shares, and of passes.

    def count(self, seed: float, candidates: list[float]) -> None:
        """A divisor is a batch's own, times the batches of a window, or else the sum of the whole window's."""
        self.passes += 1
        if not math.isclose(seed, self.seed, rel_tol=_HALF_PRECISION_ERROR):
            self.seed, self.running = seed, {}
        for index, units in enumerate(candidates):
            if batches := _batches_sharing(abs(seed) * units):
                self.fits[index, batches] += 1
            total, passes = self.running.pop(index, (0.0, 0))
            total, passes = total + abs(seed) * units, passes + 1
            if abs(total - 1) < _HALF_PRECISION_ERROR:
                self.fits[index, 0] += passes
            elif total < 1:
                self.running[index] = total, passes


class Divisors:
    """A count of tokens is often a multiple of the samples by chance, so a candidate must fit most passes alike."""

    def __init__(self, profile: LoopProfile) -> None:
        self._profile = profile
        self._settled = set(profile.divisors)
        self._votes: dict[str, _Votes] = {}

    def choose(self, site: str, seed: float, candidates: list[float]) -> int:
        """The place of the right one. `seed` is the gradient that entered the sum, without the loss scale."""
        if len(candidates) == 1:
            return 0
        if site not in self._settled:
            votes = self._votes.setdefault(site, _Votes())
            votes.count(seed, candidates)
            chosen = min((index for (index, _), count in votes.fits.items() if 2 * count > votes.passes), default=0)
            self._profile.divisors[site] = chosen
            answer = candidates[min(chosen, len(candidates) - 1)]
            votes.contradicted.update(index for index, units in enumerate(candidates) if units != answer)
        chosen = self._profile.divisors[site]
        return chosen if chosen < len(candidates) and math.isfinite(candidates[chosen]) else 0

    def measure(self, parts: list[tuple[Term, float]], scale: float) -> Measured:
        """Of the terms at one site, each with the gradient that entered it. They are a batch's chunks or steps."""
        terms = [term for term, _ in parts]
        first, units = terms[0], sum(term.units[0] for term in terms)
        if not first.is_sum:
            return Measured(sum(term.value for term in terms) / len(terms), sum(seed for _, seed in parts), units, None)
        seed = sum(seed * term.units[0] for term, seed in parts) / units if units else parts[0][1]
        # Chunks of a sequence have the same samples, and chunks of a batch have not.
        summed = [sum(each) for each in zip(*(term.divisors for term in terms))]
        chosen = self.choose(first.site, seed / (scale or 1), summed + first.divisors if len(summed) > 1 else summed)
        divisor = (summed + first.divisors)[chosen]
        value = sum(term.value for term in terms) / (divisor or 1)
        if chosen % len(summed) < len(first.units):
            return Measured(value, seed * divisor, int(divisor), None)
        return Measured(value, seed * divisor, units, divisor)

    @property
    def changed_its_mind(self) -> bool:
        return any(self._profile.divisors[site] in votes.contradicted for site, votes in self._votes.items())
