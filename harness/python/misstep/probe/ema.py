"""Finds an exponential moving average of the weights by its effect, however the script keeps it.

Elementwise operations are followed from each parameter. A tensor in which a parameter has been blended with something
else, and which outlives the update, is that parameter's average.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from misstep.probe import elementwise
from misstep.probe.elementwise import address_of
from misstep.shards.pieces import local

_UPDATES_TO_APPEAR = 4  # Following the operations has a cost, and most scripts keep no average.


class _Derived:
    """A tensor that was computed from a parameter. It is not kept alive."""

    def __init__(self, tensor: torch.Tensor, parameter: int, blended: bool, age: int) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self.parameter = parameter
        self.blended = blended
        self.age = age  # The updates that it, or what it was made from, has outlived.
        self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._dtype = tensor.dtype

    def tensor(self) -> torch.Tensor | None:
        storage = self.storage()
        if storage is None:
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._view)


class Averages:
    def __init__(self, is_expected: bool, is_sought: bool) -> None:
        self._updates_left = math.inf if is_expected else _UPDATES_TO_APPEAR * is_sought
        self._parameters: dict[int, torch.Tensor] = {}  # By identity.
        self._by_address: dict[int, int] = {}
        self._derived: dict[int, _Derived] = {}  # By address, the latest written last.
        self._averages: dict[int, _Derived] = {}  # By the parameter's identity.

    def operation(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """After any operation of the script's."""
        for _, written, read in elementwise.effects_of(name, args, kwargs, result):
            self._follow(written, read)

    @property
    def is_sought(self) -> bool:
        return self._updates_left > 0 or bool(self._averages)

    def of(self, parameters: Sequence[torch.Tensor], excluded: Iterable[torch.Tensor]) -> list[torch.Tensor] | None:
        """Each parameter's average, once all that train have one. Call it after each update."""
        if not self.is_sought:
            return None
        self._updates_left -= 1
        self._parameters.update(zip(map(id, parameters), parameters))
        self._by_address = dict(zip(map(address_of, self._parameters.values()), self._parameters))
        if not self._derived and not self._averages:
            return None
        taken = {address_of(tensor) for tensor in excluded}
        candidates: dict[int, list[_Derived]] = {id(parameter): [] for parameter in parameters}
        for address, derived in reversed(list(self._derived.items())):
            if derived.parameter not in candidates:
                continue
            if derived.blended and address not in taken and derived.storage() is not None:
                derived.age += 1
                candidates[derived.parameter].append(derived)
            else:
                del self._derived[address]
        found = [self._average_of(parameter, candidates[id(parameter)]) for parameter in parameters]
        # A frozen weight is its own average, and scripts leave it out. So is a shard with nothing in it.
        is_idle = [not (each.requires_grad and local(each).numel()) for each in parameters]
        filled = [p if average is None and idle else average for p, average, idle in zip(parameters, found, is_idle)]
        averages = [average for average in filled if average is not None]
        return averages if len(averages) == len(parameters) and any(each is not None for each in found) else None

    def _average_of(self, parameter: torch.Tensor, candidates: list[_Derived]) -> torch.Tensor | None:
        def unlikeliness(derived: _Derived) -> tuple[int, float]:
            """A difference that was kept for the log is far from the weights, or is made anew each time."""
            tensor = derived.tensor()
            assert tensor is not None
            return -derived.age, float((tensor.to(local(parameter)) - local(parameter)).norm())

        chosen = self._averages.get(id(parameter))
        if candidates and (chosen is None or chosen.storage() is None):
            chosen = min(candidates, key=unlikeliness) if len(candidates) > 1 else candidates[0]
            self._averages[id(parameter)] = chosen
        return None if chosen is None else chosen.tensor()

    def _follow(self, written: torch.Tensor, read: list[Any]) -> None:
        address = address_of(written)
        if not address or address in self._by_address:
            return
        addresses = [
            address_of(item) for item in read if isinstance(item, torch.Tensor) and item.shape == written.shape
        ]
        sources = [self._source_at(each) for each in addresses]
        known = [source for source in sources if source is not None]
        self._derived.pop(address, None)
        if not known:
            return
        identity = known[0][0]
        parameter = self._parameters[identity]
        # What has met the gradient is weight decay or momentum.
        if parameter.grad is not None and address_of(parameter.grad) in (address, *addresses):
            return
        if written.shape == parameter.shape:
            blended = len(known) < len(sources) or any(source[1] for source in known)
            self._derived[address] = _Derived(local(written), identity, blended, max(source[2] for source in known))

    def _source_at(self, address: int) -> tuple[int, bool, int] | None:
        """The parameter that the tensor there comes from, whether it is blended, and its age."""
        if address and address in self._by_address:
            return self._by_address[address], False, 0
        derived = self._derived.get(address)
        if derived is None or derived.storage() is None:
            return None
        return derived.parameter, derived.blended, derived.age
