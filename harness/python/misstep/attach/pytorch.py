"""PyTorch's functions that can be subscribed to. `cuda_on_cpu` has those that only it needs."""

from __future__ import annotations

import functools
import importlib

from misstep.attach.points import Function, Point

# A global forward hook would put every module's call on PyTorch's slow path. The first of these two is outside a
# compiled module's graph, and the second is reached also where a subclass has a `__call__` of its own.
MODULE_CALL = Point("torch.nn", "Module.__call__")
MODULE_CALL_IMPL = Point("torch.nn", "Module._call_impl")
MODULE_BUILT = (Point("torch.nn", "Module.__init__"), Point("torch.nn", "Module.__setstate__"))
TENSOR_TEST = Point("torch", "Tensor.__bool__")
TENSOR_READS = tuple(Point("torch", f"Tensor.{name}") for name in ("__float__", "item", "tolist", "numpy"))

BACKWARD = Point("torch.autograd", "backward")
BACKWARD_ENGINE = Point("torch.autograd", "_engine_run_backward")
FUNCTION_APPLY = Point("torch.autograd", "Function.apply", is_classmethod=True)
RECOMPUTE = Point("torch.utils.checkpoint", "_recomputation_hook.__enter__")
SAVED_TENSOR_HOOKS_DISABLE = Point("torch", "_C._autograd._saved_tensors_hooks_disable")
SAVED_TENSOR_HOOKS_ENABLE = Point("torch", "_C._autograd._saved_tensors_hooks_enable")

OPTIMIZER_INIT = Point("torch.optim", "Optimizer.__init__")
# At a class's first optimizer, it is handed that class's `step`, and gives one that runs the step hooks around it.
OPTIMIZER_HOOKS = Point("torch.optim", "Optimizer.profile_hook_step")
ZERO_GRAD = (Point("torch.optim", "Optimizer.zero_grad"), Point("torch.nn", "Module.zero_grad"))
SCHEDULER_STEP = Point("torch.optim.lr_scheduler", "LRScheduler.step")
CLIPS = tuple(
    Point("torch.nn.utils", name, aliases=["torch.nn.utils.clip_grad"])
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
)
TOTAL_NORM = Point("torch.nn.utils.clip_grad", "_get_total_norm")  # `clip_grad_norm_` calls it.
AVERAGE_UPDATE = Point("torch.optim.swa_utils", "AveragedModel.update_parameters")

SCALER_INIT = Point("torch.amp", "GradScaler.__init__")
SCALER_LOAD = Point("torch.amp", "GradScaler.load_state_dict")
SCALER_SCALE = Point("torch.amp", "GradScaler.scale")
SCALER_UNSCALE = Point("torch.amp", "GradScaler.unscale_")
SCALER_STEP = Point("torch.amp", "GradScaler.step")
SCALER_UPDATE = Point("torch.amp", "GradScaler.update")
SET_AUTOCAST_DTYPE = Point("torch", "set_autocast_dtype")
SET_AUTOCAST_ENABLED = Point("torch", "set_autocast_enabled")

LOADER_INIT = Point("torch.utils.data.dataloader", "DataLoader.__init__")
LOADER_ITER = Point("torch.utils.data.dataloader", "DataLoader.__iter__")
LOADER_LENGTH = Point("torch.utils.data.dataloader", "DataLoader.__len__")
LOADER_PASS_INIT = Point("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__")
LOADER_PASS_LENGTH = Point("torch.utils.data.dataloader", "_BaseDataLoaderIter.__len__")
LOADER_NEXT = Point("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
LOADER_INDEX = Point("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index")
LOADER_RESET = Point("torch.utils.data.dataloader", "_BaseDataLoaderIter._reset")
LOADER_FETCH = Point("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch")
SAVE = Point("torch", "save")
MODULE_STATE = Point("torch.nn", "Module.state_dict")
MODULE_LOAD = Point("torch.nn", "Module.load_state_dict")


def _c10d(name: str) -> Point:
    return Point(
        "torch.distributed.distributed_c10d", name, aliases=["torch.distributed", "torch.distributed.device_mesh"]
    )


INIT_PROCESS_GROUP = _c10d("init_process_group")
NEW_GROUP = _c10d("new_group")
ALL_REDUCE = _c10d("all_reduce")
REDUCE_SCATTER = _c10d("reduce_scatter_tensor")
BARRIER = _c10d("barrier")
MONITORED_BARRIER = _c10d("monitored_barrier")
ALL_GATHER_OBJECT = _c10d("all_gather_object")
BROADCAST_OBJECT_LIST = _c10d("broadcast_object_list")
GROUP_SEND = Point("torch.distributed", "ProcessGroup.send")
GROUP_RECEIVE = Point("torch.distributed", "ProcessGroup.recv")
GROUP_RECEIVE_ANY = Point("torch.distributed", "ProcessGroup.recv_anysource")
WORK_WAIT = Point("torch.distributed", "Work.wait")
DDP_INIT = Point("torch.nn.parallel.distributed", "DistributedDataParallel.__init__")
DDP_COMM_HOOK = Point("torch.nn.parallel.distributed", "DistributedDataParallel.register_comm_hook")
DDP_BUILTIN_COMM_HOOK = Point("torch.nn.parallel.distributed", "DistributedDataParallel._register_builtin_comm_hook")
JOIN = Point("torch.distributed.algorithms.join", "Join.__enter__")
START_PROCESSES = Point("torch.multiprocessing.spawn", "start_processes", aliases=["torch.multiprocessing"])
LAUNCH_AGENT = Point("torch.distributed.launcher.api", "launch_agent")
LOCAL_WORLD_SIZE = Point("torch.distributed.run", "determine_local_world_size")


def around_saved_tensors(replacement: Function) -> None:
    """`replacement(read)` stands for `ctx.saved_tensors`, which is a property of a class that is written in C++."""
    context = importlib.import_module("torch.autograd.function").BackwardCFunction
    read = context.saved_tensors.__get__
    context.saved_tensors = property(lambda self: replacement(functools.partial(read, self)))


@functools.cache
def step_of(kind: type) -> Point:
    """Each class of optimizer or scheduler may have a `step` of its own, and the script may define more."""
    return Point(kind, "step")
