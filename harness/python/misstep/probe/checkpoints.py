"""Records the script's saves, and what has become of the files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from misstep import sites
from misstep.probe import losses, summaries
from misstep.probe.channel import Channel

_DEPTH = 5  # Of lists and dictionaries: a checkpoint, its optimizers, one's state, a parameter's, and a list in that.
# A descriptor follows its file through any rename. Older files go by their last path, so the script has enough left.
_MOST_DESCRIPTORS = 32


@dataclass(eq=False)
class _File:
    descriptor: int | None
    path: str
    is_good: bool = False  # It holds the weights, and they are finite.
    nonfinite: int | None = None  # If it holds the weights.

    def exists(self) -> bool:
        """Also brings `path` up to date."""
        if self.descriptor is None:
            return os.path.exists(self.path)
        if os.fstat(self.descriptor).st_nlink == 0:
            self.release()
            self.path = ""
            return False
        self.path = os.readlink(f"/proc/self/fd/{self.descriptor}")
        return True

    def release(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


def _open(target: Any) -> _File | None:
    try:
        path = target if isinstance(target, (str, os.PathLike)) else f"/proc/self/fd/{target.fileno()}"
        file = _File(os.open(path, os.O_PATH), "")
    except (OSError, AttributeError, ValueError):
        return None  # A stream with no file behind it.
    return file if file.exists() else None


def holds_weights(saved: Any, shapes: Sequence[torch.Size]) -> bool:
    """Whether it has a module, or tensors of most of these shapes. They may be copies, or averages."""
    parts = saved.values() if isinstance(saved, Mapping) else saved if isinstance(saved, (list, tuple)) else [saved]
    if any(isinstance(part, torch.nn.Module) for part in parts):
        return True
    wanted = Counter(shapes)
    found = Counter(each.shape for each in losses.tensors_in(saved, depth=_DEPTH))
    return 2 * sum((wanted & found).values()) > sum(wanted.values())


def count_nonfinite(saved: Any) -> int:
    parts = saved.values() if isinstance(saved, Mapping) else [saved]
    modules = [part.state_dict() for part in parts if isinstance(part, torch.nn.Module)]
    return sum(map(summaries.count_nonfinite, losses.tensors_in([saved, *modules], depth=_DEPTH + 1)))


class _Save(NamedTuple):
    file: _File | None
    nonfinite: int
    source: str | None
    weights: dict[str, Any] | None
    is_copy: bool


class Checkpoints:
    """A save's event waits for the next event, by when the script has renamed the file and removed older ones."""

    def __init__(self, channel: Channel) -> None:
        self.has_saved = False  # The weights.
        self._channel = channel
        self._files: list[_File] = []
        self._lasting: list[_File] = []  # The good ones that were there when the batch began.
        self._fewest_nonfinite: dict[str, int] = {}  # By path.
        self._fewest_at: dict[str, int] = {}  # By site. A mask, or a best loss so far, may be infinite from the start.
        self._waiting: _Save | None = None
        self._is_tidy = True
        self._whole_before_writing: int | None = None

    def writing_begins(self) -> None:
        """For a library that renames the file itself, so that an older one is gone by the time it returns."""
        self.send()
        self._whole_before_writing = sum(each.is_good and each.exists() for each in self._files)

    def nonfinite_in_weights_at(self, path: Any) -> int | None:
        """Nothing unless the run has saved its weights there."""
        file = _open(path) if self._files else None
        if file is None:
            return None
        file.release()
        return next((each.nonfinite for each in self._files if each.exists() and each.path == file.path), None)

    def saved(self, target: Any, nonfinite: int, moment: dict[str, int] | None, is_copy: bool) -> None:
        """`moment` says where in the run it is, if it holds the weights."""
        self.send()
        stack, file = sites.current(), _open(target)
        others = [each for each in self._files if each.exists() and (file is None or each.path != file.path)]
        weights, whole, self._whole_before_writing = None, self._whole_before_writing, None
        if moment is not None and file is not None:
            self.has_saved, site = True, sites.key(stack)
            file.is_good = nonfinite <= self._fewest_at.setdefault(site, nonfinite)
            file.nonfinite = nonfinite
            in_place = any(each.path == file.path for each in self._lasting)
            weights = {
                **moment,
                "site": site,
                "earlier": len(self._lasting),
                "intact": sum(each.is_good for each in others) if whole is None else whole,
                "in_place": in_place,
            }
        self._lasting = [each for each in self._lasting if each in others]
        for each in [*(each for each in self._files if each not in others), *others[:-_MOST_DESCRIPTORS]]:
            each.release()
        self._files = others if file is None else [*others, file]
        self._waiting = _Save(file, nonfinite, sites.source(stack), weights, is_copy)
        self._channel.before_next_event = self.send

    def send(self, tidied: bool = False) -> None:
        """`tidied`: the script has gone on to another batch or has ended, so its clean-up is over."""
        save, self._waiting = self._waiting, None
        if save is not None:
            self._send(save, tidied)
            self._is_tidy = False
        if tidied and not self._is_tidy:
            self._lasting, self._is_tidy = [each for each in self._files if each.is_good and each.exists()], True

    def _send(self, save: _Save, tidied: bool) -> None:
        file, nonfinite, source, weights, is_copy = save
        replaces = False
        if file is not None and file.exists():
            fewest = self._fewest_nonfinite.get(file.path, nonfinite)
            replaces, self._fewest_nonfinite[file.path] = fewest < nonfinite, min(fewest, nonfinite)
        existing = [each for each in self._files if each.exists()]
        self._lasting = [each for each in self._lasting if each in existing]
        if weights is not None:
            weights.update(
                displaces=len(self._lasting) < weights["earlier"], left=sum(each.is_good for each in existing)
            )
        kept = len({each.path for each in existing}) if tidied and file is not None else None
        keys = {"nonfinite": nonfinite, "source": source, "replaces": replaces, "kept": kept, "weights": weights}
        self._channel.send("checkpoint", saved=True, copy=is_copy or None, **keys)
