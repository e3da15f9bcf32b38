"""The run's peak memory and its limit: through the allocator or, without one, from the tensors that the probe knows."""

from __future__ import annotations

import math
from collections.abc import Callable

from misstep import devices
from misstep.attach import cuda_on_cpu
from misstep.probe.allocator import Allocator
from misstep.probe.models import Models


class Memory:
    def __init__(self, on_refusal: Callable[[], None]) -> None:
        self.state_bytes = 0  # Weights, gradients and the optimizers' state.
        self._allocator = Allocator.install(on_refusal)
        self._peak_bytes = self._window_peak_bytes = 0

    @property
    def is_measured(self) -> bool:
        return self._allocator is not None

    def training_begins(self, models: Models) -> None:
        if devices.started():
            self._allocator = None
        if self._allocator is None:
            return
        if cuda_on_cpu.used():
            # Nothing tells what the script has moved to its GPU. A data set is taken to stay on the host.
            modules = models.all_built()
            held = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
            self._allocator.count_only(each for each in held if each is not None)
        self._allocator.take_peak()

    def limit(self, most_bytes: float = math.inf) -> None:
        if self._allocator is not None:
            self._allocator.limit(most_bytes)

    def estimate(self, saved_bytes: int) -> int:
        """What to hold against the limit once the graph has so much. Nothing where the allocator sees to that."""
        return 0 if self._allocator is not None else self.state_bytes + saved_bytes

    def reached(self, total_bytes: int) -> None:
        self._window_peak_bytes = max(self._window_peak_bytes, total_bytes)
        self._peak_bytes = max(self._peak_bytes, total_bytes)

    def window_peak(self) -> int:
        if self._allocator is not None:
            self.reached(self._allocator.take_peak())
        return self._window_peak_bytes

    def window_ended(self) -> None:
        self._window_peak_bytes = self.estimate(0)

    def peak(self) -> int:
        self.window_peak()
        return self._peak_bytes
