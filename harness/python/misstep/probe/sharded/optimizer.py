"""An optimizer whose weights are split over the ranks.

Its gradient is measured as DDP would have it: all that has been reduced, and this rank's own passes that have not. The
libraries keep those where they cannot all be read, so they are the sum of what autograd delivered. The ledger verifies
that sum at the next reduction.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from misstep.probe import summaries
from misstep.probe.optimizer_state import SLOTS_PER_PARAMETER
from misstep.probe.sharded import parts
from misstep.probe.sharded.parts import Parts, Placed, Sketches
from misstep.probe.summaries import Summary
from misstep.probe.tracked_optimizer import Surroundings, TrackedOptimizer, precision_of
from misstep.shards import pieces, registry
from misstep.shards.pieces import Piece
from misstep.shards.weight import Weight


class PassGradient:
    """Takes the place of a `summaries.Sum`, for gradients as autograd gives them."""

    def __init__(self, sketches: Sketches, of_leaves: list[list[tuple[int, Weight]]]) -> None:
        self.are_small = [False] * len(of_leaves)
        self.count = 0
        self.parts: Parts = {}
        self._sketches = sketches
        self._of_leaves = of_leaves

    def follow(self, of_leaves: list[list[tuple[int, Weight]]]) -> None:
        self.are_small, self._of_leaves = [False] * len(of_leaves), of_leaves

    def add(self, index: int, tensor: torch.Tensor) -> None:
        self.count += 1
        self._sketches.add((place, weight.piece_of_leaf(tensor)) for place, weight in self._of_leaves[index])

    def summary(self) -> Summary:
        self.parts = self._sketches.parts()
        return parts.to_summary(self.parts, registry.pipeline())


def _piece_of_state(weight: Weight, value: Any) -> Piece | None:
    """A count of steps goes with the weight's first element, so that it is there once on any number of ranks."""
    value = torch.tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, (int, float)) else value
    if not isinstance(value, torch.Tensor):
        return None
    if value.dim() > 0 or pieces.is_distributed(value):
        return weight.piece(value)
    ranks = weight.ranks_if_first()
    return None if ranks is None else Piece(value, 0, ranks)


