"""Finds a script's loss: the operations nearest to `backward()` that turned a tensor into a scalar."""

from __future__ import annotations

import itertools
import math
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from misstep import sites
from misstep.probe import generators
from misstep.probe.compiled.traced import is_loss_function as is_loss_function
from misstep.shards.pieces import local

_KEY = "misstep"
_SHARES = "misstep.shares"
_LABELLED = ("cross_entropy", "nll_loss")
_SUMS = ("sum", "nansum", "dot")
_DEFAULT_IGNORE_INDEX = -100  # PyTorch's.
# A loss on the data has most of the model below it, and a penalty has little. Two heads' losses differ by less.
_LEAST_SHARE_OF_LARGEST_GRAPH = 0.6
# A term that adds less than this much of what another does is a side loss, whatever its form.
_LEAST_SHARE_OF_LARGEST_TERM = 0.1
_GATHERS = re.compile(
    r"(torch::autograd::)?(CopySlices|(Stack|Cat|Copy|ToCopy|Clone|View|UnsafeView|Unsqueeze|Squeeze|Select|Slice"
    r"|AsStrided|Expand|Fill|Index|IndexPut|Add|Mul|Div)Backward)"
)
_LOSS_NODES = re.compile(r"Loss|Entropy")
_MOST_NODES_AFTER_LOSS = 32
_INPUT_DEPTH = 4  # Arguments, a batch, its fields, and a list in each.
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
    is_of_loss_function: bool = False  # It reduces what one has left unreduced.
    weighted_units: float | None = None  # Where its elements have weights of their own: their sum.
    is_opaque: bool = False  # It sums what a compiled graph has made, in which such weights would not show.
    torch_states: generators.States = field(default_factory=generators.torch_states)
    order: int = field(default_factory=lambda: next(_order))

    @property
    def divisors(self) -> list[float]:
        """What a sum may be divided by."""
        return [*self.units, *(() if self.weighted_units is None else [self.weighted_units])]

    def is_at(self, place: str) -> bool:
        """Whether it was made at this FILE:LINE, or in a call from there."""
        file, _, line = place.rpartition(":")
        ending = os.sep + os.path.normpath(file).lstrip(os.sep + ".")
        return any(number == int(line) and os.path.abspath(name).endswith(ending) for name, number in self.stack)

    def attach(self, tensor: torch.Tensor) -> None:
        assert tensor.grad_fn is not None
        metadata: Any = tensor.grad_fn.metadata
        metadata[_KEY] = self


class Products:
    """Remembers the constant tensors in the last product, which may be the weights of a loss's elements."""

    def __init__(self) -> None:
        self._last: tuple[weakref.ref[torch.Tensor], list[torch.Tensor]] | None = None

    def made(self, operands: Any, result: torch.Tensor) -> None:
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        varying = [each for each in tensors if each.requires_grad]
        if len(varying) == 1:
            constants = [each for each in tensors if not each.requires_grad and each.dim() > 0]
            self._last = weakref.ref(result), self.factors_of(varying[0]) + constants

    def factors_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self._last[1] if self._last is not None and self._last[0]() is tensor else []


def value_of(scalar: torch.Tensor) -> float:
    return float(local(scalar).detach())


def note_shares(term: Term | None, args: Any, result: torch.Tensor) -> None:
    """Follows how much each site adds to a scalar, through the sums and the factors that lead to `backward()`."""
    inputs = [each for each in tensors_in(args) if each.grad_fn is not None and _SHARES in _metadata(each)]
    shares: Counter[str] = Counter()
    for each in inputs:
        shares.update(_metadata(each)[_SHARES])
    if len(inputs) == 1 and (before := value_of(inputs[0])):
        shares = Counter({site: share * abs(value_of(result) / before) for site, share in shares.items()})
    if result.grad_fn is not None:
        _metadata(result)[_SHARES] = shares if term is None else {term.site: abs(term.value)}


def _metadata(tensor: Any) -> Any:
    return tensor.grad_fn.metadata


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


