"""Replaces somebody else's function with one that is handed the original."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from misstep.imports import after_import

Function = Callable[..., Any]

_named: set[tuple[Any, str]] = set()


class Point:
    """A function that can be subscribed to. A later subscriber is called first, and its `original` is the earlier one.

    `home` is a module's name, and then nothing happens until the script imports it, or a class. `aliases` are modules
    that import the function by its name. A function that this release of the framework lacks is never called.
    """

    def __init__(self, home: str | type, path: str, aliases: Sequence[str] = (), is_classmethod: bool = False) -> None:
        assert (home, path) not in _named, f"{home} {path} has a point already"
        _named.add((home, path))
        self._home = home
        self._path = path
        self._aliases = aliases
        self._is_classmethod = is_classmethod

    def around(self, replacement: Function) -> Function:
        """Decorates `replacement(original, ...)`."""

        def make_wrapper(original: Function) -> Function:
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            return patched

        self.wrap(make_wrapper)
        return replacement

    def wrap(self, make_wrapper: Callable[[Function], Function]) -> None:
        """For a hot path: what `make_wrapper(original)` gives is called directly, and so sees its caller's frame."""
        if isinstance(self._home, str):
            after_import(self._home, functools.partial(self._install, make_wrapper))
        else:
            self._install(make_wrapper, self._home)

    def disable(self, result: Any = None) -> None:
        self.around(lambda *args, **kwargs: result)

    def _install(self, make_wrapper: Callable[[Function], Function], owner: Any) -> None:
        *classes, name = self._path.split(".")
        for each in classes:
            owner = getattr(owner, each, None)
        original = None if owner is None else getattr(owner, name, None)
        if original is None:
            return
        if self._is_classmethod:
            # It is written in Python or, in newer versions, in C++. Either must be bound to the subclass.
            unbound = inspect.getattr_static(owner, name)
            wrapper = make_wrapper(lambda cls, /, *args, **kwargs: unbound.__get__(None, cls)(*args, **kwargs))
            setattr(owner, name, classmethod(wrapper))
            return
        wrapper = functools.wraps(original)(make_wrapper(original))
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
        for alias in map(sys.modules.get, self._aliases):
            if getattr(alias, name, None) is original:
                setattr(alias, name, wrapper)


def arguments_of(function: Function, args: Any, kwargs: dict[str, Any]) -> inspect.BoundArguments:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound
