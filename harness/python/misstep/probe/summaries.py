"""What the history keeps of a set of tensors: a linear sketch, a norm, a count of non-finite elements and a digest."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from misstep.probe import native
from misstep.probe.channel import number
from misstep.shards.pieces import local

Summary = dict[str, Any]
Numbered = list[tuple[int, torch.Tensor]]

_WIDTH = native.WIDTH
SLOTS = 32
_SMALL = 1 << 15  # Smaller tensors are gathered first, as a call costs more than their elements do.
_MASK = (1 << 64) - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # As a fraction of 2**64: odd, and its multiples lie far apart.
# A sum of squares outside these has lost digits to fp32's range, or is about to.
_LEAST_SQUARES, _MOST_SQUARES = 1e-20, 1e30
_LEAST_FACTOR = 0.75  # A row's factor is from 0.75 to 1.25 in size: no row fades, and no two cancel.
_WORD_BYTES = 4
_ROWS_AT_ONCE = 4096  # Without the library the words are widened first, and this keeps that copy to 8 MiB.


class Measure(NamedTuple):
    squares: float
    nonfinite: int
    words: int


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = local(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def count_nonfinite(tensor: torch.Tensor) -> int:
    flat = _plain(tensor)
    if not flat.is_floating_point() or flat.element_size() < 2 or math.isfinite(flat.sum()):
        return 0
    return flat.numel() - int(flat.isfinite().sum())


def digest(
    tensors: Iterable[tuple[int, torch.Tensor]],
    numbers: Iterable[tuple[int, float]] = (),
    reader: SmallReader | None = None,
) -> int:
    """Changes with any bit of the numbered tensors and numbers, and when elements swap places.

    Zeros add nothing, so state that is merely created changes none.
    """
    (_, total), rest = (reader or SmallReader()).measure(list(tensors))
    total += sum(_mixed(index, _words(_plain(tensor))) for index, tensor in rest)
    for index, value in numbers:
        low, high = struct.unpack("<ii", struct.pack("<d", value))
        total += _mixed(index, low * native.COLUMN_KEYS[0] + high * native.COLUMN_KEYS[1])
    return total & _MASK


def of_each_row(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A digest of each sample in a batch."""
    samples = next((len(each) for each in tensors if each.dim() > 0), 0)
    columns = [local(each).cpu() for each in tensors if each.dim() > 0 and each.layout == torch.strided]
    columns = [each for each in columns if len(each) == samples]
    return [digest(enumerate(each[row] for each in columns)) for row in range(samples)]


class SmallReader:
    """Reads the small tensors of a set in one call. Kept for a set that lasts, it sorts them out only once."""

    def __init__(self) -> None:
        self._numbers: tuple[int, ...] = ()
        self._are_small: list[bool] = []
        self._many: native.Many | None = None

    def measure(self, numbered: Numbered) -> tuple[tuple[float, int], Numbered]:
        """The sum of the squares and the digest of those that it could read, and then the others."""
        numbers, tensors = tuple(map(operator.itemgetter(0), numbered)), list(map(operator.itemgetter(1), numbered))
        small = list(itertools.compress(tensors, self._are_small))
        if self._many is None or numbers != self._numbers or not self._many.still_reads(small):
            self._numbers = numbers
            self._are_small = [tensor.dtype is torch.float32 and tensor.numel() < _SMALL for tensor in tensors]
            small = list(itertools.compress(tensors, self._are_small))
            self._many = native.Many.of(small, itertools.compress(numbers, self._are_small))
        if self._many is None:
            return (0.0, 0), numbered
        return self._many.measure(), list(itertools.compress(numbered, map(operator.not_, self._are_small)))


def _mixed(index: int, words: int) -> int:
    return words * ((_GOLDEN_RATIO * (2 * index + 1)) & _MASK)


