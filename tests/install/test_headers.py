"""Every include path of a release still works, in an installation and in a project that embeds misstep."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("headers-0.1.0.txt").read_text().split()


def included_by(path):
    return re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)


def unresolved(names, folders):
    """The headers that a compiler would not find in `folders`, among `names` and all that they include."""
    waiting, seen, missing = list(names), set(), []
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if found := [folder / name for folder in folders if (folder / name).is_file()]:
            waiting += included_by(found[0])
        else:
            missing.append(name)
    return missing


@pytest.fixture(scope="module")
def installed(build, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    cmake = re.search(r"^CMAKE_COMMAND:INTERNAL=(.+)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)[1]
    subprocess.run([cmake, "--install", build, "--component", "headers", "--prefix", prefix], check=True)
    return prefix / "include/misstep"


def test_the_released_headers_are_installed(installed):
    assert "trainer/checkpoint.h" in RELEASED
    assert unresolved(RELEASED, [installed]) == []


def test_an_installed_header_includes_only_installed_ones(installed):
    names = [str(path.relative_to(installed)) for path in installed.rglob("*.h")]
    assert "trainer/storage/checkpoint.h" in names
    assert unresolved(names, [installed]) == [], "list them in cmake/Headers.cmake"


def test_a_target_that_links_the_trainer_finds_the_released_headers(build):
    entries = json.loads((build / "compile_commands.json").read_text())
    command = next(entry["command"] for entry in entries if "misstep-train-text.dir" in entry["command"])
    folders = [Path(word.removeprefix("-I")) for word in shlex.split(command) if word.startswith("-I")]
    assert unresolved(RELEASED, folders) == []


def test_the_sources_need_no_forwarding_header(root):
    """The rules in tests/test_layout.py follow includes through the source tree alone."""
    paths = [path for folder in ("trainer", "harness", "reports") for path in (root / folder).rglob("*")]
    names = [str(path.relative_to(root)) for path in paths if path.suffix in (".cpp", ".h", ".cu", ".cuh")]
    assert "trainer/trainer.cpp" in names
    # The examples are copied out of the tree to be built, and so name their own header without a path.
    assert unresolved(names, [root, root / "harness/probe/examples/loops"]) == []
