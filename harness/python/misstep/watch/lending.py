"""Gets the other ranks' shards, under FSDP2 or ZeRO 3, to the one that writes a capsule.

They may be waiting for it in a collective, so each has a thread that looks for a request in the capsules' folder. No
rank can finish a step while the writer is away.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from misstep import capsule
from misstep.shards import pieces, registry
from misstep.shards.deepspeed import whole_shape

_POLL_SECONDS = 0.2  # A thousand ranks may ask one file server.
_WAIT_SECONDS = 30
_MOST_BYTES = 16 << 30  # The writer holds the whole weights in the host's memory.

_request: Path | None = None


class NoShards(Exception):
    pass


def has_started() -> bool:
    return _request is not None


def start(folder: str, run: str) -> None:
    """On every rank, with the same name for the run."""
    global _request
    _request = Path(folder, f".shards-{run}")
    if registry.split_parameters():
        threading.Thread(target=_lend, args=(_request, pieces.own_rank()), name="misstep", daemon=True).start()


def _lend(request: Path, rank: int) -> None:
    answered = ""
    while True:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError, RuntimeError):  # The writer says which ranks it has missed.
            if (asked := request.read_text()) not in ("", answered):
                answered = asked
                own = {key: registry.own_piece(each) for key, each in registry.split_parameters().items()}
                starts = json.dumps({key: piece.start for key, piece in own.items()})
                capsule.write(
                    f"{request}.{asked}.{rank}", {"starts": starts}, {key: each.values for key, each in own.items()}
                )


def gather(parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The whole of each, on the host."""
    keys = {id(parameter): key for key, parameter in registry.split_parameters().items()}
    shapes = {name: whole_shape(each) for name, each in parameters.items()}
    if sum(shapes[name].numel() * each.element_size() for name, each in parameters.items()) > _MOST_BYTES:
        raise NoShards(f"the weights take more than {_MOST_BYTES >> 30} GiB")
    own = {name: registry.own_piece(each) for name, each in parameters.items()}
    peers = {rank for piece in own.values() for rank in piece.ranks} - {pieces.own_rank()}
    wholes = {name: torch.zeros(shapes[name], dtype=each.dtype, device="cpu") for name, each in parameters.items()}

    def put(name: str, start: int, values: torch.Tensor) -> None:
        wholes[name].view(-1)[start : start + values.numel()] += values.detach().flatten().cpu()

    for name, piece in own.items():
        put(name, piece.start, piece.values)
    with _lent_by(peers) as paths:
        for rank, path in paths.items():
            part = capsule.Capsule(path)
            starts = json.loads(part.metadata["starts"])
            for name in (name for name, piece in own.items() if rank in piece.ranks):
                put(name, starts[keys[id(parameters[name])]], part.tensor(keys[id(parameters[name])]))
    return wholes


@contextlib.contextmanager
def _lent_by(peers: set[int]) -> Iterator[dict[int, str]]:
    if not peers:
        yield {}
        return
    assert _request is not None
    asked = str(time.time_ns())
    paths = {rank: f"{_request}.{asked}.{rank}" for rank in peers}
    _request.write_text(asked)
    try:
        deadline = time.monotonic() + _WAIT_SECONDS
        while missing := sorted(rank for rank, path in paths.items() if not os.path.exists(path)):
            if time.monotonic() > deadline:
                raise NoShards(
                    f"rank {missing[0]} did not hand over its shards, which takes a folder that all ranks share"
                )
            time.sleep(_POLL_SECONDS / 10)
        yield paths
    finally:
        for path in _request.parent.glob(f"{_request.name}*"):
            path.unlink(missing_ok=True)
