"""Tells which indices a data loader's sampler asked for, for each batch that the script gets."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

from misstep.attach import pytorch
from misstep.attach.points import Function

_ASKED = "_misstep_indices"
_LAST = "_misstep_last_indices"


@functools.cache
def install() -> None:
    """Before whoever asks for `last` subscribes to the loader's batches."""

    @pytorch.LOADER_INDEX.around
    def note(original: Function, iterator: Any) -> Any:
        # With workers, the sampler is some batches ahead of the script.
        indices = original(iterator)
        vars(iterator).setdefault(_ASKED, deque()).append(indices)
        return indices

    @pytorch.LOADER_NEXT.around
    def advance(original: Function, iterator: Any) -> Any:
        try:
            return original(iterator)
        finally:
            asked = vars(iterator).get(_ASKED)
            vars(iterator)[_LAST] = asked.popleft() if asked else None

    @pytorch.LOADER_RESET.around
    def forget(original: Function, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        vars(iterator).pop(_ASKED, None)
        return original(iterator, *args, **kwargs)


def last(iterator: Any) -> Any:
    """Those of the batch that has just come. Nothing if the loader gives its batches out of order."""
    return vars(iterator).get(_LAST) if getattr(iterator, "_in_order", True) else None
