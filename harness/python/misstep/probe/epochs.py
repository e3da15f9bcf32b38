"""Tells when an epoch begins: the training data's loader starts again, or the script's outer loop moves on."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Sized
from typing import Any

from misstep import sites
from misstep.probe.loop_profile import LoopProfile


def _variables_of(loop: ast.For) -> list[str]:
    return [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]


def _counter_of(loop: ast.For | ast.While) -> str | None:
    """A `for`'s variable, or what a `while` counts up outside the loops in it, for choice in its own test."""
    if isinstance(loop, ast.For):
        # An inner loop may take the same name, as `_` often is taken.
        inner = (node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.For))
        taken = {name for node in inner for name in _variables_of(node)}
        return next((name for name in _variables_of(loop) if name not in taken), None)
    counted = [
        node.target.id for node in loop.body if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    ]
    tested = {node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)}
    return min(counted, key=lambda name: name not in tested, default=None)


def _epoch_loop(opener: sites.Stack, backward: sites.Stack) -> list[Any]:
    """The outermost, if it holds another. One that holds only the loss goes over the parts of a batch."""
    loops = sites.loops_around(opener, backward)
    name = _counter_of(loops[0][1]) if len(loops) > 1 else None
    return [] if name is None else [loops[0][0], loops[0][1].lineno, loops[0][1].end_lineno, name]


class Epochs:
    def __init__(self, profile: LoopProfile) -> None:
        self._profile = profile
        self._passes: dict[int, int] = {}  # By data set: the pass over it that was last drawn from.
        self._positions: dict[int, int] = {}  # By data set: the items that came before the last one in that pass.
        self._lengths: dict[int, int] = {}  # By data set.
        self._last_drawn: int | None = None
        self._training: int | None = None
        self._ended: set[int] = set()  # Data sets whose last pass ran out.
        # Data sets, since the last batch.
        self._drawn: set[int] = set()
        self._begun: set[int] = set()
        self._loader_restarts = False
        self._turn: object = None
        self._number = -1

    def drew(self, dataset: int, iterator: int, position: int) -> None:
        self._positions[dataset] = position
        if self._passes.get(dataset) != iterator:
            self._begun.add(dataset)
            self._ended.discard(dataset)
        self._passes[dataset] = iterator
        self._last_drawn = dataset
        self._drawn.add(dataset)

    def measured(self, identity: int, dataset: Any, asked: Any, ranks: int) -> None:
        """At a pass's first batch. The sampler is not asked for its length, as it may draw numbers to find that."""
        if isinstance(dataset, Sized) and isinstance(asked, list) and asked and asked[0] is not None:
            self._lengths[identity] = -(-len(dataset) // (len(asked) * ranks))

    @property
    def first_length(self) -> int | None:
        """Roughly, in batches, while the first epoch lasts."""
        return self._lengths.get(self._training) if self._number == 0 and self._training is not None else None

    @property
    def training(self) -> int | None:
        """The identity of the data set that is trained on."""
        return self._training

    @property
    def has_turned(self) -> bool:
        return self._number > 0

    def ran_out(self, dataset: int) -> None:
        self._ended.add(dataset)

    def stepped(self, opener: sites.Stack) -> None:
        if self._profile.steps_in_inner_loop is None:
            self._profile.steps_in_inner_loop = len(sites.loops_around(opener, sites.current())) > 1

    def current(self, loss_or_opener: sites.Stack) -> int | None:
        """Call it as each batch begins, which a clean run's first does at its backward pass. Nothing without epochs."""
        if self._profile.epoch_loop is None:
            self._profile.epoch_loop = _epoch_loop(loss_or_opener, sites.current())
        if self._number < 0 or (self._training in self._ended and self._last_drawn in self._begun):
            self._training = self._last_drawn  # Each epoch may have a data set of its own.
        turn = self._loop_variable()
        if self._number < 0 or self._begins_epoch(has_turned=turn is not None and turn != self._turn):
            self._number += 1
        self._turn = self._turn if turn is None else turn
        self._drawn.clear()
        self._begun.clear()
        return None if self._training is None and self._turn is None else self._number

    def _begins_epoch(self, has_turned: bool) -> bool:
        if self._training is None:
            return has_turned
        # An outer loop that holds the step itself counts updates.
        has_turned = has_turned and bool(self._profile.steps_in_inner_loop)
        if len(self._drawn) > 1:
            # Of several loaders, a short one may start again in the middle of an epoch.
            return has_turned or self._drawn <= self._begun
        self._loader_restarts |= self._training in self._begun
        return self._training in self._begun if self._loader_restarts else has_turned

    @property
    def position(self) -> int | None:
        return None if self._training is None else self._positions[self._training]

    def _loop_variable(self) -> object:
        if not self._profile.epoch_loop:
            return None
        file, first, last, name = self._profile.epoch_loop
        for frame in sites.frames():
            if frame.f_code.co_filename == file and first <= frame.f_lineno <= last:
                variables = frame.f_locals
                value = variables.get(name)
                # Before 3.13 a function's `f_locals` is a copy that stays with the frame, and would keep a loss alive.
                if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                    variables.clear()
                return value if isinstance(value, (int, str)) else None
        return None