def inputs_of(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Of a module's call."""
    return list(tensors_in((args, kwargs), depth=_INPUT_DEPTH))


def _gathers_terms(node: Any) -> bool:
    """Whether a tensor only holds several losses side by side. The script may have tested each before."""
    terms = 0
    for each in _walk([node], is_term):
        if not (is_term(each) or _GATHERS.match(each.name())):
            return False
        terms += is_term(each)
    return terms > 0


def _is_of_loss_function(node: Any) -> bool:
    for _ in range(_MOST_NODES_AFTER_LOSS):
        if node is not None and _GATHERS.match(node.name()):
            node = next((following for following, _ in node.next_functions if following is not None), None)
    return node is not None and _LOSS_NODES.search(node.name()) is not None


def _total_weight(elements: torch.Tensor, factors: list[torch.Tensor]) -> float:
    elements = local(elements)
    weights = math.prod(local(factor).double() for factor in factors).expand(elements.shape)  # type: ignore[union-attr]
    # A reward less a baseline is no weight.
    return math.nan if bool((weights < 0).any()) else float(weights[elements != 0].sum())


def reduces(name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor, products: Products) -> Term | None:
    """The term, if an operation with this scalar result had a larger input that needs a gradient."""
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
    larger = [tensor for tensor in inputs if tensor.numel() > 1 or tensor.dim() > result.dim()]
    if result.grad_fn is None or not larger or not result.is_floating_point() or name == "_DDPSink":
        return None
    first = larger[0]
    is_stack = first.dim() == 1 and first.grad_fn is not None and first.grad_fn.name().startswith("StackBackward")
    if is_stack or _gathers_terms(first.grad_fn):
        return None
    is_loss = is_loss_function(name)
    is_sum = name in _SUMS or (is_loss and kwargs.get("reduction") == "sum")
    samples, units, weighted = first.shape[0], [first.numel()], None
    if name in _LABELLED:
        target = local(args[1] if len(args) > 1 else kwargs["target"])
        labels = not target.is_floating_point()
        units = [int((target != ignored_label(kwargs)).sum()) if labels else samples]
        if is_sum and labels and kwargs.get("weight") is not None:
            weighted = float(kwargs["weight"][target[target != ignored_label(kwargs)]].sum())
    elif name == "ctc_loss":
        samples = first.shape[1]
        units = [samples]
    elif is_sum and first.layout == torch.strided:
        nonzero = int(torch.count_nonzero(local(first)))
        units = [first.numel(), samples] if is_loss else [nonzero, first.numel(), samples]
        factors = [each for each in args if not each.requires_grad] if name == "dot" else products.factors_of(first)
        weighted = _total_weight(first, factors) if factors else None
    stack = sites.current()
    kinds = is_sum, is_loss, _is_of_loss_function(first.grad_fn)
    is_opaque = is_sum and not is_loss and type(first.grad_fn).__name__ == "CompiledFunctionBackward"
    site = sites.key_of_expression(stack, name)
    return Term(stack, site, value_of(result), samples, units, *kinds, weighted, is_opaque)


def combines(name: str, result: torch.Tensor, place: str) -> Term | None:
    """A term for a scalar that the line which the user has named makes of terms from other lines."""
    under = terms_under([result])
    if not under or any(term.is_at(place) for term, _ in under):
        return None
    stack, main = sites.current(), principal(under, [])
    term = Term(stack, sites.key(stack, name), value_of(result), main.samples, main.units[:1], False, False)
    return term if term.is_at(place) else None


def _walk(nodes: Iterable[Any], stops_at: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    seen = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        if stops_at is None or not stops_at(node):
            waiting.extend(following for following, _ in node.next_functions)


def is_term(node: Any) -> bool:
    return _KEY in node.metadata


def nodes_down_to(roots: Iterable[torch.Tensor], stops_at: Callable[[Any], bool]) -> Iterator[Any]:
    return _walk([root.grad_fn for root in roots], stops_at)


def nodes_down_to_terms(roots: Iterable[torch.Tensor]) -> Iterator[Any]:
    return _walk([root.grad_fn for root in roots if root.numel() == 1], is_term)


def terms_under(roots: Iterable[torch.Tensor]) -> list[tuple[Term, Any]]:
    """Each with its autograd node, in the order in which they ran."""
    found = [(node.metadata[_KEY], node) for node in nodes_down_to_terms(roots) if is_term(node)]
    return sorted(found, key=lambda pair: pair[0].order)


def leaves_under(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    nodes = _walk([root.grad_fn for root in roots])
    return [node.variable for node in nodes if hasattr(node, "variable")]


def types_under(roots: Iterable[torch.Tensor]) -> set[torch.dtype]:
    nodes = _walk([root.grad_fn for root in roots])
    return {each.dtype for node in nodes for each in getattr(node, "_input_metadata", ())}


def principal(terms: list[tuple[Term, Any]], roots: list[torch.Tensor]) -> Term:
    """The term that stands for the loss: a loss function before a formula, and the data's loss before a penalty."""
    firsts = sorted(
        {term.site: (term, node) for term, node in reversed(terms)}.values(), key=lambda pair: pair[0].order
    )
    if len(firsts) == 1:
        return firsts[0][0]
    sizes = {term.site: sum(1 for _ in _walk([node])) for term, node in firsts}
    least = math.ceil(max(sizes.values()) * _LEAST_SHARE_OF_LARGEST_GRAPH)
    candidates = [term for term, _ in firsts if term.is_loss_function or term.is_of_loss_function]
    candidates += [term for term, _ in firsts if sizes[term.site] >= least]
    shares: dict[str, float] = next(
        (_metadata(root).get(_SHARES, {}) for root in roots if root.grad_fn is not None), {}
    )
    least_share = _LEAST_SHARE_OF_LARGEST_TERM * max(shares.get(term.site, 0) for term in candidates)
    return next((term for term in candidates if not shares.get(term.site, math.inf) < least_share), candidates[0])
