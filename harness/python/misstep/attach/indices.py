"""Tells which indices a data loader's sampler asked for, for each batch that the script gets."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

from misstep.attach import pytorch
from misstep.attach.points import Function

_ASKED = "_misstep_indices"


@functools.cache
def install() -> None:
    """Whoever calls it must `take` after every batch."""

    @pytorch.LOADER_INDEX.around
    def note(original: Function, iterator: Any) -> Any:
        # With workers, the sampler is some batches ahead of the script.
        indices = original(iterator)
        vars(iterator).setdefault(_ASKED, deque()).append(indices)
        return indices

    @pytorch.LOADER_RESET.around
    def forget(original: Function, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        vars(iterator).pop(_ASKED, None)
        return original(iterator, *args, **kwargs)


def take(iterator: Any) -> Any:
    """Those of the batch that has just come. Nothing if the loader gives its batches out of order."""
    asked = vars(iterator).get(_ASKED)
    indices = asked.popleft() if asked else None
    return indices if getattr(iterator, "_in_order", True) else None
