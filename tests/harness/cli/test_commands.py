import json
import os
import subprocess

import pytest

OVERFLOW = {
    "trainer": {"precision": "fp16", "accumulation": 4, "scaler": {"initial": 1024}},
    "faults": [{"kind": "grad_overflow", "batch": 5}],
}
POISONED = {"trainer": {"preset": "pytorch"}, "faults": [{"kind": "nan_loss", "batch": 5}]}


def test_the_report_of_a_skipped_overflow(misstep):
    result = misstep.run(OVERFLOW)
    entry = result.only
    assert (result.code, entry["status"], entry["outcome"], entry["batches_run"]) == (0, "passed", "completed", 24)
    assert entry["faults"] == [{"kind": "grad_overflow", "fired": 1}]
    assert [window["scale"] for window in entry["windows"]] == [1024, 1024, 512, 512, 512, 512]
    assert [{batch["weight"] for batch in window["batches"]} for window in entry["windows"][:3]] == [
        {0.25},
        {0},
        {0.25},
    ]
    first = entry["first_nonfinite"]
    assert (first["batch"], first["phase"], first["injected"]) == (5, "backward", True)


def test_exit_codes(misstep):
    assert misstep.run(POISONED).code == 1
    assert misstep.run({**POISONED, "expect": {"violated": ["state-finite"]}}).code == 0
    assert misstep.run({}, "--filter", "nothing").code == 3
    unfired = misstep.run({"faults": [{"kind": "rank_drift", "what": "scale", "batch": 2}]})
    assert (unfired.code, unfired.only["status"]) == (3, "inconclusive")


def test_a_worker_that_cannot_start_is_an_error(misstep):
    result = misstep("run", misstep.write("a.json", {}), env={"MISSTEP_WORKER": "/bin/false"})
    assert (result.code, result.only["status"], result.only["outcome"]) == (3, "error", None)


def test_without_a_gpu_cuda_is_an_error_and_its_scenarios_are_skipped(misstep):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    refused = misstep("run", misstep.write("plain.json", {}), "--device", "cuda", env=hidden)
    assert (refused.code, refused.report) == (2, None)
    assert "--device cuda" in refused.err
    mixed = misstep("run", "plain.json", misstep.write("gpu.json", {"device": "cuda"}), env=hidden)
    assert (mixed.code, mixed.scenarios["gpu"]["status"]) == (0, "skipped")
    assert misstep("run", "gpu.json", "--device", "cpu", env=hidden).only["status"] == "skipped"
    assert misstep("run", "gpu.json", "--set", "device=cpu", env=hidden).only["status"] == "passed"


def test_the_replay_command_repeats_one_case_whatever_its_name(misstep):
    name = misstep.write("-it's $(touch x) [é].json", {**OVERFLOW, "matrix": {"trainer.ranks": [1, 2]}})
    entry = misstep("run", f"./{name}", "--seed", 3, "--set", "workload.model=lm").report["scenarios"][1]
    path = f"{misstep.program.parent}:{os.environ['PATH']}"
    command = entry["replay"] + " --report again.json"
    subprocess.run(command, shell=True, check=True, cwd=misstep.folder, env={**os.environ, "PATH": path})
    (again,) = json.loads((misstep.folder / "again.json").read_text())["scenarios"]
    assert (again["name"], again["fingerprint"]) == (entry["name"], entry["fingerprint"])
    assert not (misstep.folder / "x").exists()


def test_check_gives_a_kept_history_the_verdict_of_its_run(misstep):
    ran = misstep.run({**POISONED, "trainer": {"preset": "pytorch", "ranks": 2}}, "--history", "kept").only
    checked = misstep("check", ran["history"], "--rerun", "kept/scenario.rerun.jsonl")
    assert checked.code == 1
    assert {key for key in ran if ran[key] != checked.only[key]} <= {"seconds", "replay"}
    assert misstep("check", ran["history"]).only["properties"] == ran["properties"]


@pytest.mark.parametrize("kept", [0, 0.3, 0.6, 0.999])
def test_check_refuses_a_history_that_is_cut_off(misstep, kept):
    path = misstep.folder / misstep.run({"trainer": {"ranks": 2}}, "--history", ".").only["history"]
    os.truncate(path, int(path.stat().st_size * kept))
    result = misstep("check", path.name)
    assert (result.code, result.report) == (2, None)
    assert result.err.startswith("error: scenario.jsonl")


@pytest.mark.parametrize("kind", ["faults", "properties", "presets", "defects"])
def test_everything_listed_is_explained_and_documented(misstep, reference, kind):
    names = [line.split()[0] for line in misstep("list", kind).out.splitlines()]
    assert len(names) >= 8
    for name in names:
        assert misstep("explain", name).out.startswith(f"{name} (")
        assert f"`{name}`" in reference[kind]


def test_shipped_scenarios_are_listed_and_explained_from_any_folder(misstep):
    names = [line.split()[0] for line in misstep("list", "scenarios", "--tag", "ddp-nan").out.splitlines()]
    assert "reports/ddp-nan/symptom" in names
    assert all(name.startswith("reports/ddp-nan/") for name in names)
    assert "never found its cause" in " ".join(misstep("explain", "reports/ddp-nan/symptom").out.split())
