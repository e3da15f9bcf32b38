"""Cuts what the script does into batches.

A data loader runs ahead and `module.training` misleads, so a batch is known by its loss. It begins at the module call
that led to that loss in the clean run, and lasts until the next batch begins.
"""

from __future__ import annotations

import gc
import math
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from misstep import sites
from misstep.probe import generators, summaries
from misstep.probe.graphs import Graphs, Segment
from misstep.probe.loop_profile import LoopProfile, widen
from misstep.probe.losses import Term

_MOST_OPENINGS = 64  # Each costs a digest, and a loop calls its model long before so many other places.
_BATCHES_WATCHED = 8  # A graph that a loop keeps shows in the next batch, and parts that pile up within so many.
_PART_OF_GRAPH = 0.1  # Less may be a mask or a constant that the model keeps.


@dataclass
class Opening:
    """A moment at which a batch may have begun. Before the first backward pass there is no telling."""

    stack: sites.Stack
    data: str
    samples: int
    held: dict[str, int]
    segments: list[Segment]
    torch_states: generators.States
    random: str
    rows: int | None
    count: int = 1


@dataclass
class Batch:
    number: int
    opening: Opening
    opens: int = 1
    hits: int = 0
    term: Term | None = None
    last_place: sites.Stack = ()
    backward_passes: int = 0
    tested: bool = False  # The script has read a value, and so may have decided to move on.
    struck: bool = False  # Its loss has been offered to the injector.
    troubled: bool = False
    failed: bool = False
    bad_scalar: float | None = None
    sent: set[str] = field(default_factory=set)

    def is_over(self, count: int, learned: list[int]) -> bool:
        """Whether one more pass through a site, which this batch has passed `count` times, belongs to the next."""
        moved_on = self.tested and count >= learned[0] and (self.troubled or learned[1] == 1)
        return self.backward_passes > 0 or self.failed or moved_on


