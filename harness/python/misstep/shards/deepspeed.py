"""DeepSpeed's ZeRO. The optimizer steps flat master weights, of which each rank has a partition."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from misstep.shards import pieces
from misstep.shards.pieces import Piece, Ranks, Unfollowable
from misstep.shards.weight import Weight


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """ZeRO 3 leaves a parameter empty between its uses."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def partition_of(parameter: Any) -> Piece:
    """Of a parameter under ZeRO 3, in the type in which the model computes."""
    ranks, size = pieces.ranks_of(parameter.ds_process_group), parameter.ds_tensor.numel()
    start = size * ranks.index(pieces.own_rank())
    return Piece(parameter.ds_tensor[: max(parameter.ds_numel - start, 0)], start, ranks)


class ZeroWeight(Weight):
    is_reduced_unseen = True

    def __init__(self, zero: Partitions, group: int, parameter: torch.Tensor, start: int, in_holder: slice) -> None:
        super().__init__(zero.masters[group])
        self.shape = whole_shape(parameter)
        self.parameter = parameter
        self._zero = zero
        self._group = group
        self._start = start
        self._in_holder = in_holder

    @property
    def layout(self) -> str:
        return f"DeepSpeed ZeRO {self._zero.stage}"

    def leaf(self) -> torch.Tensor:
        return self.parameter

    def piece(self, tensor: torch.Tensor) -> Piece:
        return Piece(tensor[self._in_holder], self._start, self._zero.ranks)

    def gradient(self) -> Piece | None:
        flat = self._zero.gradients.get(self._group)
        return None if flat is None else self.piece(flat)

    def holders(self) -> Ranks:
        return self._zero.ranks

    def is_waiting(self) -> bool:
        return self._zero.has_accumulated()

    def types(self) -> set[torch.dtype]:
        return {self.parameter.dtype}


class Partitions:
    """One engine's."""

    def __init__(self, engine: Any) -> None:
        self.optimizer = zero = engine.optimizer
        self.stage = int(engine.zero_optimization_stage())
        kind = type(zero).__name__
        if kind not in ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"):
            raise Unfollowable(f"DeepSpeed's {kind}")
        if engine.has_moe_layers or engine.mpu is not None or getattr(zero, "swap_optimizer", False):
            raise Unfollowable("DeepSpeed with experts, model parallelism or an optimizer on NVMe")
        self.masters = zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups
        self.ranks: Ranks = pieces.ranks_of(zero.dp_process_group)
        #: By group, between `gather` and `release`.
        self.gradients: dict[int, torch.Tensor] = {}
        self.weights = list(self._of_each_parameter() if self.stage == 3 else self._of_flat_groups())
        order = {id(parameter): index for index, parameter in enumerate(engine.module.parameters())}
        for weight in self.weights:
            weight.order = order.get(id(weight.parameter), len(order))

    def gather(self) -> None:
        """Before its step. An offloaded gradient is on the masters already."""
        for group, master in enumerate(self.masters):
            parts = self.optimizer.averaged_gradients.get(group)
            flat = master.grad if master.grad is not None or not parts else torch.cat([p.flatten() for p in parts])
            if flat is not None:
                self.gradients[group] = flat

    def release(self) -> None:
        self.gradients = {}

    def has_accumulated(self) -> bool:
        zero = self.optimizer
        if self.stage == 3:
            return bool(zero.micro_step_id > 0)
        if self.stage == 2 or zero.cpu_offload:
            return bool(zero.micro_step_id >= 0)
        # Stage 1 leaves it on the parameters until the window's last pass, where `zero_grad` reaches it.
        own = (zero.get_param_gradient_attribute(weight.parameter) for weight in self.weights)
        return any(each is not None for each in (*zero.averaged_gradients.values(), *own))

    def _of_flat_groups(self) -> Iterator[ZeroWeight]:
        for group, parameters in enumerate(self.optimizer.round_robin_bit16_groups):
            size = self.masters[group].numel()
            offset = -size * self.ranks.index(pieces.own_rank())  # Of the parameter, in this rank's partition.
            for parameter in parameters:
                first, end = (min(max(place, 0), size) for place in (offset, offset + parameter.numel()))
                yield ZeroWeight(self, group, parameter, max(-offset, 0), slice(first, end))
                offset += parameter.numel()

    def _of_each_parameter(self) -> Iterator[ZeroWeight]:
        for group, parameters in enumerate(self.optimizer.fp16_groups):
            offset = 0
            for parameter in parameters:
                size = parameter.partition_numel()
                start = size * self.ranks.index(pieces.own_rank())
                length = min(max(parameter.ds_numel - start, 0), size)
                yield ZeroWeight(self, group, parameter, start, slice(offset, offset + length))
                offset += size
