"""What a script's copies and elementwise arithmetic read and write, however they are spelt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from misstep.shards.pieces import local

COPIES = {"copy", "clone", "to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "type_as", "contiguous"}
_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "lerp", "addcmul", "neg"}
_OPERATORS = {prefix + name: name for prefix in "ir" for name in ("add", "sub", "mul", "truediv")}
_KINDS = {**{kind: kind for kind in COPIES | _ARITHMETIC}, **_OPERATORS}


def address_of(tensor: torch.Tensor) -> int:
    """The same for a parameter, its `.data` and its entry in a state dict. Zero if it has no plain memory."""
    tensor = local(tensor)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor) else 0


def effects_of(
    name: str, args: Any, kwargs: dict[str, Any], result: Any
) -> Iterator[tuple[str, torch.Tensor, list[Any]]]:
    """For each tensor that such an operation has written: its kind, that tensor, and the operands that it read."""
    kind = _KINDS.get(name.removeprefix("_foreach_").strip("_"))
    if kind is None or not args:
        return
    operands = [*args, *(value for key, value in kwargs.items() if key != "out")]
    in_place = name.endswith("_") and not name.endswith("__")
    written = args[0] if in_place else result
    # `copy_` does not read its target, and a conversion reads its source alone.
    read = operands[1:2] if kind == "copy" else operands[:1] if kind in COPIES else operands
    if isinstance(written, torch.Tensor):
        yield kind, written, read
    elif isinstance(written, (list, tuple)):
        for index, each in enumerate(written):
            yield kind, each, [item[index] if isinstance(item, (list, tuple)) else item for item in read]
