"""Keeps experiment trackers off where a script's own arguments would override the engine's environment variables."""

from __future__ import annotations

import os
from typing import Any

from misstep.imports import after_import
from misstep.probe.patching import Function, around


def turn_off() -> None:
    after_import("wandb", lambda module: _force(module, "init", mode="disabled"))
    after_import("wandb", lambda module: around(module, "login")(lambda *args, **kwargs: True))
    after_import("neptune", lambda module: _force(module, "init_run", mode="debug"))
    after_import("comet_ml", lambda module: _force(module, "start", online=False))
    after_import("mlflow", _keep_mlflow_local)
    after_import("huggingface_hub.hf_api", _refuse_uploads)


def _force(module: Any, function: str, **forced: Any) -> None:
    around(module, function)(lambda original, *args, **kwargs: original(*args, **{**kwargs, **forced}))


def _keep_mlflow_local(module: Any) -> None:
    local = os.environ.get("MLFLOW_TRACKING_URI")

    @around(module, "set_tracking_uri")
    def set_tracking_uri(original: Function, uri: Any) -> None:
        original(local)

    if hasattr(module, "MlflowClient"):

        @around(module.MlflowClient, "__init__")
        def construct(original: Function, client: Any, *args: Any, **kwargs: Any) -> None:
            original(client, local)


def _refuse_uploads(module: Any) -> None:
    def create_repo(original: Function, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("repo_id") or next(arg for arg in args if isinstance(arg, str))
        return module.RepoUrl(name if "/" in name else f"misstep/{name}")

    for owner in (module.HfApi, module):
        around(owner, "create_repo")(create_repo)
        for name in ("create_commit", "upload_file", "upload_folder", "upload_large_folder"):
            around(owner, name)(lambda *args, **kwargs: None)
