"""Wheels and git URLs, with pip's usual build isolation. The source is gone before anything runs."""

import shutil

import pytest

pytestmark = pytest.mark.full

ASSERTIONS = """
from misstep.testing import assert_scenarios_pass
print(assert_scenarios_pass("clean.json")["scenarios"][0]["status"])
"""


@pytest.fixture(scope="module")
def wheel(machine, pytorch):
    source = machine.checkout("for-wheel")
    builder = machine.virtual_environment("builder", pytorch["2.16.0"])
    machine.run(builder / "pip", "wheel", source, "--wheel-dir", "dist")
    shutil.rmtree(source)
    shutil.rmtree(builder.parent)
    (machine.folder / "clean.json").write_text("{}")
    (built,) = machine.folder.glob("dist/misstep-*-py3-none-linux_*.whl")
    return built


def test_a_wheel_built_beside_pytorch_has_the_trainer(machine, pytorch, wheel):
    user = machine.virtual_environment("same torch", pytorch["2.16.0"])
    machine.run(user / "python", "-m", "pip", "install", wheel)
    assert len(machine.scenarios_run_by(user / "misstep", "run", "--shard", "1/8")) >= 5
    assert machine.run(user / "python", "-c", ASSERTIONS) == "passed\n"
    version = machine.run(user / "python", "-c", "import importlib.metadata as m; print(m.version('misstep'))")
    assert machine.run(user / "misstep", "--version") == f"misstep {version}"
    assert wheel.stat().st_size < 100e6


def test_another_pytorch_gets_a_message(machine, pytorch, wheel):
    user = machine.virtual_environment("other-torch", pytorch["2.6.0"])
    machine.run(user / "pip", "install", wheel)
    said = " ".join(machine.run(user / "misstep", "run", "clean.json", code=3).split())
    assert "built for PyTorch 2.16.0" in said and "holds PyTorch 2.6.0" in said
    assert "symbol" not in said


def test_a_git_url_without_pytorch_tests_scripts(machine, pytorch):
    source = machine.checkout("for-git")
    scripts = shutil.copytree(source / "scenarios/scripts/skip-keeps-graph", machine.folder / "scripts")
    user = machine.virtual_environment("no-torch")
    machine.run(user / "pip", "install", "--no-cache-dir", f"git+{source.as_uri()}")
    shutil.rmtree(source)

    (machine.folder / "clean.json").write_text("{}")
    said = " ".join(machine.run(user / "misstep", "run", "clean.json", code=3).split())
    assert "no built-in trainer" in said and "pip install" in said
    python = machine.virtual_environment("scripts-own", pytorch["2.6.0"]) / "python"
    assert "memory-released" in machine.run(user / "misstep", "test", "--", python, "train.py", code=1, cwd=scripts)
