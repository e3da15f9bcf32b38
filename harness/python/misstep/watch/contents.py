"""What one rank puts into a capsule."""

from __future__ import annotations

import os
from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import torch

from misstep.capsule.encoder import Encoder, Node
from misstep.capsule.snapshot import SKIPPED, Fields, snapshot, tensors_in
from misstep.secrets import Secrets
from misstep.shards import pieces, registry
from misstep.shards.registry import parameters_of
from misstep.trace.values import kinds_in
from misstep.watch import lending
from misstep.watch.batches import Batch, Batches, models_among
from misstep.watch.generators import all_states
from misstep.watch.launch import RANK_VARIABLES
from misstep.watch.models import attributes_of, state_of


def signature_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [type(optimizer).__name__, [list(parameter.shape) for parameter in parameters_of(optimizer)]]


@dataclass
class UpdateCopy:
    """An optimizer's weights and state before a step."""

    optimizer: torch.optim.Optimizer
    source: str | None
    parameters: list[torch.Tensor]
    weights: list[torch.Tensor]
    state: list[dict[str, Any]]

    @classmethod
    def within(cls, limit_bytes: int, optimizer: torch.optim.Optimizer, source: str | None) -> UpdateCopy | None:
        parameters = [parameter for parameter in parameters_of(optimizer) if not torch.nn.parameter.is_lazy(parameter)]
        if (
            any(map(pieces.is_distributed, parameters))
            or sum(parameter.numel() * parameter.element_size() for parameter in parameters) > limit_bytes
        ):
            return None
        state = [
            {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in held.items()}
            for held in (optimizer.state.get(parameter, {}) for parameter in parameters)
        ]
        return cls(optimizer, source, parameters, [parameter.detach().clone() for parameter in parameters], state)


@dataclass
class Incident:
    trigger: str
    #: Where it was seen: at the script's own `test`, at `backward`, at the `scaler`, at the `step` or in the `update`.
    stage: str
    batch: int
    window: int
    precision: str
    scale: float
    losses: list[float]
    norms: list[tuple[int, float]]
    batches: list[Batch]
    #: How many of the last batches may have done it.
    suspects: int
    optimizers: list[torch.optim.Optimizer]
    update: UpdateCopy | None
    spike_limit: float | None = None


def _models_of(incident: Incident) -> list[torch.nn.Module]:
    """Those that were called, and those among the script's variables that hold one of these or a trained weight."""
    models = {key: state.model for batch in incident.batches for key, state in batch.models.items()}
    used = {*models, *(id(parameter) for optimizer in incident.optimizers for parameter in parameters_of(optimizer))}
    for batch in incident.batches[-1:]:
        for model in models_among(batch.variables):
            if not used.isdisjoint(map(id, (*model.modules(), *model.parameters()))):
                models.setdefault(id(model), model)
    return list(models.values())


def _holds_nonfinite(batch: Batch) -> bool:
    return any(map(kinds_in, tensors_in(batch.arguments)))


