"""Says where a batch's first non-finite value came from: roughly, or to the operation when asked to trace."""

from __future__ import annotations

from misstep.probe.channel import Channel
from misstep.probe.plan import Plan
from misstep.trace import Tracer


class Origin:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self._plan = plan
        self._channel = channel
        self._tracer: Tracer | None = None

    def start_before(self, batch: int) -> None:
        if batch == self._plan.trace_batch and self._tracer is None:
            self._tracer = Tracer()
            self._tracer.start()

    def forget(self) -> None:
        """A batch begins, so what the tracer has found so far is an earlier one's."""
        if self._tracer is not None:
            self._tracer.first = None

    def report(self, batch: int, phase: str, module: str | None, source: str | None) -> None:
        first = self._tracer.first if self._tracer is not None and batch == self._plan.trace_batch else None
        if first is None:
            self._channel.send("nonfinite", batch=batch, phase=phase, module=module, source=source)
        else:
            keys = {"phase": first.phase, "module": first.module or module, "op": first.op, "source": first.source}
            self._channel.send("nonfinite", batch=batch, **keys)
