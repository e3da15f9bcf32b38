"""Injects faults into an unmodified PyTorch script, and records its history. It judges nothing.

Importing this package does not import PyTorch: the script does that, after whatever it sets up first.
"""

from __future__ import annotations

import importlib
import os
import random
import sys
from types import ModuleType

from misstep.attach import trackers
from misstep.imports import after_import
from misstep.probe import descriptors as descriptors  # It notes which files are open before the script runs.
from misstep.probe import ending, launchers
from misstep.probe.plan import Plan, seed_of_rank


def start() -> None:
    """Runs as Python starts: in the server that cases are forked from, and in every process of a fresh run."""
    trackers.turn_off()
    launchers.keep_on_this_machine()
    after_import("torch", lambda _: _hooks().install())
    if "MISSTEP_RUN" in os.environ:
        begin_run(is_forked=False)


def begin_run(is_forked: bool) -> None:
    plan = Plan.load(os.environ["MISSTEP_RUN"])
    ending.watch_exits(plan, is_forked)
    # A script that seeds nothing still gets the same numbers in every case. Processes that it starts are left alone.
    if "MISSTEP_SEED" in os.environ:
        given = os.environ["MISSTEP_SEED"] if launchers.is_one() else os.environ.pop("MISSTEP_SEED")
        seed = seed_of_rank(int(given), int(os.environ.get("RANK", "0")))
        random.seed(seed)
        after_import("numpy.random", lambda module: module.seed(seed))
        after_import("torch", lambda _: importlib.import_module("misstep.devices").seed_all(seed))
    after_import("torch", lambda _: _hooks().activate(plan))
    if plan.protects_as is not None:
        from misstep import protection

        protection.install(protection.Settings.of(plan.protects_as, plan.folder))


def _hooks() -> ModuleType:
    return sys.modules.get("misstep.probe.hooks") or importlib.import_module("misstep.probe.hooks")