class ShardedOptimizer(TrackedOptimizer):
    is_sharded = True

    def __init__(self, index: int, around: Surroundings) -> None:
        super().__init__(index, around)
        self._placed: list[tuple[int, Weight]] = []
        self._shapes: list[torch.Size] = []
        self._sketcher: summaries.Sketcher | None = None
        self._pipeline = registry.pipeline()
        self._unreduced: Parts = {}
        self._last_reduced: Parts = {}
        self._was_cleared = self._outlasted_clear = False

    def extend(self, parameters: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
        super().extend(parameters, optimizer)
        self.by_hand = not self.optimizers
        index = registry.Index()
        weights = [weight for parameter in self.parameters for weight in index.weights_of(parameter)]
        weights.sort(key=lambda weight: weight.order)
        self._placed, self._shapes = [], []
        for own, shapes in self._by_stage(weights):
            self._placed += enumerate(own, len(self._shapes))
            self._shapes += map(torch.Size, shapes)
        self._sketcher = None

    def _by_stage(self, weights: list[Weight]) -> Iterator[tuple[list[Weight], Sequence[Sequence[int]]]]:
        """Other ranks' stages take their places in the whole model once a clean run has shown their shapes."""
        index, known = registry.Index(), self._around.profile.stages
        stage_of = {
            id(index.behind(parameter)): stage.stage_index
            for stage in registry.stages()
            for parameter in stage.submod.parameters()
        }
        for number in range(max((stage.num_stages for stage in registry.stages()), default=1)):
            own = [weight for weight in weights if stage_of.get(id(weight.holder), 0) == number]
            key = f"{self.index} {number}"
            if own and stage_of:
                self.changed_its_mind |= key not in known
                known[key] = [list(weight.shape) for weight in own]
            yield own, [weight.shape for weight in own] or known.get(key, [])

    @property
    def weights(self) -> list[Weight]:
        return [weight for _, weight in self._placed]

    @property
    def shapes(self) -> list[torch.Size]:
        return self._shapes

    @property
    def trained_shapes(self) -> list[torch.Size]:
        return [weight.shape for weight in self.weights if weight.holder.requires_grad]

    @property
    def precision(self) -> str:
        return precision_of(dtype for weight in self.weights for dtype in weight.types())

    def computes_with(self) -> set[int]:
        return super().computes_with().union(*(weight.team() for weight in self.weights))

    def _layouts(self) -> list[str]:
        return registry.layouts_of(self.parameters)

    def own_values(self) -> torch.Tensor:
        held = (weight.values() for weight in self.weights if not pieces.is_distributed(weight.holder))
        whole = next((piece.values for piece in held if piece is not None and piece.values.numel()), None)
        return pieces.local(self.parameters[0]) if whole is None else whole

    def own_gradients(self) -> list[torch.Tensor]:
        return [pieces.local(weight.holder.grad) for weight in self.weights if weight.holder.grad is not None]

    def may_strike(self, gradient: torch.Tensor) -> bool:
        """Ranks that compute the same gradient would all have the same NaN in it."""
        return pieces.is_split(gradient) or not any(
            each.requires_grad and pieces.is_split(each) for each in self.sources
        )

    def begin_pass(self) -> PassGradient:
        return PassGradient(self._sketches(), [])

    def find_leaves(self, added: Any) -> None:
        of_leaves: dict[int, list[tuple[int, Weight]]] = {}
        self.sources = []
        for place, weight in self._placed:
            if (leaf := weight.leaf()) is not None:
                self.sources += [leaf] * (id(leaf) not in of_leaves)
                of_leaves.setdefault(id(leaf), []).append((place, weight))
        added.follow(list(of_leaves.values()))

    def cleared(self) -> None:
        self._was_cleared = True

    def gradient_before_pass(self) -> Summary:
        if not self._is_waiting():
            self._unreduced = {}
        self._outlasted_clear = self._was_cleared and bool(self._unreduced) and not self._is_unseen()
        self._was_cleared = False
        return self._accumulated()

    def keys_after_pass(self, added: Any) -> dict[str, Any]:
        waits = self._is_unseen() or self._is_waiting()
        self._unreduced = parts.merged(self._unreduced, added.parts) if waits else {}
        if self._is_unseen():
            return {}
        after = self._accumulated()
        return {"after": after, "shard": self.last_shard(), "outlasted_clear": self._outlasted_clear or None}

    def gradient(self) -> Summary:
        self._last_reduced = self._sketches().add((place, each.gradient()) for place, each in self._placed).parts()
        return parts.to_summary(self._last_reduced, self._pipeline)

    def last_shard(self) -> Summary | None:
        return summaries.added_up(self._last_reduced.values())

    def backward_begins(self, before: Summary) -> None:
        self._addresses = None

    def bytes(self) -> int:
        held = [pieces.local(holder) for holder in {id(each.holder): each.holder for each in self.weights}.values()]
        return sum(tensor.nbytes for tensor in (*held, *held, *(piece.values for _, piece in self._state_pieces())))

    def state(self) -> dict[str, Any]:
        weights = self._whole([(place, weight.values()) for place, weight in self._placed])
        weights["parts"].append(
            {"ranks": [pieces.own_rank()], "norm": 0, "nonfinite": self.nonfinite_in_local(), "digest": ""}
        )
        self._weights[1:] = [{**weights, "digest": f"{self._weights_digest():016x}" if self.by_hand else ""}]
        state = {
            "weights": weights,
            "optimizer": parts.to_summary(parts.digests(self._state_pieces()), self._pipeline),
            **self._state_beside(),
        }
        averages = self._averages()
        return {**state, "ema": self._whole(averages)} if averages else state

    def _whole(self, placed: list[tuple[int, Piece | None]]) -> Summary:
        sketched, digested = self._sketches().add(placed).parts(), parts.digests(placed)
        exact = {ranks: {**part, "digest": digested[ranks]["digest"]} for ranks, part in sketched.items()}
        return parts.to_summary(exact, self._pipeline)

    def _averages(self) -> list[tuple[int, Piece | None]]:
        holders = list({id(weight.holder): weight.holder for weight in self.weights}.values())
        found = self._around.averages.of(holders, (piece.values for _, piece in self._state_pieces()))
        self._around.profile.has_average |= bool(found)
        of_holder = dict(zip(map(id, holders), found or ()))
        return [
            (place, weight.piece(pieces.placed_like(of_holder[id(weight.holder)], weight.holder)))
            for place, weight in self._placed
            if found
        ]

    def _state_pieces(self) -> Iterator[tuple[int, Piece]]:
        for optimizer in self.optimizers:
            for place, weight in self._placed:
                state = optimizer.state.get(weight.holder, {})
                for slot, name in enumerate(sorted(state, key=str), SLOTS_PER_PARAMETER * place):
                    if (piece := _piece_of_state(weight, state[name])) is not None:
                        yield slot, piece

    def _digests(self) -> tuple[int, int]:
        held = (weight.values() for weight in self.weights)
        own = summaries.digest((index, piece.values) for index, piece in enumerate(held) if piece is not None)
        return own, summaries.digest((slot, piece.values) for slot, piece in self._state_pieces())

    def _weights_digest(self) -> int:
        return self._digests()[0]

    def _must_do_nothing(self, held: Summary) -> bool:
        """A shard may be zero, or empty, in a sound step."""
        return bool(held["nonfinite"])

    def _sketches(self) -> Sketches:
        if self._sketcher is None:
            self._sketcher = summaries.Sketcher(parts.shaped(self._shapes, self.weights[0].holder))
        return Sketches(self._sketcher)

    def _is_waiting(self) -> bool:
        return any(weight.is_waiting() for weight in self.weights[: 1 if self._is_unseen() else None])

    def _is_unseen(self) -> bool:
        return self._placed[0][1].is_reduced_unseen

    def _accumulated(self) -> Summary:
        placed: Placed = ((place, weight.reduced()) for place, weight in self._placed)
        self._last_reduced = self._sketches().add(placed).parts()
        return parts.to_summary(parts.merged(self._last_reduced, self._unreduced), self._pipeline)