@functools.cache
def _keys(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [1]
    while len(rows) < _ROWS_AT_ONCE:
        rows.append(rows[-1] * native.ROW_MULTIPLIER & _MASK)
    signed = [key - (key >> 63 << 64) for key in rows]
    return torch.tensor(native.COLUMN_KEYS, device=device), torch.tensor(signed, device=device)


def _words(flat: torch.Tensor) -> int:
    """The sum of the 32-bit words, each times a key of its column and one of its row, modulo 2**64."""
    if flat.numel() == 0:
        return 0
    flat = flat.resolve_neg().contiguous()
    if native.reads(flat):
        return native.words(flat)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # A single element is contiguous with any stride.
    columns, rows = _keys(flat.device)
    row_bytes = _WIDTH * _WORD_BYTES
    total = 0
    for index, part in enumerate(data.split(_ROWS_AT_ONCE * row_bytes)):  # type: ignore[no-untyped-call]
        if len(part) % row_bytes or part.storage_offset() % _WORD_BYTES:
            part = torch.cat([part, part.new_zeros(-len(part) % row_bytes)])
        sums = part.view(torch.int32).view(-1, _WIDTH).long().mul_(columns).sum(1)
        total += int(sums.mul_(rows[: len(sums)]).sum()) * pow(native.ROW_MULTIPLIER, index * _ROWS_AT_ONCE, _MASK + 1)
    return total & _MASK


def _along_rows(flat: torch.Tensor, start: int, width: int) -> list[tuple[int, torch.Tensor]]:
    """A stretch that begins at an element of a longer tensor, as stretches that each begin with a numbered row."""
    row, lead = divmod(start, width)
    if lead == 0:
        return [(row, flat)]
    if len(flat) < _SMALL:
        return [(row, torch.constant_pad_nd(flat, (lead, 0)))]
    return [(row, torch.constant_pad_nd(flat[: width - lead], (lead, 0))), (row + 1, flat[width - lead :])]


def measure_piece(tensor: torch.Tensor, start: int) -> Measure:
    """The measures of a tensor's pieces add up to its own."""
    flat = _plain(tensor)
    squares, nonfinite, words = 0.0, 0, 0
    for row, part in _along_rows(flat, start * (1 + tensor.is_complex()), _WIDTH * _WORD_BYTES // flat.element_size()):
        each = measure(part)
        squares, nonfinite = squares + each.squares, nonfinite + each.nonfinite
        words += each.words * pow(native.ROW_MULTIPLIER, row, _MASK + 1)
    return Measure(squares, nonfinite, words & _MASK)


def measure(tensor: torch.Tensor) -> Measure:
    flat = _plain(tensor)
    if native.takes(flat):
        squares, words = native.measure(flat)
    else:
        words = _words(flat)
        flat = flat if flat.element_size() >= 4 or not flat.is_floating_point() else flat.float()
        squares = float(flat @ flat) if flat.is_floating_point() else 0.0
    return Measure(squares, 0 if math.isfinite(squares) else count_nonfinite(flat), words)


def combine(measures: Iterable[tuple[int, Measure]], total: int = 0, squares: float = 0) -> Summary:
    nonfinite = 0
    for index, each in measures:
        squares += each.squares
        nonfinite += each.nonfinite
        total += _mixed(index, each.words)
    return {"norm": number(math.sqrt(squares)), "nonfinite": nonfinite, "digest": f"{total & _MASK:016x}"}


def without_sketch(
    tensors: Iterable[tuple[int, torch.Tensor]],
    numbers: Iterable[tuple[int, float]] = (),
    reader: SmallReader | None = None,
) -> Summary:
    """The numbers count in the digest alone."""
    every = list(tensors)
    (squares, total), rest = (reader or SmallReader()).measure(every)
    if not math.isfinite(squares):
        squares, total, rest = 0, 0, every
    return combine(((index, measure(tensor)) for index, tensor in rest), total + digest((), numbers), squares)


def _sum_rows(flat: torch.Tensor, factors: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The sum of the squares, and in fp64 the sum of the rows, each times its factor."""
    if native.takes(flat):
        return native.rows(flat, factors)
    rows, rest = divmod(flat.numel(), _WIDTH)
    factors = factors[: rows + 1].to(flat.dtype)
    matrix = flat[: rows * _WIDTH].view(rows, _WIDTH)
    if flat.device.type == "cpu":
        row_sum = factors[:rows] @ matrix
    else:  # A GPU's matrix product may run in TF32, whose rounding is far above the ledger's tolerance.
        row_sum = flat.new_zeros(_WIDTH)
        for first in range(0, rows, _ROWS_AT_ONCE):
            part = matrix[first : first + _ROWS_AT_ONCE]
            row_sum += (part * factors[first : first + len(part), None]).sum(0)
    if rest:
        row_sum[:rest] += factors[rows] * flat[rows * _WIDTH :]
    return float(flat @ flat), row_sum.double()


def added_up(parts: Iterable[Summary]) -> Summary:
    """Of a sum of tensors. The norm is right if no two overlap, and otherwise of the right size."""
    parts = list(parts)
    if nonfinite := sum(part["nonfinite"] for part in parts):
        return {"norm": "nan", "nonfinite": nonfinite, "digest": ""}
    norm = number(math.hypot(*(float(part["norm"]) for part in parts)))
    sketch = [sum(map(float, slots)) for slots in zip(*(part["sketch"] for part in parts if "sketch" in part))]
    keys = {"digest": f"{hash(tuple(sketch)) & _MASK:016x}", "sketch": list(map(number, sketch))} if sketch else {}
    return {"norm": norm, "nonfinite": 0, "digest": "", **keys}


class Sketcher:
    """Projects tensors shaped like `parameters` onto 32 numbers, with factors that depend on the position alone."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._places: list[tuple[bool, int]] = []
        self._small_size = rows = 0
        for parameter in parameters:
            size = parameter.numel() * (2 if parameter.is_complex() else 1)
            self._places.append((size < _SMALL, self._small_size if size < _SMALL else rows))
            if size < _SMALL:
                self._small_size += size
            else:
                rows += -(-size // _WIDTH)
        self._are_small = [is_small for is_small, _ in self._places]
        self._starts = [start for _, start in self._places]
        self._bytes = [parameter.numel() * _WORD_BYTES for parameter in parameters]
        self._small_row = rows
        small_rows = -(-self._small_size // _WIDTH)
        self._small_size = small_rows * _WIDTH
        # A generator of our own leaves the script's random numbers as they were.
        generator = torch.Generator().manual_seed(1)
        draws = torch.rand(_WIDTH + rows + small_rows, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
        factors = draws / 2 + draws.sign() * _LEAST_FACTOR
        self._device = parameters[0].device
        self._columns = factors[:_WIDTH].sign().double()
        self._rows = factors[_WIDTH:].to(self._device)

    def begin(self) -> Sum:
        return Sum(self)

    def of(self, tensors: Iterable[torch.Tensor | None]) -> Summary:
        total = self.begin()
        total.add_all(list(tensors))
        return total.summary()


class Sum:
    """The sketch of tensors that arrive one at a time, as in a backward pass."""

    def __init__(self, sketcher: Sketcher) -> None:
        self._sketcher = sketcher
        self._small: torch.Tensor | None = None
        self._row_sums: list[torch.Tensor] = []
        self._squares = 0.0
        self._nonfinite = 0
        self.are_small = sketcher._are_small
        self.count = 0

    def add_all(self, tensors: Sequence[Any]) -> None:
        """A tensor, or None, for each parameter."""
        sketcher, compress = self._sketcher, itertools.compress
        left = list(map(operator.is_not, tensors, itertools.repeat(None)))
        small = list(map(operator.and_, left, self.are_small))
        many = native.Many.of(list(compress(tensors, small)), compress(sketcher._starts, small))
        if many and sketcher._device.type == "cpu" and many.sizes == array("Q", compress(sketcher._bytes, small)):
            many.add_to(self._gathered())
            self.count += len(many.sizes)
            left = list(map(operator.xor, left, small))
        for index in compress(itertools.count(), left):
            self.add(index, tensors[index])

    def _gathered(self) -> torch.Tensor:
        if self._small is None:
            self._small = torch.zeros(self._sketcher._small_size, dtype=torch.float32, device=self._sketcher._device)
        return self._small

    def add(self, index: int, tensor: torch.Tensor, offset: int = 0) -> None:
        """With an `offset`, it is the parameter's piece from that element on."""
        self.count += 1
        is_small, start = self._sketcher._places[index]
        flat, offset = _plain(tensor).to(self._sketcher._device), offset * (1 + tensor.is_complex())
        if is_small:
            self._gathered()[start + offset : start + offset + flat.numel()].add_(flat)
            return
        for row, part in _along_rows(flat, offset, _WIDTH):
            self._add_rows(part, start + row)

    def _add_rows(self, flat: torch.Tensor, row: int) -> None:
        factors = self._sketcher._rows[row:]
        square, row_sum = _sum_rows(flat if flat.element_size() >= 4 else flat.float(), factors)
        if not _LEAST_SQUARES < square < _MOST_SQUARES:
            nonfinite = count_nonfinite(flat)
            self._nonfinite += nonfinite
            if nonfinite or not flat.any():
                return
            square, row_sum = _sum_rows(flat.double(), factors)  # Its squares overflow or vanish in fp32.
        self._squares += square
        self._row_sums.append(row_sum)

    def summary(self) -> Summary:
        if self._small is not None:
            self._add_rows(self._small, self._sketcher._small_row)
            self._small = None
        if self._nonfinite or not self._row_sums:
            return {"norm": "nan" if self._nonfinite else 0, "nonfinite": self._nonfinite, "digest": ""}
        columns = torch.stack(self._row_sums).sum(0).cpu() * self._sketcher._columns
        sketch = columns.view(-1, SLOTS).sum(0).tolist()
        return {
            "norm": number(math.sqrt(self._squares)),
            "nonfinite": 0,
            "digest": f"{hash(tuple(sketch)) & _MASK:016x}",
            "sketch": [number(slot) for slot in sketch],
        }
