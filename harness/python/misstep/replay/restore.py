"""Puts a script into the state in which it began the capsule's batch."""

from __future__ import annotations

import ctypes
import gc
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from misstep import devices
from misstep.attach.loop import Call
from misstep.capsule import Capsule
from misstep.capsule.decoder import Decoder, Mismatch
from misstep.capsule.snapshot import scopes_of
from misstep.replay.samples import Samples
from misstep.shards.registry import parameters_of
from misstep.watch.contents import signature_of


def _find_optimizer(signature: list[Any]) -> torch.optim.Optimizer | None:
    for found in gc.get_objects():
        is_optimizer = issubclass(type(found), torch.optim.Optimizer) and "param_groups" in vars(found)
        if is_optimizer and signature_of(found) == signature:
            return found  # type: ignore[no-any-return]
    return None


def _write_locals(frame: FrameType, values: dict[str, Any]) -> None:
    variables, code = frame.f_locals, frame.f_code
    for name in values.keys() & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
        variables[name] = values[name]
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


class Restorer:
    def __init__(
        self, capsule: Capsule, rank: dict[str, Any], batch: int, retype: Callable[[torch.dtype], torch.dtype]
    ) -> None:
        self._capsule = capsule
        self._rank = rank
        self._batch = rank["batches"][batch]
        self._decoder = Decoder(capsule, self._restore_model, retype)
        self._to_be_called: list[int] = list(self._batch["called"])
        self._called: set[int] = set()
        self._restored: set[int] = set()
        self.weights: list[torch.Tensor] = []

    def begin(self, call: Call, samples: Samples) -> None:
        self.on_call(call.model)
        for saved in self._rank["optimizers"]:
            optimizer = _find_optimizer(saved["signature"]) if any(saved["weights"]) else None
            for node, parameter in zip(saved["weights"], parameters_of(optimizer) if optimizer else ()):
                if node is not None:
                    self._decoder.restore_weight(node, parameter, node["tensor"])
                    self.weights.append(parameter)

        self._decoder.edit = samples.edit
        self._restore_batch(call)

    def go_on(self, batch: dict[str, Any], call: Call) -> None:
        """To the window's next batch, with the weights and the gradient as they are."""
        self._batch = batch
        self._decoder.restores_weights = False
        self._restore_batch(call)

    def _restore_batch(self, call: Call) -> None:
        arguments = self._decoder.merge(self._batch["arguments"], {"args": call.args, "kwargs": call.kwargs})
        call.args, call.kwargs = tuple(arguments["args"]), arguments["kwargs"]
        self._restore_variables(call)
        self._decoder.edit = None
        self._restore_random(self._batch["random"])
        torch.clear_autocast_cache()

    def on_call(self, model: torch.nn.Module) -> None:
        """Models that no variable leads to are known by the order in which they are called."""
        if id(model) in self._called:
            return
        self._called.add(id(model))
        for index in self._to_be_called:
            if self._rank["models"][index]["class"] == type(model).__name__:
                self._to_be_called.remove(index)
                return self._restore_model(index, model)

    def _restore_model(self, index: int, model: torch.nn.Module) -> None:
        edit, self._decoder.edit = self._decoder.edit, None
        parameters = dict(model.named_parameters())
        for name, node in self._rank["models"][index]["weights"].items():
            if name not in parameters:
                raise Mismatch(f"{type(model).__name__} has no parameter {name}")
            if node is None:
                raise Mismatch(f"{name} is sharded or of a type that a capsule cannot hold")
            if id(parameters[name]) not in self._restored:
                self._restored.add(id(parameters[name]))
                self._decoder.restore_weight(node, parameters[name], name)
                self.weights.append(parameters[name])
        for name, module in model.named_modules():
            state = self._batch["states"][index].get(name)
            if id(module) not in self._restored and state:
                self._decoder.merge(state["attributes"], module)
                self._decoder.merge(state["buffers"], module._buffers)
            self._restored.add(id(module))
        self._decoder.edit = edit

    def _restore_variables(self, call: Call) -> None:
        saved = dict((self._batch["variables"] or {}).get("dict", []))
        for name, frame, is_global in scopes_of(call.caller):
            if name in saved and is_global:
                self._decoder.merge(saved[name], frame.f_globals)
            elif name in saved:
                _write_locals(frame, self._decoder.merge(saved[name], dict(frame.f_locals)))
        if call.counters is not None:
            self._decoder.merge(saved.get("counters"), dict(enumerate(call.counters)))

    def _restore_random(self, states: dict[str, Any]) -> None:
        load = self._capsule.tensor
        torch.set_rng_state(load(states["torch"]))
        devices.set_random_states([load(state) for state in states.get("gpus", ())])
        if "cuda" in states and devices.started():  # Such a capsule holds the current GPU's alone.
            devices.started().set_rng_state(load(states["cuda"]))
        version, words, gaussian = states["python"]
        random.setstate((version, tuple(load(words).tolist()), gaussian))
        if "numpy" in states and "numpy.random" in sys.modules:
            words, *rest = states["numpy"]
            sys.modules["numpy.random"].set_state(("MT19937", load(words).tolist(), *rest))

    def fetched(self) -> Any:
        return self._decoder.merge(self._batch.get("fetched"), None)

    def prepare_update(self) -> torch.optim.Optimizer:
        """Gives the optimizer that spoiled the weights the state and the gradients that it had."""
        saved = self._rank["update"]
        optimizer = _find_optimizer(saved["signature"])
        if optimizer is None:
            raise Mismatch(f"it has no {saved['signature'][0]} over parameters of the same shapes")
        for node, group in zip(saved["groups"], optimizer.param_groups):
            self._decoder.merge(node, group)
        for parameter, gradient, state in zip(parameters_of(optimizer), saved["gradients"], saved["state"]):
            parameter.grad = self._decoder.merge(gradient, None)
            optimizer.state[parameter] = self._decoder.merge(state, {})
        return optimizer
