"""Writes a run's one capsule, also when several ranks find a NaN at once.

The first rank to claim the capsule writes it. A bad loss is seen before it can spread, so only the guilty rank claims.
A bad gradient has been reduced by then, and any rank may be guilty, so the others hand their batches to the first.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from misstep import capsule
from misstep.watch import lending
from misstep.watch.batches import Batches
from misstep.watch.contents import Contents, Incident
from misstep.watch.launch import Launch

_WAIT_FOR_PEERS_SECONDS = 5
_WAIT_FOR_WRITER_SECONDS = 60
_POLL_SECONDS = 0.01  # Short beside a save, and long enough to leave the core to the rank that is awaited.


def rank_and_count() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _metadata(incident: Incident, contents: Contents, ranks: list[dict[str, Any]], launch: Launch) -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    for name in ("lightning", "pytorch_lightning", "transformers", "accelerate", "numpy"):
        if name in sys.modules:
            versions[name] = str(getattr(sys.modules[name], "__version__", ""))
    rank, count = rank_and_count()
    summary = {
        "trigger": incident.trigger,
        "rank": rank,
        "ranks": count,
        "batch": incident.batch,
        "window": incident.window,
        "precision": incident.precision,
        "device": contents.device,
        "scale": incident.scale,
        "versions": versions,
        "losses": incident.losses,
        "norms": [norm for _, norm in incident.norms],
        "norm_batches": [batch for batch, _ in incident.norms],
        "launch": launch.record(),
        "script": launch.script and os.path.relpath(launch.script, launch.folder or None),
        "script_sha256": launch.digest,
    }
    if incident.spike_limit is not None:
        summary["spike_limit"] = incident.spike_limit
    if contents.layouts:
        summary["layout"] = "; ".join(contents.layouts)
    ranks.sort(key=lambda entry: entry["rank"])
    return {"summary": capsule.strict_json(summary), "ranks": json.dumps(ranks)}


def why_not_saved(folder: str, error: Exception) -> str:
    reason = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
    reason = str(error) if isinstance(error, lending.NoShards) else reason
    return f"no capsule could be saved in {folder}: {reason}"


def is_alone() -> bool:
    return rank_and_count()[1] == 1


def save(folder: str, incident: Incident, batches: Batches, launch: Launch, replaced: str | None) -> str | None:
    """Returns the capsule's path, or None if another rank has written it. It takes the place of `replaced`."""
    # The ranks of a job share the run's name. Other processes of one command, as in a sweep, get a capsule each.
    name = (
        os.environ.get("MISSTEP_WATCH_RUN", "run") if not is_alone() else time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}")
    )
    return save_as(os.path.join(folder, f"capsule-{name}.safetensors"), incident, batches, launch, replaced)


def save_as(path: str, incident: Incident, batches: Batches, launch: Launch, replaced: str | None = None) -> str | None:
    rank, count = rank_and_count()
    folder, name = os.path.split(path)
    claim = os.path.join(folder, f".{name.removesuffix('.safetensors')}.claim")
    shared = count > 1 and incident.trigger in ("gradient", "spike")
    if os.path.exists(path) and replaced is None:
        return None
    os.makedirs(folder, exist_ok=True)
    contents = Contents(incident, batches, rank, launch.secrets())
    if replaced is not None:
        capsule.write(replaced, _metadata(incident, contents, [contents.describe_whole()], launch), contents.tensors)
        return replaced
    try:
        os.close(os.open(claim, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        if shared:
            own = json.dumps([contents.describe()])
            tensors = {key: tensor for key, tensor in contents.tensors.items() if key not in contents.weights}
            capsule.write(f"{claim}.{rank}", {"ranks": own}, tensors)
        # If this rank went on and exited, the launcher would kill the one that is writing.
        _wait_until(lambda: not os.path.exists(claim), _WAIT_FOR_WRITER_SECONDS)
        _remove(f"{claim}.{rank}")
        return None

    try:
        if os.path.exists(path):
            return None
        ranks = [contents.describe_whole()]
        if shared:
            parts = [f"{claim}.{peer}" for peer in range(count) if peer != rank]
            expected = int(os.environ.get("LOCAL_WORLD_SIZE", count)) - 1
            _wait_until(lambda: sum(map(os.path.exists, parts)) >= expected, _WAIT_FOR_PEERS_SECONDS)
            for part in map(capsule.Capsule, filter(os.path.exists, parts)):
                ranks += json.loads(part.metadata["ranks"])
                contents.tensors.update({key: part.tensor(key) for key in part.names})
        capsule.write(path, _metadata(incident, contents, ranks, launch), contents.tensors)
        return path
    finally:
        _remove(claim)
