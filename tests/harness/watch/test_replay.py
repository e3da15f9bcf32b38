"""`misstep replay` names the operation, in loops of many shapes."""

import json
import socket
import sys
from pathlib import Path

import pytest

full = pytest.mark.full
# The operation, its phase and module, the guilty samples, and whether fp32 survives.
CASES = {
    "masked-row": ("aten::_softmax", "forward", "block", [5], False),
    "no-labels": ("aten::nll_loss_forward", "forward", None, [], False),
    "short-ctc": ("aten::_ctc_loss", "forward", None, [5], False),
    "norm-at-zero": ("aten::div in SqrtBackward0", "backward", "block", [5], False),
    "log-zero": ("aten::log", "forward", "block", [5], True),
    "attention-overflow": ("aten::bmm", "forward", "block", [5], True),
    "spiking": ("aten::exp in SpikeBackward", "backward", "block", [5], False),
}


def check_case(project, case, script, python=sys.executable, prefix=""):
    op, phase, module, samples, fp32_survives = CASES[case]
    assert project.watch(script, case, 9, python=python).code == 0
    result = project.replay()
    first, diagnosis = result.only["first_nonfinite"], result.report["diagnosis"]
    assert result.code == 1
    assert (first["op"], first["phase"], first["module"]) == (op, phase, module and prefix + module)
    assert (first["batch"], first["injected"]) == (9, False)
    assert project.line(first["source"]).endswith(f"# {case}")
    assert (diagnosis["samples"], diagnosis["survives"]["fp32"]) == (samples, fp32_survives)
    assert diagnosis["survives"]["bf16"] == (case == "attention-overflow")


@pytest.mark.parametrize("case", [c if c == "attention-overflow" else pytest.param(c, marks=full) for c in CASES])
def test_the_usual_causes_in_a_plain_loop(project, case):
    check_case(project, case, "plain.py")


@full
@pytest.mark.parametrize("case", CASES)
def test_the_usual_causes_under_lightning(project, frameworks_python, case):
    check_case(project, case, "under_lightning.py", frameworks_python, prefix="net.")


@full
@pytest.mark.parametrize("case", CASES)
def test_the_usual_causes_under_the_trainer(project, frameworks_python, case):
    check_case(project, case, "under_trainer.py", frameworks_python)


@full
def test_the_spiking_network_of_the_field_report(project, root):
    watched = project.watch(root / "scenarios/scripts/snn-accumulation/train.py", "--detect-anomaly")
    assert "returned nan values" in watched.err
    result = project.replay()
    first = result.only["first_nonfinite"]
    assert (first["op"], first["module"], result.report["diagnosis"]["samples"]) == ("aten::exp", "1", [1])


def test_the_batch_comes_back_bit_for_bit_and_no_file_is_touched(accumulated):
    weights = accumulated.folder / "weights.txt"
    before = weights.stat().st_mtime_ns
    result = accumulated.replay("--junit", "junit.xml")
    assert (result.code, result.only["status"]) == (1, "failed")
    # With dropout, so this shows the random state too.
    assert result.report["diagnosis"]["loss"] == accumulated.summary["losses"][-1]
    assert "sample 3 of the batch's 8" in result.out
    assert result.report["diagnosis"]["inputs"][1]["min"] == 0
    assert "SqrtBackward0" in (accumulated.folder / "junit.xml").read_text()
    assert weights.stat().st_mtime_ns == before


def test_debug_stops_in_the_scripts_own_frame(accumulated):
    done = accumulated.debug("out", "p x[3].abs().sum().item(), type(self).__name__\nquit\n")
    assert done.returncode == 1
    assert "(0.0, 'Length')" in done.stdout


def test_a_repaired_script_is_seen_not_to_fail(accumulated, project):
    script = project.folder / "loops.py"
    repair = script.read_text().replace("keepdim=True).sqrt()", "keepdim=True).add(1e-6).sqrt()")
    script.write_text("open('log.txt', 'w').close()\n" + repair)
    result = project.misstep("replay", accumulated.capsule, "--", sys.executable, "loops.py", "accumulating")
    assert (result.code, result.only["status"], result.only["first_nonfinite"]) == (3, "inconclusive", None)
    assert "did not come back" in result.out
    assert "script has changed" in result.out
    assert not (project.folder / "log.txt").exists()


