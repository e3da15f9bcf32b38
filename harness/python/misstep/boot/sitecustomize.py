"""Starts misstep inside any Python that has this folder on its path, and then gets out of the way."""

import importlib
import importlib.util
import os
import sys


def _load_package(folder: str) -> None:
    # By location, so that no folder of ours stays on the script's path, and no other release of misstep is picked up.
    spec = importlib.util.spec_from_file_location("misstep", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["misstep"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["misstep"])


def _run_hidden_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = ours


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_load_package(os.path.dirname(_folder))
if os.environ.get("MISSTEP_ENTRY"):
    importlib.import_module(os.environ["MISSTEP_ENTRY"]).start()
_run_hidden_sitecustomize()
