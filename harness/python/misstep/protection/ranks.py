"""Makes sure that the ranks of a DDP model skip together.

They decide from the reduced gradient, so a healthy window needs no word between them. On a bad one they meet in the
job's key-value store. That is no collective, so it cannot be matched with one of the script's, and its wait has an end.
"""

from __future__ import annotations

import json
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from misstep.watch.saving import rank_and_count

# Since the backward pass, which they left together, the ranks have only clipped or logged.
WAIT_SECONDS = 20
_POLL_SECONDS = 0.002


class Parted(Exception):
    """Not all ranks have found the window bad."""


def store() -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return torch._C._distributed_c10d.PrefixStore(f"misstep/{attempt}", dist.distributed_c10d._get_default_store())


def name_of(peers: Sequence[int]) -> str:
    return f"{peers[0]}-{peers[-1]}-{len(peers)}"


def first_of_all(name: str, own: str) -> str:
    """The text that the first rank to ask has given."""
    return own if rank_and_count()[1] == 1 else str(store().compare_set(name, "", own).decode())


class Ranks:
    def __init__(self) -> None:
        self.may_be_uneven = False  # Under `Join`, a rank whose data has ended takes no more steps.
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._meetings: dict[str, int] = {}

    def wrapped(self, model: torch.nn.parallel.DistributedDataParallel) -> None:
        self._models[id(model)] = model

    def reduced_among(self, parameters: list[torch.Tensor]) -> tuple[set[int], list[int]]:
        """The identities of those that DDP reduces, and the ranks that it does so over."""
        held = set(map(id, parameters))
        reduced: set[int] = set()
        peers: set[int] = set()
        for model in self._models.values() if rank_and_count()[1] > 1 else ():
            named = model.module.named_parameters()
            own = held & {id(parameter) for name, parameter in named if name not in model.parameters_to_ignore}
            reduced |= own
            peers.update(dist.get_process_group_ranks(model.process_group) if own else ())
        return reduced, sorted(peers)

    def meet(self, peers: list[int], news: Any) -> Any:
        """Gives the news of one of the ranks that have any. Raises `Parted`."""
        group = name_of(peers)
        self._meetings[group] = self._meetings.get(group, 0) + 1
        meeting, key = store(), f"{group}/{self._meetings[group]}"
        if news is not None:
            meeting.set(f"{key}/news", json.dumps(news))
        come, deadline = meeting.add(key, 1), time.monotonic() + WAIT_SECONDS
        while come < len(peers):
            if time.monotonic() > deadline:
                raise Parted(f"only {come} of {len(peers)} ranks have a bad gradient, and must not skip alone")
            time.sleep(_POLL_SECONDS)
            come = meeting.add(key, 0)
        return json.loads(meeting.get(f"{key}/news")) if meeting.check([f"{key}/news"]) else None
