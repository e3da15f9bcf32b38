"""The tutorial's commands exit as it says, and print what it shows. In its output, … stands for anything."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from executable import BUILD, ROOT
from marks import rows

_, *PARTS = (ROOT / "docs/tutorial.md").read_text().split("\n## ")
SECTIONS = {part.partition("\n")[0].partition(".")[0]: part for part in PARTS}


@pytest.mark.parametrize("section", rows(SECTIONS, in_ci=["Pin the behaviour"]))
def test_a_section_runs_as_it_is_written(tmp_path, section):
    folder = shutil.copytree(ROOT / "scenarios/scripts", tmp_path / "scripts")
    path = os.pathsep.join([str(BUILD / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    printed, shown = "", 0
    for before, kind, block in re.findall(r"(.*)\n\n```(\w*)\n((?:.*\n)+?)```", SECTIONS[section]):
        if kind == "json":
            (folder / re.findall("`(.+?)`", before)[-1]).write_text(block)
        for command in block.splitlines() if kind == "sh" else ():
            done = subprocess.run(
                ["bash", "-c", command],
                cwd=folder,
                env={**os.environ, "PATH": path},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            assert done.returncode == int(command.partition("# exits ")[2] or 0), done.stdout
            printed += done.stdout
        for line in block.splitlines() if kind == "" else ():
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
            assert re.search(pattern, " ".join(printed.split())), f"{line}\n{printed}"
            shown += 1
    assert shown > 0


def test_each_founding_report_is_there():
    for folder in (ROOT / "scenarios/scripts").iterdir():
        assert any(f" {folder.name}/train.py" in part for part in PARTS)
