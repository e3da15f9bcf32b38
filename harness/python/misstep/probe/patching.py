"""Replaces a function with one that is handed the original."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def around(owner: Any, name: str, *aliases: Any) -> Callable[[Function], Function]:
    """Decorates `replacement(original, ...)`. `aliases` are modules that have imported the function by its name."""

    def patch(replacement: Function) -> Function:
        original = getattr(owner, name, None)
        if original is not None:

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            for holder in (owner, *aliases):
                setattr(holder, name, patched)
        return replacement

    return patch


def arguments_of(function: Function, args: Any, kwargs: dict[str, Any]) -> inspect.BoundArguments:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound
