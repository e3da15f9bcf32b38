"""`misstep protect`: keeps a bad window from the optimizer, and changes no bit of a healthy run.

Importing this package does not import PyTorch: the script does that, after whatever it sets up first.
"""

from __future__ import annotations

import json
import os

from misstep.imports import after_import
from misstep.protection.settings import Settings as Settings
from misstep.watch.launch import Launch


def start() -> None:
    """Runs as Python starts."""
    if "MISSTEP_PROTECT" in os.environ:
        scenario = json.loads(os.environ["MISSTEP_PROTECT_SCENARIO"])
        install(Settings.of(scenario.get("trainer") or {}, os.environ["MISSTEP_PROTECT"]))


def install(settings: Settings) -> None:
    if "MISSTEP_REPLAY" in os.environ:
        return  # The window that was skipped is the one to be looked at.
    # The NaNs of `misstep test` are its own, and need no capsule.
    launch = None if "MISSTEP_RUN" in os.environ else Launch()

    def attach(_: object) -> None:
        from misstep.protection import hooks

        hooks.activate(settings, launch)

    after_import("torch", attach)
