"""Announces every collective and message before the rank waits for it, and keeps the ranks' meeting off the network."""

from __future__ import annotations

import itertools
import os
import threading
from typing import Any

import torch

from misstep import sites
from misstep.attach import collectives, pytorch
from misstep.attach.points import Function, arguments_of
from misstep.probe import losses
from misstep.probe.messages import Messages
from misstep.probe.recorder import Recorder
from misstep.shards import pieces

_recorder: Recorder | None = None
_groups = itertools.count()
# Freeing a Gloo group waits for its threads with the GIL held, and one may need the GIL to free its last collective's
# tensors. That race would hang a script as its training function returns, so no group is freed before the run's end.
_held_groups: list[Any] = []


def activate(recorder: Recorder) -> None:
    global _recorder
    _recorder = recorder


def install() -> None:
    @pytorch.INIT_PROCESS_GROUP.around
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        given = bound.arguments
        rank = given["rank"] if given["rank"] >= 0 else int(os.environ.get("RANK", -1))
        ranks = given["world_size"] if given["world_size"] > 0 else int(os.environ.get("WORLD_SIZE", -1))
        if _recorder is not None and rank >= 0 and ranks > 0:
            # Cases run side by side, and would fight over a port that the script names.
            store = torch._C._distributed_c10d.FileStore(_recorder.plan.path(f"store.{next(_groups)}"), ranks)
            given.update(init_method=None, store=store, rank=rank, world_size=ranks)
            if ranks > 1:
                _recorder.channel.rank, _recorder.channel.ranks = rank, ranks
                _announce("init_process_group", [])
                collectives.subscribe(_entered)
                Messages(_recorder.channel).install()
        result = original(*bound.args, **bound.kwargs)
        if _recorder is not None:
            _held_groups.append(torch.distributed.group.WORLD)
        return result

    @pytorch.NEW_GROUP.around
    def new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
        _held_groups.append(original(*args, **kwargs))
        return _held_groups[-1]

    @pytorch.JOIN.around
    def enter(original: Function, join: Any) -> Any:
        if _recorder is not None:
            _recorder.joins = True
        return original(join)


def _entered(operation: str, group: Any, alike: Any) -> None:
    if _recorder is None or group.size() == 1:
        return
    if group not in torch.distributed.distributed_c10d._world.pg_group_ranks:
        # The script has built it by hand, so its ranks are known only if it has all.
        return _announce(operation, list(losses.tensors_in(alike))) if group.size() == _recorder.channel.ranks else None
    ranks = pieces.ranks_of(group)
    _recorder.optimizers.inference.collective_entered(operation, ranks)
    if len(ranks) == _recorder.channel.ranks:
        _announce(operation, list(losses.tensors_in(alike)))
    else:
        _announce(operation, list(losses.tensors_in(alike)), group.group_name, ranks)


def _announce(
    operation: str, tensors: list[torch.Tensor], purpose: str = "", ranks: pieces.Ranks | None = None
) -> None:
    assert _recorder is not None
    # One that a backend starts from a thread of its own has no fixed place among the others.
    if threading.current_thread() is threading.main_thread() or _recorder.in_backward:
        dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else "nothing"
        count = sum(tensor.numel() for tensor in tensors)
        _recorder.channel.send(
            "collective", op=operation, purpose=purpose, dtype=dtype, count=count, source=sites.here(), ranks=ranks
        )
