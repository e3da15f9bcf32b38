"""Runs code when the script imports a module, so that misstep itself imports nothing that the script does not."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}
_executed: set[str] = set()  # Python calls these unfinished until their callbacks have returned.


def _call_waiting(name: str) -> None:
    _executed.add(name)
    for callback in _waiting.pop(name, []):
        callback(sys.modules[name])


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _call_waiting(self._spec.name)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


_finder = _Finder()


def _call_when_done(spec: ModuleSpec) -> None:
    """For an import that is under way, and so has passed the finder. Python marks its end on the spec."""

    def mark(_: ModuleSpec, is_initializing: bool) -> None:
        spec.__class__ = kind
        vars(spec)["_initializing"] = is_initializing
        if spec.name in sys.modules:
            _call_waiting(spec.name)

    kind = type(spec)
    spec.__class__ = type(kind.__name__, (kind,), {"_initializing": property(lambda _: True, mark)})


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback` with the module once it is imported, or now if it is already."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    is_under_way = spec is not None and getattr(spec, "_initializing", False) and name not in _executed
    if name in sys.modules and not is_under_way:
        callback(sys.modules[name])
        return
    if spec is not None and name not in _waiting:
        _call_when_done(spec)
    _waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
