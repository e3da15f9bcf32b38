"""A rank's piece of a tensor that several ranks hold together."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch

Ranks = tuple[int, ...]


class Unfollowable(Exception):
    """Its text names the layout."""


class Piece(NamedTuple):
    values: torch.Tensor
    start: int  # In the whole tensor, flattened.
    ranks: Ranks  # Whose pieces add up to one copy of the whole.


# The last window is read when the script may have destroyed its process groups.
_own_rank = 0
_ranks_of_groups: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()


def own_rank() -> int:
    global _own_rank
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _own_rank = torch.distributed.get_rank()
    return _own_rank


def ranks_of(group: Any) -> Ranks:
    group = group or torch.distributed.group.WORLD
    if group not in _ranks_of_groups:
        _ranks_of_groups[group] = tuple(sorted(torch.distributed.get_process_group_ranks(group)))
    return _ranks_of_groups[group]


def across(ranks: Ranks, pipeline: Ranks) -> Ranks:
    """With each rank, those that hold its other stages. Every pipeline is spaced as this rank's is."""
    if len(pipeline) == 1:
        return ranks
    return tuple(sorted({rank + peer - own_rank() for rank in ranks for peer in pipeline}))


def is_distributed(tensor: Any) -> bool:
    return type(tensor) is not torch.Tensor and hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> torch.Tensor:
    """The memory behind a distributed tensor, on which arithmetic starts no collective. Any other tensor itself."""
    if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
        return tensor
    if is_distributed(tensor):
        return local(tensor._local_tensor)
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor.trigger_wait()
        return local(tensor.elem)
    if hasattr(tensor, "local_shards"):  # As in FSDP1's sharded state dict.
        parts = [shard.tensor.flatten() for shard in tensor.local_shards()]
        return torch.cat(parts) if parts else torch.empty(0)
    return tensor  # type: ignore[no-any-return]


class _Place(NamedTuple):
    cuts: tuple[slice, ...]
    ranks: Ranks
    share: float  # Of the sum over `ranks`, where the whole is their mean.


@functools.lru_cache(maxsize=4096)
def _place_of(spec: Any) -> _Place:
    mesh, placements = spec.mesh, spec.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise Unfollowable("a tensor on a device mesh that leaves out this rank")
    # A strided shard cuts what the shards after it have left, as FSDP2 cuts a tensor-parallel weight.
    strided = [axis for axis, each in enumerate(placements) if hasattr(each, "split_factor")]
    plain = [axis for axis, each in enumerate(placements) if each.is_shard() and axis not in strided]
    kept = [range(size) for size in spec.shape]
    for axis in (*plain, *reversed(strided)):
        dimension = placements[axis].dim
        length = -(-len(kept[dimension]) // mesh.size(axis))
        kept[dimension] = kept[dimension][length * coordinate[axis] :][:length]
    own_copy = tuple(at if each.is_replicate() else slice(None) for each, at in zip(placements, coordinate))
    means = [mesh.size(axis) for axis, each in enumerate(placements) if getattr(each, "reduce_op", "") == "avg"]
    ranks = tuple(sorted(mesh.mesh[own_copy].flatten().tolist()))
    return _Place(tuple(slice(each.start, each.start + len(each)) for each in kept), ranks, 1 / math.prod(means))


def is_split(tensor: Any) -> bool:
    return is_distributed(tensor) and len(_place_of(tensor._spec).ranks) > 1


def ranks_if_first(tensor: Any) -> Ranks | None:
    """Those that share a DTensor, if this one has its first element."""
    place = _place_of(tensor._spec)
    return place.ranks if all(cut.start == 0 < cut.stop for cut in place.cuts) else None


def placed_like(values: torch.Tensor, other: Any) -> torch.Tensor:
    """This rank's values as a tensor that is distributed as the other one is, if that is."""
    if not is_distributed(other) or is_distributed(values):
        return values
    return other.__tensor_unflatten__({"_local_tensor": values}, (other._spec, False), other.shape, other.stride())  # type: ignore[no-any-return]


def piece_of(tensor: Any) -> Piece:
    """Where a DTensor is cut across its rows, the piece is a copy with zeros in the other ranks' columns."""
    if not is_distributed(tensor):
        return Piece(local(tensor), 0, (own_rank(),))
    (cuts, ranks, share), values, shape = _place_of(tensor._spec), local(tensor), tensor._spec.shape
    if values.numel() != math.prod(cut.stop - cut.start for cut in cuts):
        raise Unfollowable(f"a DTensor whose shards are not those that its placements {tensor.placements} give")
    if values.numel() and values.shape[1:] != shape[1:]:
        rows = values.new_zeros(len(values), *shape[1:])
        rows[(slice(None), *cuts[1:])] = values
        values = rows
    return Piece(values if share == 1 else values * share, cuts[0].start * math.prod(shape[1:]) if cuts else 0, ranks)
