"""One parameter of the model as the script wrote it, wherever a library has put its elements."""

from __future__ import annotations

import torch

from misstep.shards import pieces
from misstep.shards.pieces import Piece, Ranks


class Weight:
    """A plain parameter or a DTensor, which autograd and the optimizer both use. Subclasses are for the others."""

    #: The library reduces its gradient only after `backward()` has returned, or keeps it where it cannot be read.
    is_reduced_unseen = False

    def __init__(self, holder: torch.Tensor) -> None:
        #: The tensor that the optimizer steps, which may hold other weights too.
        self.holder = holder
        self.shape = holder.shape
        #: Its place among the model's parameters, where the optimizer's order is another.
        self.order = 0

    @property
    def layout(self) -> str | None:
        return "tensor parallelism" if pieces.is_distributed(self.holder) else None

    def leaf(self) -> torch.Tensor | None:
        """What autograd gives the gradient of this rank's batch. Nothing if it has not been used yet."""
        return self.holder

    def piece(self, tensor: torch.Tensor) -> Piece | None:
        """Of a tensor that is laid out as the holder is, such as its gradient or its momentum."""
        return pieces.piece_of(tensor)

    def piece_of_leaf(self, gradient: torch.Tensor) -> Piece:
        return pieces.piece_of(gradient)

    def values(self) -> Piece | None:
        return self.piece(self.holder)

    def gradient(self) -> Piece | None:
        """What a step would read now."""
        gradient = self.holder.grad
        return None if gradient is None else self.piece(gradient)

    def reduced(self) -> Piece | None:
        """What the next reduction will be added to."""
        return self.gradient()

    def is_waiting(self) -> bool:
        """Whether a gradient of this rank's is kept apart from that, for a later reduction."""
        return False

    def ranks_if_first(self) -> Ranks | None:
        """Those that share it, if this one has its first element."""
        if pieces.is_distributed(self.holder):
            return pieces.ranks_if_first(self.holder)
        own = self.values()
        return own.ranks if own is not None and own.start == 0 and own.values.numel() else None

    def types(self) -> set[torch.dtype]:
        """In which its gradient is summed."""
        return {self.holder.dtype}

    def holders(self) -> Ranks:
        """The ranks that have a piece of it, or of a copy that is reduced with it."""
        return mesh_ranks(self.holder)

    def team(self) -> Ranks:
        """The ranks that compute with it together."""
        return mesh_ranks(self.holder)


def mesh_ranks(tensor: torch.Tensor) -> Ranks:
    mesh = getattr(tensor, "device_mesh", None)
    return (pieces.own_rank(),) if mesh is None else tuple(sorted(mesh.mesh.flatten().tolist()))
