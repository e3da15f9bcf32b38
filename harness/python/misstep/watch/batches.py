"""Finds where batches begin, and keeps what each began with.

A batch begins at a call of a model, but not at every one: a loop may call an encoder and then a decoder, or one
network at each time step, and it may give a batch up. So such a call is only a candidate, until a backward pass shows
which of them its graph goes back to.
"""

from __future__ import annotations

import linecache
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from misstep.attach.loop import Call
from misstep.capsule.snapshot import (
    outline,
    plain_fields,
    scopes_of,
    script_frames,
    snapshot,
    snapshot_names,
    tensors_in,
    variables_of,
)
from misstep.watch.fetches import Fetches
from misstep.watch.generators import Generators
from misstep.watch.graph import Graph
from misstep.watch.models import ModelState, state_of

_MAX_CANDIDATES = 8
_MAX_GIVEN_UP = 4096  # Inference without `no_grad` gives up every call.
_MAX_WINDOW = 64
_MAX_WINDOW_BYTES = 64 << 20

Site = tuple[CodeType, int, bool]


def _site_of(call: Call) -> Site:
    return call.caller.f_code, call.caller.f_lasti, call.model.training


def anchor_of(call: Call) -> dict[str, Any]:
    """What tells this call from others, also in another run and after the script was edited elsewhere."""
    frames = list(script_frames(call.caller))
    return {
        "model": type(call.model).__name__,
        "framework": call.counters is not None,
        "functions": [frame.f_code.co_name for frame in frames if frame.f_code.co_name != "<module>"],
        "line": linecache.getline(frames[0].f_code.co_filename, frames[0].f_lineno).strip() if frames else "",
    }


def models_among(variables: dict[Any, Any]) -> Iterator[torch.nn.Module]:
    for value in variables.values():
        if isinstance(value, torch.nn.Module):
            yield value
        elif isinstance(value, dict):
            yield from models_among(value)


@dataclass(eq=False)
class Batch:
    site: Site
    first_node: int
    arguments: dict[str, Any]
    #: The script's variables by scope, and a framework's counters.
    variables: dict[str, Any]
    random: dict[str, Any]
    #: What a data loader gave last, before the loop worked on it.
    fetched: Any
    #: How many batches had been fetched by then.
    fetches: int
    #: Each model that it called, in order, as it was at that time.
    models: dict[int, ModelState] = field(default_factory=dict)
    number: int = 0
    backward_passes: int = 1


@dataclass
class FirstVisit:
    anchor: dict[str, Any]
    variables: Any


class Batches:
    def __init__(self) -> None:
        self.window: deque[Batch] = deque(maxlen=_MAX_WINDOW)
        self.candidates: list[Batch] = []
        self.first_visits: dict[Site, FirstVisit] = {}
        #: The tensors that the script held at a first visit, by their ids.
        self.constants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.begun = 0
        self.fetched: Any = None
        self.fetches = Fetches()
        #: Whether the script has read a tensor since the last candidate, as it does before it gives a batch up.
        self.was_read = False
        self._generators = Generators()
        self._beginnings: set[Site] = set()
        self._continuations: set[Site] = set()
        self._in_framework_step = False
        self._given_up: deque[Site] = deque(maxlen=_MAX_GIVEN_UP)
        self._round: list[Site] = []
        self._followers: set[Site] | None = None

    def may_begin_at(self, call: Call) -> bool:
        site = _site_of(call)
        return site in self._beginnings or any(batch.site == site for batch in self.candidates)

    def on_fetch(self, batch: Any, indices: Any, dataset: Any) -> None:
        self.fetched = snapshot(batch)
        self.fetches.add(self.fetched, indices, dataset)

    def on_call(self, call: Call) -> None:
        site = _site_of(call)
        if self.candidates and call.counters is None:
            again = self.was_read and site in self._beginnings
            goes_on = self._in_framework_step or (site in self._continuations and not again)
        else:
            goes_on = False
        state = state_of(call.model)
        if not goes_on and state.has_parameters and torch.is_grad_enabled():
            self._add_candidate(call, site)
        for batch in self.candidates:
            if id(call.model) not in batch.models:
                batch.models[id(call.model)] = state.now()

    def _add_candidate(self, call: Call, site: Site) -> None:
        variables: dict[str, Any] = {
            name: snapshot_names(frame.f_globals if is_global else variables_of(frame))
            for name, frame, is_global in scopes_of(call.caller)
        }
        if call.counters is not None:
            variables["counters"] = {index: plain_fields(holder) for index, holder in enumerate(call.counters)}
        if site not in self.first_visits:
            self.first_visits[site] = FirstVisit(anchor_of(call), outline(variables, self.constants))
            for model in models_among(variables):
                state_of(model).now()
        arguments = {"args": snapshot(call.args, computed=True), "kwargs": snapshot(call.kwargs, computed=True)}
        first_node = torch._C._autograd._get_sequence_nr()
        if call.counters is not None:
            # The framework says that a batch begins, so none that is still open goes on.
            self._given_up += [batch.site for batch in self.candidates]
            self.candidates.clear()
        elif len(self.candidates) == _MAX_CANDIDATES:
            self._given_up.append(self.candidates.pop(1).site)
        random = self._generators.capture()
        self.candidates.append(Batch(site, first_node, arguments, variables, random, self.fetched, self.fetches.count))
        self._in_framework_step = call.counters is not None
        self.was_read = False
        self.fetched = None

    def settle(self, losses: list[torch.Tensor]) -> Batch | None:
        """Decides which candidate the losses belong to. None if no model has been called."""
        if not self.candidates:
            if not self.window:
                return None
            self.window[-1].backward_passes += 1
            return self.window[-1]
        batch = self.candidates[-1]
        if len(self.candidates) > 1 and losses:
            first_node = Graph(losses).first_node_number()
            early_enough = [candidate for candidate in self.candidates if candidate.first_node <= first_node]
            batch = max(early_enough, key=lambda candidate: candidate.first_node, default=self.candidates[0])
        position = self.candidates.index(batch)
        self._beginnings.add(batch.site)
        self._continuations.update(candidate.site for candidate in self.candidates[position + 1 :])
        if position > 0 or self._in_framework_step:
            self._count(self._given_up)
        self._count([candidate.site for candidate in self.candidates[: position + 1]])
        batch.number = self.begun - 1
        self._generators.compare(batch.random)
        self.window.append(batch)
        # The script may have let these batches go, and its memory may count on that.
        own_bytes = self._own_bytes(batch) if len(self.window) > 1 else 0
        while len(self.window) > 1 and len(self.window) * own_bytes > _MAX_WINDOW_BYTES:
            self.window.popleft()
        self.candidates.clear()
        self._given_up.clear()
        return batch

    def _own_bytes(self, batch: Batch) -> int:
        """Of the tensors that the batch before it does not hold too."""
        own, before = (
            {id(each): each for each in tensors_in([one.arguments, one.variables, one.fetched])}
            for one in (batch, self.window[-2])
        )
        return sum(each.numel() * each.element_size() for key, each in own.items() if key not in before)

    def _count(self, sites: Iterable[Site]) -> None:
        """A loop with two backward passes, such as a GAN's, still takes one batch each time round."""
        for site in sites:
            if site not in self._beginnings:
                continue
            if site in self._round and self._followers is None:
                self._followers = set(self._round[1:])
            if not self._round or site in self._round or (self._followers is not None and site not in self._followers):
                self.begun += 1
                self._round.clear()
            self._round.append(site)
