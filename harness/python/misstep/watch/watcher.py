"""Decides when a run has turned non-finite. Up to the optimizer's step the weights are the last good ones, so they
need no copy."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import weakref
from collections import deque
from types import FrameType, TracebackType
from typing import Any

import torch

from misstep.attach.loop import Call, has_overflowed
from misstep.capsule.snapshot import script_frames
from misstep.shards import registry
from misstep.trace.places import source_text
from misstep.trace.values import kinds_in
from misstep.watch import lending, limits
from misstep.watch.batches import Batch, Batches, Site
from misstep.watch.contents import Incident, UpdateCopy
from misstep.watch.gradients import ArrivingGradients, GradientCheck
from misstep.watch.graph import Graph, before_scaling, computed_along, computed_in, is_spoiled
from misstep.watch.launch import Launch
from misstep.watch.saving import is_alone, save, why_not_saved

_READS_LOOKED_AT = 16
_BAD_LOSSES_IN_A_ROW = 8
_COPIED_BYTES = 64 << 20


def say(message: str) -> None:
    # Past `sys.stderr`, which the script may have replaced, and which would keep the text if its disk were full.
    with contextlib.suppress(OSError):
        os.write(2, f"misstep: {message}\n".encode(errors="backslashreplace"))


class Watcher:
    def __init__(self, folder: str, launch: Launch) -> None:
        self.listening = True
        self._folder = folder
        self._launch = launch
        self._batches = Batches()
        self._windows = 0
        self._window_ended = False
        self._losses: deque[float] = deque(maxlen=limits.RECENT)
        self._norms: deque[tuple[int, float]] = deque(maxlen=limits.RECENT)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._checks: dict[Site | None, GradientCheck] = {}
        self._check = GradientCheck()
        self._passes = 0
        self._precision = "fp32"
        self._batch: Batch | None = None
        self._reads = 0
        self._tested: list[torch.Tensor] = []
        self._scaler: Any = None
        self._unscaled: Any = None
        self._backoffs = 0
        self._had_good_window = False
        self._doubtful = False
        self._in_step = False
        self._before_update: UpdateCopy | None = None
        # Under a GradScaler a run may get over what a capsule was saved for. A worse incident then replaces that.
        self._saved: str | None = None
        self._is_patient = False
        self._has_scaler = False
        self._bad_losses = 0
        self._saw_capture = False

    def on_error(self, error: Exception) -> None:
        self.listening = False
        say(f"watching has stopped, and the run goes on: {type(error).__name__}: {error}")

    def on_capture(self) -> None:
        if not self._saw_capture:
            self._saw_capture = True
            say("a CUDA graph is being captured. What runs inside its replays is not watched.")

    def on_call(self, call: Call) -> None:
        if not lending.has_started() and registry.has_wrappers():
            lending.start(self._folder, os.environ.get("MISSTEP_WATCH_RUN", "run"))
        if self._window_ended:
            self._window_ended = False
            self._batches.window.clear()
            self._batch = None
        if self._tested and self._batches.may_begin_at(call) and self._found_tested_nan():
            return
        self._batches.on_call(call)
        if not self._batches.was_read:
            self._reads = 0

    def on_fetch(self, batch: Any, indices: Any, dataset: Any) -> None:
        self._batches.on_fetch(batch, indices, dataset)

    def on_read(self, caller: FrameType, is_test: bool) -> None:
        if not self._batches.candidates or self._reads >= _READS_LOOKED_AT:
            return
        self._batches.was_read = True
        self._reads += 1
        computed = computed_in(caller)
        for tensor in computed:
            # An infinity that is only read may be a perplexity for the log.
            is_bad = tensor.numel() == 1 and is_spoiled(tensor) and (is_test or math.isnan(tensor.item()))
            if is_bad and before_scaling(tensor, computed) is tensor and not self._is_patient:
                return self._found_loss([tensor], tensor.item(), "test")
        # The rest counts, and is worth a pass, only if the script then gives the batch up.
        self._tested = [each.detach() for each in computed if before_scaling(each, computed) is each] or self._tested

    def _found_tested_nan(self) -> bool:
        tested, self._tested = self._tested, []
        spoiled = min(filter(is_spoiled, tested), key=torch.numel, default=None)
        if spoiled is None or self._bears_with_it():
            return False
        self._found_loss([], spoiled.max().item(), "test")
        return True

    def _bears_with_it(self) -> bool:
        """Counts a bad loss. A run that has got over one is taken to be in trouble again only if they go on."""
        self._bad_losses += 1
        return self._is_patient and self._bad_losses < _BAD_LOSSES_IN_A_ROW

    def on_scale(self, scaler: Any, loss: Any) -> None:
        self._scaler, self._has_scaler = scaler, True
        self._unscaled = loss.detach() if isinstance(loss, torch.Tensor) else None

    def before_backward(self, losses: list[torch.Tensor], caller: FrameType) -> None:
        self._tested = []
        self._reads = 0
        unscaled, self._unscaled = self._unscaled, None
        # Given a gradient, a pass may start from any tensor, in which minus infinity may be a mask.
        scalars = [unscaled] if unscaled is not None else losses
        value = sum(loss.item() for loss in scalars if loss.numel() == 1 and loss.is_floating_point())
        if math.isinf(value) and len(scalars) == 1:
            value = before_scaling(scalars[0], computed_in(caller)).item()
        if not math.isfinite(value) and not self._bears_with_it():
            return self._found_loss(losses, value, "backward")
        self._losses.append(value)
        self._batch = self._batches.settle(losses)
        site = self._batch.site if self._batch else None
        if site not in self._checks or self._passes % limits.REPLAN_EVERY == 0 or self._check_is_stale(site):
            kind = ArrivingGradients if registry.has_zero_engine() else GradientCheck
            self._plan(self._checks.setdefault(site, kind()), Graph(losses))
        self._check = self._checks[site]
        self._check.pass_begins()
        self._passes += 1

    def _check_is_stale(self, site: Site | None) -> bool:
        """One line may train one model after another, as in cross-validation."""
        return self._checks[site].models != (list(self._batch.models) if self._batch else [])

    def _plan(self, check: GradientCheck, graph: Graph) -> None:
        leaves = list(graph.leaves())
        models = self._batch.models if self._batch else {}
        parameters: list[torch.Tensor] = [
            parameter for state in models.values() for parameter in state.model.parameters()
        ]
        parameters += [leaf for leaf, _ in leaves]
        if registry.has_wrappers():
            parameters += list(map(registry.Index().behind, parameters))
        check.plan(parameters, {id(leaf): extent for leaf, extent in leaves}, list(models))
        self._precision = graph.precision()

    def after_backward(self, error: Exception | None) -> None:
        if error is not None:
            if "returned nan values" in str(error):
                self._found("gradient", "backward")
            return
        check = self._check
        if check.whole_is_affordable():
            norm = check.norm() / self._scale()
            self._norms.append((self._batches.begun - 1, norm))
            looks_finite = math.isfinite(norm)
        else:
            looks_finite = self._scaler is not None or check.looks_finite()
        if looks_finite or self._scaler is not None or check.is_finite():
            return
        # In fp16 the script may scale its loss by itself, and back off. Whether it does shows at the step.
        self._doubtful = True
        self._backoffs += 1
        if self._precision != "fp16" or self._in_step or self._backoffs >= limits.BACKOFFS_FROM_THE_START:
            self._found("gradient", "backward")

    def before_scale_update(self, scaler: Any) -> None:
        if has_overflowed(scaler):
            self._backoffs += 1
            limit = limits.BACKOFFS_FROM_A_GOOD_SCALE if self._had_good_window else limits.BACKOFFS_FROM_THE_START
            if self._backoffs >= limit or (scaler.get_scale() <= 1 and not self._is_patient):
                self._found("gradient", "scaler")
        else:
            self._backoffs, self._bad_losses, self._had_good_window = 0, 0, True
            self._is_patient = self._saved is not None
        self._scaler = None
        self._end_window()

    def before_step(self, optimizer: torch.optim.Optimizer, caller: FrameType) -> None:
        self._in_step = True
        if self._found_tested_nan():
            return
        is_new = optimizer not in self._optimizers
        self._optimizers.add(optimizer)
        if self._scaler is None and self._batches.window and not self._window_ended:
            if self._doubtful and not self._check.is_finite():
                return self._found("gradient", "scaler")
            # The script may have changed the gradients since, if only by clipping them.
            if not self._check.looks_finite() and not self._check.is_finite():
                return self._found("gradient", "step")
        self._doubtful = False
        # An update can spoil finite weights with finite gradients, as Adam does in fp16, where its epsilon is zero.
        first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
        if first is not None and (is_new or first.dtype is torch.float16) and not registry.partitions_of(optimizer):
            script = next(script_frames(caller), None)
            source = source_text(script.f_code.co_filename, script.f_lineno) if script else None
            self._before_update = UpdateCopy.within(_COPIED_BYTES, optimizer, source)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._in_step = False
        copy, self._before_update = self._before_update, None
        if copy is not None and any(map(kinds_in, copy.parameters)):
            return self._found("update", "update", copy)
        if self._scaler is None:
            self._backoffs = 0
            self._end_window()

    def _end_window(self) -> None:
        self._windows += not self._window_ended
        self._window_ended = True

    def on_exit(self, traceback: TracebackType | None) -> None:
        if traceback is not None:
            self._bad_losses = _BAD_LOSSES_IN_A_ROW
        if self._batches.candidates and not self._found_tested_nan():
            # Such as the error that `Categorical` or a binary cross-entropy raises for a NaN.
            spoiled = [tensor for tensor in computed_along(traceback) if is_spoiled(tensor)]
            if spoiled:
                self._found_loss(spoiled, math.nan, "test")

    def _scale(self) -> float:
        return float(self._scaler.get_scale()) if self._scaler is not None else 1.0

    def _found_loss(self, losses: list[torch.Tensor], value: float, stage: str) -> None:
        if self._saved is not None and not self._is_patient:
            return
        self._losses.append(value)
        self._batch = self._batches.settle(losses)
        if losses:
            self._precision = Graph(losses).precision()
        self._found("loss", stage)

    def _found(self, trigger: str, stage: str, update: UpdateCopy | None = None) -> None:
        if self._saved is not None and not self._is_patient:
            return  # It has not got over the last one.
        self.listening = self._is_patient = False
        window = list(self._batches.window) if self._batch else []
        incident = Incident(
            trigger=trigger,
            stage=stage,
            batch=self._batches.begun - 1 if self._batch else self._passes - (trigger != "loss"),
            window=self._windows,
            precision=self._precision,
            scale=self._scale(),
            losses=list(self._losses),
            norms=list(self._norms),
            batches=window,
            # After any batch of the window a scaler's gradients may be infinite and do no harm.
            suspects=len(window) if stage == "scaler" else 1,
            optimizers=list(self._optimizers),
            update=update,
        )
        what = {"loss": "the loss of", "gradient": "a gradient of", "update": "a weight after"}[trigger]
        news = f"{what} batch {incident.batch} is not finite"
        try:
            with torch.no_grad():
                path = save(self._folder, incident, self._batches, self._launch, self._saved)
            if path is not None:
                news += "" if self._saved is None else ", and its capsule replaces the one that the run got over"
                self._saved, self.listening = path, self._has_scaler and is_alone()
                say(f"{news}. To find out why:\n  misstep replay {shlex.quote(path)}")
        except Exception as error:
            say(f"{news}, but {why_not_saved(self._folder, error)}. The run goes on.")
        if not self.listening:
            self._batches, self._batch = Batches(), None
