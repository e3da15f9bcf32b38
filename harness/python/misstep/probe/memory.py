"""The run's peak memory and its limit: through the allocator or, without one, from the tensors that the probe knows."""

from __future__ import annotations

import math
from collections.abc import Callable

from misstep import devices
from misstep.attach import cuda_on_cpu
from misstep.probe.allocator import Allocator
from misstep.probe.loop_profile import LoopProfile
from misstep.probe.models import Models


class Memory:
    def __init__(self, profile: LoopProfile, on_refusal: Callable[[], None]) -> None:
        self.state_bytes = 0  # Weights, gradients and the optimizers' state.
        self._profile = profile
        self._allocator = Allocator.install(on_refusal)
        self._limit = math.inf
        self._clean_peaks: list[int] | None = None
        self._peak_bytes = self._window_peak_bytes = self._estimated_peak_bytes = 0

    @property
    def is_measured(self) -> bool:
        return self._allocator is not None

    def training_begins(self, models: Models, rank: int) -> None:
        if devices.started():
            self._allocator = None
        if self._allocator is None:
            return
        if cuda_on_cpu.used():
            # Nothing tells what the script has moved to its GPU. A data set is taken to stay on the host.
            modules = models.all_built()
            held = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
            self._allocator.count_only(each for each in held if each is not None)
            self._clean_peaks = self._profile.peaks.get(str(rank))
        self._allocator.take_peak()

    def limit(self, most_bytes: float = math.inf) -> None:
        self._limit = most_bytes
        if self._allocator is not None:
            self._allocator.limit(most_bytes)

    def to_hold_against_limit(self, saved_bytes: int) -> int:
        """Once the graph has so much. It is 0 where only the allocator sees to the limit."""
        estimate = self.state_bytes + saved_bytes
        if self._allocator is None:
            return estimate
        if self._clean_peaks is None or self._limit < self._clean_peaks[1]:
            return 0
        # A redirected script has the scratch space of the CPU's kernels, which differs from one CPU to the next and is
        # not a GPU's. So what is the same on any device may not outgrow the clean run by more than the limit does.
        estimated, measured = self._clean_peaks
        return estimate * measured // max(estimated, 1)

    def graph_has(self, saved_bytes: int) -> None:
        self._estimated_peak_bytes = max(self._estimated_peak_bytes, self.state_bytes + saved_bytes)
        if self._allocator is None:
            self._reached(self.state_bytes + saved_bytes)

    def window_peak(self) -> int:
        if self._allocator is not None:
            self._reached(self._allocator.take_peak())
        return self._window_peak_bytes

    def window_ended(self) -> None:
        self._window_peak_bytes = self.state_bytes if self._allocator is None else 0

    def finish(self, rank: int) -> int:
        """Gives the run's peak."""
        self.window_peak()
        self._profile.peaks[str(rank)] = [self._estimated_peak_bytes, self._peak_bytes]
        return self._peak_bytes

    def _reached(self, total_bytes: int) -> None:
        self._window_peak_bytes = max(self._window_peak_bytes, total_bytes)
        self._peak_bytes = max(self._peak_bytes, total_bytes)
