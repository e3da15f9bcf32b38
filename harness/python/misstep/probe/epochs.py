"""Tells when an epoch begins: the training data's loader starts again or, without one, the outer loop moves on."""

from __future__ import annotations

import inspect
import sys

from misstep import sites


class Epochs:
    def __init__(self) -> None:
        self._passes: dict[int, int] = {}  # By data set: the pass over it that was last drawn from.
        self._positions: dict[int, int] = {}  # By data set: the items that came before the last one in that pass.
        self._last_drawn: int | None = None
        self._training: int | None = None
        self._ended: set[int] = set()  # Data sets whose last pass ran out.
        self._begun: set[int] = set()  # Data sets whose pass began since the last batch.
        self._loop: tuple[str, int, int, str] | None = None
        self._marker: object = None
        self._number = -1

    def drew(self, dataset: int, iterator: int, position: int) -> None:
        self._positions[dataset] = position
        if self._passes.get(dataset) != iterator:
            self._begun.add(dataset)
            self._ended.discard(dataset)
        self._passes[dataset] = iterator
        self._last_drawn = dataset

    def ran_out(self, dataset: int) -> None:
        self._ended.add(dataset)

    def current(self, loss_or_opener: sites.Stack) -> int | None:
        """Call it as each batch begins. Nothing, if the script shows no epochs."""
        if self._number < 0:
            self._training = self._last_drawn
            self._loop = sites.outer_loop(loss_or_opener)
        elif self._training in self._ended and self._last_drawn in self._begun:
            self._training = self._last_drawn  # Each epoch has a data set of its own.
        self._begun.clear()
        marker = self._passes[self._training] if self._training is not None else self._loop_variable()
        if self._number < 0 or (marker is not None and marker != self._marker):
            self._number += 1
            self._marker = marker
        return None if self._marker is None else self._number

    @property
    def position(self) -> int | None:
        return None if self._training is None else self._positions[self._training]

    def _loop_variable(self) -> object:
        if self._loop is None:
            return None
        file, first, last, name = self._loop
        for frame in sites.frames():
            if frame.f_code.co_filename == file and first <= frame.f_lineno <= last:
                variables = frame.f_locals
                value = variables.get(name)
                # Before 3.13 a function's `f_locals` is a copy that stays with the frame, and would keep a loss alive.
                if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                    variables.clear()
                return value if isinstance(value, (int, str)) else None
        return None
