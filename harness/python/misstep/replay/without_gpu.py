"""Replays a capsule from a GPU on a machine that has none."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from misstep.probe import frameworks, redirect


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in redirect.OPERATIONS or "device" in kwargs:
            func, args, kwargs = redirect.rewrite(func, name, args, kwargs)
        return func(*args, **kwargs)


def install() -> None:
    redirect.configure(enabled=True, pretend=True)
    if redirect.active:
        redirect.install()
        frameworks.install()
        _OnCpu().__enter__()  # type: ignore[no-untyped-call]
