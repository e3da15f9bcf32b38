"""Summaries of a rank's pieces, in the form that harness/history/assembly.h makes whole."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Optional

import torch

from misstep.probe import summaries
from misstep.probe.summaries import Summary
from misstep.shards import pieces
from misstep.shards.pieces import Piece, Ranks

Placed = Iterable[tuple[int, Optional[Piece]]]  # Each with the place of its weight in the whole model.
Parts = dict[Ranks, Summary]


class Sketches:
    """One for each set of ranks among which something is split."""

    def __init__(self, sketcher: summaries.Sketcher) -> None:
        self._sketcher = sketcher
        self._sums: dict[Ranks, summaries.Sum] = {}

    def add(self, placed: Placed) -> Sketches:
        for place, piece in placed:
            if piece is not None and piece.values.numel():
                if piece.ranks not in self._sums:
                    self._sums[piece.ranks] = self._sketcher.begin()
                self._sums[piece.ranks].add(place, piece.values, piece.start)
        return self

    def parts(self) -> Parts:
        return {ranks: total.summary() for ranks, total in self._sums.items()}


def digests(numbered: Placed) -> Parts:
    """Without sketches. Over all ranks they add up to what the whole tensors give."""
    measures: dict[Ranks, list[tuple[int, summaries.Measure]]] = {}
    for index, piece in numbered:
        if piece is not None and piece.values.numel():
            measures.setdefault(piece.ranks, []).append((index, summaries.measure_piece(piece.values, piece.start)))
    return {ranks: summaries.combine(each) for ranks, each in measures.items()}


def merged(*all_parts: Parts) -> Parts:
    every = dict.fromkeys(ranks for parts in all_parts for ranks in parts)
    return {ranks: summaries.added_up(parts[ranks] for parts in all_parts if ranks in parts) for ranks in every}


def to_summary(parts: Parts, pipeline: Ranks) -> Summary:
    """Its own keys are this rank's, for the probe to go by."""
    own = summaries.added_up(parts.values())
    listed: Sequence[dict[str, Any]] = [
        {"ranks": pieces.across(ranks, pipeline), **part} for ranks, part in parts.items()
    ]
    return {"norm": own["norm"], "nonfinite": own["nonfinite"], "digest": own["digest"], "parts": listed}


def shaped(shapes: Iterable[Sequence[int]], like: torch.Tensor) -> list[torch.Tensor]:
    """Tensors of these shapes that take no memory."""
    return [pieces.local(like).new_empty(()).expand(shape) for shape in shapes]
