"""Tells which random numbers a loader's worker draws for its first batch, by the generators in its reach."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from misstep import sites
from misstep.probe.plan import Plan
from misstep.probe.unobserved import unobserved

_DEPTH = 6  # A subset, its data set, a composition, its list, a transform, and that one's generator.
_MOST_MEMBERS = 64  # More is data.
_MOST_OBJECTS = 4096
_reported_by: int | None = None


def shortened(digest: int) -> int:
    """To what a JSON number holds."""
    return (digest ^ digest >> 32) & ((1 << 52) - 1)


def fetch(plan: Plan, original: Callable[[], Any], fetcher: Any) -> Any:
    global _reported_by
    if _reported_by == os.getpid() or torch.utils.data.get_worker_info() is None:
        return original()
    _reported_by = os.getpid()
    with unobserved():
        readers = list(_state_readers([fetcher.dataset, fetcher.collate_fn]))
        before = [pickle.dumps(read()) for read in readers]
    batch = original()
    with unobserved():
        after = [pickle.dumps(read()) for read in readers]
    # Both count: a generator may be seeded anew for each sample, or once it finds itself in a worker.
    ways = {hashlib.sha256(first + last).digest() for first, last in zip(before, after) if first != last}
    plan.mark(f"draws.{os.getpid()}", json.dumps(sorted(shortened(int.from_bytes(way[:8], "little")) for way in ways)))
    return batch


def take_draws(plan: Plan, process: int) -> list[int]:
    """Once only, as persistent workers serve several passes."""
    draws: list[int] = []
    with contextlib.suppress(FileNotFoundError):
        with open(plan.path(f"draws.{process}"), encoding="utf-8") as file:
            draws = json.load(file)
        os.remove(plan.path(f"draws.{process}"))
    return draws


def _state_readers(roots: list[Any]) -> Iterator[Callable[[], Any]]:
    numpy = sys.modules.get("numpy.random")
    yield random.getstate
    if numpy is not None:
        yield numpy.get_state
    for each in _reachable([torch.default_generator, *roots]):
        if isinstance(each, torch.Generator):
            yield lambda each=each: bytes(each.get_state().tolist())  # type: ignore[misc]
        elif type(each) is random.Random:
            yield each.getstate
        elif numpy is not None and isinstance(each, numpy.RandomState):
            yield each.get_state
        elif numpy is not None and isinstance(each, numpy.Generator):
            yield lambda each=each: each.bit_generator.state  # type: ignore[misc]


def _reachable(roots: list[Any]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    level = roots
    for _ in range(_DEPTH + 1):
        new = {id(each): each for each in level if id(each) not in seen}
        level = list(itertools.islice(new.values(), max(_MOST_OBJECTS - len(seen), 0)))
        seen.update(new)
        yield from level
        level = [member for each in level for member in _members_of(each)]


def _members_of(holder: Any) -> list[Any]:
    """With the globals of the user's own modules."""
    kind = type(holder)
    if kind in (list, tuple, dict):
        return list(itertools.islice(holder.values() if kind is dict else holder, _MOST_MEMBERS))
    if issubclass(kind, (types.ModuleType, type, torch.Tensor)):
        return []
    members = list(getattr(holder, "__dict__", {}).values()) if kind.__dictoffset__ else []
    home = sys.modules.get(holder.__module__ if kind is types.FunctionType else kind.__module__)
    file = getattr(home, "__file__", None)
    return members + list(vars(home).values()) if file and sites.is_users(file) else members
