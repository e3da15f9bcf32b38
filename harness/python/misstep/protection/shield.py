"""Stands between the protector and the script: a failure of its own makes it stand aside, and goes no further."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from misstep.protection.protector import Protector
from misstep.protection.ranks import Parted

without_function_modes: Any = torch._C.DisableTorchFunction


class Shield:
    def __init__(self, protector: Protector) -> None:
        self.protector = protector
        self.is_up = True

    def do(self, work: Callable[..., Any], *arguments: Any, otherwise: Any = None) -> Any:
        if not self.is_up:
            return otherwise
        had_grad = torch.is_grad_enabled()
        try:
            with without_function_modes():
                torch._C._set_grad_enabled(False)  # `no_grad` costs several times as much.
                return work(*arguments)
        except Exception as error:
            self.failed(error)
            return otherwise
        finally:
            torch._C._set_grad_enabled(had_grad)

    def failed(self, error: Exception) -> None:
        # A lack of memory passes, and a loop that survives one needs its protection afterwards.
        if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            self.protector.log.say_once("a window in which memory runs out may go unprotected")
        else:
            self.stand_aside(str(error) if isinstance(error, Parted) else f"{type(error).__name__}: {error}")

    def sees_capture(self) -> None:
        self.stand_aside("it captures a CUDA graph, whose replays cannot be seen")

    def stand_aside(self, reason: str) -> None:
        if self.is_up:
            self.is_up, self.protector.log.is_aside = False, True
            self.protector.hidden.put_back()
            self.protector.log.say(f"the run goes on unprotected: {reason}")
