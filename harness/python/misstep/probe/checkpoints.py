"""Records the script's saves, and what has become of the files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from misstep.probe.channel import Channel

# A descriptor follows its file through any rename. Older files go by their last path, so the script has enough left.
_MOST_DESCRIPTORS = 32


@dataclass
class _File:
    descriptor: int | None
    path: str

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


class Checkpoints:
    """A save's event waits for the next event, by when the script has renamed the file and removed older ones."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._files: list[_File] = []
        self._fewest_nonfinite: dict[str, int] = {}  # By path.
        self._waiting: tuple[_File | None, int, str | None] | None = None

    def saved(self, target: Any, nonfinite: int, source: str | None) -> None:
        self.send()
        file = _open(target)
        others = [each for each in self._files if each.exists() and (file is None or each.path != file.path)]
        for each in [*(each for each in self._files if each not in others), *others[:-_MOST_DESCRIPTORS]]:
            each.release()
        self._files = others if file is None else [*others, file]
        self._waiting = (file, nonfinite, source)
        self._channel.before_next_event = self.send

    def send(self, tidied: bool = False) -> None:
        """`tidied`: the script has gone on to another batch or has ended, so its clean-up is over."""
        if self._waiting is None:
            return
        (file, nonfinite, source), self._waiting = self._waiting, None
        replaces = False
        if file is not None and file.exists():
            fewest = self._fewest_nonfinite.get(file.path, nonfinite)
            replaces, self._fewest_nonfinite[file.path] = fewest < nonfinite, min(fewest, nonfinite)
        kept = len({each.path for each in self._files if each.exists()}) if tidied and file is not None else None
        self._channel.send("checkpoint", saved=True, nonfinite=nonfinite, source=source, replaces=replaces, kept=kept)
