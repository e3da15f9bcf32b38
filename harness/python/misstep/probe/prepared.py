"""Pays once for what a script does before its first fault: it stops there, and the cases are forked from it.

A fork is safe only while the process has no thread, child, connection or shared memory that a copy would lose or have
to share. The clean run notes at which moments that holds, and the prepared run stops at the last of them.
"""

from __future__ import annotations

import json
import os
import random
import re
import socket
import threading
from collections import Counter
from typing import Any, NoReturn

import torch

from misstep import devices, sites
from misstep.attach import hub
from misstep.probe import descriptors, forking, spawning
from misstep.probe.channel import Channel
from misstep.probe.plan import Plan

_MOMENTS = "safe-to-fork"
_MOST_MOMENTS = 32  # Of each kind, before the first batch and from it on. A look takes some milliseconds.
# tqdm's lock is a semaphore, and OpenMP only notes there that it has been loaded.
_SHARED_MEMORY = re.compile(rb" rw.s (?![^\n]*/dev/shm/(sem\.|__KMP_))")


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def is_safe_to_fork(channel: Channel) -> bool:
    # tqdm's thread only redraws a bar that has stalled.
    threads = [thread for thread in threading.enumerate() if not type(thread).__module__.startswith("tqdm.")]
    has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
    if threads != [threading.main_thread()] or has_peers or devices.started() or _has_children():
        return False
    if torch.get_num_threads() > 1 and not spawning.can_stop_openmp():
        return False
    hub.close_connections()
    with open("/proc/self/maps", "rb") as maps:
        shares_memory = _SHARED_MEMORY.search(maps.read()) is not None
    return not shares_memory and descriptors.can_be_copied(channel.has)


def _keep_own_variables(request: dict[str, Any]) -> None:
    """The script may have changed the others by now, and has been seeded."""
    names = ("MISSTEP_RUN", "MISSTEP_SHADOW", "MISSTEP_UNGUARDED")
    request["environment"] = {name: request["environment"][name] for name in names}


class Moments:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self._plan = plan
        self._channel = channel
        self._visits: Counter[str] = Counter()
        self._looks: Counter[bool] = Counter()
        self._safe: list[tuple[str, int]] = []
        self._chosen: str | None = None
        if plan.prepares_up_to is not None and plan.learned is not None:
            with open(os.path.join(plan.learned, _MOMENTS), encoding="utf-8") as file:
                self._chosen = [None, *(name for name, batch in json.load(file) if batch <= plan.prepares_up_to)][-1]

    def in_setup(self) -> None:
        """Before the first batch: the script builds an optimizer, or is about to start a thread or workers."""
        site = sites.key(sites.current())
        self._visits[site] += 1
        self._reach(f"{site} {self._visits[site]}", 0, is_batch=False)

    def before_batch(self, batch: int, opens_window: bool) -> None:
        if opens_window:
            self._reach(f"batch {batch}", batch, is_batch=True)
        if self._plan.prepares_up_to is not None and batch >= self._plan.prepares_up_to:
            self._decline()

    def save(self) -> None:
        if self._safe:
            self._plan.mark(_MOMENTS, json.dumps(self._safe))

    def _reach(self, name: str, batch: int, is_batch: bool) -> None:
        if self._plan.prepares_up_to is None:
            self._looks[is_batch] += 1
            if not self._plan.faults and self._looks[is_batch] <= _MOST_MOMENTS and is_safe_to_fork(self._channel):
                self._safe.append((name, batch))
        elif name == self._chosen:
            self._become_case() if is_safe_to_fork(self._channel) else self._decline()

    def _decline(self) -> NoReturn:
        self._plan.mark("declined")
        os._exit(0)

    def _become_case(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        with self._plan.address("unready.socket") as address:
            listener.bind(address)
        listener.listen()
        os.rename(self._plan.path("unready.socket"), self._plan.path("prepared.socket"))
        # Python reseeds `random` in a child, and OpenMP may forget how many threads it was given.
        state, threads = random.getstate(), torch.get_num_threads()
        forking.serve(listener, before_fork=_keep_own_variables)
        random.setstate(state)
        torch.set_num_threads(threads)
        descriptors.reopen()
        vars(self._plan).update(vars(Plan.load(os.environ["MISSTEP_RUN"])))
