"""`cmake --install`, of this build and of one that ./dev makes without conda."""

import shutil
import subprocess
from pathlib import Path

import pytest
from example_loops import EXAMPLES, check_example

pytestmark = pytest.mark.full


def use_from_cpp(machine, prefix, *wrapper, with_examples=False):
    project = shutil.copytree(Path(__file__).with_name("consumer"), prefix.with_name(f"{prefix.name}-user"))
    if with_examples:
        shutil.copytree(machine.root / "harness/probe/examples/loops", project / "loops")
    configure = ["/usr/bin/cmake" if Path("/usr/bin/cmake").exists() else "cmake", "-S", project]
    configure.append(f"-DCMAKE_PREFIX_PATH={prefix}")
    machine.run(*wrapper, *configure, "-B", project / "build")
    machine.run(*wrapper, configure[0], "--build", project / "build")
    assert float(machine.run(*wrapper, project / "build/train")) < 0.05
    return configure


def test_this_build_installs_and_needs_no_checkout(machine, root, build, pytorch, misstep):
    # Other tests are using the checkout, so it vanishes only for these commands.
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', root]
    if subprocess.run([*hidden, "true"]).returncode != 0:
        pytest.skip("this machine allows no mount namespace")
    machine.run(shutil.which("cmake"), "--install", build, "--prefix", machine.folder / "staged")
    prefix = (machine.folder / "staged").rename(machine.folder / "prefix")

    assert len(machine.scenarios_run_by(*hidden, prefix / "bin/misstep", "run", "--shard", "2/8")) >= 5
    configure = use_from_cpp(machine, prefix, *hidden, with_examples=True)
    misstep.program = prefix / "bin/misstep"
    for name, example in EXAMPLES.items():
        check_example(misstep, prefix.with_name("prefix-user") / "build/example-loops", name, "--case", example.case)
    other = f"-DTorch_DIR={pytorch['2.6.0']}/torch/share/cmake/Torch"
    assert "misstep was built for LibTorch" in machine.run(*configure, "-B", "mismatched", other, code=1)
    shutil.rmtree(prefix)


def test_dev_without_conda_builds_with_pips_pytorch(machine):
    source = machine.checkout("no-conda")
    assert "virtual environment" in machine.run(source / "dev", "build")
    assert (source / ".deps/pyvenv.cfg").exists()
    assert "Installing" not in machine.run(source / "dev", "build")
    assert len(machine.scenarios_run_by(source / "build/bin/misstep", "run", "--shard", "3/16")) >= 2

    prefix = machine.folder / "from-pip"
    machine.run(source / ".deps/bin/cmake", "--install", source / "build", "--prefix", prefix)
    shutil.rmtree(source)
    assert len(machine.scenarios_run_by(prefix / "bin/misstep", "run", "--shard", "4/16")) >= 2
    use_from_cpp(machine, prefix)
    shutil.rmtree(prefix)
