"""PyTorch's ways to split a model over ranks, and to save one that is split."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from misstep.attach import cuda_on_cpu, pytorch
from misstep.attach.points import Function, Point, arguments_of

_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FIRST_WITH_FSDP2_ON_GLOO = "2.10"  # The first that is known to need no help.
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
STAGE_FORWARD = Point(_STAGES, "_PipelineStageBase.forward_one_chunk")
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

    if torch.__version__ < _FIRST_WITH_FSDP2_ON_GLOO:
        _mend_old_fsdp2()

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


def _mend_old_fsdp2() -> None:
    """It counts on three things that only CUDA and NCCL have in PyTorch 2.6."""
    for name in ("record_event", "wait_event"):
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, lambda *args: None)

    @Point(_FSDP2, "foreach_all_gather_copy_out").around
    def keep_versions(original: Function, result: Any, parameters: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as versions:
            for output in (each for one in parameters for each in one.all_gather_outputs if cuda_on_cpu.active):
                if not output.is_inference():
                    versions.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(output))
            return original(result, parameters, *args, **kwargs)

    def average(original: Function, *args: Any, **kwargs: Any) -> Any:
        """Gloo refuses to average in one of these, and sums in the other."""
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments
        if cuda_on_cpu.active and given["op"] == torch.distributed.ReduceOp.AVG:
            ranks, given["op"] = torch.distributed.get_world_size(given["group"]), torch.distributed.ReduceOp.SUM
            given.update(
                {"input": given["input"] / ranks} if "input" in given else {"tensor": given["tensor"].div_(ranks)}
            )
        return original(*bound.args, **bound.kwargs)

    for point in (pytorch.ALL_REDUCE, pytorch.REDUCE_SCATTER):
        point.around(average)