class Batches:
    def __init__(self, profile: LoopProfile, graphs: Graphs, digests_rows: bool) -> None:
        self._digests_rows = digests_rows
        self.profile = profile
        self.current: Batch | None = None
        self.missed_some = False  # Batches went by before the loss was known.
        self.is_held = False  # A pipeline has said that the batch goes on.
        self._graphs = graphs
        self._openings: dict[str, Opening] = {}
        self._unknown_hits: Counter[str] = Counter()
        self._holders: list[tuple[int, list[Segment]]] = []

    def at_module(self, inputs: list[torch.Tensor]) -> Opening | None:
        """At a call of an outermost module. Gives the opening if a batch begins here."""
        if self.is_held:
            return None
        stack = sites.current()
        site = sites.key(stack)
        batch = self.current
        if site in self.profile.openers:
            if batch is None or batch.is_over(batch.opens, self.profile.openers[site]):
                return self._opening(stack, inputs)
            batch.opens += stack == batch.opening.stack
        elif site in self._openings:
            self._openings[site].count += 1
        elif (batch is None or batch.backward_passes or batch.tested) and len(self._openings) < _MOST_OPENINGS:
            opening = self._opening(stack, inputs)
            for earlier in self._openings.values():
                earlier.segments += opening.segments
            self._openings[site] = opening
        return None

    def at_term(self, term: Term, inputs: list[torch.Tensor]) -> Opening | None:
        """At any reduction to a scalar. Gives the opening if it shows that a batch has begun."""
        batch = self.current
        if self.is_held:
            return None
        if term.site not in self.profile.anchors:
            self._unknown_hits[term.site] += 1
        elif (
            batch is None or (batch.hits and batch.is_over(batch.hits, self.profile.anchors[term.site])) or batch.failed
        ):
            return self._opening_of(term, inputs)
        return None

    def at_backward(self, term: Term, hits: int) -> Opening | None:
        """Learns a loss that is new. Gives the opening if it is a batch of its own."""
        batch = self.current
        place = sites.current()
        opening = None
        if term.site in self.profile.anchors or term.site in self.profile.companions:
            pass
        elif batch is not None and batch.last_place and sites.same_iteration(batch.last_place, place):
            self.profile.companions.append(term.site)
        else:
            widen(self.profile.anchors, term.site, hits)
            self.missed_some |= self._unknown_hits[term.site] > hits
            if batch is None or batch.hits or batch.backward_passes:
                opening = self._opening_of(term, [])
            else:
                batch.hits, batch.term = hits, term
        return opening

    def opening_here(self, inputs: list[torch.Tensor]) -> Opening:
        return self._opening(sites.current(), inputs)

    def begin(self, opening: Opening) -> Batch:
        last = self.current
        if last is not None and last.backward_passes and last.term is not None and not last.troubled:
            widen(self.profile.anchors, last.term.site, last.hits)
            if sites.key(last.opening.stack) in self.profile.openers:
                widen(self.profile.openers, sites.key(last.opening.stack), last.opens)
        self.current = Batch(0 if last is None else last.number + 1, opening, opens=opening.count)
        self._holders = [holder for holder in self._holders[-_BATCHES_WATCHED:] if _live(holder[1])]
        self._holders.append((self.current.number, opening.segments))
        self._openings = {}
        return self.current

    def _opening_of(self, term: Term, inputs: list[torch.Tensor]) -> Opening:
        def depth(opening: Opening) -> int:
            return next((i for i, (a, b) in enumerate(zip(opening.stack, term.stack)) if a != b), len(opening.stack))

        candidates = list(self._openings.values())
        near = [opening for opening in candidates if sites.same_iteration(opening.stack, term.stack)]
        if not near and candidates and depth(candidates[-1]) > 0:
            near = [candidates[-1]]
        if not near:
            # No module is called, so what was saved since the last batch's end is this batch's.
            opening = self._opening(term.stack, inputs, fresh_segment=False)
            opening.data = opening.data if inputs else repr(term.value)
            return opening
        widen(self.profile.openers, sites.key(near[0].stack), near[0].count)
        return near[0]

    def _opening(self, stack: sites.Stack, inputs: list[torch.Tensor], fresh_segment: bool = True) -> Opening:
        data = summaries.digest(enumerate(inputs))
        samples = next((len(tensor) for tensor in inputs if tensor.dim() > 0), 0)
        held = self._held()
        segment = self._graphs.new_segment() if fresh_segment else self._graphs.segment
        states = generators.torch_states()
        random = generators.digest_of_all(states)
        rows = _sum_of_rows(inputs) if self._digests_rows else None
        return Opening(stack, f"{data:016x}" if inputs else "", samples, held, [segment], states, random, rows)

    def end_forward(self) -> None:
        """What is saved from here on is not the current batch's."""
        self._graphs.new_segment()

    def _held(self) -> dict[str, Any]:
        def share(holder: tuple[int, list[Segment]]) -> float:
            return _live(holder[1]) / max(sum(segment.saved_bytes for segment in holder[1]), 1)

        holder = max(reversed(self._holders), key=share, default=None)
        # What only a cycle holds would be found or not, by chance. One cycle may hold the next, through C++.
        collects = self.current is not None and self.current.troubled
        while collects and holder is not None and share(holder) > 0:
            collects = gc.collect() > 0
        if holder is None or math.isclose(share(holder), 0):
            return {"held_tensors": 0, "held_bytes": 0}
        return {
            "held_tensors": sum(segment.live_tensors for segment in holder[1]),
            "held_bytes": _live(holder[1]),
            "held_from": holder[0],
            "held_graphs": sum(share(each) >= _PART_OF_GRAPH for each in self._holders),
            "held_of_bytes": sum(segment.saved_bytes for segment in holder[1]),
        }


def _sum_of_rows(inputs: list[torch.Tensor]) -> int:
    """A digest is linear, so it is hashed first: elements that change rows must show. JSON keeps 53 bits of the sum."""
    return sum(zlib.crc32(row.to_bytes(8, "little")) for row in summaries.of_each_row(inputs))


def _live(segments: list[Segment]) -> int:
    return sum(segment.live_bytes for segment in segments)
