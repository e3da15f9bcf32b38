"""Lets one rank of a distributed script run with no peers. Its collectives return at once and change nothing."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from misstep.attach import pytorch
from misstep.attach.points import Function
from misstep.watch.launch import RANK_VARIABLES, own_command


def restarter() -> Callable[[], NoReturn]:
    """A function that starts this Python afresh, as it was started."""
    command, folder, environment = own_command(), os.getcwd(), dict(os.environ)

    def restart() -> NoReturn:
        os.chdir(folder)
        os.execve(command[0], command, environment)

    return restart


def become_rank(part: dict[str, Any], count: int) -> None:
    for name in RANK_VARIABLES:
        os.environ.pop(name, None)
        if name in part["environment"]:
            os.environ[name] = str(int(part["environment"][name]))
    if part["environment"]:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    if part["elastic"]:
        os.environ["TORCHELASTIC_RUN_ID"] = "replay"
    _fake_peers(part["rank"], count)
    _reduce_nothing(count)
    _start_in_place(part["rank"])


def keep_whole(rank: int, device: str) -> None:
    """FSDP2 gets a mesh of this rank alone. It then casts and frees as it did, and its one shard is the whole."""
    from misstep.attach import sharding

    meshes: dict[str, Any] = {}

    @sharding.FULLY_SHARD.around
    def fully_shard(original: Function, module: Any, *, mesh: Any = None, **options: Any) -> Any:
        kind = device if mesh is None else mesh.device_type
        if kind not in meshes:
            meshes[kind] = importlib.import_module("torch.distributed.device_mesh").DeviceMesh(kind, [rank])
        if type(options.get("reshard_after_forward")) is int:
            options["reshard_after_forward"] = True
        return original(module, mesh=meshes[kind], **options)


def keep_zero_whole() -> None:
    """Every stage becomes the first, which has the whole weights. Their gradients stay where autograd put them."""
    from misstep.attach import deepspeed

    deepspeed.ZERO_CONFIG.around(lambda original, config: original({"zero_optimization": {"stage": 1}}))
    deepspeed.ZERO_INIT.around(lambda original, *args, **kwargs: original(*args, **{**kwargs, "enabled": False}))

    @deepspeed.ENGINE_INIT.around
    def construct(original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        engine.enable_backward_allreduce = False


def _fake_peers(rank: int, count: int) -> None:
    @pytorch.INIT_PROCESS_GROUP.around
    def init_process_group(original: Function, *args: Any, **kwargs: Any) -> None:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        original("fake", store=importlib.import_module("torch.distributed").HashStore(), rank=rank, world_size=count)

    @pytorch.NEW_GROUP.around
    def new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        return original(**{key: value for key, value in given.items() if key not in ("backend", "pg_options")})

    @pytorch.ALL_GATHER_OBJECT.around
    def all_gather_object(original: Function, object_list: list[Any], obj: Any, *args: Any, **kwargs: Any) -> None:
        object_list[:] = [obj] * len(object_list)

    # These would unpickle whatever the buffer held that nobody has filled.
    pytorch.BROADCAST_OBJECT_LIST.disable()
    pytorch.MONITORED_BARRIER.disable()


def _reduce_nothing(count: int) -> None:
    """DDP reads its buckets back from the collective's result, which a fake one does not have."""

    def own_share(state, bucket):  # type: ignore[no-untyped-def]  # DDP would compare the annotations with its own.
        result = importlib.import_module("torch.futures").Future()
        result.set_result(bucket.buffer().div_(count))
        return result

    @pytorch.DDP_INIT.around
    def construct(original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        wrapper.register_comm_hook(None, own_share)

    @pytorch.DDP_COMM_HOOK.around
    def register(original: Function, wrapper: Any, state: Any, hook: Any) -> None:
        if hook is own_share:
            original(wrapper, state, hook)

    pytorch.DDP_BUILTIN_COMM_HOOK.disable()


def _start_in_place(rank: int) -> None:
    @pytorch.START_PROCESSES.around
    def spawn(original: Function, fn: Function, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        fn(rank % nprocs, *args)
        return SimpleNamespace(join=lambda *args, **kwargs: True, pids=list, processes=[])

    @pytorch.LAUNCH_AGENT.around
    def launch(original: Function, config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        os.execvp(entrypoint, [entrypoint, *map(str, args)])
