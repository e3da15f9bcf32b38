"""The parameters of one optimizer. Each has its own gradients, updates and state in the history, as a `lane`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from misstep import sites
from misstep.probe import summaries
from misstep.probe.channel import Channel, number
from misstep.probe.ema import Averages
from misstep.probe.scalers import Scalers
from misstep.probe.summaries import Summary

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_BAD_UPDATES_PER_GOOD = 10  # They count a little, so that a run in which every update is bad ends too.
_SLOTS_PER_PARAMETER = 16  # More entries than an optimizer keeps for one, so that each has a number of its own.


def precision_of(types: Iterable[torch.dtype]) -> str:
    return max((_PRECISIONS.get(dtype, "") for dtype in types), default="") or "fp32"


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class TrackedOptimizer:
    def __init__(
        self, index: int, channel: Channel, scalers: Scalers, buffers: Callable[[], Summary], averages: Averages | None
    ) -> None:
        self.index = index
        self.parameters: list[torch.Tensor] = []
        self.identities: set[int] = set()
        # Held, because the last window is closed after the script's `main` has let go of them.
        self.optimizers: list[torch.optim.Optimizer] = []
        self.by_hand = False  # The script moves these weights itself.
        self.updates = 0
        self._bad_updates = 0
        self.batches_with_gradient: set[int] = set()
        self._channel = channel
        self._scalers = scalers
        self._buffers = buffers
        self._averages = averages
        self._sketcher: summaries.Sketcher | None = None
        self._window: dict[str, Any] | None = None
        self._digest_before: tuple[int, int] | None = None

    def extend(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self.identities and not torch.nn.parameter.is_lazy(parameter):
                self.identities.add(id(parameter))
                self.parameters.append(parameter)
                self._sketcher = None

    @property
    def sketcher(self) -> summaries.Sketcher:
        if self._sketcher is None:
            self._sketcher = summaries.Sketcher(self.parameters)
        return self._sketcher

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

    def gradient(self) -> Summary:
        return self.sketcher.of(parameter.grad for parameter in self.parameters)

    def bytes(self) -> int:
        tensors = [*self.parameters, *(p for p in self.parameters if p.requires_grad)]
        return sum(t.numel() * t.element_size() for t in tensors + [tensor for _, tensor in self._optimizer_state()])

    def hyperparameters(self) -> dict[str, Any]:
        """Those of the first parameter group that the checker can use to predict an update."""
        group = self.optimizers[-1].param_groups[0] if self.optimizers else {}
        given: dict[str, Any] = {name: group.get(name) for name in ("weight_decay", "eps", "momentum", "dampening")}
        if isinstance(group.get("betas"), (list, tuple)):
            given.update(zip(("beta1", "beta2"), group["betas"]))
        found: dict[str, Any] = {name: number(float(value)) for name, value in given.items() if _is_number(value)}
        return {**found, "nesterov": bool(group["nesterov"])} if "nesterov" in group else found

    def state(self) -> dict[str, Any]:
        held = self._optimizer_state()
        state = {
            "weights": self._summary_of(self.parameters),
            "optimizer": summaries.without_sketch(held, self._optimizer_numbers()),
            "buffers": self._buffers(),
            "scale": number(self._scalers.scale_for(self.index)),
        }
        averages = self._averages and self._averages.of(self.parameters, (tensor for _, tensor in held))
        return {**state, "ema": self._summary_of(averages)} if averages else state

    def _summary_of(self, tensors: list[torch.Tensor]) -> Summary:
        return {**self.sketcher.of(tensors), "digest": f"{summaries.digest(enumerate(tensors)):016x}"}

    def begin_step(self, multiplier: float = 1, refused: bool = False, by: torch.optim.Optimizer | None = None) -> None:
        """The gradient is final. `refused`: the scaler has found it bad, and the step may not be called at all."""
        held = self.gradient()
        scaler = self._scalers.keys_for(self.index)
        which = self.optimizers.index(by) if by is not None and by in self.optimizers else None
        self._channel.send("gradient", lane=self.index, held=held, source=sites.here(), optimizer=which, **scaler)
        self._window = {"multiplier": number(multiplier), "clip": 1, "lr": number(self.lr)}
        self.updates += 1
        self._bad_updates += bool(refused or held["nonfinite"])
        # Only where a step must do nothing is it worth a look right before and after it.
        doubtful = refused or held["nonfinite"] or held["norm"] == 0
        self._digest_before = self._digests() if doubtful else None

    def end_step(self) -> None:
        if self._window is not None and self._digest_before is not None:
            self._window["changed"] = self._digests() != self._digest_before
            self._digest_before = None

    def close_window(self, peak_bytes: int) -> None:
        """As late as can be, so that the state shows the new scale, and whatever the script has rolled back."""
        self.end_step()
        if self._window is not None:
            keys, self._window = self._window, None
            self._channel.send(
                "window", lane=self.index, **keys, peak_bytes=peak_bytes, host_syncs=0, state=self.state()
            )

    def _digests(self) -> tuple[int, int]:
        optimizer = summaries.digest(self._optimizer_state(), self._optimizer_numbers())
        return summaries.digest(enumerate(self.parameters)), optimizer

    def _optimizer_state(self) -> list[tuple[int, torch.Tensor]]:
        return [(index, value) for index, value in self._optimizer_entries() if isinstance(value, torch.Tensor)]

    def _optimizer_numbers(self) -> list[tuple[int, float]]:
        """Optimizers from outside PyTorch count their steps in plain numbers, for each parameter or each group."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        steps = [(-1 - index, group.get("step")) for index, group in enumerate(groups)]
        return [(i, value) for i, value in (*self._optimizer_entries(), *steps) if isinstance(value, (int, float))]

    def _optimizer_entries(self) -> Iterator[tuple[int, Any]]:
        for optimizer in self.optimizers:
            for index, parameter in enumerate(self.parameters):
                for slot, (_, value) in enumerate(sorted(optimizer.state.get(parameter, {}).items(), key=_name)):
                    yield _SLOTS_PER_PARAMETER * index + slot, value


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float))


def _name(item: tuple[Any, Any]) -> str:
    return str(item[0])
