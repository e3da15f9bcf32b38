"""Launchers that misstep runs as they are: `accelerate launch`, `deepspeed`, or torchrun inside a shell script."""

from __future__ import annotations

import os
import sys
from typing import Any

from misstep.attach import pytorch
from misstep.attach.points import Function
from misstep.probe import ending

_LAUNCHERS = ("accelerate", "deepspeed", "ds", "fabric", "torchrun", "torch.distributed", "trl")
_RANKS_FOR_ALL_GPUS = 2  # They show what more would.


def is_one() -> bool:
    """Whether this Python only starts others, which must then be seeded in its place."""
    name = sys.argv[0] if sys.argv else ""
    if name == "-m":
        with open("/proc/self/cmdline", "rb") as file:
            words = os.fsdecode(file.read()).split("\0")[:-1]
        name = words[-len(sys.argv)]
    name = os.path.basename(name).replace("-", ".")
    return not name.endswith(".py") and any(name == each or name.startswith(each + ".") for each in _LAUNCHERS)


def keep_on_this_machine() -> None:
    @pytorch.LAUNCH_AGENT.around
    def launch(original: Function, config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.min_nodes > 1:
            ending.give_up(f"the launcher waits for {config.min_nodes} machines, and misstep uses only this one")
        # Cases run side by side, and would fight over a port that the launcher names.
        config.rdzv_backend, config.rdzv_endpoint, config.local_addr = "c10d", "127.0.0.1:0", "127.0.0.1"
        config.max_nodes, config.max_restarts = 1, 0
        return original(config, *args, **kwargs)

    @pytorch.LOCAL_WORLD_SIZE.around
    def count(original: Function, ranks: Any) -> Any:
        lacks_gpu = ranks in ("gpu", "auto") and not sys.modules["torch"].cuda.is_available()
        return _RANKS_FOR_ALL_GPUS if lacks_gpu else original(ranks)
