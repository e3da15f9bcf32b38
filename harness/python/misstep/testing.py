"""Assertions for pytest, or any test runner.

def test_the_loop():
    assert_script_passes("train.py", "--epochs", "1", ranks=2)
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Union

from misstep.__main__ import command

Word = Union[str, int, float, "os.PathLike[str]"]


def assert_script_passes(
    script: Word,
    *arguments: Word,
    ranks: int | None = None,
    strict: bool = False,
    baseline: Word | None = None,
    options: Sequence[Word] = (),
    cwd: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Runs `misstep test` on a script, and returns the report. A `.py` file runs under this Python, and anything else
    is taken for a program, such as `torchrun`. `options` are further flags of `misstep test`."""
    __tracebackhide__ = True
    flags: list[Word] = [*options, *(["--strict"] if strict else [])]
    for flag, value in (("--ranks", ranks), ("--baseline", baseline)):
        flags += [] if value is None else [flag, value]
    python = [sys.executable] if str(script).endswith(".py") else []
    return _assert_passes("test", [*flags, "--", *python, script, *arguments], cwd)


def assert_scenarios_pass(
    *paths: Word, options: Sequence[Word] = (), cwd: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Runs `misstep run` on scenario files and folders, and returns the report."""
    __tracebackhide__ = True
    return _assert_passes("run", [*options, *paths], cwd)


def _assert_passes(name: str, words: Sequence[Word], cwd: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Whatever is not a pass fails, an inconclusive run too."""
    __tracebackhide__ = True
    program, environment = command()
    arguments = [str(word) for word in words]
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    with tempfile.TemporaryDirectory(prefix="misstep-") as folder:
        if "--report" in own[:-1]:
            report = Path(cwd or ".", own[own.index("--report") + 1])
        else:
            report = Path(folder, "report.json")
            arguments[:0] = ["--report", str(report)]
        done = subprocess.run(
            [program, name, *arguments],
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode != 0:
            verdict = {1: "failed", 2: "was given bad input", 3: "was inconclusive"}.get(done.returncode, "was killed")
            raise AssertionError(f"misstep {name} {verdict}:\n\n{done.stdout}")
        parsed: dict[str, Any] = json.loads(report.read_text(encoding="utf-8"))
        return parsed
