"""`misstep replay`: lets the script start as ever, and turns its first batch into the capsule's."""

from __future__ import annotations

import os

from misstep.attach import trackers
from misstep.capsule import Capsule
from misstep.imports import after_import
from misstep.replay import alone
from misstep.replay.plan import Plan, write_answer


def start() -> None:
    try:
        _start()
    except Exception as error:
        # Python would only print this, and then run the whole script.
        write_answer(os.environ["MISSTEP_REPLAY_RESULT"], {"error": f"its contents are not as expected: {error!r}"})
        os._exit(0)


def _start() -> None:
    plan = Plan(Capsule(os.environ["MISSTEP_REPLAY"]), os.environ["MISSTEP_REPLAY_RESULT"])
    restart = alone.restarter()
    trial = plan.next_trial()
    if trial is None:
        plan.write_answer()
        os._exit(0)
    rank = plan.ranks[trial.host]
    trackers.turn_off()
    alone.become_rank(rank, plan.summary["ranks"])

    def attach(_: object) -> None:
        from misstep.attach import cuda_on_cpu, frameworks, loop
        from misstep.replay.replayer import Replayer

        if plan.summary["device"] == "cuda":
            cuda_on_cpu.configure(enabled=True, pretend=True)
        if cuda_on_cpu.active:
            frameworks.install_cuda_on_cpu()
            cuda_on_cpu.Mode().__enter__()  # type: ignore[no-untyped-call]
        if "layout" in plan.summary:
            alone.keep_whole(rank["rank"], plan.summary["device"])
            alone.keep_zero_whole()
        loop.subscribe(Replayer(plan, trial, restart))

    after_import("torch", attach)
