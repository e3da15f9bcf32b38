"""The parameters of one optimizer. Each has its own gradients, updates and state in the history, as a `lane`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from misstep import sites
from misstep.probe import summaries
from misstep.probe.buffers import Buffers
from misstep.probe.channel import Channel, number
from misstep.probe.elementwise import address_of
from misstep.probe.ema import Averages
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.masters import Part
from misstep.probe.optimizer_state import OptimizerState
from misstep.probe.scalers import Scalers
from misstep.probe.summaries import Summary
from misstep.shards import pieces, registry

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_BAD_UPDATES_PER_GOOD = 10  # They count a little, so that a run in which every update is bad ends too.
_UPDATES_TO_SHOW = 2


def precision_of(types: Iterable[torch.dtype]) -> str:
    return max((_PRECISIONS.get(dtype, "") for dtype in set(types)), default="") or "fp32"


def is_pytorchs_own(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


@dataclass
class Surroundings:
    """What all tracked optimizers of a run share."""

    channel: Channel
    scalers: Scalers
    profile: LoopProfile
    is_learned: bool  # The profile is from an earlier run.
    model_buffers: Callable[[], Summary]
    averages: Averages


class TrackedOptimizer:
    is_sharded = False

    def __init__(self, index: int, around: Surroundings) -> None:
        self.index = index
        self.parameters: list[torch.Tensor] = []
        self.sources = self.parameters  # What a backward pass gives gradients to. Under master weights, the model's.
        self.identities: set[int] = set()
        self.local: dict[int, torch.Tensor] = {}  # A rank's own, which only have to stay finite.
        self.split_by_hand: pieces.Ranks = ()  # The ranks among which those are the parts of a layer.
        # Held, because the last window is closed after the script's `main` has let go of them.
        self.optimizers: list[torch.optim.Optimizer] = []
        self.by_hand = True  # The script moves these weights itself, as far as is known.
        self._state = OptimizerState()
        self._state_reader, self._weights_reader = summaries.SmallReader(), summaries.SmallReader()
        self.passes_on_trust = 0  # So many more backward passes may be taken to leave `.grad` as they made it.
        self.updates = 0
        self.is_sound = False  # Its last update had a finite gradient, and was not refused.
        self.batches_with_gradient: set[int] = set()
        self.last_batch = -1  # That gave it a gradient.
        self.told_at = -1  # The last batch of an update that was sound, or that went on with poisoned weights.
        self.buffers: Buffers | None = None
        self.changed_its_mind = False  # What it has sent rests on a guess that was wrong.
        self._around = around
        self._key = str(index)
        self._bad_updates = 0
        self._masters: list[Part] | None = None
        self._sketchers: dict[int, summaries.Sketcher] = {}
        self._window: dict[str, Any] | None = None
        self._digest_before: tuple[int, int] | None = None
        self._weights: list[Summary] = []  # At the start, and after the last window.
        self._addresses: set[int] | None = None
        self._waiting: Summary | None = None  # The gradient as it was last seen, if no step has followed.

    def extend(self, parameters: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is not None and optimizer not in self.optimizers:
            if self._around.is_learned:
                self.by_hand = self._around.profile.by_hand.get(self._key, False)
            self.optimizers.append(optimizer)
        for parameter in parameters:
            if id(parameter) not in self.identities:
                self.identities.add(id(parameter))
                self.parameters.append(parameter)
                if self._masters is not None:
                    self.use_masters([*self._masters, Part(parameter, parameter, 0)])
                self._sketchers, self.buffers = {}, None

    def use_masters(self, parts: list[Part]) -> None:
        self._masters, self.sources = parts, [part.weight for part in parts]
        self.identities.update(map(id, self.sources))
        self._sketchers = {}
        self._around.profile.precisions[self._key] = precision_of(weight.dtype for weight in self.sources)

    def sketcher(self, tensors: list[torch.Tensor]) -> summaries.Sketcher:
        """For `parameters` or `sources`."""
        if id(tensors) not in self._sketchers:
            self._sketchers[id(tensors)] = summaries.Sketcher(tensors)
        return self._sketchers[id(tensors)]

    @property
    def masters(self) -> list[Part]:
        return self._masters or []

    @property
    def shapes(self) -> list[torch.Size]:
        """Of the weights, each whole."""
        return [parameter.shape for parameter in self.parameters]

    @property
    def trained_shapes(self) -> list[torch.Size]:
        """Of the model's weights that train, on this rank."""
        return [source.shape for source in self.sources if source.requires_grad]

    @property
    def name(self) -> str | None:
        return type(self.optimizers[-1]).__name__ if self.optimizers else None

    @property
    def precision(self) -> str:
        return self._around.profile.precisions.get(self._key) or precision_of(each.dtype for each in self.parameters)

    @property
    def lr(self) -> float:
        return float(self.optimizers[-1].param_groups[0].get("lr") or 0) if self.optimizers else 0.0

    @property
    def progress(self) -> int:
        """A scaler may need many windows to find its scale, and they show little of the loop."""
        return self.updates - self._bad_updates + self._bad_updates // _BAD_UPDATES_PER_GOOD

    @property
    def stepping(self) -> bool:
        return self._window is not None

    def computes_with(self) -> set[int]:
        """The ranks among which its layers are split, if they are."""
        return {self._around.channel.rank, *self.split_by_hand}

    def layout_keys(self) -> dict[str, Any]:
        words = self._layouts()
        if self.local:
            words.append(f"each rank has {len(self.local)} parameters of its own, which only have to stay finite")
        team = pieces.across(tuple(sorted(self.computes_with())), registry.pipeline())
        keys = {"sharded": self.is_sharded, "layout": "; ".join(words), "shares_data": len(team) > 1 and team}
        return {key: value for key, value in keys.items() if value}

    def _layouts(self) -> list[str]:
        return ["ZeroRedundancyOptimizer"] * any(map(registry.is_zero_redundancy, self.optimizers))

    def own_values(self) -> torch.Tensor:
        """Some weights, for a fault to change in place."""
        return self.parameters[0].data

    def own_gradients(self) -> list[torch.Tensor]:
        return [source.grad for source in self.sources if source.grad is not None]

    def may_strike(self, gradient: torch.Tensor) -> bool:
        return True

    def cleared(self) -> None:
        """`zero_grad` has been called on its parameters."""

    def begin_pass(self) -> Any:
        """Gives the sum that takes a backward pass's gradient of each of `sources`."""
        return self.sketcher(self.sources).begin()

    def find_leaves(self, added: Any) -> None:
        """Brings `sources` up to date, after a forward pass."""

    def gradient_before_pass(self) -> Summary:
        return self.gradient()

    def keys_after_pass(self, added: Any) -> dict[str, Any]:
        return {"after": self.gradient()} if self._around.channel.ranks > 1 else {}

    def last_shard(self) -> Summary | None:
        """This rank's part of the gradient that was last measured, if that has parts."""
        return None

    def gradient(self) -> Summary:
        """What the backward passes have left."""
        return self.sketcher(self.sources).of([source.grad for source in self.sources])

    def gradient_among(self, tensors: Sequence[torch.Tensor]) -> Summary:
        """The masters' or the model's, whichever `tensors` are."""
        given = set(map(id, tensors)) if self._masters else ()
        if not any(id(part.master) in given and part.master is not part.weight for part in self._masters or ()):
            return self.gradient()
        return self.sketcher(self.sources).of([part.gradient_of_master() for part in self._masters or ()])

    def is_weight(self, tensor: torch.Tensor) -> bool:
        if self._addresses is None:
            self._addresses = set(map(address_of, self.parameters)) - {0}
        return address_of(tensor) in self._addresses

    def backward_begins(self, before: Summary) -> None:
        self._addresses = None
        buffered = self._around.profile.buffered
        if self.buffers is not None and self.buffers.took_gradient and self._waiting and before["norm"] == 0:
            buffered[self._key] = True
        # PyTorch's optimizers read nothing but `.grad`, and a script shows its ways in its first updates.
        is_stock = not self.by_hand and all(map(is_pytorchs_own, self.optimizers))
        is_open = not (is_stock or self._around.is_learned or self._masters) and self.progress < _UPDATES_TO_SHOW
        if not (buffered.get(self._key) or is_open):
            self.buffers = None
            return
        self.buffers = self.buffers or Buffers(self.sources)
        self.buffers.backward_begins()

    def gradient_changed(self, batch: int) -> None:
        """After a backward pass or a clip."""
        self.last_batch = batch
        self._waiting = self.gradient() if self.by_hand or self.buffers else None

    def step_is_called(self) -> None:
        if self.by_hand:
            self.changed_its_mind |= self._around.profile.by_hand.pop(self._key, False)
            self.by_hand = False

    def notice_unseen_step(self) -> None:
        """A kernel of the script's own, or NumPy, changes the weights with no operation of PyTorch's."""
        may_have = self.by_hand and self._waiting and self._weights and not self.stepping
        if may_have and f"{self._weights_digest():016x}" != self._weights[-1]["digest"]:
            self.begin_step(held=self._waiting)

    def bytes(self) -> int:
        tensors = [*self.parameters, *(p for p in self.parameters if p.requires_grad)]
        return sum(t.numel() * t.element_size() for t in tensors + [tensor for _, tensor in self._optimizer_state()[0]])

    def hyperparameters(self) -> dict[str, Any]:
        """Those of the first parameter group that the checker can use to predict an update."""
        group = self.optimizers[-1].param_groups[0] if self.optimizers else {}
        given: dict[str, Any] = {name: group.get(name) for name in ("weight_decay", "eps", "momentum", "dampening")}
        if isinstance(group.get("betas"), (list, tuple)):
            given.update(zip(("beta1", "beta2"), group["betas"]))
        found: dict[str, Any] = {name: number(float(value)) for name, value in given.items() if _is_number(value)}
        return {**found, "nesterov": bool(group["nesterov"])} if "nesterov" in group else found

    def state(self) -> dict[str, Any]:
        held, numbers = self._optimizer_state()
        weights = self._summary_of(self.parameters, self._weights_reader)
        weights["nonfinite"] += self.nonfinite_in_local()
        self._weights[1:] = [weights]
        own = summaries.without_sketch(held, numbers, self._state_reader)
        for zero in filter(registry.is_zero_redundancy, self.optimizers):
            own = {"parts": [{"ranks": pieces.ranks_of(vars(zero)["process_group"]), **own}]}
        state = {"weights": weights, "optimizer": own, **self._state_beside()}
        averages = self._around.averages.of(self.parameters, (tensor for _, tensor in held))
        self._around.profile.has_average |= bool(averages)
        return {**state, "ema": self._summary_of(averages)} if averages else state

    def nonfinite_in_local(self) -> int:
        return sum(map(summaries.count_nonfinite, self.local.values()))

    def _state_beside(self) -> dict[str, Any]:
        return {"buffers": self._around.model_buffers(), "scale": number(self._around.scalers.scale_for(self.index))}

    def _summary_of(self, tensors: list[torch.Tensor], reader: summaries.SmallReader | None = None) -> Summary:
        sketch = self.sketcher(self.parameters).of(tensors)
        return {**sketch, "digest": f"{summaries.digest(enumerate(tensors), (), reader):016x}"}

    def _buffered_gradient(self, in_grad: Summary, by: torch.optim.Optimizer | None) -> Summary | None:
        buffers = self.buffers
        if buffers is None or buffers.gave_back or (by is not None and is_pytorchs_own(by)):
            return None
        if buffers.took_gradient and in_grad["norm"] == 0:
            self._around.profile.buffered[self._key] = True
        if not self._around.profile.buffered.get(self._key):
            return None
        held = self.sketcher(self.sources).of(buffers.tensors)
        return None if held["norm"] == 0 else held

    def begin_step(
        self,
        multiplier: float = 1,
        refused: bool = False,
        by: torch.optim.Optimizer | None = None,
        held: Summary | None = None,
    ) -> None:
        """The gradient is final. `refused`: the scaler has found it bad, and the step may not be called at all."""
        source = None if held else sites.here()
        held = held or self.gradient_among(self.parameters)
        buffered = self._buffered_gradient(held, by)
        held, self._waiting = buffered or held, None
        if by is None:
            self._around.profile.by_hand[self._key] = True
        keys = self._around.scalers.keys_for(self.index)
        keys["optimizer"] = self.optimizers.index(by) if by is not None and by in self.optimizers else None
        self._around.channel.send(
            "gradient",
            lane=self.index,
            held=held,
            source=source,
            buffered=buffered and True,
            shard=self.last_shard(),
            **keys,
        )
        self._window = {"multiplier": number(multiplier), "clip": 1, "lr": number(self.lr)}
        self.updates += 1
        self.is_sound = not (refused or held["nonfinite"])
        self._bad_updates += not self.is_sound
        is_poisoned = bool(self._weights) and self._weights[-1]["nonfinite"] > self._weights[0]["nonfinite"]
        if not refused and (is_poisoned or not held["nonfinite"]):
            self.told_at = self.last_batch
        # Only where a step must do nothing is it worth a look right before and after it.
        doubtful = source is not None and (refused or self._must_do_nothing(held))
        self._digest_before = self._digests() if doubtful else None

    def _must_do_nothing(self, held: Summary) -> bool:
        return bool(held["nonfinite"] or held["norm"] == 0)

    def clipped_within_step(self, factor: float) -> None:
        if self._window is not None:
            self._window["clip"] = factor

    def end_step(self) -> None:
        if self._window is not None and self._digest_before is not None:
            self._window["changed"] = self._digests() != self._digest_before
            self._digest_before = None

    def close_window(self, peak_bytes: int) -> None:
        """As late as can be, so that the state shows the new scale, and whatever the script has rolled back."""
        self.end_step()
        if self._window is not None:
            keys, self._window = self._window, None
            self._around.channel.send(
                "window", lane=self.index, **keys, peak_bytes=peak_bytes, host_syncs=0, state=self.state()
            )

    def _digests(self) -> tuple[int, int]:
        return self._weights_digest(), summaries.digest(*self._optimizer_state())

    def _weights_digest(self) -> int:
        return summaries.digest(enumerate(self.parameters))

    def _optimizer_state(self) -> tuple[list[tuple[int, torch.Tensor]], list[tuple[int, float]]]:
        # ZeroRedundancyOptimizer keeps its state in the optimizer that it wraps, and a copy of what it has loaded.
        return self._state.read(
            [each for each in self.optimizers if not registry.is_zero_redundancy(each)], self.parameters
        )


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float))
