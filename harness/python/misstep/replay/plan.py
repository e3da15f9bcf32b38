"""The trials of one replay, and the answer that they add up to.

A trial runs one batch once, in a process that ends with it. Results go to a file, from which any later process can
tell which trial is next.
"""

from __future__ import annotations

import json
import os
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from misstep.capsule import Capsule, strict_json

Result = dict[str, Any]
ORIGIN_KEYS = ("phase", "op", "module", "source", "inputs", "output", "inherited", "ordinal")
_REPLAYABLE = (None, "FSDP2", "HSDP", *(f"DeepSpeed ZeRO {stage}" for stage in (1, 2, 3)))


@dataclass(frozen=True)
class Trial:
    #: Indices into the capsule's ranks, and into that rank's batches.
    part: int
    batch: int
    #: The rank that the script takes itself for, as an index too.
    host: int = 0
    precision: str | None = None
    #: Samples that are replaced by another, and the size of the batch.
    without: tuple[int, ...] = ()
    size: int = 0
    #: Runs the lines that prepare the batch, and not the model.
    preparation: bool = False
    #: Goes on through the rest of the window, over which the gradient may have grown.
    whole_window: bool = False
    #: The operation at which to start the debugger, and what to say there.
    stop_at: int | None = None
    banner: str = ""

    @property
    def is_traced(self) -> bool:
        return self.precision is None and not self.without


def _survived(result: Result) -> bool | None:
    return None if "error" in result else not result["bad"]


def write_answer(path: str, answer: Result) -> None:
    with open(path + ".partial", "w") as file:
        file.write(strict_json(answer))
    os.replace(path + ".partial", path)


class Plan:
    def __init__(self, capsule: Capsule, answer_path: str) -> None:
        self.capsule = capsule
        self.summary: dict[str, Any] = json.loads(capsule.metadata["summary"])
        self.ranks: list[dict[str, Any]] = json.loads(capsule.metadata["ranks"])
        self._answer_path = answer_path
        self._results_path = answer_path + ".trials"
        self._answer: Result = {}
        self._debug = bool(os.environ.get("MISSTEP_REPLAY_BREAK"))

    def results(self) -> list[Result]:
        if not os.path.exists(self._results_path):
            return []
        with open(self._results_path) as file:
            return [json.loads(line) for line in file]

    def record(self, result: Result) -> None:
        with open(self._results_path, "a") as file:
            file.write(json.dumps(result) + "\n")

    def next_trial(self) -> Trial | None:
        trials = self._trials()
        try:
            trial = next(trials)
            for result in self.results():
                trial = trials.send(result)
            return trial
        except StopIteration as end:
            self._answer = end.value
            return None

    def write_answer(self) -> None:
        write_answer(self._answer_path, self._answer)

    def _suspects(self) -> list[Trial]:
        trials = [
            Trial(part, batch)
            for part, rank in enumerate(self.ranks)
            for batch in range(len(rank["batches"]))[-rank["suspects"] :]
        ]
        # Most scripts do the same on every rank, and then one start of the script serves them all.
        trials += [replace(trial, host=trial.part) for trial in trials if trial.part > 0]
        accumulates = self.summary["trigger"] in ("gradient", "spike") and len(self.ranks[0]["batches"]) > 1
        return trials + [Trial(0, 0, whole_window=True)] * accumulates

    def _trials(self) -> Generator[Trial, Result, Result]:
        if (layout := self.summary.get("layout")) not in _REPLAYABLE:
            return {
                "reproduced": False,
                "error": f"it is from a run under {layout}, which one rank cannot replay alone",
            }
        alone = []
        for trial in self._suspects():
            found = yield trial
            if found.get("bad"):
                break
            # A whole window may be longer than the script's first epoch, so its failure says nothing.
            alone += [] if trial.whole_window else [found]
        else:
            errors = [result["error"] for result in alone if "error" in result]
            if not alone:
                errors.append("the script called no `nn.Module` before that backward pass, so no batch was saved")
            return {"reproduced": False, "error": errors[0]} if errors else {"reproduced": False, **alone[-1]}

        rank = self.ranks[trial.part]
        batch = rank["batches"][found["reached"]]
        answer = {**found, "reproduced": True, "rank": rank["rank"], "batch": batch["number"]}
        if found.get("inherited") and rank["spoiled_weight"]:
            # No batch is to blame, and the step that was is past.
            module = rank["spoiled_weight"].rpartition(".")[0] or None
            answer.update(phase="update", op=None, module=module, source=None, spoiled_weight=rank["spoiled_weight"])
        else:
            answer["survives"] = {}
            # The library has fixed its own casts by the time that a trial begins.
            is_fixed = "layout" in self.summary and self.summary["precision"] != "fp32"
            for precision in () if "spike" in found or is_fixed else ("fp32", "bf16"):
                same = precision == self.summary["precision"]
                survived = False if same else _survived((yield replace(trial, precision=precision)))
                answer["survives"][precision] = survived
            is_of_batch = found.get("phase") != "update" and not trial.whole_window
            if found.get("batch_size", 0) > 1 and is_of_batch:
                answer.update((yield from self._find_samples(replace(trial, size=found["batch_size"]), found)))
            if len(indices := batch.get("indices") or ()) == found.get("batch_size") and is_of_batch:
                answer["data_indices"] = [indices[sample] for sample in answer.get("samples", range(len(indices)))]
            if found.get("inherited") and not batch["anchor"]["framework"]:
                earlier = yield replace(trial, preparation=True)
                if earlier.get("op"):
                    # The other precisions were tried on data that was already bad.
                    answer.update({key: earlier[key] for key in (*ORIGIN_KEYS, "code", "library_code")}, survives={})
                    found, trial = earlier, replace(trial, preparation=True)
        if self._debug and "ordinal" in found:
            when = "whose backward pass makes" if found["phase"] == "backward" else "that makes"
            banner = f"misstep: stopped at the line {when} the first non-finite value ({found['op']})"
            yield replace(trial, stop_at=found["ordinal"], banner=banner)
        return answer

    def _find_samples(self, trial: Trial, found: Result) -> Generator[Trial, Result, Result]:
        """A sample is guilty if the batch is sound without it."""
        for guess in found["guesses"]:
            if _survived((yield replace(trial, without=tuple(guess)))):
                return {"samples": guess, "samples_confirmed": True}
        # The operation has mixed the samples, so halve the batch. Without a fork, that would take too long.
        left = list(range(trial.size))
        while len(left) > 1 and found["forked"]:
            half = left[: len(left) // 2]
            left = half if _survived((yield replace(trial, without=tuple(half)))) else left[len(half) :]
        if len(left) == 1 and _survived((yield replace(trial, without=tuple(left)))):
            return {"samples": left, "samples_confirmed": True}
        return {"samples": found["guesses"][0] if found["guesses"] else [], "samples_confirmed": False}
