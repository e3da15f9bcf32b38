"""Keeps experiment trackers off where a script's own arguments would override the engine's environment variables."""

from __future__ import annotations

import os
from typing import Any

from misstep.attach import hub
from misstep.attach.points import Function, Point, arguments_of

# Without these, as arguments or as variables, Trackio only writes a local file.
_TRACKIO_REMOTES = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


def turn_off() -> None:
    for tracker in ("wandb", "swanlab"):
        _force(Point(tracker, "init"), mode="disabled")
        Point(tracker, "login").disable(result=True)
    _force(Point("neptune", "init_run"), mode="debug")
    _force(Point("comet_ml", "start"), online=False)
    Point("trackio", "init").around(_keep_trackio_local)
    for name in ("sync", "freeze"):
        Point("trackio", name).disable()
    _keep_mlflow_local(os.environ.get("MLFLOW_TRACKING_URI") or "file:///tmp/mlruns")
    hub.turn_off_uploads()


def _force(point: Point, **forced: Any) -> None:
    point.around(lambda original, *args, **kwargs: original(*args, **{**kwargs, **forced}))


def _keep_trackio_local(original: Function, *args: Any, **kwargs: Any) -> Any:
    bound = arguments_of(original, args, kwargs)
    for name in _TRACKIO_REMOTES:
        os.environ.pop(f"TRACKIO_{name.upper()}", None)
        if name in bound.arguments:
            bound.arguments[name] = None
    return original(*bound.args, **bound.kwargs)


def _keep_mlflow_local(local: str) -> None:
    """Whichever way a script names its server, the name goes through one of these."""
    for name in ("get_tracking_uri", "_resolve_tracking_uri"):
        Point("mlflow.tracking._tracking_service.utils", name).disable(result=local)
    for name in ("get_registry_uri", "_resolve_registry_uri"):
        Point("mlflow.tracking._model_registry.utils", name).disable(result=local)
