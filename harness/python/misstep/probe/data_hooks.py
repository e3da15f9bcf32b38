"""Subscribes the recorder to the data loaders."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from misstep.attach import indices, pytorch
from misstep.attach.points import Function, arguments_of
from misstep.probe import active
from misstep.probe.active import hook
from misstep.probe.run import Run
from misstep.probe.unobserved import aside, unobserved
from misstep.probe.whole_run import workers


def install() -> None:
    _follow_data()
    _shorten_data()

    @pytorch.LOADER_INIT.around
    def construct(original: Function, /, *args: Any, **kwargs: Any) -> None:
        if active.run is None or active.run.recorder.plan.batch_factor == 1:
            return original(*args, **kwargs)  # type: ignore[no-any-return]
        bound = arguments_of(original, args, kwargs)
        size = (bound.arguments["batch_size"] or 0) * active.run.recorder.plan.batch_factor
        if size >= 1 and size.is_integer() and bound.arguments["batch_sampler"] is None:
            bound.arguments["batch_size"] = int(size)
        original(*bound.args, **bound.kwargs)


def _follow_data() -> None:
    passes = itertools.count()
    indices.install()

    @hook(pytorch.LOADER_ITER)
    def iterate(run: Run, original: Function, loader: Any) -> Any:
        iterator = original(loader)
        iterator._misstep_pass = (id(loader.dataset), next(passes))
        iterator._misstep_yielded = 0
        iterator._misstep_listed = run.recorder.whole_run.loaders.pass_begins(
            loader, run.recorder.shortening.is_cut(iterator)
        )
        return iterator

    @hook(pytorch.LOADER_NEXT)
    def draw(run: Run, original: Function, iterator: Any) -> Any:
        recorder = run.recorder
        if torch.is_grad_enabled() and recorder.injector.ends_data():
            raise StopIteration
        is_known = hasattr(iterator, "_misstep_pass")
        # A data set may call modules of its own, and runs ahead of the batches.
        run.module_depth += 1
        aside.value += 1  # What it allocates is the host's.
        try:
            item = original(iterator)
        except StopIteration:
            if is_known:
                recorder.epochs.ran_out(iterator._misstep_pass[0])
                recorder.whole_run.loaders.ran_out(iterator._misstep_listed)
            raise
        finally:
            run.module_depth -= 1
            aside.value -= 1
        if is_known:
            asked = indices.last(iterator)
            dataset, number = iterator._misstep_pass
            if torch.is_grad_enabled():
                recorder.epochs.drew(dataset, number, iterator._misstep_yielded)
            if iterator._misstep_yielded == 0:
                recorder.epochs.measured(dataset, iterator._dataset, asked, recorder.channel.ranks)
            iterator._misstep_yielded += 1
            with unobserved():
                recorder.whole_run.loaders.drew(iterator._misstep_listed, iterator, item, asked)
        return item

    @pytorch.LOADER_FETCH.around
    def fetch(original: Function, fetcher: Any, asked: Any) -> Any:
        if active.run is None or not active.run.recorder.whole_run.loaders.is_on:
            return original(fetcher, asked)
        return workers.fetch(active.run.recorder.plan, functools.partial(original, fetcher, asked), fetcher)


def _shorten_data() -> None:
    """In any thread, since a script may fetch ahead in one of its own."""

    @pytorch.LOADER_LENGTH.around
    def length(original: Function, loader: Any) -> int:
        whole: int = original(loader)
        return whole if active.run is None else active.run.recorder.shortening.length(loader.dataset, whole)

    @pytorch.LOADER_PASS_LENGTH.around
    def length_of_pass(original: Function, iterator: Any) -> int:
        whole: int = original(iterator)
        return whole if active.run is None else active.run.recorder.shortening.length(iterator._dataset, whole)

    def begin(original: Function, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if active.run is not None:
            active.run.recorder.shortening.pass_begins(iterator, loader)
        original(iterator, loader, *args, **kwargs)

    pytorch.LOADER_PASS_INIT.around(begin)
    pytorch.LOADER_RESET.around(begin)

    @pytorch.LOADER_INDEX.around
    def next_index(original: Function, iterator: Any) -> Any:
        if active.run is not None:
            active.run.recorder.shortening.count_batch(iterator)
        return original(iterator)
