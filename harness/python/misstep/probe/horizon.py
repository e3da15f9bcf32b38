"""Decides when a run has its evidence, alike on all ranks."""

from __future__ import annotations

import os
import time

from misstep.probe.channel import Channel
from misstep.probe.plan import Plan

_MOST_BATCHES_WITHOUT_UPDATES = 5000
_EXTRA_BATCHES = 600  # More than a clean run has, so a script that ended there ends here too.
_EXTRA_SECONDS = 10


class Horizon:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self._plan = plan
        self._channel = channel
        self._began = self._last_batch = 0.0
        self._round = 0
        self._arrived = False
        self._batches = plan.batches
        self._seconds = plan.seconds

    def reached(self, batch: int, updates: int) -> bool:
        """Call it before each batch."""
        now = time.monotonic()
        if batch == 0:
            self._began = self._last_batch = now
        pause, self._last_batch = now - self._last_batch, now
        plan = self._plan
        enough = batch >= self._batches and (updates >= plan.updates or batch >= _MOST_BATCHES_WITHOUT_UPDATES)
        late = now - self._began > self._seconds and batch >= plan.least_batches and updates >= plan.updates
        if self._channel.ranks == 1:
            return enough or late
        if not (enough or late or self._arrived):
            return False
        if not self._arrived:
            self._arrived = True
            plan.mark(f"arrived.{self._round}.{self._channel.rank}")
            deadline = now + (0.5 + 5 * pause if enough else 0)
            while not self._all_arrived() and time.monotonic() < deadline:
                time.sleep(0.002)
            if enough and self._round == 0 and not self._all_arrived():
                plan.mark("extended")
        # A peer that does not arrive is waiting for this rank: they are out of step. Only the script's own end tells
        # whether that is a hang, so the run goes on toward it.
        if self._round == 0 and os.path.exists(plan.path("extended")):
            self._round, self._arrived, self._began = 1, False, now
            self._batches, self._seconds = self._batches + _EXTRA_BATCHES, _EXTRA_SECONDS
            return False
        return self._all_arrived()

    def _all_arrived(self) -> bool:
        names = (f"arrived.{self._round}.{rank}" for rank in range(self._channel.ranks))
        return all(os.path.exists(self._plan.path(name)) for name in names)
