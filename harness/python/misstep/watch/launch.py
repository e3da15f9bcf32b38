"""How this Python was started.

A capsule may come from anybody, so replay takes no command from it. The command goes into a record that only this user
can write, and the capsule holds that record's name.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys

from misstep.secrets import Secrets

_PARENT = "MISSTEP_WATCH_LAUNCH"
_MOST_VARIABLE_BYTES = 100_000  # Linux starts no program with a variable of more than 128 KiB.
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CRED|AUTH|COOKIE|PROXY|URL|URI|DSN", re.IGNORECASE)
_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONHASHSEED", "HF_HOME")
# What tells a process that it is one of several. Only whole numbers are kept.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK")


def own_command() -> list[str]:
    with open("/proc/self/cmdline", "rb") as file:
        return [sys.executable, *map(os.fsdecode, file.read().split(b"\0")[1:-1])]


def script_digest() -> tuple[str | None, str | None]:
    """The main script's path and SHA-256."""
    import hashlib

    path = getattr(sys.modules.get("__mp_main__") or sys.modules.get("__main__"), "__file__", None)
    with contextlib.suppress(OSError, TypeError), open(path, "rb") as file:  # type: ignore[arg-type]
        return path, hashlib.sha256(file.read()).hexdigest()
    return None, None


def _record_folders() -> list[str]:
    state = os.environ.get("XDG_STATE_HOME") or os.path.join(os.environ.get("HOME", "/dev/null"), ".local/state")
    return [os.path.join(state, "misstep/launches"), f"/tmp/misstep-launches-{os.getuid()}"]


class Launch:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self.script: str | None = None
        self.digest: str | None = None
        self.command: list[str] = []
        self.folder = ""
        with contextlib.suppress(OSError):
            self.command, self.folder = own_command(), os.getcwd()
        # A process that `multiprocessing` has started is replayed through the script that started it.
        if any(word.startswith("from multiprocessing") for word in self.command) and _PARENT in os.environ:
            self.command, self.folder = json.loads(os.environ[_PARENT])
        elif len(text := json.dumps([self.command, self.folder])) < _MOST_VARIABLE_BYTES:
            os.environ[_PARENT] = text

    def note_script(self) -> None:
        self.script, self.digest = script_digest()

    def secrets(self) -> Secrets:
        return Secrets(self._environment)

    def _variables(self) -> dict[str, str]:
        """Those that the script's own files name, and the search paths. None that looks like a secret."""
        files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)}
        own = {file for file in files if file and file.startswith(self.folder) and "-packages" not in file}
        names = set(_PATHS)
        for path in (*own, self.script):
            with contextlib.suppress(OSError, TypeError), open(path, errors="replace") as file:
                names.update(re.findall(r"""(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)["']""", file.read()))
        kept = {name: self._environment[name] for name in names & self._environment.keys() if not _SECRET.search(name)}
        secrets, boot = self.secrets(), self._environment.get("MISSTEP_FIRST_IN_PYTHONPATH")
        kept = {
            name: value
            for name, value in kept.items()
            if name in _PATHS or os.path.exists(value) or not secrets.are_in(value)
        }
        kept["PYTHONPATH"] = ":".join(folder for folder in kept.get("PYTHONPATH", "").split(":") if folder != boot)
        left_out = ("MISSTEP_", "MASTER_", "TORCHELASTIC_", "LD_PRELOAD", *RANK_VARIABLES)
        return {name: value for name, value in kept.items() if value and not name.startswith(left_out)}

    def record(self) -> str | None:
        """Writes the record, and returns its name. None if there is no place for it."""
        import hashlib

        def raw(text: str) -> str:
            # A path need not be UTF-8, and JSON must be.
            return os.fsencode(text).decode("latin-1")

        variables = {name: raw(value) for name, value in self._variables().items()}
        record = {
            "format": 1,
            "command": [*map(raw, self.command)],
            "folder": raw(self.folder),
            "environment": variables,
        }
        text = json.dumps(record, sort_keys=True).encode()
        name = hashlib.sha256(text).hexdigest()[:32]
        for folder in _record_folders():
            partial = os.path.join(folder, f".{name}.{os.getpid()}")
            try:
                os.makedirs(folder, mode=0o700, exist_ok=True)
                if os.stat(folder).st_uid != os.getuid():
                    continue
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(text)
                os.replace(partial, os.path.join(folder, name + ".json"))
                return name
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
        return None
