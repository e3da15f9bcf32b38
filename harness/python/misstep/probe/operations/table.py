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
        self.builds_graph = True
        self.sent: set[Row] = set()  # To another stage of a pipeline.
        self._rows: dict[Any, Row] = {}
        self._counts: Counter[Any] = Counter()
        self._pending: dict[Row, list[Values]] = {}

    def add(self, stage: str, name: str, place: Place, values: Values, inputs: Iterable[Row] = ()) -> Row:
        """It counts once its batch is kept."""
        # An evaluation runs the same lines as the training.
        key = stage, name, id(place.module), place.line, place.caller, self.builds_graph
        ordinal = min(self._counts[key], _MOST_ORDINALS)
        self._counts[key] += 1
        row = self._rows.get((key, ordinal)) or self._rows.setdefault((key, ordinal), Row(stage, name, place, ordinal))
        row.inputs.update(each for each in inputs if each is not row)
        self._pending.setdefault(row, []).append(values)
        return row

    def put(self, row: Row) -> None:
        """Of a parameter, in the place of what an earlier batch has left."""
        self._rows[row.stage, row.parameter] = row

    def count_anew(self) -> None:
        """The operations that follow are further calls of the earlier ones."""
        self._counts.clear()

    def keep_batch(self) -> None:
        for row, calls in self._pending.items():
            for values in calls:
                row.values.add(values)
        self._pending.clear()
        self.count_anew()

    def _those_that_matter(self) -> list[Row]:
        """Those that lead to a gradient, and so not to a log or a metric. All, if there was no backward pass."""
        rows = [row for row in self._rows.values() if row.values.calls]
        waiting = [row for row in rows if row.stage != "forward"]
        waiting, reached = [*waiting, *self.sent] if waiting else list(rows), set()
        while waiting:
            if (row := waiting.pop()) not in reached:
                reached.add(row)
                waiting += row.inputs
        return [row for row in rows if row in reached]

    def entries(self) -> list[dict[str, Any]]:
        places = {row: index for index, row in enumerate(self._those_that_matter())}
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
