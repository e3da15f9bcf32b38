"""Does a script's imports ahead of it, so that every case can be forked with them done.

Only installed packages are imported. The user's own modules run anew in each case, as they may do anything.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.machinery
import json
import os
import sys
from typing import Any

from misstep import sites


def from_source(path: str, seen: set[str]) -> bool:
    """Imports what the file imports at its top level. False once it sets up something that imports may depend on."""
    seen.add(path)
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return False
    for statement in statements:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names = [statement.module] if statement.module and not statement.level else []
        elif isinstance(statement, (ast.FunctionDef, ast.ClassDef)) or not _prepares_imports(statement):
            continue
        else:
            return False
        for name in names:
            own = _users_file(name)
            if own is None:
                attributes = [alias.name for alias in statement.names] if isinstance(statement, ast.ImportFrom) else []
                _try_import(name, attributes)
            elif own and own not in seen and not from_source(own, seen):
                return False
    return True


def _prepares_imports(statement: ast.stmt) -> bool:
    words = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(statement)}
    return bool(words & {"environ", "putenv", "load_dotenv"}) or {"sys", "path"} <= words


def _users_file(name: str) -> str | None:
    """The file of a module that is the user's own, or an empty string if it has none. Nothing if it is installed."""
    spec = importlib.machinery.PathFinder.find_spec(name.partition(".")[0])
    if spec is None:
        return None if name.partition(".")[0] in sys.builtin_module_names else ""
    if spec.origin is not None and not sites.is_users(spec.origin):
        return None
    return spec.origin or ""


def _try_import(name: str, attributes: list[str]) -> None:
    # The script will meet the same error, and report it as its own.
    with contextlib.suppress(Exception, SystemExit):
        module = importlib.import_module(name)
        for attribute in attributes:  # Transformers imports lazily.
            getattr(module, attribute, None)


class Journal:
    """Notes each import of a run, and the environment that the script had set up for it."""

    def __init__(self) -> None:
        self._start = dict(os.environ)
        self._entries: list[tuple[str, dict[str, str] | None]] = []
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        changes = (
            {key: value for key, value in os.environ.items() if self._start.get(key) != value}
            if "." not in name
            else None
        )
        self._entries.append((name, changes))

    def to_json(self) -> str:
        def installed(name: str) -> bool:
            file = vars(sys.modules[name]).get("__file__") if hasattr(sys.modules.get(name), "__dict__") else None
            return isinstance(file, str) and not sites.is_users(file) and not sites.is_scaffolding(file)

        return json.dumps([entry for entry in list(self._entries) if installed(entry[0])])


def from_journal(path: str) -> None:
    with open(path, encoding="utf-8") as file:
        entries = json.load(file)
    start = dict(os.environ)
    for name, changes in entries:
        os.environ.update(changes or {})
        if name not in sys.modules and _users_file(name) is None:
            _try_import(name, [])
    os.environ.clear()
    os.environ.update(start)
