"""Waits for the script's first batch, and from there runs the plan's trials."""

from __future__ import annotations

import contextlib
import linecache
import math
import multiprocessing
import os
import pdb
import signal
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn

import torch

from misstep import devices
from misstep.attach.loop import Call
from misstep.capsule.decoder import Mismatch
from misstep.capsule.snapshot import script_frames
from misstep.protection.gradients import norm_of
from misstep.replay.plan import ORIGIN_KEYS, Plan, Result, Trial
from misstep.replay.precision import Precision
from misstep.replay.preparation import remake_bad_input
from misstep.replay.restore import Restorer
from misstep.replay.samples import Samples
from misstep.trace import Tracer
from misstep.trace.places import user_frame
from misstep.trace.values import NAN, kinds_in
from misstep.watch.batches import anchor_of
from misstep.watch.graph import computed_along, computed_in, is_spoiled
from misstep.watch.launch import script_digest


def _is_at(call: Call, anchor: dict[str, Any]) -> bool:
    here = anchor_of(call)
    if not torch.is_grad_enabled() or any(here[key] != anchor[key] for key in ("model", "framework")):
        return False
    # A rank that `multiprocessing` started had no outer frames, and here it runs below those that started it.
    if here["functions"][: len(anchor["functions"])] != anchor["functions"]:
        return False
    frame = next(script_frames(call.caller), None)
    lines = linecache.getlines(frame.f_code.co_filename) if frame else []
    # If that very line has been edited, any call of the model in the same function has to do.
    return anchor["line"] in ("", here["line"]) or anchor["line"] not in map(str.strip, lines)


def _code_at(line: tuple[str, int] | None) -> str | None:
    return None if line is None else linecache.getline(*line).strip()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _end_workers() -> None:
    """A data loader's worker leaves when its parent is gone, and after `exec` the parent seems to live on."""
    with contextlib.suppress(ValueError):  # Not in the main thread.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch's handler takes a killed worker for an error.
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()


class _Run:
    """One trial, from the moment that its batch begins."""

    def __init__(self, plan: Plan, trial: Trial, before_operation: Callable[[int], None] | None) -> None:
        self.rank = plan.ranks[trial.part]
        batch = self.rank["batches"][trial.batch]
        self.passes_left: int = batch["backward_passes"]
        self.precision = Precision(trial.precision, plan.summary["precision"])
        self.restorer = Restorer(plan.capsule, self.rank, trial.batch, self.precision.retype)
        self.samples = Samples(trial.without, trial.size, batch["number"] == 0)
        self.tracer = Tracer(details=True, before_operation=before_operation)
        self.loss: float | None = None
        self.is_scaled = False
        self.reached = trial.batch
        self.last = len(self.rank["batches"]) - 1 if trial.whole_window else trial.batch
        self.sound_at: int | None = None  # The tracer's count when the gradient was last seen to be finite.

    @property
    def is_through(self) -> bool:
        return self.passes_left <= 0 and self.reached == self.last

    def go_on_at(self, call: Call) -> None:
        """Begins the window's next batch, if this call is its first."""
        if self.passes_left > 0 or self.reached == self.last:
            return
        batch = self.rank["batches"][self.reached + 1]
        if _is_at(call, batch["anchor"]):
            self.reached, self.passes_left = self.reached + 1, batch["backward_passes"]
            self.restorer.go_on(batch, call)


