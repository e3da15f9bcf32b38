"""The `misstep` command of a wheel, and `python -m misstep`: starts the executable that came with this package."""

from __future__ import annotations

import importlib.util
import os
import signal
import sys


def libtorch_root() -> str | None:
    """The folder that holds this Python's LibTorch. Importing torch to ask would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = os.path.dirname(spec.origin)
    library = os.path.join(folder, "lib", "libtorch_cpu.so")
    # conda's is a link into the environment's own lib/.
    linked = os.path.dirname(os.path.dirname(os.path.realpath(library)))
    return linked if os.path.isdir(os.path.join(linked, "share", "cmake", "Torch")) else folder


def _without_own_commands(path: str) -> str:
    """uvx puts misstep's own environment first, whose `python` is not the one that the user means."""
    first, _, rest = path.partition(os.pathsep)
    is_activated = sys.prefix in (os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"))
    is_tools = sys.prefix != sys.base_prefix and first == os.path.dirname(sys.executable) and not is_activated
    return rest if is_tools and rest else path


def command() -> tuple[str, dict[str, str]]:
    """The executable, and the environment to run it in."""
    package = os.path.dirname(os.path.abspath(__file__))
    environment = dict(os.environ)
    in_wheel = os.path.join(package, "_native", "bin", "misstep")
    if os.path.exists(in_wheel):
        root = libtorch_root()
        if root is not None:
            environment.setdefault("MISSTEP_LIBTORCH", root)
        elif "PATH" in environment:
            environment["PATH"] = _without_own_commands(environment["PATH"])
        return in_wheel, environment
    installed = os.path.normpath(os.path.join(package, "../../../../bin/misstep"))
    return installed if os.path.exists(installed) else "misstep", environment


def main() -> None:
    program, environment = command()
    # Python ignores these, and the executable would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(program, ["misstep", *sys.argv[1:]], environment)
    except OSError as error:
        print(f"error: cannot start {program}: {error.strerror}", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()
