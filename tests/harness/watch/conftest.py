import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

SCRIPTS = Path(__file__).with_name("scripts")


class Project:
    """A user's folder, with the scripts in it."""

    def __init__(self, misstep):
        self.misstep = misstep
        self.folder = misstep.folder
        self.env = {"XDG_STATE_HOME": str(self.folder / "state"), "OMP_NUM_THREADS": "1"}
        shutil.copytree(SCRIPTS, self.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))

    def watch(self, *words, python=sys.executable):
        return self.misstep("watch", "--out", "out", "--", python, *words, env=self.env)

    def replay(self, *words):
        return self.misstep("replay", self.capsule, *words, env=self.env)

    def debug(self, path, commands):
        command = [self.misstep.program, "replay", path, "--debug"]
        environment = {**os.environ, **self.env}
        return subprocess.run(command, cwd=self.folder, env=environment, input=commands, capture_output=True, text=True)

    @property
    def capsule(self):
        (path,) = (self.folder / "out").iterdir()
        return path

    @property
    def summary(self):
        with safe_open(self.capsule, "pt") as file:
            return json.loads(file.metadata()["summary"])

    def line(self, source):
        file, number = source.rsplit(":", 1)
        return (self.folder / file).read_text().splitlines()[int(number) - 1]


@pytest.fixture
def project(misstep):
    return Project(misstep)


@pytest.fixture(scope="session")
def once():
    return {}


@pytest.fixture
def accumulated(misstep, tmp_path_factory, once):
    """One watched run, for the tests that only read it: a NaN is born in the backward pass of batch 13."""
    if not once:
        once["project"] = project = Project(type(misstep)(tmp_path_factory.mktemp("watched")))
        project.run = project.watch("loops.py", "accumulating")
    return once["project"]
