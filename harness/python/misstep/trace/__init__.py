"""Finds the operation that first made a non-finite value, forward or backward.

Many non-finite values are harmless: a mask, the branch that `where` drops, the padding in CTC's table. So an operation
that makes one is only a suspect. Its mark goes along with the value, and it is blamed when the value reaches a loss, a
parameter's gradient or a weight.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _push_mode
from torch.utils.hooks import RemovableHandle

from misstep.trace.places import ModuleNames, Place, called_by_optimizer, current_place, in_update
from misstep.trace.values import MINUS, NAN, bad_indices, dense, describe, flatten, kinds_in

_UNINITIALISED = ("empty", "new_empty", "resize_", "set_", "_resize_output")
# These leave the rest of their target as it was, which may be what `empty` left there.
_PARTIAL_WRITES = ("index_put", "_index_put", "index_copy", "index_fill", "scatter_", "masked_", "put_", "fill_diag")
# These make a constant, which is no loss even if it is a single number.
_FILLS = ("full", "new_full", "fill", "scalar_tensor", "lift_fresh", "copy_", "_to_copy", "clone")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution")
_PLACES_KEPT = 100_000


@dataclass(eq=False)
class Origin:
    """An operation that made a non-finite value."""

    phase: str
    name: str
    #: The autograd node that ran it, in a backward pass.
    node: str | None
    #: Its own place, or in a backward pass that of the forward operation, if no Python code ran it.
    place: Place
    #: Counts operations from the tracer's start to the one that ran at `place`.
    ordinal: int
    kinds: int
    #: An input was not finite already, and no traced operation had made it so.
    inherited: bool = False
    #: It only passed a deliberate infinity on, which harms nothing unless a backward pass starts from it.
    passive: bool = False
    #: With `Tracer(details=True)`: the inputs' ranges, the output's, and where in the output the bad values are.
    inputs: list[dict[str, Any]] = field(default_factory=list)
    output: dict[str, Any] = field(default_factory=dict)
    indices: list[list[int]] = field(default_factory=list)

    @property
    def op(self) -> str:
        return f"{self.name} in {self.node}" if self.node else self.name

    @cached_property
    def module(self) -> str | None:
        return ModuleNames().of(self.place.module) if self.place.module is not None else None

    @property
    def source(self) -> str | None:
        return self.place.source


class _Mark(NamedTuple):
    """What a storage's non-finite values come from. Without an origin, somebody wrote them there on purpose."""

    origin: Origin | None


class _Operation(NamedTuple):
    name: str
    short: str
    computes: bool
    mutates: bool


@cache
def classify(func: Any) -> _Operation:
    name = func._schema.name
    short = name.partition("::")[2]
    idle = (func.is_view and short != "lift_fresh") or short.startswith(_UNINITIALISED) or "c10d" in func.namespace
    first = func._schema.arguments[0].alias_info if func._schema.arguments else None
    return _Operation(name, short, not idle, first is not None and first.is_write)


def _may_spoil_weight(operation: _Operation, args: Any) -> bool:
    if not operation.mutates or (operation.short == "mul_" and type(args[1]) is float and abs(args[1]) <= 1):
        return False
    return isinstance(args[0][0] if isinstance(args[0], list) and args[0] else args[0], torch.nn.Parameter)


def _inputs_of(operation: _Operation, args: Any, kwargs: Any) -> list[Any]:
    if "batch_norm" in operation.short and any(argument is True for argument in args):
        # In training it only writes the running statistics, though its schema does not say so.
        args = (*args[:3], *args[5:])
    return list(flatten((*args, *(value for key, value in kwargs.items() if key != "out"))))


def _mark_of(value: Any) -> _Mark | None:
    numbers = dense(value) if isinstance(value, torch.Tensor) else None
    return getattr(numbers.untyped_storage(), "_misstep_mark", None) if numbers is not None else None


def _set_mark(tensor: torch.Tensor, mark: _Mark | None) -> None:
    # On the storage, so that views and saved tensors share it, and it dies with the values.
    numbers = dense(tensor)
    if numbers is not None:
        numbers.untyped_storage()._misstep_mark = mark  # type: ignore[attr-defined]


