"""`misstep watch`: saves a capsule when the script's training first turns non-finite, and changes nothing."""

from __future__ import annotations

import os

from misstep.imports import after_import
from misstep.watch.launch import Launch


def start() -> None:
    folder = os.environ.get("MISSTEP_WATCH")
    if not folder:
        return
    launch = Launch()

    def attach(_: object) -> None:
        from misstep.attach import loop
        from misstep.shards import registry
        from misstep.watch.watcher import Watcher

        launch.note_script()
        registry.install(lambda layout: None)  # Its capsule still says when the run turned non-finite.
        loop.subscribe(Watcher(folder, launch))

    after_import("torch", attach)
