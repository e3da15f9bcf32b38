"""`FullyShardedDataParallel`. It lays each unit's parameters end to end, and gives each rank a stretch of that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from misstep.shards import pieces
from misstep.shards.pieces import Piece
from misstep.shards.weight import Weight


class Fsdp1Weight(Weight):
    """The optimizer has the flat parameter or, under `use_orig_params`, this rank's stretch of each one in it."""

    def __init__(self, handle: Any, index: int, flat_offset: int) -> None:
        flat = self._flat = handle.flat_param
        super().__init__(flat._params[index] if handle._use_orig_params else flat)
        self.shape = flat._shapes[index]
        self.module = flat._param_infos[index].module
        self._handle = handle
        self._in_flat = slice(flat_offset, flat_offset + self.shape.numel())
        info = flat._shard_param_infos[index]
        self._start = info.intra_param_start_idx or 0
        self._in_shard = slice(info.offset_in_shard or 0, (info.offset_in_shard or 0) + (info.numel_in_shard or 0))
        self._ranks = pieces.ranks_of(handle.process_group) if handle.uses_sharded_strategy else (pieces.own_rank(),)

    @property
    def layout(self) -> str:
        return "FSDP1"

    def leaf(self) -> torch.Tensor:
        return self._flat  # type: ignore[no-any-return]

    def piece(self, tensor: torch.Tensor) -> Piece | None:
        if self.holder is self._flat:
            return self._of_shard(tensor)
        is_shard = tensor.numel() == self._in_shard.stop - self._in_shard.start
        return Piece(tensor, self._start, self._ranks) if is_shard else None

    def piece_of_leaf(self, gradient: torch.Tensor) -> Piece:
        return Piece(gradient[self._in_flat], 0, (pieces.own_rank(),))

    def values(self) -> Piece | None:
        """From the forward pass to the end of backward, the parameters themselves may be the gathered ones."""
        return self._of_shard(getattr(self._flat, "_local_shard", self._flat))

    def gradient(self) -> Piece | None:
        return None if self._has_whole_gradient() else super().gradient()

    def reduced(self) -> Piece | None:
        saved = getattr(self._flat, "_saved_grad_shard", None)
        return self.gradient() if saved is None else self._of_shard(saved)

    def is_waiting(self) -> bool:
        return self._has_whole_gradient() and self.holder.grad is not None and bool(self.holder.grad.any())

    def types(self) -> set[torch.dtype]:
        return {self._handle._orig_param_dtype, self._handle._fwd_bwd_param_dtype, self._handle._reduce_dtype}

    def holders(self) -> pieces.Ranks:
        return pieces.ranks_of(None)

    def _has_whole_gradient(self) -> bool:
        return self._flat.grad is not None and self._flat.grad.numel() != self._flat._sharded_size.numel()

    def _of_shard(self, tensor: torch.Tensor) -> Piece | None:
        is_shard = tensor.numel() == self._flat._sharded_size.numel()
        return Piece(tensor[self._in_shard], self._start, self._ranks) if is_shard else None


def weights_in(wrapper: Any) -> Iterator[Fsdp1Weight]:
    """Of its own unit, and not of those within it."""
    handle = wrapper._handle
    if handle is None:
        return
    flat, offset, index = handle.flat_param, 0, 0
    if any(extension is not None for extension in flat._param_extensions):
        raise pieces.Unfollowable("FSDP1 over tensor-parallel weights")
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask):
        if not is_padding:
            yield Fsdp1Weight(handle, index, offset)
            index += 1
        offset += size
