"""What a loss's autograd graph tells of the batch that made it."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType, TracebackType
from typing import Any

import torch

from misstep.capsule.snapshot import script_frames, variables_of

_PASSES_ON = ("TBackward0", "ToCopyBackward0")
_PRODUCTS = ("AddmmBackward0", "MmBackward0", "ConvolutionBackward0")
_MOST_OUTPUTS = 16  # A larger dictionary is data or state, and too slow to look through at every read.


class Extent(IntEnum):
    """A matrix product spreads a non-finite factor over a whole row or column of the weight's gradient, so one row and
    one column show it. If there is a bias, its gradient shows all that the column would."""

    ROW = 0
    CROSS = 1
    WHOLE = 2


def _is_linear_with_bias(product: Any, weight: Any) -> bool:
    if type(product).__name__ != "AddmmBackward0" or type(weight).__name__ != "TBackward0":
        return False
    bias, _, right = (node for node, _ in product.next_functions)
    return bias is not None and right is weight


class Graph:
    def __init__(self, losses: list[torch.Tensor]) -> None:
        self._users: dict[Any, list[Any]] = {loss.grad_fn: [] for loss in losses if loss.grad_fn is not None}
        waiting = list(self._users)
        while waiting:
            node = waiting.pop()
            for source, _ in node.next_functions:
                if source is not None:
                    if source not in self._users:
                        waiting.append(source)
                    self._users.setdefault(source, []).append(node)

    def first_node_number(self) -> int:
        return min((node._sequence_nr() for node in self._users), default=sys.maxsize)

    def leaves(self) -> Iterator[tuple[torch.Tensor, Extent]]:
        """Each tensor that gets a gradient, and how much of that gradient has to be read."""
        for node in self._users:
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable, self._extent(node)

    def _extent(self, node: Any) -> Extent:
        extents = []
        for user in self._users[node]:
            name = type(user).__name__
            if name in _PASSES_ON:
                extents.append(self._extent(user))
            elif name in _PRODUCTS:
                extents.append(Extent.ROW if _is_linear_with_bias(user, node) else Extent.CROSS)
            else:
                return Extent.WHOLE
        return max(extents, default=Extent.WHOLE)

    def precision(self) -> str:
        types = {entry.dtype for node in self._users for entry in getattr(node, "_input_metadata", ())}
        return "fp16" if torch.float16 in types else "bf16" if torch.bfloat16 in types else "fp32"


def _computed(variables: dict[str, Any]) -> Iterator[torch.Tensor]:
    for value in variables.values():
        kind = type(value)
        # A model's output, or a dictionary of losses.
        members = dict.values(value) if issubclass(kind, dict) and len(value) <= _MOST_OUTPUTS else (value,)
        for member in members:
            if type(member) is torch.Tensor and member.grad_fn is not None and member.is_floating_point():
                yield member


def computed_in(frame: FrameType) -> list[torch.Tensor]:
    """The tensors of a graph that the script's two innermost functions hold. Its loss is among them."""
    frames = zip(range(2), script_frames(frame))
    return [tensor for _, script in frames for tensor in _computed(variables_of(script))]


def computed_along(traceback: TracebackType | None) -> list[torch.Tensor]:
    """The same for all frames that an exception went through, PyTorch's too, which check their arguments."""
    tensors: list[torch.Tensor] = []
    while traceback is not None:
        tensors += _computed(variables_of(traceback.tb_frame))
        traceback = traceback.tb_next
    return tensors


def before_scaling(tensor: torch.Tensor, computed: list[torch.Tensor]) -> torch.Tensor:
    """The finite loss among `computed` that a scale kept by hand has made overflow fp16. Otherwise `tensor` itself."""
    if tensor.dtype is not torch.float16 or tensor.numel() != 1 or not math.isinf(tensor.item()):
        return tensor
    node: Any = tensor.grad_fn
    while node is not None and node.name().startswith(("MulBackward", "DivBackward")):
        node = next((source for source, _ in node.next_functions if source is not None), None)
        loss = next((each for each in computed if each.grad_fn is node and each.numel() == 1), None)
        if loss is not None and not is_spoiled(loss):
            return loss
    return tensor


def is_spoiled(tensor: torch.Tensor) -> bool:
    """Whether a tensor that may or may not be a loss has gone wrong. Minus infinity may be a mask."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return False
    top = (tensor if tensor.numel() == 1 else tensor.detach().max()).item()
    return not top < float("inf")
