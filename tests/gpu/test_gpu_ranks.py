"""Two ranks, on one GPU through Gloo and on two through NCCL. Other devices run both cases through Gloo."""

import random
import re
import socket
import subprocess
import sys

import pytest


@pytest.fixture(params=[pytest.param(1, id="shared-gpu"), pytest.param(2, id="own-gpus")])
def check_backend(request, device, monkeypatch, tmp_path):
    """Shows the ranks one GPU or two, and returns a check that NCCL ran with two and not otherwise."""
    if device == "cuda":
        gpus = request.getfixturevalue("gpus")
        if len(gpus) < request.param:
            pytest.skip("NCCL needs a GPU for each of two ranks")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus[: request.param]))
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl.%p.log"))

    def check():
        used_nccl = any("nranks 2" in log.read_text().lower() for log in tmp_path.glob("nccl.*.log"))
        assert used_nccl == (device == "cuda" and request.param == 2)

    return check


def test_buckets_overlap_while_one_rank_drops_a_batch(run_passing, check_backend):
    result = run_passing(
        bucket_bytes="4KiB",
        workload={"model": "lm"},
        trainer={"ranks": 2, "precision": "bf16", "accumulation": 2, "replica_check": 1},
        faults=[{"kind": "nan_loss", "batch": 5, "rank": 1}],
    )
    assert result["outcome"] == "completed"
    assert result["skipped"] == []
    assert [(batch["rank"], batch["batch"]) for batch in result["batches"] if batch["weight"] == 0] == [(1, 5)]
    for name in ("accumulation-exact", "ranks-agree", "ranks-distinct", "rerun-identical"):
        assert result["properties"][name] == "held", name
    check_backend()


def test_ranks_vote_on_a_nan_that_only_one_holds(run_passing, check_backend):
    fault = {"kind": "nan_grad", "batch": 5, "rank": 1, "after_reduce": True}
    result = run_passing(trainer={"ranks": 2, "accumulation": 4}, faults=[fault])
    assert result["skipped"] == [1]
    assert result["properties"]["ranks-agree"] == "held"
    check_backend()


def test_rank_that_skips_alone_is_a_deadlock(run_passing, check_backend):
    result = run_passing(
        trainer={"ranks": 2, "agreement": "implicit", "bad_loss": "drop_batch"},
        faults=[{"kind": "nan_loss", "batch": 5, "rank": 1}],
        expect={"outcome": "deadlock", "violated": ["no-deadlock"]},
    )
    assert result["properties"]["no-deadlock"] == "violated"
    check_backend()


@pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=pytest.mark.full)], indirect=True)
def test_example_trains_under_torchrun(build, device, check_backend, monkeypatch, tmp_path):
    text = tmp_path / "words.txt"
    text.write_text(" ".join(random.Random(0).choices(["scale", "window", "batch", "rank"], k=4000)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", build / "bin/misstep-train-text", text]
    output = subprocess.check_output([*command, "--device", device], cwd=tmp_path, text=True, timeout=120)

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    first, second = re.findall(r"weights (\w+)", output)
    assert first == second
    check_backend()
