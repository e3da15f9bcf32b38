"""Turns snapshots into JSON and named tensors. What has not changed since the first batch, the script will remake."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from misstep.capsule import TYPE_NAMES
from misstep.capsule.snapshot import PLAIN, SKIPPED, Computed, Fields, GeneratorState
from misstep.secrets import Secrets, names_secret

# A tensor that was there from the start may be the whole data set, and a capsule is to stay small.
_CONSTANT_BYTES = 16 << 20
_VARIABLE_BYTES = 256 << 20

Node = Any


def can_store(tensor: torch.Tensor) -> bool:
    ordinary = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    distributed = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return ordinary and not distributed and str(tensor.dtype) in TYPE_NAMES and not torch.nn.parameter.is_lazy(tensor)


def _named_secret(key: Any, value: Any) -> bool:
    """Also under a name such as `auth` or `credentials`, where the secret is one of several strings."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return isinstance(key, str) and any(isinstance(each, str) and names_secret(key, each) for each in members)


class Encoder:
    def __init__(self, constants: Mapping[int, Any], models: list[torch.nn.Module], secrets: Secrets) -> None:
        self._secrets = secrets
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, tuple[str, Any]] = {}
        self._constants = constants
        self._models = {id(model): index for index, model in enumerate(models)}
        self._room = {True: _CONSTANT_BYTES, False: _VARIABLE_BYTES}

    def store(self, tensor: torch.Tensor, name: str, identity: Any = None) -> str:
        """Returns the name that it is stored under, which is an earlier one if it was stored before."""
        identity = tensor if identity is None else identity
        if id(identity) not in self._names:
            name = name.encode(errors="backslashreplace").decode()
            while name in self.tensors:
                name += "'"
            self._names[id(identity)] = (name, identity)
            self.tensors[name] = tensor
        return self._names[id(identity)][0]

    def encode(self, value: Any, name: str, before: Any = SKIPPED, always: bool = False) -> Node:
        """None stands for "leave it as it is", as a secret is. `before` is the outline from the first batch."""
        if type(value) in PLAIN:
            is_kept = not (type(before) is type(value) and before == value) and not self._is_secret(value)
            return {"value": value} if is_kept else None
        if isinstance(value, list):
            self._secrets.learn(value)
            former = before if isinstance(before, list) and len(before) == len(value) else [SKIPPED] * len(value)
            # Numbers are all kept, since samples may be left out of them.
            is_new = value != former if all(type(item) in PLAIN for item in value) else True
            items = [
                self.encode(item, f"{name}.{index}", SKIPPED if type(item) in (int, float) else earlier, always)
                for index, (item, earlier) in enumerate(zip(value, former))
            ]
            return {"list": items} if is_new or not value and before != [] else None
        if isinstance(value, dict):
            earlier = before if isinstance(before, dict) else {}
            members = [
                [key, self.encode(item, f"{name}.{key}", earlier.get(key, SKIPPED), always)]
                for key, item in value.items()
                if not self._is_secret(key) and not _named_secret(key, item)
            ]
            members = [member for member in members if member[1] is not None]
            return {"fields" if isinstance(value, Fields) else "dict": members} if members else None
        if isinstance(value, GeneratorState):
            return {"generator": self.store(value.state, name)}
        if isinstance(value, torch.nn.Module):
            return {"model": self._models[id(value)]} if id(value) in self._models else None
        if isinstance(value, Computed):
            return self._tensor(value.tensor, value, name, always)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, value, name, always)
        if type(value).__name__ == "ndarray" and value.dtype.kind in "fib" and value.dtype.isnative:
            if value.nbytes > self._room[id(value) in self._constants] and not always:
                return None
            node = self._tensor(torch.from_numpy(value.copy()), value, name, always)
            return node and {**node, "array": True}
        return None

    def _is_secret(self, value: Any) -> bool:
        return isinstance(value, str) and self._secrets.are_in(value)

    def _tensor(self, tensor: torch.Tensor, identity: Any, name: str, always: bool) -> Node:
        if not can_store(tensor):
            return None
        constant = not always and id(identity) in self._constants
        if not always and id(identity) not in self._names:
            if tensor.nbytes > self._room[constant] // 2:
                return None
            self._room[constant] -= tensor.nbytes
        return {
            "tensor": self.store(tensor, name, identity),
            "device": str(tensor.device),
            "requires_grad": tensor.requires_grad,
            "constant": constant,
        }
