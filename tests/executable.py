"""The built executable, for tests to run."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / os.environ.get("MISSTEP_BUILD", "build")
REPORTING = ("run", "check", "test", "explore", "replay", "compare")


def labels_of(findings):
    """Each as its severity, property, cause and source line."""
    return {" ".join(filter(None, map(f.get, ("severity", "property", "cause", "source")))) for f in findings}


@dataclass
class Finished:
    code: int
    out: str
    err: str
    report: dict | None

    @property
    def scenarios(self):
        return {entry["name"]: entry for entry in self.report["scenarios"]}

    @property
    def only(self):
        (entry,) = self.report["scenarios"]
        return entry


class Misstep:
    """The built executable, run in a scratch folder as a user would run it."""

    program = BUILD / "bin/misstep"

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, env=None):
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        if arguments and arguments[0] in REPORTING and "--report" not in arguments:
            arguments = (arguments[0], "--report", report, *arguments[1:])
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=900,
        )
        parsed = json.loads(report.read_text(), parse_constant=pytest.fail) if report.exists() else None
        return Finished(done.returncode, done.stdout, done.stderr, parsed)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return name

    def run(self, scenario, *arguments):
        return self("run", self.write("scenario.json", scenario), *arguments)
