"""Tells whether `backward()`'s root is the loss times a constant, so that the gradient entering it is its weight."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import torch

from misstep.probe import losses

_SELF_NORMALISED = "misstep.self_normalised"
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
# Leaves room for the epsilon that a script adds to a divisor, and little for chance.
_SAME_VALUE = 1e-5
# Autograd's nodes that add or move values. Any other, a custom function too, may bend the gradient.
_LINEAR = re.compile(
    r"(torch::autograd::)?(Add|Sub|Rsub|Neg|Sum|Nansum|Mean|Stack|Cat|Unbind|Select|Slice|Index|IndexPut|View|UnsafeView"
    r"|Reshape|ReshapeAlias|AsStrided|Squeeze|Unsqueeze|Expand|T|Alias|Clone|ToCopy|Copy|CopySlices|Where|MaskedFill"
    r"|NanToNum|_DDPSink|Gather|BackwardHookFunction|_AllReduce|CheckpointFunction|_ToTorchTensor|_FromTorchTensor|Redistribute)(Backwards?\d*)?"
)
_PRODUCT = re.compile(r"(Mul|Dot|Mv|Mm)Backward\d*")


def note_division(name: str, args: Any, result: torch.Tensor, last_loss: float) -> None:
    """Marks `loss / loss.detach()`, which the graph shows as a division by a constant."""
    if name not in _DIVISIONS or len(args) < 2 or result.grad_fn is None or not result.is_floating_point():
        return
    divisor = abs(losses.value_of(args[1]) if isinstance(args[1], torch.Tensor) else float(args[1]))
    # A whole number is a count of batches or tokens, which a loss may equal by chance.
    if not math.isfinite(divisor) or divisor.is_integer():
        return
    ratios = (abs(losses.value_of(result)), abs(last_loss) / divisor)
    if any(math.isclose(ratio, 1, rel_tol=_SAME_VALUE) for ratio in ratios):
        metadata: Any = result.grad_fn.metadata
        metadata[_SELF_NORMALISED] = True


def is_linear(roots: Iterable[torch.Tensor], terms: Iterable[Any]) -> bool:
    """Whether every way from the roots down to these nodes only multiplies by constants."""
    above: dict[Any, list[Any]] = {}
    for node in losses.nodes_down_to_terms(roots):
        for following, _ in () if losses.is_term(node) else node.next_functions:
            above.setdefault(following, []).append(node)
    waiting = list(terms)
    while waiting:
        nodes = above.pop(waiting.pop(), [])
        if not all(map(_passes_on, nodes)):
            return False
        waiting += nodes
    return True


def _passes_on(node: Any) -> bool:
    name = node.name()
    varying = [following is not None for following, _ in node.next_functions]
    if name.startswith("DivBackward"):
        return not any(varying[1:]) and _SELF_NORMALISED not in node.metadata
    return sum(varying) == 1 if _PRODUCT.fullmatch(name) else _LINEAR.fullmatch(name) is not None