# The operation, a part of its line, and the guilty samples.
LOOPS = {
    "skipping": ("aten::log", ".log()", [3]),
    "skipping_an_infinity": ("aten::log", ".log()", [3]),
    "prepared_in_the_loop": ("aten::div", "x / length", [3]),
    "prepared_in_the_call": ("aten::log", "x.abs().log()", [3]),
    "large": ("aten::div in SqrtBackward0", ".sqrt()", [3]),
    "compiled": ("aten::div in SqrtBackward0", ".sqrt()", [3]),
    "under_anomaly_mode": ("aten::div in SqrtBackward0", ".sqrt()", [3]),
    "scaled_with_a_bad_loss": ("aten::log", ".log()", [3]),
    "annealed": ("aten::div", "BAD - step", []),
    "label_first": ("aten::xlogy", "xlogy", [3]),
    "time_steps": ("aten::div", "self.charge", []),
    "adversarial": ("aten::div", "BAD - step", []),
    "raising": ("aten::log", ".log()", [3]),
    "bad_data": ("aten::mm", "net(x)", [3]),
}


@pytest.mark.parametrize("loop", [name if name == "skipping" else pytest.param(name, marks=full) for name in LOOPS])
def test_loops_of_other_shapes(project, loop):
    op, code, samples = LOOPS[loop]
    project.watch("loops.py", loop)
    result = project.replay()
    first, diagnosis = result.only["first_nonfinite"], result.report["diagnosis"]
    assert (result.code, first["op"], first["batch"], diagnosis["samples"]) == (1, op, 13, samples)
    assert code in project.line(first["source"])
    assert diagnosis["inherited"] == (loop == "bad_data")


@full
def test_gradients_that_no_back_off_clears(project):
    project.watch("loops.py", "scaled_with_bad_gradients")
    assert project.replay().only["first_nonfinite"]["op"] == "aten::div in SqrtBackward0"


@full
def test_an_update_that_spoils_the_weights(project):
    project.watch("loops.py", "half_adam")
    result = project.replay()
    first = result.only["first_nonfinite"]
    assert (first["phase"], first["op"], result.report["diagnosis"]["survives"]["fp32"]) == (
        "update",
        "aten::addcdiv_",
        True,
    )
    assert "optimizer.step()" in project.line(first["source"])


@full
def test_a_nan_that_does_not_come_back(project):
    project.watch("loops.py", "once")
    result = project.replay()
    assert (result.code, result.report["diagnosis"]["reproduced"]) == (3, False)


@pytest.mark.parametrize(
    "loop",
    ["ranks_with_a_bad_gradient", *(pytest.param(name, marks=full) for name in ("ranks_with_a_bad_loss", "spawned"))],
)
def test_many_ranks_give_one_capsule_that_names_the_guilty_one(project, loop):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    project.env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", port]
    assert project.watch(*([] if loop == "spawned" else torchrun), "loops.py", loop).code == 0
    result = project.replay()
    first, diagnosis = result.only["first_nonfinite"], result.report["diagnosis"]
    assert (first["rank"], first["batch"], first["module"]) == (1, 13, "1")
    assert (diagnosis["samples"], diagnosis["samples_confirmed"]) == ([3], True)


@full
def test_without_a_fork_each_trial_starts_the_script_anew(accumulated):
    """As on a GPU."""
    result = accumulated.misstep("replay", "out", env={**accumulated.env, "MISSTEP_REPLAY_NO_FORK": "1"})
    diagnosis = result.report["diagnosis"]
    assert (result.code, diagnosis["samples"], diagnosis["survives"]) == (1, [3], {"fp32": False, "bf16": False})


@full
def test_a_capsule_from_a_gpu_is_replayed_on_the_cpu(accumulated, project, root, monkeypatch):
    monkeypatch.syspath_prepend(root / "harness/python")
    from misstep import capsule

    stored = capsule.Capsule(str(accumulated.capsule))
    metadata = {key: stored.metadata[key].replace('"cpu"', '"cuda:0"') for key in ("summary", "ranks")}
    metadata["summary"] = json.dumps({**json.loads(metadata["summary"]), "device": "cuda"})
    moved = project.folder / "gpu.safetensors"
    capsule.write(str(moved), metadata, {name: stored.tensor(name) for name in stored.names})
    script = Path(project.folder / "loops.py")
    script.write_text(
        script.read_text().replace("(*layers)", "(*layers).cuda()").replace("x, y\n", "x.to('cuda'), y\n")
    )
    result = project.misstep("replay", moved, "--", sys.executable, "loops.py", "accumulating")
    assert result.only["first_nonfinite"]["op"] == "aten::div in SqrtBackward0"
    assert "replayed on the CPU" in result.out
