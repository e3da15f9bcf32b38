"""Announces each send and receive as it is started, and again before the rank waits for it."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from typing import Any

import torch

from misstep import sites
from misstep.attach import pytorch
from misstep.attach.points import Function
from misstep.probe.channel import Channel

_is_installed = False


class Messages:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._started: Counter[tuple[str, int, str]] = Counter()
        # By the work's identity, and with the work, so that no other takes that.
        self._unawaited: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._from_any: dict[int, tuple[Any, Any, list[torch.Tensor], int]] = {}

    def install(self) -> None:
        global _is_installed
        if _is_installed:
            return
        _is_installed = True
        pytorch.GROUP_SEND.around(functools.partial(self._start, "send"))
        pytorch.GROUP_RECEIVE.around(functools.partial(self._start, "recv"))
        pytorch.GROUP_RECEIVE_ANY.around(self._receive_any)
        pytorch.WORK_WAIT.around(self._wait)

    def _start(self, op: str, original: Function, group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
        keys = self._announce(op, group, tensors, peer, tag)
        work = original(group, tensors, peer, tag)
        self._unawaited[id(work)] = work, keys
        return work

    def _receive_any(self, original: Function, group: Any, tensors: list[torch.Tensor], tag: int) -> Any:
        """Its sender is known only once it has arrived."""
        work = original(group, tensors, tag)
        self._from_any[id(work)] = work, group, tensors, tag
        return work

    def _announce(self, op: str, group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "op": op,
            "purpose": f"{group.group_name} {tag}",
            "dtype": str(tensors[0].dtype).removeprefix("torch."),
            "count": tensors[0].numel(),
            "peer": torch.distributed.get_global_rank(group, peer),
        }
        self._channel.send("collective", **keys)
        line = op, keys["peer"], keys["purpose"]
        self._started[line] += 1
        return {**keys, "awaits": self._started[line]}

    def _wait(self, original: Function, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, keys = self._unawaited.pop(id(work), (None, None))
        # A wait with a timeout ends by itself, and one in another thread holds up nothing else.
        if keys is not None and not (args or kwargs) and threading.current_thread() is threading.main_thread():
            self._channel.send("collective", **keys, source=sites.here())
        result = original(work, *args, **kwargs)
        if id(work) in self._from_any:
            _, group, tensors, tag = self._from_any.pop(id(work))
            self._announce("recv", group, tensors, work._source_rank(), tag)
        return result