class Tracer(TorchDispatchMode):
    """Traces this thread, and the backward passes that it starts, between `start` and `stop`."""

    supports_higher_order_operators = True

    def __init__(self, details: bool = False, before_operation: Callable[[int], None] | None = None) -> None:
        super().__init__()
        self._certain: Origin | None = None
        # A single number in a graph is a loss that the script may be about to skip, or only a perplexity for the log.
        self._likely: Origin | None = None
        self._details = details
        self._before_operation = before_operation
        self._places: dict[int, tuple[Place, int]] = {}
        self._ordinal = 0
        self._last_node = -1
        self._hooks: list[RemovableHandle] = []
        self._in_step = False
        self._resting = False
        self._had_device_threads = True

    @property
    def first(self) -> Origin | None:
        """The operation to blame, once its value has reached a loss, a gradient or a weight."""
        return self._certain or self._likely

    @first.setter
    def first(self, origin: Origin | None) -> None:
        self._certain, self._likely = origin, None

    @property
    def operations(self) -> int:
        """How many it has seen, as `Origin.ordinal` counts them."""
        return self._ordinal

    def start(self) -> None:
        if not self._hooks:
            self._hooks = [
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ]
            # Each thread numbers its own nodes, so a pass that is recomputed on a GPU's thread would reuse ours.
            self._had_device_threads = torch._C._is_multithreading_enabled()
            torch._C._set_multithreading_enabled(False)
            self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        if self._hooks:
            while self._hooks:
                self._hooks.pop().remove()
            self._resume()
            torch._C._set_multithreading_enabled(self._had_device_threads)
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._in_step = True
        # A step is most of a small model's operations, and outside fp16 it seldom makes anything non-finite.
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        in_fp16 = any(weight.dtype is torch.float16 for group in optimizer.param_groups for weight in group["params"])
        if not (self._details or has_closure or in_fp16) and _get_current_dispatch_mode() is self:
            _pop_mode()
            self._resting = True

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._in_step = False
        if self._resting and self._certain is None:
            with torch._C.DisableTorchFunction(), torch.no_grad():  # type: ignore[no-untyped-call]
                weights = (weight for group in optimizer.param_groups for weight in group["params"])
                spoiled = next(filter(kinds_in, weights), None)
                if spoiled is not None:
                    name = f"{type(optimizer).__name__}.step"
                    own = Origin("update", name, None, current_place(), self._ordinal, kinds_in(spoiled))
                    own.inherited = bool(kinds_in(spoiled.grad))
                    self._certain = (self.origin_of(spoiled.grad) if own.inherited else None) or own
        self._resume()

    def _resume(self) -> None:
        if self._resting:
            self._resting = False
            _push_mode(self)

    def blame(self, tensor: torch.Tensor) -> None:
        """Takes the tensor for one that has to be finite."""
        self._certain = self._certain or self.origin_of(tensor)

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        mark = _mark_of(tensor)
        return mark.origin if mark is not None and kinds_in(tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._certain is not None or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        operation = classify(func)
        # An optimizer passes over its state many times, and whatever goes wrong there ends in a weight.
        if self._in_step and not _may_spoil_weight(operation, args) and called_by_optimizer():
            return func(*args, **kwargs)
        self._ordinal += 1
        if self._before_operation:
            self._before_operation(self._ordinal)
        # Autograd has made this operation's node by now, and numbers nodes in order.
        newest_node = torch._C._autograd._get_sequence_nr() - 1
        if newest_node != self._last_node:
            self._last_node = newest_node
            self._places[newest_node] = (current_place(), self._ordinal)
            self._places.pop(newest_node - _PLACES_KEPT, None)

        node = torch._C._current_autograd_node()
        overwritten = args[0].clone() if self._details and operation.mutates and torch.is_tensor(args[0]) else None
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call]
            if operation.computes:
                self._inspect(operation, node, args, kwargs, result, overwritten)
            # Autograd seeds a backward pass with ones like the loss.
            if operation.short == "ones_like" and args[0].dim() == 0 and args[0].requires_grad:
                self.blame(args[0])
            elif node is not None and type(node).__name__ == "AccumulateGrad":
                for tensor in args:
                    self.blame(tensor)
        return result

    def _inspect(self, operation: _Operation, node: Any, args: Any, kwargs: Any, result: Any, overwritten: Any) -> None:
        outputs = args[0] if operation.mutates else result
        for output in flatten((outputs,)):
            if not isinstance(output, torch.Tensor):
                continue
            is_weight = operation.mutates and isinstance(output, torch.nn.Parameter)
            kinds = kinds_in(output)
            if not kinds:
                if operation.mutates and _mark_of(output) and output.nbytes >= output.untyped_storage().nbytes():
                    _set_mark(output, None)
                continue
            inputs = _inputs_of(operation, args, kwargs)
            mark = self._explain(operation, node, inputs, output, kinds)
            if mark is None:
                continue
            _set_mark(output, mark)
            origin = mark.origin
            if origin is None:
                continue
            if self._details and not origin.output:
                shown = [overwritten if value is output and overwritten is not None else value for value in inputs]
                origin.inputs = [describe(value) for value in shown if isinstance(value, (torch.Tensor, float))]
                origin.output = describe(output)
                masked = kinds != MINUS and any(kinds_in(value) & MINUS for value in shown)
                origin.indices = bad_indices(output, masked)
            is_loss = output.dim() == 0 and node is None and torch.is_grad_enabled() and not origin.passive
            if is_weight:
                self._certain = origin
                return
            if is_loss and any(getattr(value, "requires_grad", False) for value in inputs):
                self._likely = self._likely or origin

    def _explain(self, operation: _Operation, node: Any, inputs: list[Any], output: Any, kinds: int) -> _Mark | None:
        """Where the output's non-finite values come from. None if they are what `empty` left."""
        causes: list[tuple[int, Origin]] = []
        deliberate = unexplained = 0
        # A mask is added or filled in. What a layer takes as its input is data.
        takes_data = operation.short.endswith(_PRODUCTS) or operation.short.endswith("_norm")
        for position, value in enumerate(inputs):
            mark = _mark_of(value)
            if value is output and operation.short != "lift_fresh":
                # Its old values are gone, and only its mark tells of them.
                if mark is None or operation.short in ("copy_", "fill_"):
                    continue
                held = mark.origin.kinds if mark.origin else MINUS
            else:
                held = kinds_in(value)
            if not held:
                continue
            if mark is not None and mark.origin is not None:
                causes.append((held, mark.origin))
                continue
            deliberate |= held
            if isinstance(value, torch.Tensor) and mark is None:
                may_be_mask = held == MINUS and not (takes_data and (position > 0 or "add" not in operation.short))
                unexplained |= held if held & NAN or (value.dim() and not may_be_mask) else 0

        if causes and not (deliberate & NAN and not any(held & NAN for held, _ in causes)):
            # Infinities that are all negative may be a mask that was made by a logarithm or a cast.
            _, origin = min(causes, key=lambda cause: (not cause[0] & NAN, cause[0] == MINUS, cause[1].ordinal))
            all_masks = all(held == MINUS and not cause.name.endswith(_PRODUCTS) for held, cause in causes)
            masked_row = all_masks and kinds & NAN and "softmax" in operation.short and node is None
            if not masked_row and not (origin.passive and kinds != origin.kinds):
                return _Mark(origin)
        if not causes and not deliberate and operation.mutates and operation.short.startswith(_PARTIAL_WRITES):
            return None
        passed_on = bool(deliberate) and not kinds & ~deliberate and not kinds & NAN and not unexplained
        if passed_on and (output.dim() or operation.short.startswith(_FILLS)):
            return _Mark(None)
        origin = self._new_origin(operation, node, kinds)
        origin.inherited = bool(unexplained) and operation.short != "lift_fresh"
        origin.passive = passed_on and kinds == MINUS
        return _Mark(origin)

    def _new_origin(self, operation: _Operation, node: Any, kinds: int) -> Origin:
        place, ordinal = current_place(), self._ordinal
        if node is None:
            return Origin("update" if in_update() else "forward", operation.name, None, place, ordinal, kinds)
        forward, forward_ordinal = self._places.get(node._sequence_nr(), (Place(None, None), ordinal))
        if place.line is None:
            place, ordinal = forward, forward_ordinal
        elif place.module is None:
            place = place._replace(module=forward.module)
        return Origin("backward", operation.name, node.name().rpartition("::")[2], place, ordinal, kinds)
