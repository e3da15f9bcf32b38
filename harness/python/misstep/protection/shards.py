"""Measures a gradient of which each rank has only a shard. That takes a message in every window.

It goes over a Gloo group of its own, so it is never matched with a collective of the script's, and its wait has an end.
"""

from __future__ import annotations

import datetime
import math
from typing import Any

import torch

from misstep.protection import ranks
from misstep.protection.gradients import norm_of_tensors
from misstep.shards import pieces, registry
from misstep.shards.pieces import Ranks
from misstep.shards.weight import Weight


class Shards:
    def __init__(self) -> None:
        self._groups: dict[Ranks, Any] = {}
        self._known: dict[tuple[int, ...], tuple[list[Weight], Ranks]] = {}  # By the parameters' identities.

    def holders_of(self, parameters: list[torch.Tensor]) -> Ranks:
        """The ranks that share these. None if this one has their gradients whole, in `.grad`."""
        return self._find(parameters)[1]

    def norms(self, parameters: list[torch.Tensor], clips: list[torch.Tensor]) -> list[float]:
        """The gradient's, and the one that it had before the `clips`, each of which is a norm as this rank has it.

        They are the same on all holders, each of which must ask. Raises `Parted`.
        """
        weights, holders = self._find(parameters)
        by_share: dict[int, list[torch.Tensor]] = {}
        for piece in filter(None, (weight.gradient() for weight in weights)):
            by_share.setdefault(len(piece.ranks), []).append(piece.values)
        # An element is counted by every rank that has a copy of it.
        in_stage = len(holders) // len(registry.pipeline())
        own = sum(norm_of_tensors(values, [])[0] ** 2 * sharing / in_stage for sharing, values in by_share.items())
        taken = map(pieces.piece_of, clips)
        before = sum(float(piece.values) ** 2 * len(piece.ranks) / in_stage for piece in taken)
        squares = torch.tensor([own, before], dtype=torch.float64, device="cpu")
        try:
            self._group_of(holders).allreduce([squares]).wait()
        except RuntimeError as error:
            raise ranks.Parted("not all ranks have come to this step, and a shard must not be skipped alone") from error
        return list(map(math.sqrt, squares.tolist()))

    def _find(self, parameters: list[torch.Tensor]) -> tuple[list[Weight], Ranks]:
        if not (registry.has_wrappers() or any(map(pieces.is_distributed, parameters))):
            return [], ()
        key = tuple(map(id, parameters))
        if key not in self._known:
            index = registry.Index()
            weights = [weight for parameter in parameters for weight in index.weights_of(parameter)]
            own_stage = tuple(sorted({rank for weight in weights for rank in weight.holders()}))
            holders = pieces.across(own_stage, registry.pipeline())
            self._known[key] = (
                weights,
                holders if len(holders) > 1 or any(each.is_reduced_unseen for each in weights) else (),
            )
        return self._known[key]

    def _group_of(self, holders: Ranks) -> Any:
        if holders not in self._groups:
            store = torch._C._distributed_c10d.PrefixStore(f"shards/{ranks.name_of(holders)}", ranks.store())
            wait = datetime.timedelta(seconds=ranks.WAIT_SECONDS)
            place = holders.index(pieces.own_rank())
            self._groups[holders] = torch._C._distributed_c10d.ProcessGroupGloo(store, place, len(holders), wait)
        return self._groups[holders]
