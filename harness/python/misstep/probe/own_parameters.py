"""Parameters that are a rank's own, such as its experts. They differ between ranks on purpose, and are left out.

A first clean run notes each parameter's traits on every rank, and later runs compare them. One whose gradient is not
the same on all ranks is a rank's own if it lies between two all-to-alls, as an expert does. So is one that differs from
the start and feeds a collective, in a model whose other gradients agree, as a layer that is split by hand does.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from misstep.probe import ending, summaries
from misstep.probe.loop_profile import LoopProfile
from misstep.shards import registry
from misstep.shards.pieces import Ranks

_EXCHANGE = "misstep.exchange"
_ALL_TO_ALL = re.compile(r"all_?to_?all", re.IGNORECASE)


class _Traits(NamedTuple):
    start: int  # Digests.
    gradient: int
    is_between_all_to_alls: bool
    feeds: Sequence[int]  # The ranks of a collective that lies between it and the loss.


class Inference:
    def __init__(self, profile: LoopProfile, is_learned: bool) -> None:
        self.is_open = not is_learned  # It has yet to note the traits.
        self.changed_its_mind = False
        self.team: Ranks = ()  # Among which layers are split by hand.
        self.last_collective: tuple[str, Ranks] | None = None
        self._profile = profile
        self._has_exchanges = False
        self._places: dict[int, tuple[bool, Ranks]] = {}  # By identity.

    def function_applied(self, result: Any) -> None:
        """An autograd function has returned, and `last_collective` is the last that it entered."""
        node = getattr(result[0] if isinstance(result, tuple) and result else result, "grad_fn", None)
        if self.last_collective is not None and node is not None:
            node.metadata[_EXCHANGE], self._has_exchanges = self.last_collective, True

    def collective_entered(self, operation: str, ranks: Ranks) -> None:
        self.last_collective = operation, ranks
        self._has_exchanges |= _ALL_TO_ALL.search(operation) is not None

    def look_under(self, roots: list[torch.Tensor]) -> None:
        waiting: list[tuple[Any, bool, Ranks]] = [(root.grad_fn, False, ()) for root in roots]
        seen = set()
        while waiting and self.is_open and self._has_exchanges:
            node, is_between, feeds = state = waiting.pop()
            if node is None or state in seen:
                continue
            seen.add(state)
            if hasattr(node, "variable"):
                was_between, fed = self._places.get(id(node.variable), (False, ()))
                self._places[id(node.variable)] = is_between or was_between, fed or feeds
            operation, ranks = node.metadata.get(_EXCHANGE, (node.name(), ()))
            is_between, feeds = (
                (not is_between, feeds) if _ALL_TO_ALL.search(operation) else (is_between, ranks or feeds)
            )
            waiting += ((following, is_between, feeds) for following, _ in node.next_functions)

    def first_update(self, keyed: dict[str, torch.Tensor], rank: int) -> None:
        """Before its step."""
        self.is_open = False
        if not any(map(any, self._places.values())):
            return
        index = registry.Index()
        plain = {key: each for key, each in keyed.items() if not index.manages(each)}
        places = {key: self._places.get(id(each), (False, ())) for key, each in plain.items()}
        self.changed_its_mind = any(map(any, places.values()))
        self._profile.traits[str(rank)] = {
            key: [
                summaries.measure(each).words,
                0 if each.grad is None else summaries.measure(each.grad).words,
                *places[key],
            ]
            for key, each in plain.items()
        }

    def own_among(self, keyed: dict[str, torch.Tensor], rank: int) -> set[int]:
        """Their identities."""
        ranks = list(self._profile.traits.values())
        traits = (
            {key: [_Traits(*each[key]) for each in ranks if key in each] for key in keyed} if len(ranks) > 1 else {}
        )
        agree = {key for key, each in traits.items() if len({one.gradient for one in each}) == 1}
        own = set()
        for key in traits.keys() - agree:
            if any(one.is_between_all_to_alls for one in traits[key]):
                own.add(id(keyed[key]))
            elif any(traits[other][0].gradient for other in agree) and len({one.start for one in traits[key]}) > 1:
                feeds = next((one.feeds for one in traits[key] if rank in one.feeds), ())
                own.update([id(keyed[key])] if feeds else [])
                self.team = tuple(feeds) or self.team
        return own


def named(patterns: Sequence[str], modules: Iterable[torch.nn.Module]) -> set[int]:
    """The identities of those that a pattern names, from any module down, or that DDP has been told to ignore."""
    found: set[int] = set()
    unmatched = set(patterns)
    for module in modules:
        ignored = vars(module).get("_ddp_params_and_buffers_to_ignore") or ()
        for name, parameter in (
            module.named_parameters() if (patterns or ignored) and "_modules" in vars(module) else ()
        ):
            matching = {each for each in patterns if fnmatch.fnmatchcase(name, each) or name.startswith(each + ".")}
            unmatched -= matching
            if matching or name in ignored:
                found.add(id(parameter))
    if unmatched:
        ending.give_up(f"no parameter has a name like {min(unmatched)!r}, which --local gives")
    return found
