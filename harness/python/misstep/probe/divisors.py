"""Learns what a summed loss is divided by: its terms that are not zero, all its elements, or its samples."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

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


@dataclass
class _Votes:
    passes: int = 0
    fits: Counter[tuple[int, int]] = field(default_factory=Counter)  # By candidate, and batches in a window.
    contradicted: set[int] = field(default_factory=set)  # The candidates that differ from some answer so far.


class Divisors:
    """A count of tokens is often a multiple of the samples by chance, so a candidate must fit most passes alike."""

    def __init__(self, profile: LoopProfile) -> None:
        self._profile = profile
        self._settled = set(profile.divisors)
        self._votes: dict[str, _Votes] = {}

    def units_of(self, term: Term, seed: float) -> int:
        """`seed` is the gradient that entered the term, without the loss scale."""
        if len(term.units) == 1:
            return term.units[0]
        if term.site in self._settled:
            return term.units[self._profile.divisors[term.site]]
        votes = self._votes.setdefault(term.site, _Votes())
        votes.passes += 1
        sharing = (_batches_sharing(abs(seed) * units) for units in term.units)
        votes.fits.update((index, batches) for index, batches in enumerate(sharing) if batches)
        chosen = min((index for (index, _), count in votes.fits.items() if 2 * count > votes.passes), default=0)
        self._profile.divisors[term.site] = chosen
        votes.contradicted.update(index for index, units in enumerate(term.units) if units != term.units[chosen])
        return term.units[chosen]

    @property
    def changed_its_mind(self) -> bool:
        return any(self._profile.divisors[site] in votes.contradicted for site, votes in self._votes.items())
