"""The Hugging Face Hub. Whatever would change something there does nothing, and downloads work as ever."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from types import ModuleType
from typing import Any

from misstep.attach.points import Function, Point
from misstep.imports import after_import

_API = "huggingface_hub.hf_api"
_CHANGES = re.compile(
    r"(add|batch|change|comment|copy|create|delete|duplicate|edit|merge|move|permanently|preupload|rename|set|super"
    r"|update|upload)_|(pause|restart|request)_space|run_(uv_)?job|sync_bucket"
)
# These first read from the repository that they have just made.
_PUSHES = (
    Point("huggingface_hub.hub_mixin", "ModelHubMixin.push_to_hub"),
    Point("transformers.utils.hub", "PushToHubMixin.push_to_hub"),
    Point("diffusers.utils.hub_utils", "PushToHubMixin.push_to_hub"),
    Point("datasets.arrow_dataset", "Dataset.push_to_hub"),
    Point("datasets.dataset_dict", "DatasetDict.push_to_hub"),
    Point("timm.models._hub", "push_to_hf_hub"),
)


class _NothingUploaded(str):
    """Stands for a commit, which is its address with some attributes."""

    commit_url = commit_message = commit_description = oid = repo_url = ""
    pr_url = pr_revision = pr_num = None


def turn_off_uploads() -> None:
    after_import(_API, _replace_changes)
    for point in _PUSHES:
        point.disable(result=_NothingUploaded())


def close_connections() -> None:
    """Its client keeps them open for the next request, and makes new ones if it must."""
    http = sys.modules.get("huggingface_hub.utils._http")
    close = getattr(http, "close_session", None) or getattr(http, "reset_sessions", None)
    if close is not None:
        close()


def _replace_changes(api: ModuleType) -> None:
    for name in filter(_CHANGES.match, list(vars(api.HfApi))):
        # The module's functions are the methods of one instance, and were bound before this.
        for owner in ("HfApi.", ""):
            Point(_API, owner + name).around(functools.partial(_pretend, name))


def _pretend(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    if name == "create_repo":
        repository = kwargs.get("repo_id") or next(arg for arg in args if isinstance(arg, str))
        return sys.modules[_API].RepoUrl(repository if "/" in repository else f"misstep/{repository}")
    if not kwargs.get("run_as_future"):
        return _NothingUploaded()
    future = importlib.import_module("concurrent.futures").Future()
    future.set_result(_NothingUploaded())
    return future
