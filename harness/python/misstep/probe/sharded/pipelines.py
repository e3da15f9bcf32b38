"""A pipeline's `step()` is one batch, with one backward pass that is the sum of its micro-batches'.

Only the first stage has the data, and only the last has the loss, so the others' events refer to theirs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from misstep.probe import losses
from misstep.probe.backward import BackwardPass
from misstep.probe.recorder import Recorder
from misstep.probe.unobserved import unobserved
from misstep.shards import registry

_OF_BATCH = ("data", "samples", "units", "rows")
_OF_LOSS = ("value", "precision", "units", "weighted_units", "noise", "source")
_OF_BACKWARD = ("seed", "site", "terms", "linear")


def _as_on(stage_index: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """Nothing on the rank that has this stage. It counts from the end if it is negative."""
    own = registry.stages()[0]
    index = stage_index % own.num_stages
    if any(stage.stage_index == index for stage in registry.stages()):
        return {}
    group: Any = own.group or torch.distributed.group.WORLD
    rank = torch.distributed.get_global_rank(group, own.stage_index_to_group_rank[index])
    return {"as_on": {"rank": rank, "keys": keys}}


class Pipeline:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.current: BackwardPass | None = None

    def step(self, call: Callable[[], Any], inputs: list[torch.Tensor]) -> Any:
        recorder = self._recorder
        with unobserved():
            for stage in registry.stages():
                recorder.models.called(stage.submod)
            batch = recorder.begin_batch(recorder.batches.opening_here(inputs), **_as_on(0, _OF_BATCH))
        recorder.injector.send_signals()
        recorder.comes_next(batch.number)
        recording = self.current = BackwardPass(recorder)
        recorder.batches.is_held, completed = True, False
        try:
            result = call()
            completed = True
            return result
        finally:
            self.current, recorder.batches.is_held = None, False
            batch.backward_passes += 1
            if elsewhere := _as_on(-1, _OF_LOSS):
                recorder.injector.loss_is_elsewhere(struck=completed)
                recorder.channel.send("loss", **elsewhere)
            recording.send(completed, **_as_on(-1, _OF_BACKWARD))

    def loss_made(self, loss: torch.Tensor) -> None:
        """Of one micro-batch."""
        batch = self._recorder.batch
        if self.current is None or batch is None:
            return
        with unobserved():
            terms = losses.terms_under([loss])
            term = self._recorder.choose_term(terms, [loss])
            if term is not None:
                self._recorder.batches.profile.anchors.setdefault(term.site, [1, 1])
                batch.term = batch.term or term
        self.current.add_loss(term, terms, [loss])
