"""Lets one rank of a distributed script run with no peers. Its collectives return at once and change nothing."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from misstep.imports import after_import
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
    after_import("torch.distributed.distributed_c10d", lambda c10d: _fake_peers(c10d, part["rank"], count))
    after_import("torch.nn.parallel.distributed", lambda ddp: _reduce_nothing(ddp.DistributedDataParallel, count))
    after_import("torch.multiprocessing.spawn", lambda spawn: _spawn_in_place(spawn, part["rank"]))
    after_import("torch.distributed.launcher.api", _launch_in_place)


def _fake_peers(c10d: Any, rank: int, count: int) -> None:
    initialise = c10d.init_process_group

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        initialise("fake", store=importlib.import_module("torch.distributed").HashStore(), rank=rank, world_size=count)

    def with_fake_backend(original: Callable[..., Any]) -> Callable[..., Any]:
        def new_group(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            return original(**{key: value for key, value in given.items() if key not in ("backend", "pg_options")})

        return new_group

    def all_gather_object(object_list: list[Any], obj: Any, *args: Any, **kwargs: Any) -> None:
        object_list[:] = [obj] * len(object_list)

    c10d.init_process_group = init_process_group
    c10d.new_group = with_fake_backend(c10d.new_group)
    c10d.all_gather_object = all_gather_object
    # These would unpickle whatever the buffer held that nobody has filled.
    c10d.broadcast_object_list = c10d.monitored_barrier = lambda *args, **kwargs: None


def _reduce_nothing(wrapper_type: Any, count: int) -> None:
    """DDP reads its buckets back from the collective's result, which a fake one does not have."""
    initialise, register = wrapper_type.__init__, wrapper_type.register_comm_hook

    def own_share(state, bucket):  # type: ignore[no-untyped-def]  # DDP would compare the annotations with its own.
        result = importlib.import_module("torch.futures").Future()
        result.set_result(bucket.buffer().div_(count))
        return result

    @functools.wraps(initialise)
    def __init__(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        initialise(wrapper, *args, **kwargs)
        register(wrapper, None, own_share)

    wrapper_type.__init__ = __init__
    wrapper_type.register_comm_hook = wrapper_type._register_builtin_comm_hook = lambda *args, **kwargs: None


def _spawn_in_place(spawn: Any, rank: int) -> None:
    def start_processes(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        fn(rank % nprocs, *args)
        return SimpleNamespace(join=lambda *args, **kwargs: True, pids=list, processes=[])

    spawn.start_processes = start_processes


def _launch_in_place(api: Any) -> None:
    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        os.execvp(entrypoint, [entrypoint, *map(str, args)])

    api.launch_agent = launch_agent
