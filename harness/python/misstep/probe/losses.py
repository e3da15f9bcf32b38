"""Finds a script's loss: the operations nearest to `backward()` that turned a tensor into a scalar."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from misstep import sites
from misstep.probe import generators

_KEY = "misstep"
_LABELLED = ("cross_entropy", "nll_loss")
_SUMS = ("sum", "nansum", "dot")
_DEFAULT_IGNORE_INDEX = -100  # PyTorch's.
# A loss on the data has most of the model below it, and a penalty has little. Two heads' losses differ by less.
_LEAST_SHARE_OF_LARGEST_GRAPH = 0.6
_order = itertools.count()


@dataclass
class Term:
    """One such operation. It lives in the autograd node's metadata, and holds no tensor."""

    stack: sites.Stack
    site: str
    value: float
    samples: int
    units: list[int]  # What it averages or sums over. A sum by hand has several candidates.
    is_sum: bool
    is_loss_function: bool
    torch_states: generators.States = field(default_factory=generators.torch_states)
    order: int = field(default_factory=lambda: next(_order))

    def attach(self, tensor: torch.Tensor) -> None:
        assert tensor.grad_fn is not None
        metadata: Any = tensor.grad_fn.metadata
        metadata[_KEY] = self


def ignored_label(kwargs: dict[str, Any]) -> int:
    return int(kwargs.get("ignore_index", _DEFAULT_IGNORE_INDEX))


def tensors_in(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not (value.is_nested or value.is_meta or value.is_quantized):
            yield value
    elif depth > 0 and isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth > 0 and isinstance(value, Mapping):
        yield from tensors_in(list(value.values()), depth)


def reduces(name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> Term | None:
    """The term, if an operation with this scalar result had a larger input that needs a gradient."""
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
    larger = [tensor for tensor in inputs if tensor.numel() > 1 or tensor.dim() > result.dim()]
    if result.grad_fn is None or not larger or not result.is_floating_point() or name == "_DDPSink":
        return None
    first = larger[0]
    # The script may have tested each loss before it stacked them, so the terms lie further down.
    if first.dim() == 1 and first.grad_fn is not None and first.grad_fn.name().startswith("StackBackward"):
        return None
    is_loss_function = name.endswith("_loss") or "entropy" in name or name == "kl_div"
    is_sum = name in _SUMS or (is_loss_function and kwargs.get("reduction") == "sum")
    samples, units = first.shape[0], [first.numel()]
    if name in _LABELLED:
        target = args[1] if len(args) > 1 else kwargs["target"]
        labels = not target.is_floating_point()
        units = [int((target != ignored_label(kwargs)).sum()) if labels else samples]
    elif name == "ctc_loss":
        samples = first.shape[1]
        units = [samples]
    elif is_sum and first.layout == torch.strided:
        nonzero = int(torch.count_nonzero(first))
        units = [first.numel(), samples] if is_loss_function else [nonzero, first.numel(), samples]
    stack = sites.current()
    return Term(stack, sites.key(stack, name), float(result.detach()), samples, units, is_sum, is_loss_function)


def _walk(nodes: Iterable[Any], stop_at_terms: bool) -> Iterator[Any]:
    seen = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        if not (stop_at_terms and _KEY in node.metadata):
            waiting.extend(following for following, _ in node.next_functions)


def is_term(node: Any) -> bool:
    return _KEY in node.metadata


def nodes_down_to_terms(roots: Iterable[torch.Tensor]) -> Iterator[Any]:
    return _walk([root.grad_fn for root in roots if root.numel() == 1], stop_at_terms=True)


def terms_under(roots: Iterable[torch.Tensor]) -> list[tuple[Term, Any]]:
    """Each with its autograd node, in the order in which they ran."""
    found = [(node.metadata[_KEY], node) for node in nodes_down_to_terms(roots) if is_term(node)]
    return sorted(found, key=lambda pair: pair[0].order)


def leaves_under(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    nodes = _walk([root.grad_fn for root in roots], stop_at_terms=False)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def principal(terms: list[tuple[Term, Any]]) -> Term:
    """The term that stands for the loss: a loss function before a formula, and the data's loss before a penalty."""
    functions = [term for term, _ in terms if term.is_loss_function]
    if functions:
        return functions[0]
    firsts = {term.site: (term, node) for term, node in reversed(terms)}
    sizes = {site: sum(1 for _ in _walk([node], stop_at_terms=False)) for site, (_, node) in firsts.items()}
    least = math.ceil(max(sizes.values()) * _LEAST_SHARE_OF_LARGEST_GRAPH)
    return next(term for term, _ in terms if sizes[term.site] >= least)
