"""Tests gradients for less than the cost of reading them all."""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch.utils.hooks import RemovableHandle

from misstep.trace.values import dense, kinds_in
from misstep.watch.graph import Extent

#: Gradients of up to so many elements in all are always read whole.
_SMALL_MODEL = 1 << 19
_SMALL_TENSOR = 1 << 13
_TINY_TENSOR = 1 << 10
_PLAIN = (torch.Tensor, torch.nn.Parameter)
#: The share of the run's time that may go into reading larger ones whole.
_TIME_SHARE = 0.001
_MOST_GRADIENTS = 1 << 16  # Hooks go on after the watching has ended.


def _square_sum(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.dtype is torch.float32 and gradient.is_contiguous():
        flat = gradient.view(-1)
        return torch.dot(flat, flat)
    return torch.linalg.vector_norm(gradient.abs().float()).square()  # type: ignore[no-any-return]


def _joined(parameters: list[weakref.ref[torch.Tensor]]) -> list[torch.Tensor]:
    """The gradients of parameters that had one shape, in as few tensors as can be."""
    gradients = [each for parameter in parameters if (each := getattr(parameter(), "grad", None)) is not None]
    if any(each.is_sparse for each in gradients):
        return [each._values() if each.is_sparse else each for each in gradients]
    try:
        return [torch.cat(gradients)] if len(gradients) > 1 else gradients
    except RuntimeError:  # They are scalars, or one has been resized since.
        return gradients


class GradientCheck:
    """Reads of each gradient the part that would show a non-finite value, and all of it as often as time allows."""

    def __init__(self) -> None:
        #: The ids of the models that the plan is for.
        self.models: list[int] = []
        # Weakly, since the script may delete a model to make room for the next.
        self._devices: list[list[tuple[weakref.ref[torch.Tensor], Extent]]] = []
        self._tiny: list[list[list[weakref.ref[torch.Tensor]]]] = []  # By device and type, and then by shape.
        self.is_small = True
        self._next_whole = 0.0

    def plan(self, parameters: Iterable[torch.Tensor], extents: dict[int, Extent], models: list[int]) -> None:
        self.models = models
        trained = {id(parameter): parameter for parameter in parameters if not torch.nn.parameter.is_lazy(parameter)}
        self.is_small = sum(parameter.numel() for parameter in trained.values()) <= _SMALL_MODEL
        devices: dict[torch.device, list[tuple[weakref.ref[torch.Tensor], Extent]]] = {}
        tiny: dict[tuple[torch.device, torch.dtype], dict[torch.Size, list[weakref.ref[torch.Tensor]]]] = {}
        for parameter in trained.values():
            if type(parameter) in _PLAIN and parameter.numel() <= _TINY_TENSOR and parameter.is_floating_point():
                shapes = tiny.setdefault((parameter.device, parameter.dtype), {})
                shapes.setdefault(parameter.shape, []).append(weakref.ref(parameter))
                continue
            extent = extents.get(id(parameter), Extent.WHOLE) if parameter.dim() > 1 else Extent.WHOLE
            devices.setdefault(parameter.device, []).append((weakref.ref(parameter), extent))
        self._devices = list(devices.values())
        self._tiny = [list(shapes.values()) for shapes in tiny.values()]

    def pass_begins(self) -> None:
        pass

    def _gradients(self) -> Iterator[list[tuple[torch.Tensor, Extent]]]:
        # A model may have thousands of tiny tensors, and a call for each would cost more than their elements do.
        for shapes in self._tiny:
            joined = [each for references in shapes for each in _joined(references)]
            yield [(torch._C._nn.flatten_dense_tensors(joined), Extent.WHOLE)] if joined else []
        for parameters in self._devices:
            found = [(getattr(parameter(), "grad", None), extent) for parameter, extent in parameters]
            ordinary = [
                (gradient, extent)
                if type(gradient) is torch.Tensor and gradient.layout is torch.strided
                else (dense(gradient), Extent.WHOLE)
                for gradient, extent in found
                if gradient is not None
            ]
            yield [(gradient, extent) for gradient, extent in ordinary if gradient is not None]

    def whole_is_affordable(self) -> bool:
        return self.is_small or time.monotonic() >= self._next_whole

    def norm(self) -> float:
        """Reads every element. It is not finite if one of them is not, or if their squares overflow."""
        began = time.monotonic()
        total = 0.0
        for gradients in self._gradients():
            squares = [_square_sum(gradient.detach()) for gradient, _ in gradients]
            total += torch.stack(squares).sum().item() if squares else 0
        ended = time.monotonic()
        self._next_whole = ended + (ended - began) / _TIME_SHARE
        return math.sqrt(total)

    def looks_finite(self) -> bool:
        for gradients in self._gradients():
            parts: list[torch.Tensor] = []
            for gradient, extent in gradients:
                if extent is Extent.ROW:
                    parts.append(gradient[0])
                elif extent is Extent.CROSS:
                    matrix = gradient if gradient.dim() == 2 else gradient.flatten(1)
                    parts += (matrix[0], matrix[:, 0])
                elif gradient.dim() == 1:
                    parts.append(gradient)
                else:
                    parts.append((gradient if gradient.numel() <= _SMALL_TENSOR else gradient.sum()).reshape(-1))
            if parts and not math.isfinite(abs(torch.cat(parts).sum().item())):
                return False
        return True

    def is_finite(self) -> bool:
        """The exact answer, for when one of the others has raised a doubt."""
        return not any(kinds_in(gradient) for gradients in self._gradients() for gradient, _ in gradients)


class ArrivingGradients(GradientCheck):
    """For DeepSpeed, which takes each gradient away within the backward pass. It reads this rank's own, of one pass."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks: list[RemovableHandle] = []
        self._norms: deque[torch.Tensor] = deque(maxlen=_MOST_GRADIENTS)

    def plan(self, parameters: Iterable[torch.Tensor], extents: dict[int, Extent], models: list[int]) -> None:
        self.models = models
        while self._hooks:
            self._hooks.pop().remove()
        trained = {id(parameter): parameter for parameter in parameters if parameter.requires_grad}
        self._hooks = [each.register_hook(self._arrives) for each in trained.values()]  # type: ignore[no-untyped-call]

    def _arrives(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and (numbers := dense(gradient)) is not None:
            self._norms.append(torch.linalg.vector_norm(numbers.detach(), dtype=torch.float32))

    def pass_begins(self) -> None:
        self._norms.clear()

    def _gradients(self) -> Iterator[list[tuple[torch.Tensor, Extent]]]:
        yield [(torch.stack(list(self._norms)), Extent.WHOLE)] if self._norms else []
