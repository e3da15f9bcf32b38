"""Subscribes the recorder to the ways of saving and loading."""

from __future__ import annotations

import functools
import os
from typing import Any

from misstep.attach import frameworks, python, pytorch, sharding
from misstep.attach.points import Function, arguments_of
from misstep.probe.active import hook
from misstep.probe.run import Run
from misstep.probe.unobserved import unobserved
from misstep.shards import pieces


def install() -> None:
    _follow_files()
    _follow_distributed_checkpoints()


def _follow_files() -> None:
    @hook(pytorch.SAVE)
    def save(run: Run, original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, f, *args, **kwargs)
        if run.recorder.batch is not None and not hasattr(f, "getbuffer") and not run.is_saving:
            run.recorder.saved(obj, f)

    @hook(*frameworks.SAVES)
    def save_by_library(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        contents, path, *_ = arguments_of(original, args, kwargs).arguments.values()
        if run.recorder.batch is None:
            return original(*args, **kwargs)
        # It may write under another name, so a file of this one need never be half written.
        run.recorder.injector.saved(None)
        run.recorder.checkpoints.writing_begins()
        result = original(*args, **kwargs)
        run.recorder.saved(contents, path)
        return result

    @hook(pytorch.MODULE_STATE)
    def take(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        if run.recorder.batch is not None and len(args) == 1 and "destination" not in kwargs:
            with unobserved():
                run.recorder.whole_run.kept_states.taken(state, run.recorder.batch.number)
        return state

    @hook(pytorch.MODULE_LOAD)
    def load(run: Run, original: Function, module: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if run.recorder.batch is not None:
            with unobserved():
                run.recorder.whole_run.kept_states.used(state_dict, run.recorder.batch.number, into=module)
        return original(module, state_dict, *args, **kwargs)

    @hook(python.COPY_FILE)
    def copy(run: Run, original: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
        result = original(src, dst, **kwargs)
        if run.recorder.batch is not None:
            run.recorder.copied(src, dst)
        return result


def _follow_distributed_checkpoints() -> None:
    """Each rank's first data file stands for the folder. Like the others, it is written in place."""

    def own_file(folder: Any) -> str:
        return os.path.join(folder, f"__{pieces.own_rank()}_0.distcp")

    def save_into(run: Run, folder: Any, contents: Any, save: Function) -> Any:
        if run.recorder.batch is None or run.is_saving or not isinstance(folder, (str, os.PathLike)):
            return save()
        run.is_saving = True
        try:
            result = save()
        finally:
            run.is_saving = False
        if os.path.exists(own_file(folder)):
            run.recorder.saved(contents, own_file(folder))
        return result

    @hook(sharding.CHECKPOINT_SAVE)
    def save(run: Run, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(original, args, kwargs).arguments
        folder = getattr(given["storage_writer"], "path", None)
        return save_into(run, folder, given["state_dict"], functools.partial(original, *args, **kwargs))

    @hook(sharding.CHECKPOINT_ASYNC_SAVE)
    def save_later(run: Run, original: Function, /, state_dict: Any, **kwargs: Any) -> Any:
        def save_now() -> Any:
            """So that a kill finds the same files on every run."""
            result = original(state_dict, **kwargs)
            upload: Any = getattr(result, "upload_completion", result)
            upload.result()
            return result

        folder = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
        contents = {key: each.state_dict() if hasattr(each, "state_dict") else each for key, each in state_dict.items()}
        return save_into(run, folder, contents, save_now)

    @hook(sharding.CHECKPOINT_WRITE)
    def write(run: Run, original: Function, writer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A kill in the save comes before the metadata, which makes the folder a checkpoint."""
        result = original(writer, *args, **kwargs)
        run.recorder.injector.saved(own_file(writer.path) if os.path.exists(own_file(writer.path)) else None)
        return result
