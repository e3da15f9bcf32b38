"""A NaN of the script's own, in one sample of one rank."""

import re

import pytest
from marks import rows

LAYOUTS = rows(["fsdp2", "zero"], in_ci=[])
UNDER_DEEPSPEED = rows(["deepspeed-1-bf16", "deepspeed-2-fp16", "deepspeed-3-fp32"], in_ci=[])


@pytest.fixture
def environment(request, layout):
    return request.getfixturevalue("with_deepspeed") if "deepspeed" in layout else {}


@pytest.fixture
def launch(request, misstep, layout, environment):
    python = request.getfixturevalue("frameworks_python" if environment else "python")
    torchrun = (python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    return lambda command, *words: misstep(command, "--", *torchrun, "own_nan.py", layout, *words, env=environment)


def weights_after(done):
    return float.fromhex(re.search(r"^weights (\S+)", done.out, re.MULTILINE)[1])


# One window that overflows fp16 is the loss scale's affair, and leaves no capsule.
INCIDENTS = [(layout, kind) for layout in ("fsdp2", "zero", "deepspeed-3-fp32") for kind in ("gradient", "stops")]
INCIDENTS += [("deepspeed-1-bf16", "gradient"), ("deepspeed-2-fp16", "stops")]


@pytest.mark.full
@pytest.mark.parametrize(("layout", "kind"), INCIDENTS)
def test_watch_leaves_a_capsule_that_one_process_replays(misstep, launch, environment, kind):
    launch("watch", kind)
    (capsule,) = misstep.folder.rglob("*.safetensors")
    replayed = misstep("replay", capsule, env=environment)
    origin = replayed.only["first_nonfinite"]
    assert (origin["rank"], origin["batch"], replayed.report["diagnosis"]["samples"]) == (1, 5, [2]), replayed.out
    assert {"gradient": "SqrtBackward", "stops": "div"}[kind] in origin["op"]


@pytest.mark.parametrize("layout", [*LAYOUTS, *UNDER_DEEPSPEED])
def test_protect_changes_no_bit_of_a_healthy_run_and_skips_on_all_ranks(launch, layout):
    assert weights_after(launch("protect")) == weights_after(launch("watch"))
    survived = launch("protect", "loss")
    assert survived.code == 0 and abs(weights_after(survived)) < 100, survived.err
    assert "8 windows: 1 skipped" in survived.err
    assert "deepspeed" not in layout or "scheduled 7" in survived.out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unguarded_loop_passes_when_it_is_protected(misstep, python, layout):
    cases = [word for case in ("nan_loss@2/rank0", "nan_grad@3/rank1", "loss_spike@4") for word in ("--case", case)]
    done = misstep("test", "--protect", "--ranks", 2, *cases, "--", python, "train.py", layout, "unguarded")
    assert done.code == 0, done.out


@pytest.mark.full
def test_protect_cures_zero_3_in_bf16_and_skips_a_spike(misstep, frameworks_python, with_deepspeed):
    spike = ("--set", 'trainer.spike={"factor": 10, "windows": 2}')
    cases = [word for case in ("nan_loss@2/rank0", "nan_grad@3/rank1", "loss_spike@6") for word in ("--case", case)]
    command = (frameworks_python, "with_deepspeed.py", 3, "bf16")
    done = misstep("test", "--protect", *spike, "--ranks", 2, *cases, "--", *command, env=with_deepspeed)
    assert done.code == 0, done.out
    assert [sum(not each["applied"] for each in case["windows"]) for case in done.report["scenarios"]] == [1, 1, 1]
