"""Keeps experiment trackers off where a script's own arguments would override the engine's environment variables."""

from __future__ import annotations

import os
import sys
from typing import Any

from misstep.attach.points import Function, Point
from misstep.imports import after_import

_HUB = "huggingface_hub.hf_api"


def turn_off() -> None:
    _force(Point("wandb", "init"), mode="disabled")
    Point("wandb", "login").disable(result=True)
    _force(Point("neptune", "init_run"), mode="debug")
    _force(Point("comet_ml", "start"), online=False)
    after_import("mlflow", lambda _: _keep_mlflow_local())
    for owner in ("HfApi.", ""):
        Point(_HUB, f"{owner}create_repo").around(_pretend_to_create_repo)
        for name in ("create_commit", "upload_file", "upload_folder", "upload_large_folder"):
            Point(_HUB, owner + name).disable()


def _force(point: Point, **forced: Any) -> None:
    point.around(lambda original, *args, **kwargs: original(*args, **{**kwargs, **forced}))


def _keep_mlflow_local() -> None:
    local = os.environ.get("MLFLOW_TRACKING_URI")
    Point("mlflow", "set_tracking_uri").around(lambda original, uri: original(local))
    Point("mlflow", "MlflowClient.__init__").around(lambda original, client, *args, **kwargs: original(client, local))


def _pretend_to_create_repo(original: Function, *args: Any, **kwargs: Any) -> Any:
    name = kwargs.get("repo_id") or next(arg for arg in args if isinstance(arg, str))
    return sys.modules[_HUB].RepoUrl(name if "/" in name else f"misstep/{name}")
