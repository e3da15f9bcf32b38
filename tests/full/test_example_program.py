"""misstep-train-text: alone, under torchrun on loopback, and across two network namespaces."""

import contextlib
import os
import random
import re
import shutil
import socket
import subprocess
import sys

import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


@pytest.fixture
def program(build):
    return build / "bin/misstep-train-text"


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    path = tmp_path / "words.txt"
    path.write_text(" ".join(random.Random(0).choices(["scale", "window", "batch", "rank"], k=4000)))
    return path


@pytest.fixture
def namespaces():
    """Two hosts that can reach each other, through their interfaces `wire`, and nothing else."""
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need iproute2")
    names = [f"misstep-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
            if made.returncode != 0:
                pytest.skip(f"network namespaces need root: {made.stderr.strip()}")
            cleanup.callback(subprocess.check_call, ["ip", "netns", "delete", name])
        peer = ["peer", "name", "wire", "netns", names[1]]
        subprocess.check_call(["ip", "-n", names[0], "link", "add", "wire", "type", "veth", *peer])
        for name, address in zip(names, ADDRESSES, strict=True):
            subprocess.check_call(["ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire"])
            for interface in ("lo", "wire"):
                subprocess.check_call(["ip", "-n", name, "link", "set", interface, "up"])
        yield names


def run_together(*commands):
    with contextlib.ExitStack() as cleanup:
        processes = []
        for command in commands:
            processes.append(cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
            # torchrun takes its ranks with it when it is asked to end, and not when it is killed.
            cleanup.callback(processes[-1].terminate)
        output = "".join(process.communicate(timeout=180)[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * len(commands)
    return output


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def weights_in(output):
    return dict(re.findall(r"rank (\d+ of \d+): \d+ updates, weights (\w+)", output))


def check_two_ranks_learned_the_same(output):
    losses = losses_in(output)
    assert losses[-1] < losses[0] / 2
    weights = weights_in(output)
    assert weights["0 of 2"] == weights["1 of 2"]


def test_learns_alone_and_resumes_to_the_same_weights(program, text):
    whole = run_together([program, text])
    losses = losses_in(whole)
    assert losses[-1] < losses[0] / 2

    resumed = run_together([program, text])
    assert 0 < len(losses_in(resumed)) < 10
    assert losses_in(resumed) == losses[-len(losses_in(resumed)) :]
    assert weights_in(resumed)["0 of 1"] == weights_in(whole)["0 of 1"]


def test_a_watched_run_is_the_same_and_its_capsule_replays(misstep, program, text):
    text.write_text("window " * 120 + " " * 8000)
    command = [program, text, "--padding", "32"]
    plain = run_together([*command, "--checkpoints", "plain"])
    watched = misstep("watch", "--out", "capsules", "--", *command)
    assert weights_in(watched.out) == weights_in(plain) != {}

    (capsule,) = (misstep.folder / "capsules").iterdir()
    first = misstep("replay", capsule, "--", *command).only["first_nonfinite"]
    assert (first["op"], first["module"]) == ("aten::nll_loss_forward", "loss")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [([], 2, "usage:"), (["words.txt", "--epoch", "2"], 2, "usage:"), (["absent.txt"], 1, "cannot read absent.txt")],
)
def test_explains_bad_arguments(program, text, arguments, status, message):
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert done.returncode == status
    assert message in done.stderr


def test_two_ranks_on_loopback(program, text, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rendezvous = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    check_two_ranks_learned_the_same(run_together([*TORCHRUN, *rendezvous, program, text]))


@pytest.mark.full
def test_two_ranks_across_network_namespaces(program, text, namespaces, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    rendezvous = ["--nnodes=2", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    agents = [
        ["ip", "netns", "exec", name, *TORCHRUN, *rendezvous, f"--node-rank={node}", program, text]
        for node, name in enumerate(namespaces)
    ]
    output = run_together(*agents)
    check_two_ranks_learned_the_same(output)

    counter = ["ip", "netns", "exec", namespaces[1], "cat", "/sys/class/net/wire/statistics/tx_bytes"]
    # The model has over 100,000 weights, and each window's gradient must have crossed the wire.
    assert int(subprocess.check_output(counter)) > len(losses_in(output)) * 100_000 * 4
