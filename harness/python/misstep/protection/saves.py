"""Keeps a file that non-finite weights would replace. They go beside it, under another name."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from misstep.attach import frameworks, python, pytorch
from misstep.attach.points import Function, arguments_of
from misstep.protection.shield import Shield
from misstep.shards.registry import parameters_of
from misstep.trace.values import NAN, kinds_in

_SUFFIX = ".nonfinite"
_DEPTH = 3  # A state in a checkpoint, in a list.
_MOST_REMEMBERED = 64


def _tensors_in(value: Any, depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from (*value.parameters(), *value.buffers())
    elif depth > 0 and isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth - 1)


def _path(target: Any) -> str | None:
    """Nothing for a file object or a descriptor, whose old contents are gone already."""
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None


class Saves:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._follows_moves = False
        self._spoiled: deque[str] = deque(maxlen=_MOST_REMEMBERED)  # The files that hold non-finite weights.

    def install(self) -> None:
        for point in (pytorch.SAVE, *frameworks.SAVES):
            point.around(self._save)

    def _weights(self) -> list[torch.Tensor]:
        trained = [
            each for optimizer in self._shield.protector.accounts.optimizers() for each in parameters_of(optimizer)
        ]
        return [*trained, *self._shield.protector.buffers.all()]

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        (_, contents), (name, target), *_ = bound.arguments.items()
        bound.arguments[name] = self._shield.do(self._target_of_save, contents, target, otherwise=target)
        if self._spoiled and not self._follows_moves:  # A healthy run's `os` stays as it is.
            self._follows_moves = True
            for point in (*python.RENAMES, python.COPY_FILE):
                point.around(self._move)
        return original(*bound.args, **bound.kwargs)

    def _move(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs.keys() - {"follow_symlinks"}:
            args = (args[0], self._shield.do(self._target_of_move, *args, otherwise=args[1]))
        return original(*args, **kwargs)

    def _target_of_save(self, contents: Any, target: Any) -> Any:
        path = _path(target)
        if path is None:
            return target
        # A mask holds infinities, and a file for debugging holds NaNs while the weights are sound.
        shapes = {each.shape for each in _tensors_in(contents) if kinds_in(each)}
        is_spoiled = bool(shapes) and any(each.shape in shapes and _is_spoiled(each) for each in self._weights())
        return self._target(path, is_spoiled) or target

    def _target_of_move(self, source: Any, target: Any) -> Any:
        """For a rename or a copy."""
        path = _path(target) if self._spoiled else None
        return target if path is None else self._target(path, _path(source) in self._spoiled) or target

    def _target(self, path: str, is_spoiled: bool) -> str | None:
        """Another path, if it takes one."""
        was_spoiled = path in self._spoiled
        if was_spoiled:
            self._spoiled.remove(path)
        if not is_spoiled:
            return None
        other = None if was_spoiled or not os.path.isfile(path) else path + _SUFFIX
        self._spoiled.append(other or path)
        if other is not None:
            self._shield.protector.log.say(
                f"the weights are not finite, so {path} is kept, and they are saved as {other}"
            )
        return other


def _is_spoiled(weight: torch.Tensor) -> bool:
    return bool(kinds_in(weight) if weight.requires_grad else kinds_in(weight) & NAN)
