"""The dispatch mode that measures each operation of the forward and backward passes, and notes what went into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from misstep.probe.operations.table import Row, Table
from misstep.probe.operations.values import Values, numbers_of
from misstep.probe.unobserved import unobserved
from misstep.trace import classify
from misstep.trace.places import Place, current_place, library_calls
from misstep.trace.values import flatten

# Their operations differ with the precision and the layout, and only their effect on the parameters is measured.
_NOT_LOGGED = ("torch.optim", "torch.amp.grad_scaler", "torch.distributed.fsdp", "torch.distributed.optim")
_FILLS = ("fill_", "zero_", "copy_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_")
_CLIPS = "torch.nn.utils.clip_grad"


class Mark(NamedTuple):
    """What last wrote to a storage."""

    row: Row | None
    size: int


def mark_of(tensor: Any) -> Mark | None:
    numbers = numbers_of(tensor)
    return None if numbers is None else getattr(numbers.untyped_storage(), "_misstep_writer", None)


def _set_mark(numbers: torch.Tensor, mark: Mark) -> None:
    numbers.untyped_storage()._misstep_writer = mark  # type: ignore[attr-defined]


def _note_collective(name: str, place: Place, tensors: Any) -> None:
    """The script may reduce its gradients by hand. The result is not measured, as it may not have come yet."""
    for numbers in map(numbers_of, flatten((tensors,))):
        if numbers is not None and ((mark := mark_of(numbers)) is None or (mark.row and mark.row.is_gradient)):
            _set_mark(numbers, Mark(Row("forward", name, place, 0), 0))


def _passed_on(results: Any, sent: Any) -> Any:
    """A functional collective's result comes from what this rank has sent, among others."""
    with unobserved():
        for result, mark in zip(flatten((results,)), map(mark_of, flatten((sent,)))):
            if mark is not None and type(result) is torch.Tensor and (numbers := numbers_of(result)) is not None:
                _set_mark(numbers, Mark(mark.row, 0))
    return results


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def _as_stored(numbers: torch.Tensor) -> torch.Tensor:
    """One run may hand an operation a weight, and the other its transpose."""
    return numbers.permute(sorted(range(numbers.dim()), key=numbers.stride, reverse=True))


class Follower(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, table: Table, scale: Callable[[], float]) -> None:
        super().__init__()
        self._table = table
        self._scale = scale
        self._places: dict[int, Place] = {}  # By autograd's number of a node.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        operation, place = classify(func), current_place()
        self._places.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        calls = list(library_calls())
        self._table.builds_graph = torch.is_grad_enabled()
        if operation.name == "c10d::send":
            with unobserved():
                self._table.sent.update(mark.row for mark in map(mark_of, args[0]) if mark and mark.row)
        elif func.namespace == "c10d" and torch._C._current_autograd_node() is None:
            with unobserved():
                _note_collective(operation.name, place, args[0])
        if func.namespace == "_c10d_functional":
            return _passed_on(func(*args, **kwargs), args[0])
        if not operation.computes or any(module.startswith(_NOT_LOGGED) for module, _ in calls):
            return func(*args, **kwargs)
        # Activation checkpointing runs a forward part within the backward pass.
        node: Any = None if torch.is_grad_enabled() else torch._C._current_autograd_node()
        if type(node).__name__ == "AccumulateGrad":
            return func(*args, **kwargs)
        clips = [function for module, function in calls if module == _CLIPS and function.startswith("clip_")]
        name = clips[-1] if clips else operation.name
        if node is not None:
            name = f"{name} in {node.name().rpartition('::')[2]}"
            forward = self._places.get(node._sequence_nr(), place)
            place = forward if place.line is None else place._replace(module=place.module or forward.module)
        with unobserved():
            # What it fills may hold anything until then.
            read = args[1:] if operation.mutates and operation.short.startswith(_FILLS) else args
            given = (*read, *(value for key, value in kwargs.items() if key != "out"))
            inputs = list(self._makers_of(flatten(given), place, node is not None))
        result = func(*args, **kwargs)
        with unobserved():
            is_seed = operation.short == "ones_like" and args[0].dim() == 0 and args[0].requires_grad
            is_gradient = node is not None and any(each.is_gradient for each in inputs)
            stage = "backward" if node is not None or is_seed else "forward"
            for output in flatten((args[0] if operation.mutates else result,)):
                if (numbers := numbers_of(output)) is not None:
                    values = Values.of(output, 1 / self._scale() if is_gradient else 1, may_mask=not is_gradient)
                    row = self._table.add(stage, name, place, values, inputs)
                    row.is_gradient = is_gradient or is_seed
                    _set_mark(numbers, Mark(row, numbers.numel()))
        return result

    def _makers_of(self, inputs: Iterator[Any], place: Place, in_backward: bool) -> Iterator[Row]:
        """A parameter, a slice and what no logged operation has made get rows of their own."""
        for tensor in inputs:
            if (numbers := numbers_of(tensor)) is None:
                continue
            mark = mark_of(numbers)
            known = [] if mark is None or mark.row is None else [mark.row]
            if _is_parameter(tensor):
                if not in_backward:
                    known = [self._table.add("forward", "parameter", place, Values.of(_as_stored(numbers)))]
                    _set_mark(numbers, Mark(known[0], 0))
                yield from known
            elif mark is not None and (in_backward or mark.size == numbers.numel()):
                yield from known
            elif in_backward:  # Another stage of a pipeline has sent it.
                row = self._table.add("backward", "input", place, Values.of(tensor, 1 / self._scale()))
                row.is_gradient = True
                yield row
            else:
                _set_mark(numbers, mark or Mark(None, 0))
                yield self._table.add("forward", "input", place, Values.of(tensor, may_mask=True), known)
