import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HIDDEN_TOOLS = ("conda", "mamba", "micromamba", "misstep")
HIDDEN_VARIABLES = ("CONDA", "MAMBA", "MISSTEP", "CMAKE", "PYTHON", "VIRTUAL_ENV", "LD_", "CXX")


class Machine:
    """A user's machine, as far as a folder can be one: g++, Python and git, and neither conda nor our libraries."""

    def __init__(self, root, folder):
        self.root = root
        self.folder = folder
        (folder / "tmp").mkdir(parents=True)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(HIDDEN_VARIABLES)}
        self.environment.update(PATH=str(self.link_tools()), TMPDIR=str(folder / "tmp"))
        # Only to save time.
        self.environment.update(
            CCACHE_BASEDIR=str(folder), CCACHE_NOHASHDIR="1", PIP_COMPILE="0", CXXFLAGS="-O0 -DNDEBUG"
        )
        self.environment.update(CMAKE_BUILD_TYPE="None", SKBUILD_CMAKE_BUILD_TYPE="None", SKBUILD_BUILD_DIR="build")
        self.environment.update(CMAKE_BUILD_PARALLEL_LEVEL=os.environ.get("JOBS", str(len(os.sched_getaffinity(0)))))

    def link_tools(self):
        tools = {
            "python3": Path(sys.executable).resolve(),
            "ccache": shutil.which("ccache"),
            "cmake": shutil.which("cmake"),
        }
        for folder in ("/usr/bin", "/bin"):
            tools = {**{path.name: path for path in Path(folder).iterdir()}, **tools}
        (self.folder / "bin").mkdir()
        for name, path in tools.items():
            if path and name not in HIDDEN_TOOLS:
                (self.folder / "bin" / name).symlink_to(path)
        return self.folder / "bin"

    def run(self, *command, code=0, cwd=None):
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.folder,
            env=self.environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=3600,
        )
        assert done.returncode == code, done.stdout[-8000:]
        return done.stdout

    def checkout(self, name):
        """A repository of the working tree as it is now."""
        folder = self.folder / name
        for file in self.run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=self.root).split("\0"):
            if (self.root / file).is_file():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.root / file, folder / file)
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
            self.run("git", *words, cwd=folder)
        return folder

    def virtual_environment(self, name, torch=None):
        """It borrows its PyTorch, which takes gigabytes, from one of .deps-pip-*."""
        folder = self.folder / name
        self.run("python3", "-m", "venv", folder)
        if torch:
            (packages,) = folder.glob("lib/python*/site-packages")
            (packages / "torch.pth").write_text(str(torch))
        return folder / "bin"

    def scenarios_run_by(self, *command):
        report = self.folder / "report.json"
        self.run(*command, "--report", report)
        scenarios = json.loads(report.read_text())["scenarios"]
        return [scenario["name"] for scenario in scenarios if scenario["status"] == "passed"]


@pytest.fixture(scope="session")
def machine(root):
    # Always the same path, or ccache would not know the files again.
    folder = Path(tempfile.gettempdir(), "misstep-install-" + hashlib.sha256(bytes(root)).hexdigest()[:8])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    yield Machine(root, folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def pytorch(root):
    """The folders that hold pip's oldest and newest supported PyTorch, by version."""
    found = {
        version: next(root.glob(f".deps-pip-{version}/lib/python*/site-packages"), None)
        for version in ("2.6.0", "2.16.0")
    }
    if not all(found.values()):
        pytest.skip("pip's PyTorch is not installed: `./dev test --full` installs it")
    return {version: folder.resolve() for version, folder in found.items()}
