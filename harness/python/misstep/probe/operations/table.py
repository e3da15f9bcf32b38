"""Adds up the calls of each operation over a window's batches."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from misstep.probe.operations.values import Values
from misstep.trace.places import ModuleNames, Place

_MOST_ORDINALS = 256  # Of one line in one batch. A loop's later rounds share the last row.


@dataclass(eq=False)
class Row:
    stage: str
    name: str
    place: Place
    ordinal: int
    is_gradient: bool = False
    parameter: str | None = None  # In the place of its module.
    values: Values = field(default_factory=Values)
    inputs: set[Row] = field(default_factory=set)


class Table:
    def __init__(self) -> None:
        self._rows: dict[Any, Row] = {}
        self._counts: Counter[Any] = Counter()
        self._pending: dict[Row, list[Values]] = {}

    def add(self, stage: str, name: str, place: Place, values: Values, inputs: Iterable[Row] = ()) -> Row:
        """It counts once its batch is kept."""
        key = stage, name, id(place.module), place.line, place.caller
        ordinal = min(self._counts[key], _MOST_ORDINALS)
        self._counts[key] += 1
        row = self._rows.get((key, ordinal)) or self._rows.setdefault((key, ordinal), Row(stage, name, place, ordinal))
        row.inputs.update(each for each in inputs if each is not row)
        self._pending.setdefault(row, []).append(values)
        return row

    def put(self, row: Row) -> None:
        """Of a parameter, in the place of what an earlier batch has left."""
        self._rows[row.stage, row.parameter] = row

    def keep_batch(self) -> None:
        for row, calls in self._pending.items():
            for values in calls:
                row.values.add(values)
        self._pending.clear()
        self._counts.clear()

    def entries(self) -> list[dict[str, Any]]:
        places = {row: index for index, row in enumerate(each for each in self._rows.values() if each.values.calls)}
        names = ModuleNames()
        return [
            {
                "stage": row.stage,
                "name": row.name,
                "module": row.parameter or (None if row.place.module is None else names.of(row.place.module)),
                "source": row.place.source,
                "ordinal": row.ordinal,
                "is_gradient": row.is_gradient,
                "inputs": sorted(places[each] for each in row.inputs if each in places),
                **dataclasses.asdict(row.values),
            }
            for row in places
        ]
