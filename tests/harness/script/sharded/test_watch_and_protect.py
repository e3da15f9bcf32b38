"""A NaN of the script's own, in one sample of one rank."""

import re

import pytest
from marks import rows

LAYOUTS = rows(["fsdp2", "zero"], in_ci=[])


@pytest.fixture
def launch(misstep, python):
    torchrun = (python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    return lambda command, *words: misstep(command, "--", *torchrun, "own_nan.py", *words)


def weights_after(done):
    return float.fromhex(re.search(r"^weights (\S+)", done.out, re.MULTILINE)[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "operation"), [("gradient", "SqrtBackward"), ("stops", "div")])
def test_watch_leaves_a_capsule_that_one_process_replays(misstep, launch, layout, kind, operation):
    launch("watch", layout, kind)
    (capsule,) = misstep.folder.rglob("*.safetensors")
    replayed = misstep("replay", capsule)
    origin = replayed.only["first_nonfinite"]
    assert (origin["rank"], origin["batch"], replayed.report["diagnosis"]["samples"]) == (1, 5, [2]), replayed.out
    assert operation in origin["op"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_protect_changes_no_bit_of_a_healthy_run_and_skips_on_all_ranks(launch, layout):
    assert weights_after(launch("protect", layout)) == weights_after(launch("watch", layout))
    survived = launch("protect", layout, "loss")
    assert survived.code == 0 and abs(weights_after(survived)) < 100, survived.err


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unguarded_loop_passes_when_it_is_protected(misstep, python, layout):
    cases = [word for case in ("nan_loss@2/rank0", "nan_grad@3/rank1", "loss_spike@4") for word in ("--case", case)]
    done = misstep("test", "--protect", "--ranks", 2, *cases, "--", python, "train.py", layout, "unguarded")
    assert done.code == 0, done.out
