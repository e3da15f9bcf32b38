"""Digests of the global random generators. Reading a state draws nothing from it."""

from __future__ import annotations

import ctypes
import hashlib
import random
import sys
from collections.abc import Iterable

import torch

from misstep import devices

States = tuple[bytes, ...]


def torch_states() -> States:
    """The CPU's, and then those of the GPUs."""
    states = [torch.default_generator.get_state(), *devices.random_states()]
    return tuple(ctypes.string_at(state.data_ptr(), state.numel()) for state in states)


def digest_of_all(of_torch: States) -> str:
    """PyTorch's, Python's and NumPy's, joined by dots."""
    _, words, spare_normal = random.getstate()
    return ".".join(map(_digest, (of_torch, [repr((hash(words), spare_normal)).encode()], _numpy_state())))


def digest_of_moved(before: States, after: States) -> str | None:
    """Of the earlier states of those generators that have been drawn from since."""
    moved = [earlier for earlier, later in zip(before, after) if earlier != later]
    return _digest(moved) if moved else None


def _numpy_state() -> list[bytes]:
    if "numpy" not in sys.modules:
        return []
    # NumPy imports this part lazily. A forked run may have it earlier than the clean run did, and must not differ.
    state = sys.modules["numpy"].random.get_state(legacy=False)
    key = state["state"].pop("key", None)
    return [repr(state).encode(), b"" if key is None else key.tobytes()]


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
