"""Lists the samples of the first passes over each data loader that is trained on."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data

from misstep import sites
from misstep.probe import losses, summaries
from misstep.probe.channel import Channel
from misstep.probe.plan import Plan
from misstep.probe.whole_run import workers

_PASSES_OF_EACH = 4
_MOST_PASSES = 16
_MOST_INDICES = 1 << 16
_MOST_ROWS = 1024  # Each costs a call.
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class _Pass:
    dataset: int
    keys: dict[str, Any]
    is_batched: bool
    workers: list[int]  # Their processes.
    indices: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    is_listed: bool = True  # Nothing has been left out.
    ran_out: bool = False
    batch: int | None = None  # The first that trained on it.
    series: int = 0


def _samplers_of(holder: Any, depth: int = 4) -> Iterator[Any]:
    """A framework may wrap them in its own. Beside a batch sampler, a loader has a sampler that it never uses."""
    inner = getattr(holder, "batch_sampler", None)
    inner = getattr(holder, "sampler", None) if inner is None else inner
    if inner is not None and depth > 0:
        yield inner
        yield from _samplers_of(inner, depth - 1)


def _describe(loader: Any) -> dict[str, Any]:
    samplers = list(_samplers_of(loader))
    has_indices = isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, data.IterableDataset)
    shards = (each.num_replicas for each in samplers if isinstance(each, data.DistributedSampler))
    return {
        "size": len(loader.dataset) if has_indices else None,
        "batch_size": 1,
        "workers": loader.num_workers,
        "shuffles": any(isinstance(each, _SHUFFLING) or getattr(each, "shuffle", None) is True for each in samplers),
        "replacement": any(getattr(each, "replacement", None) is True for each in samplers),
        "shards": next(shards, None),
        "source": sites.here(),
    }


class Loaders:
    def __init__(self, plan: Plan, channel: Channel, is_on: bool) -> None:
        self.is_on = is_on
        self._plan = plan
        self._channel = channel
        self._datasets: list[Any] = []  # Each a function that gives it.
        self._begun: Counter[int] = Counter()
        self._passes: list[_Pass] = []
        self._series: dict[tuple[int, int], int] = {}
        self._last_drawn: _Pass | None = None

    def pass_begins(self, loader: Any, is_shortened: bool) -> _Pass | None:
        """Nothing if it is not to be listed."""
        if not self.is_on or len(self._passes) >= _MOST_PASSES:
            return None
        dataset = self._number_of(loader.dataset)
        self._begun[dataset] += 1
        if self._begun[dataset] > _PASSES_OF_EACH:
            return None
        return _Pass(dataset, {**_describe(loader), "shortened": is_shortened or None}, loader._auto_collation, [])

    def drew(self, listed: _Pass | None, iterator: Any, item: Any, asked: Any) -> None:
        self._last_drawn = listed
        if listed is None:
            return
        listed.workers = [each.pid for each in getattr(iterator, "_workers", ())]
        count = 0
        if listed.keys["size"] is not None and listed.is_listed:
            indices = _as_indices(asked)
            listed.is_listed = indices is not None and len(listed.indices) < _MOST_INDICES
            listed.indices += indices or []
            count = len(indices or ())
        if listed.keys["size"] is None or self._channel.ranks > 1:
            if len(listed.rows) < _MOST_ROWS:
                rows = _rows_of(item, listed.is_batched or count > 1)
                listed.rows += rows
                count = count or len(rows)
            elif listed.keys["size"] is None:
                listed.is_listed = False
        listed.keys["batch_size"] = max(listed.keys["batch_size"], count)

    def ran_out(self, listed: _Pass | None) -> None:
        if listed is not None:
            listed.ran_out = True

    def trained(self, batch: int, optimizers: int) -> None:
        """After a backward pass. A new optimizer begins a new series, as in the next fold."""
        listed, self._last_drawn = self._last_drawn, None
        if listed is not None and listed.batch is None:
            listed.batch = batch
            listed.series = self._series.setdefault((listed.dataset, optimizers), len(self._series))
            self._passes.append(listed)

    def finish(self) -> None:
        for each in self._passes:
            draws = [draw for process in each.workers for draw in workers.take_draws(self._plan, process)]
            keys = {"indices": each.indices, "rows": each.rows, "draws": draws, **each.keys}
            complete = each.ran_out and each.is_listed and not each.keys["shortened"]
            self._channel.send("loader", batch=each.batch, series=each.series, complete=complete, **keys)

    def _number_of(self, dataset: Any) -> int:
        number = next((index for index, known in enumerate(self._datasets) if known() is dataset), None)
        if number is not None:
            return number
        try:
            self._datasets.append(weakref.ref(dataset))
        except TypeError:  # A list.
            self._datasets.append(lambda: dataset)
        return len(self._datasets) - 1


def _as_indices(asked: Any) -> list[int] | None:
    """Nothing for a data set with other keys than numbers."""
    try:
        indices = torch.as_tensor(asked, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        return None
    return indices if all(type(each) is int and each >= 0 for each in indices) else None


def _rows_of(item: Any, is_batched: bool) -> list[int]:
    tensors = list(losses.tensors_in(item))
    if not is_batched:
        return [workers.shortened(summaries.digest(enumerate(tensors)))] if tensors else []
    return list(map(workers.shortened, summaries.of_each_row(tensors)))