class Contents:
    def __init__(self, incident: Incident, batches: Batches, rank: int, secrets: Secrets) -> None:
        self._secrets = secrets
        self._incident = incident
        self._batches = batches
        self._rank = rank
        self._models = _models_of(incident)
        constants: ChainMap[int, Any] = ChainMap(batches.constants, *(state_of(m).constants for m in self._models))
        self._encoder = Encoder(constants, self._models, secrets)
        self.tensors = self._encoder.tensors
        #: The names of the tensors that all ranks share.
        self.weights: set[str] = set()
        self.device = "cpu"
        self._earlier: dict[int, torch.Tensor] = {}
        if incident.update:
            self._earlier = dict(zip(map(id, incident.update.parameters), incident.update.weights))
        self._spoiled: str | None = None
        self._index = registry.Index()
        self._are_split = set(map(id, registry.split_parameters().values()))
        self._sharded: dict[str, torch.Tensor] = {}
        self.layouts = registry.layouts_of(parameter for model in self._models for parameter in model.parameters())

    def describe_whole(self) -> dict[str, Any]:
        """For the rank that writes the capsule. It has the whole of each sharded weight afterwards."""
        description = self.describe()
        for name, whole in lending.gather(self._sharded).items() if self._sharded else ():
            self.tensors[name] = whole
            if description["spoiled_weight"] is None and kinds_in(whole):
                description["spoiled_weight"] = name.removeprefix("weights/")
        return description

    def describe(self) -> dict[str, Any]:
        incident = self._incident
        # The largest model first, so that a weight is stored under its full name.
        for model in sorted(self._models, key=lambda model: -sum(1 for _ in model.modules())):
            self._weights(model)
        models = [{"class": type(model).__name__, "weights": self._weights(model)} for model in self._models]
        in_models = {id(self._index.behind(each)) for model in self._models for each in model.parameters()}
        optimizers = [
            {
                "signature": signature_of(optimizer),
                "weights": [
                    None if id(parameter) in in_models else self._weight(parameter, f"parameter{index}")
                    for index, parameter in enumerate(parameters_of(optimizer))
                ],
            }
            for optimizer in incident.optimizers
        ]
        # From the last, which has the first claim to the room.
        batches = [self._batch(batch) for batch in reversed(incident.batches)][::-1]
        return {
            "rank": self._rank,
            "environment": {name: int(os.environ[name]) for name in RANK_VARIABLES if os.getenv(name, "").isdigit()},
            "elastic": "TORCHELASTIC_RUN_ID" in os.environ,
            "stage": incident.stage,
            "suspects": incident.suspects,
            "spoiled_weight": self._spoiled,
            "models": models,
            "optimizers": optimizers,
            "batches": batches,
            "update": self._update(incident.update) if incident.update else None,
        }

    def _weight(self, parameter: torch.Tensor, name: str) -> Node:
        parameter = self._index.behind(parameter)
        if id(parameter) in self._are_split:
            stored = self._encoder.store(registry.own_piece(parameter).values, f"weights/{name}", parameter)
            self._sharded[stored] = parameter
            self.weights.add(stored)
            self.device = parameter.device.type
            return {
                "tensor": stored,
                "device": str(parameter.device),
                "requires_grad": parameter.requires_grad,
                "constant": False,
            }
        node = self._encoder.encode(parameter, f"weights/{name}", always=True)
        if node is not None and node["tensor"] not in self.weights:
            value = self.tensors[node["tensor"]] = self._earlier.get(id(parameter), parameter)
            self.weights.add(node["tensor"])
            self.device = self.device if parameter.is_cpu else parameter.device.type
            if self._spoiled is None and kinds_in(value):
                self._spoiled = name
        return node

    def _weights(self, model: torch.nn.Module) -> dict[str, Node]:
        return {name: self._weight(parameter, name) for name, parameter in model.named_parameters()}

    def _batch(self, batch: Batch) -> dict[str, Any]:
        visit = self._batches.first_visits[batch.site]
        prefix = f"rank{self._rank}/batch{batch.number}"
        then = {
            (id(holder), key): value
            for state in reversed(batch.models.values())
            for (holder, key), value in zip(state.slots, state.values)
        }
        return {
            "number": batch.number,
            "backward_passes": batch.backward_passes,
            "anchor": {**visit.anchor, "line": "" if self._secrets.are_in(line := visit.anchor["line"]) else line},
            "indices": self._batches.fetches.indices_of(batch.fetches, batch.arguments, batch.variables),
            "arguments": self._encoder.encode(batch.arguments, f"{prefix}/input", always=True),
            "variables": self._encoder.encode(batch.variables, f"{prefix}/variable", visit.variables),
            "fetched": self._encoder.encode(batch.fetched, f"{prefix}/fetched") if _holds_nonfinite(batch) else None,
            "random": self._random({**all_states(), **batch.random}, f"{prefix}/random"),
            "called": [list(map(id, self._models)).index(key) for key in batch.models],
            "states": [self._state(model, then, f"{prefix}/state") for model in self._models],
        }

    def _state(self, model: torch.nn.Module, then: dict[tuple[int, str], Any], prefix: str) -> dict[str, Any]:
        first = state_of(model).first or {}
        states = {}
        for name, module in model.named_modules():
            attributes = {key: then.get((id(vars(module)), key), value) for key, value in attributes_of(module).items()}
            buffers = {key: then.get((id(module._buffers), key), value) for key, value in module._buffers.items()}
            before = first.get(name) or {key: value for key, value in attributes.items() if key != "training"}
            state = {
                "attributes": self._encoder.encode(Fields(attributes), f"{prefix}/{name}", before),
                "buffers": self._encoder.encode(buffers, f"{prefix}/{name}", dict.fromkeys(buffers), always=True),
            }
            if any(state.values()):
                states[name] = state
        return states

    def _random(self, states: dict[str, Any], prefix: str) -> dict[str, Any]:
        def store(words: Any, name: str) -> str:
            return self._encoder.store(torch.as_tensor(words, device="cpu"), f"{prefix}/{name}")

        version, words, gaussian = states["python"]
        encoded: dict[str, Any] = {"torch": store(states["torch"], "torch")}
        if states["gpus"]:
            encoded["gpus"] = [store(state, f"gpu{index}") for index, state in enumerate(states["gpus"])]
        encoded["python"] = [version, store(words, "python"), gaussian]
        if states.get("numpy"):
            words, *rest = states["numpy"]
            encoded["numpy"] = [store(list(memoryview(words).cast("I")), "numpy"), *rest]
        return encoded

    def _update(self, update: UpdateCopy) -> dict[str, Any]:
        def encode(value: Any, name: str) -> Node:
            return self._encoder.encode(value, f"rank{self._rank}/{name}", SKIPPED, always=True)

        groups = [
            {key: item for key, item in group.items() if key != "params"} for group in update.optimizer.param_groups
        ]
        return {
            "signature": signature_of(update.optimizer),
            "source": update.source,
            "groups": [encode(snapshot(group), "options") for group in groups],
            "gradients": [encode(parameter.grad, f"gradient{i}") for i, parameter in enumerate(update.parameters)],
            "state": [encode(snapshot(state), f"optimizer{i}") for i, state in enumerate(update.state)],
        }
