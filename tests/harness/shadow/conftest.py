import os
import subprocess
import sys
import textwrap

import pytest


def snapshot(folder):
    """All that can be told about a tree, but for the times of access."""
    entries = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        entries[path] = (content, status.st_mode, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return entries


class FileShadow:
    """Runs programs under the file shadow, in a project that already has checkpoints, logs and links."""

    def __init__(self, library, folder):
        self.library = library
        self.folder = folder
        self.home = self.populate(folder / "shadowed")
        self.shadow = folder / "shadow"

    @staticmethod
    def populate(home):
        for name in (
            "project/runs/step-1/model.pt",
            "project/runs/step-2/model.pt",
            "project/train.log",
            "project/deep/a/b/c/d/e/f/leaf",
            "project/déjà vu/notes",
            "store/best.pt",
            "tmp/other",
        ):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(f"old {name}\n")
        (home / "project/empty").mkdir()
        (home / "project/runs/latest").symlink_to("step-2")
        (home / "project/outside").symlink_to(home / "store")
        (home / "project/best.pt").symlink_to("../store/best.pt")
        (home / "project/dangling").symlink_to("../store/later.pt")
        for age, path in enumerate(sorted(home.rglob("*"))):
            os.utime(path, (1e9 + age, 1e9 + age), follow_symlinks=False)
        return home

    def start(self, program, home, **variables):
        command = [sys.executable, "-c", textwrap.dedent(program)] if isinstance(program, str) else program
        environment = {**os.environ, "TMPDIR": home / "tmp", "PYTHONDONTWRITEBYTECODE": "1", **variables}
        done = subprocess.run(
            command, cwd=home / "project", env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return (done.stdout + done.stderr).replace(str(home), "~")

    def run(self, program, **variables):
        """What the program printed. It must have changed nothing."""
        before = snapshot(self.home)
        said = self.start(
            program, self.home, **{"LD_PRELOAD": self.library, "MISSTEP_SHADOW": self.shadow, **variables}
        )
        assert snapshot(self.home) == before
        return said

    def same_as_unshadowed(self, *programs):
        """Each program must print what it prints on a real copy of the project, and leave the same tree."""
        plain = self.populate(self.folder / "plain")
        for program in (*programs, LIST_TREE):
            assert self.run(program) == self.start(program, plain)


LIST_TREE = """
import os
for folder, folders, files in sorted(os.walk("..")):
    for path in sorted(os.path.join(folder, name) for name in folders + files):
        status = os.lstat(path)
        content = os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and open(path, "rb").read(200)
        print(path, oct(status.st_mode), content, status.st_mtime if status.st_mtime < 1.5e9 else "new")
"""


@pytest.fixture
def file_shadow(build, tmp_path_factory):
    # A short path, since a DataLoader's sockets lie under it, and their addresses hold 107 characters.
    library = build / "lib/misstep/libmisstep-guard.so"
    assert library.exists()
    return FileShadow(library, tmp_path_factory.mktemp("g"))