class Replayer:
    def __init__(self, plan: Plan, trial: Trial, restart: Callable[[], NoReturn]) -> None:
        self.listening = True
        self._plan = plan
        self._trial = trial
        self._restart = restart
        self._forked = False
        self._run: _Run | None = None
        self._digest = script_digest()[1]

    def on_call(self, call: Call) -> None:
        if self._run is not None:
            if self._run.passes_left <= 0:
                self._judge_gradients(self._run, False)
            self._run.go_on_at(call)
            self._run.restorer.on_call(call.model)
        elif _is_at(call, self._plan.ranks[self._trial.part]["batches"][self._trial.batch]["anchor"]):
            # A process that has used CUDA cannot fork. It runs one trial itself, and starts again for the next.
            can_fork = not devices.started() and not os.environ.get("MISSTEP_REPLAY_NO_FORK")
            if can_fork and self._trial.stop_at is None:
                self._fork_trials()
            self._begin(call)

    def _fork_trials(self) -> None:
        """Returns in a child, once for each trial."""
        while True:
            recorded = len(self._plan.results())
            _flush()
            child = os.fork()
            if child == 0:
                self._forked = True
                # OpenMP's threads are gone, and it would wait for them.
                torch.set_num_threads(1)
                return
            _, status = os.waitpid(child, 0)
            if len(self._plan.results()) == recorded:
                self._plan.record(
                    {"error": f"the script died in the batch (status {os.waitstatus_to_exitcode(status)})"}
                )
            trial = self._plan.next_trial()
            if trial is None or trial.host != self._trial.host:
                self._go_on()
            self._trial = trial

    def _go_on(self) -> NoReturn:
        _end_workers()
        if self._plan.next_trial() is not None:
            self._restart()
        self._plan.write_answer()
        os._exit(0)

    def _begin(self, call: Call) -> None:
        run = self._run = _Run(self._plan, self._trial, self._stop if self._trial.stop_at else None)
        torch.set_anomaly_enabled(False)
        if "torch._dynamo" in sys.modules:
            torch.compiler.set_stance("force_eager")
        run.restorer.begin(call, run.samples)
        run.precision.start()
        if self._trial.is_traced:
            run.tracer.start()
        if self._trial.preparation:
            self._judge(run, remake_bad_input(call, run.restorer.fetched(), run.tracer), "forward")

    def _stop(self, ordinal: int) -> None:
        if ordinal == self._trial.stop_at:
            self.listening = False
            print(self._trial.banner, file=sys.__stdout__)
            debugger = pdb.Pdb(stdin=sys.__stdin__, stdout=sys.__stdout__)
            debugger.reset()
            debugger.interaction(user_frame() or sys._getframe(), None)
            self._finish({})

    def _finish(self, result: Result) -> NoReturn:
        self.listening = False
        _flush()
        self._plan.record(result)
        if self._forked:
            os._exit(0)
        self._go_on()

    def _judge(self, run: _Run, spoiled: list[torch.Tensor], phase: str, spike: float | None = None) -> NoReturn:
        for tensor in spoiled:
            run.tracer.blame(tensor)
        result: Result = {
            "bad": bool(spoiled),
            "loss": run.loss,
            "reached": run.reached,
            "torch": str(torch.__version__),
        }
        result["script_changed"] = self._digest != self._plan.summary["script_sha256"]
        result["device"] = next((each.device.type for each in run.restorer.weights if not each.is_cpu), "cpu")
        origin = run.tracer.first
        if spike is not None:
            result.update(bad=True, spike=spike)
        if result["bad"]:
            result.update(phase=phase, forked=self._forked, batch_size=run.samples.batch_size(), guesses=[])
        if spoiled and origin is not None:
            for key in ORIGIN_KEYS:
                result[key] = getattr(origin, key)
            line, caller = origin.place.line, origin.place.caller
            result["code"], result["library_code"] = _code_at(caller or line), _code_at(caller and line)
            if origin.phase == "forward" and run.sound_at is not None and run.passes_left <= 0:
                # The script has edited a gradient that the backward pass had left finite.
                result["phase"] = "update" if origin.ordinal > run.sound_at else "forward"
            result["guesses"] = run.samples.guesses(origin.output["shape"], origin.indices)
        if phase == "update":
            result.update(source=run.rank["update"]["source"], code=None)
        self._finish(result)

    def on_read(self, caller: FrameType, is_test: bool) -> None:
        run = self._run
        by_tracer = caller.f_globals.get("__name__", "").startswith("misstep.")
        if run is not None and run.rank["stage"] == "test" and not by_tracer:
            spoiled = sorted(filter(is_spoiled, computed_in(caller)), key=torch.numel)
            if self._plan.summary["losses"][-1] == "nan" and not is_test:
                spoiled = [tensor for tensor in spoiled if kinds_in(tensor) & NAN]
            if spoiled:
                self._judge(run, spoiled, "forward")

    def on_scale(self, scaler: Any, loss: Any) -> None:
        if self._run is not None:
            self._run.is_scaled = True
            self._run.loss = loss.item() if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
            scaler._init_scale = float(self._plan.summary["scale"])
            if isinstance(scaler._scale, torch.Tensor):
                scaler._scale.fill_(scaler._init_scale)

    def before_backward(self, losses: list[torch.Tensor], caller: FrameType) -> None:
        run = self._run
        if run is None:
            return
        run.precision.before_backward()
        scalars = [loss for loss in losses if loss.numel() == 1]
        if not run.is_scaled:
            run.loss = sum(loss.item() for loss in scalars)
        if not math.isfinite(run.loss or 0):
            self._judge(run, scalars, "forward")
        # The bad loss is gone, and in fp16 an overflow of the gradients may be routine.
        in_fp16 = (self._trial.precision or self._plan.summary["precision"]) == "fp16"
        if in_fp16 and self._plan.summary["trigger"] == "loss":
            self._judge(run, [], "forward")

    def _judge_gradients(self, run: _Run, is_last_chance: bool) -> None:
        spoiled = [weight.grad for weight in run.restorer.weights if weight.grad is not None and kinds_in(weight.grad)]
        if not spoiled and run.is_through and "spike_limit" in self._plan.summary:
            self._judge_spike(run)
        if spoiled or is_last_chance:
            self._judge(run, spoiled, "backward")

    def _judge_spike(self, run: _Run) -> None:
        """The limit is of the mean over the ranks, to which this rank's gradient gives its share."""
        summary = self._plan.summary
        share = 1 / (summary["ranks"] * (summary["scale"] if run.is_scaled else 1))
        norm = share * norm_of({id(weight): weight for weight in run.restorer.weights}.values())
        if norm > summary["spike_limit"]:
            self._judge(run, [], "backward", spike=norm)

    def after_backward(self, error: Exception | None) -> None:
        run = self._run
        if run is None or error is not None:
            return
        run.passes_left -= 1
        stage = run.rank["stage"]
        run.sound_at = None
        self._judge_gradients(run, run.is_through and stage not in ("step", "update") and not self._trial.whole_window)
        run.sound_at = run.tracer.operations
        if stage == "update" and run.is_through:
            optimizer = run.restorer.prepare_update()
            self.listening = False
            try:
                optimizer.step()
            finally:
                self.listening = True
            self._judge(run, [weight for weight in run.restorer.weights if kinds_in(weight)], "update")

    def before_step(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None:
        if self._run is not None and self._run.is_through:
            self._judge_gradients(self._run, True)

    def on_fetch(self, batch: Any, indices: Any, dataset: Any) -> None:
        pass

    def on_capture(self) -> None:
        pass

    def before_scale_update(self, scaler: Any) -> None:
        if self._run is not None and self._run.is_through and self._trial.whole_window:
            self._judge_gradients(self._run, True)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    def on_exit(self, traceback: TracebackType | None) -> None:
        if self._run is None:
            return
        spoiled = [tensor for tensor in computed_along(traceback) if is_spoiled(tensor)]
        if spoiled:
            self._judge(self._run, spoiled, "forward")
        error = getattr(sys, "last_value", None)
        ending = f"raised {type(error).__name__}: {error}" if error else "ended before that batch's backward pass"
        self._finish({"error": f"the script {ending}"})

    def on_error(self, error: Exception) -> None:
        cause = "the script is not the one that the capsule is from" if isinstance(error, Mismatch) else None
        self._finish({"error": f"{cause or type(error).__name__}: {error}"})
