"""Parameters that are a rank's own, such as its experts. They differ between ranks on purpose, and are left out."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence

import torch

from misstep.probe import ending


def find(patterns: Sequence[str], modules: Iterable[torch.nn.Module]) -> set[int]:
    """The identities of those that a pattern names, from any module down, or that DDP has been told to ignore."""
    found: set[int] = set()
    unmatched = set(patterns)
    for module in modules:
        ignored = vars(module).get("_ddp_params_and_buffers_to_ignore") or ()
        for name, parameter in (
            module.named_parameters() if (patterns or ignored) and "_modules" in vars(module) else ()
        ):
            matching = {each for each in patterns if fnmatch.fnmatchcase(name, each) or name.startswith(each + ".")}
            unmatched -= matching
            if matching or name in ignored:
                found.add(id(parameter))
    if unmatched:
        ending.give_up(f"no parameter has a name like {min(unmatched)!r}, which --local gives")
    return found
