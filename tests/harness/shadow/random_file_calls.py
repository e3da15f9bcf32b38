"""Makes seeded calls on a few names, and prints what each gave. A seed must print the same under the file shadow."""

import errno
import os
import random
import shutil
import sys

FOLDERS = ["", "", "runs/", "runs/step-1/", "runs/latest/", "outside/", "empty/", "new/", "deep/a/", "runs/latest/../"]
NAMES = ["runs", "step-1", "step-2", "latest", "model.pt", "best.pt", "dangling", "new", "empty", "train.log", "a", "b"]


def write(path, mode):
    with open(path, mode) as file:
        file.write(f"{draw.random():.3f}")


def read(path):
    with open(path) as file:
        return file.read()


def through_descriptor(folder, name):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=descriptor))
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def from_inside(folder, name):
    home = os.getcwd()
    os.chdir(folder)
    try:
        write(name, "a")
        return os.getcwd(), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(home)


CALLS = {
    "write": lambda a, b: write(a, draw.choice(["w", "a", "x", "r+"])),
    "read": lambda a, b: read(a),
    "truncate": lambda a, b: os.truncate(a, 2),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "rmdir": lambda a, b: os.rmdir(a),
    "unlink": lambda a, b: os.unlink(a),
    "rename": os.rename,
    "link": lambda a, b: os.link(a, b, follow_symlinks=False),
    "symlink": lambda a, b: os.symlink(a, b),
    "readlink": lambda a, b: os.readlink(a),
    "chmod": lambda a, b: os.chmod(a, draw.choice([0o700, 0o750])),
    "utime": lambda a, b: os.utime(a, (5, 5)),
    "stat": lambda a, b: (os.stat(a).st_mode, min(os.stat(a).st_mtime, 1.5e9)),
    "realpath": lambda a, b: os.path.realpath(a),
    "scandir": lambda a, b: sorted((entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(a)),
    "copy": shutil.copy2,
    "rmtree": lambda a, b: draw.random() < 0.3 and shutil.rmtree(a),
    "descriptor": lambda a, b: through_descriptor(a, draw.choice(NAMES)),
    "chdir": lambda a, b: from_inside(a, draw.choice(NAMES)),
}

draw = random.Random(int(sys.argv[1]))
for _ in range(1500):
    call = draw.choice(list(CALLS))
    paths = [draw.choice(FOLDERS) + draw.choice(NAMES) for _ in range(2)]
    try:
        print(call, paths, CALLS[call](*paths))
    except OSError as error:
        # Where a call on two paths is wrong in two ways, either error is right.
        print(call, paths, "refused" if call in ("rename", "link") else errno.errorcode.get(error.errno))
