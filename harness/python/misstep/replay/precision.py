"""Runs a batch in another precision than the script asks for, whether it asks through autocast or by a cast."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from misstep import devices
from misstep.attach import pytorch

_set_enabled = torch.set_autocast_enabled
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Precision(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, wanted: str | None, original: str) -> None:
        super().__init__()
        self._type = _TYPES.get(wanted or "")
        self._narrows = wanted == "bf16" and original == "fp32"

    def retype(self, dtype: Any) -> Any:
        return self._type if self._type and dtype in (torch.float16, torch.bfloat16) else dtype

    def start(self) -> None:
        if self._type is None:
            return
        if self._type is torch.bfloat16:
            # Autocast refuses tensors of the other 16-bit type.
            pytorch.SET_AUTOCAST_DTYPE.around(lambda original, device, dtype: original(device, torch.bfloat16))
            for device in ("cpu", *devices.types()):
                torch.set_autocast_dtype(device, torch.bfloat16)
                if self._narrows:
                    _set_enabled(device, True)
        if self._narrows:
            # A script in fp32 may have an autocast that its options have switched off.
            pytorch.SET_AUTOCAST_ENABLED.disable()
        self.__enter__()  # type: ignore[no-untyped-call]

    def before_backward(self) -> None:
        if self._narrows:
            for device in ("cpu", *devices.types()):
                _set_enabled(device, False)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._convert(item) for item in value]
        if isinstance(value, torch.Tensor):
            return value if self.retype(value.dtype) is value.dtype else value.to(self.retype(value.dtype))
        return self.retype(value) if isinstance(value, torch.dtype) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A view or an operation in place has to work on the very tensor that it was given.
        if hasattr(func, "_schema") and not func.is_view and not func._schema.is_mutable:
            args = [self._convert(value) for value in args]
            kwargs = {key: self._convert(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)
