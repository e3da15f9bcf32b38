"""PyTorch's ways to split a model over ranks, and to save one that is split."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from misstep.attach import cuda_on_cpu, pytorch
from misstep.attach.points import Function, Point, arguments_of

_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_STAGES = "torch.distributed.pipelining.stage"
_SAVER = "torch.distributed.checkpoint.state_dict_saver"

# It is patched as its own module is imported, and so before any other takes it from there.
FULLY_SHARD = Point("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard")
FSDP2_GROUP_INIT = Point(_FSDP2, "FSDPParamGroup.__init__")
# They gather and free the weights, and run nothing of the script's.
FSDP2_AROUND_FORWARD = (Point(_FSDP2, "FSDPParamGroup.pre_forward"), Point(_FSDP2, "FSDPParamGroup.post_forward"))
FSDP1_INIT = Point(_FSDP1, "FullyShardedDataParallel.__init__")
FSDP1_CLIP = Point(_FSDP1, "FullyShardedDataParallel.clip_grad_norm_")
ZERO_INIT = Point("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer.__init__")

STAGE_INIT = Point(_STAGES, "_PipelineStageBase.__init__")
STAGE_BACKWARD = tuple(Point(_STAGES, f"_PipelineStageBase.backward{part}_one_chunk") for part in ("", "_weight"))
SCHEDULE_STEP = tuple(Point(_SCHEDULES, f"PipelineSchedule{kind}.step") for kind in ("Single", "Multi"))
SCHEDULE_LOSS = Point(_SCHEDULES, "_PipelineSchedule._compute_loss")

# `save` and `save_state_dict` both end in the first, which has a plain dictionary and a writer.
CHECKPOINT_SAVE = Point(_SAVER, "_save_state_dict")
CHECKPOINT_ASYNC_SAVE = Point(_SAVER, "async_save", aliases=["torch.distributed.checkpoint"])
CHECKPOINT_WRITE = Point("torch.distributed.checkpoint.filesystem", "_FileSystemWriter.write_data")


def follow_cuda_on_cpu() -> None:
    @Point("torch.distributed.device_mesh", "DeviceMesh.__init__").around
    def mesh(original: Function, self: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, cuda_on_cpu.on_cpu(device_type), *args, **kwargs)

    @pytorch.NEW_GROUP.around
    def new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        if cuda_on_cpu.active and "nccl" in str(bound.arguments["backend"]).lower():
            bound.arguments.update(backend="gloo", pg_options=None)
        return original(*bound.args, **bound.kwargs)

    @FSDP1_INIT.around
    def wrap(original: Function, *args: Any, **kwargs: Any) -> None:
        """It runs on a CPU only if it is told that device."""
        bound = arguments_of(original, args, kwargs)
        if cuda_on_cpu.active and str(bound.arguments["device_id"]) != "cpu":
            cuda_on_cpu.note()
            bound.arguments["device_id"] = torch.device("cpu")
        original(*bound.args, **bound.kwargs)

    @Point("torch.distributed.fsdp._flat_param", "FlatParamHandle.to_cpu").around
    def offload(original: Function, handle: Any) -> Any:
        """It would free the gathered weights once it has moved them, and on a CPU that moves nothing."""
        return contextlib.nullcontext() if cuda_on_cpu.active else original(handle)

    @Point("torch.distributed.fsdp._init_utils", "_check_module_states_for_sync_module_states").around
    def refuse_cpu(original: Function, *args: Any) -> None:
        if not cuda_on_cpu.active:
            original(*args)
