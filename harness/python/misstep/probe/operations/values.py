"""What the log keeps of an operation's results. harness/compare/operations.h says what each number means."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from misstep.probe import summaries
from misstep.shards.pieces import local
from misstep.trace.values import dense

# BERT's mask is -10,000, and others' are lower. Beside such a number no difference of the scores would show.
_HIGHEST_MASK = -5e3
_SKETCHERS_KEPT = 64


@functools.lru_cache(maxsize=_SKETCHERS_KEPT)
def _sketcher(size: int, device: torch.device) -> summaries.Sketcher:
    return summaries.Sketcher([torch.empty((), device=device).expand(size)])


def numbers_of(value: Any) -> torch.Tensor | None:
    """Nothing if it is no tensor, or one whose elements cannot be read."""
    if not isinstance(value, torch.Tensor) or type(own := local(value)) not in (torch.Tensor, torch.nn.Parameter):
        return None
    numbers = dense(own)
    is_readable = numbers is not None and numbers.numel() > 0 and not (numbers.is_quantized or numbers.is_complex())
    return numbers if is_readable and numbers is not None and numbers.untyped_storage().nbytes() else None


@dataclass
class Values:
    calls: int = 0
    elements: int = 0
    sum: float = 0
    magnitudes: float = 0
    squares: float = 0
    nonfinite: int = 0
    sketch: list[float] = field(default_factory=lambda: [0.0] * summaries.SLOTS)
    varies: bool = False
    is_partial: bool = False
    is_exact: bool = False

    @staticmethod
    def of(tensor: torch.Tensor, factor: float = 1, may_mask: bool = False) -> Values:
        numbers = numbers_of(tensor)
        assert numbers is not None
        flat = numbers.detach().flatten().float()
        is_mask = flat < _HIGHEST_MASK if may_mask else torch.zeros_like(flat, dtype=torch.bool)
        is_kept = flat.isfinite() & ~is_mask
        flat = torch.where(is_kept, flat * factor, 0)
        values = Values(1, len(flat), nonfinite=int((~is_kept & ~is_mask).sum()))
        values.sum = float(flat.sum(dtype=torch.float64))
        values.magnitudes = float(torch.linalg.vector_norm(flat, 1, dtype=torch.float64))
        values.squares = float(torch.linalg.vector_norm(flat, 2, dtype=torch.float64)) ** 2
        values.sketch = list(map(float, _sketcher(len(flat), flat.device).of([flat]).get("sketch", values.sketch)))
        values.is_partial = any(each.is_partial() for each in getattr(tensor, "placements", ()))
        values.is_exact = not numbers.is_floating_point()
        return values

    def add(self, other: Values) -> None:
        self.varies |= self.calls > 0 and abs(self.squares / self.calls - other.squares) > 1e-12 * other.squares
        self.is_partial, self.is_exact = self.is_partial or other.is_partial, other.is_exact
        self.sketch = [own + added for own, added in zip(self.sketch, other.sketch)]
        self.calls += other.calls
        self.elements += other.elements
        self.sum += other.sum
        self.magnitudes += other.magnitudes
        self.squares += other.squares
        self.nonfinite += other.nonfinite
