"""`fully_shard`. The optimizer has a DTensor, and autograd a gathered copy of it that comes and goes."""

from __future__ import annotations

from typing import Any

import torch

from misstep.shards import pieces
from misstep.shards.pieces import Ranks
from misstep.shards.weight import Weight


class Fsdp2Weight(Weight):
    def __init__(self, group: Any, managed: Any) -> None:
        super().__init__(managed.sharded_param)
        self._group = group
        self._managed = managed

    @property
    def layout(self) -> str:
        name = "HSDP" if type(self._managed.mesh_info).__name__ == "HSDPMeshInfo" else "FSDP2"
        return f"{name} with tensor parallelism" if self._managed.is_dtensor else name

    def leaf(self) -> torch.Tensor | None:
        return getattr(self._managed, "_unsharded_param", None)

    def is_waiting(self) -> bool:
        kept = (getattr(self.leaf(), "grad", None), self._managed.unsharded_accumulated_grad)
        return any(each is not None for each in (*kept, self._group._partial_reduce_output))

    def types(self) -> set[torch.dtype]:
        policy = self._managed.mp_policy
        return {self.holder.dtype, policy.reduce_dtype or policy.param_dtype or self.holder.dtype}

    def team(self) -> Ranks:
        if not self._managed.is_dtensor:
            return (pieces.own_rank(),)
        spec = getattr(self._managed, "_tp_spec", None) or self._managed._unsharded_dtensor_spec
        return tuple(sorted(spec.mesh.mesh.flatten().tolist()))
