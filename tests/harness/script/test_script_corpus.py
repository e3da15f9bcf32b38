"""Sound loops get no error, and each bug is found at its line."""

import json
from pathlib import Path

import pytest
from executable import labels_of

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
FOUNDING = Path(__file__).resolve().parents[3] / "scenarios/scripts"
EXPECTED = json.loads((SCRIPTS / "buggy/expected.json").read_text())
GOLDEN = json.loads((SCRIPTS.parent / "golden/scripts.json").read_text())
# Findings that are gained or lost.
CORRECTED = {
    # A routine fp16 overflow ends its run.
    "update_still_scaled": {"error recovers overflow-stops update_still_scaled.py:22"},
    # Random state alone is a warning.
    "rng_not_restored": {*GOLDEN["rng_not_restored"], "warning resume-identical randomness rng_not_restored.py:31"},
    # It goes on for as long as nothing fits.
    "oom_handler": {"warning patience-exact retries-for-ever oom_handler.py:10"},
    # They shuffle with a DistributedSampler, and never call `set_epoch`.
    "ddp_ranks_decide_alone": {"warning data-covered same-order ddp_ranks_decide_alone.py:18"},
    **{
        name: {f"warning data-covered same-order {name}.py:25"}
        for name in (
            "ddp_metric_on_one_rank",
            "ddp_one_rank_out_of_memory",
            "ddp_one_rank_skips",
            "ddp_wrapper_bypassed",
        )
    },
}
# These are also tried on the oldest and the newest PyTorch.
ANY_TORCH = {
    "checkpoint_reentrant",
    "ddp_cuda_fp16",
    "fused_optimizer_fp16",
    "oom_handler",
    "two_optimizers_gan",
    "clip_before_unscale",
    "ddp_one_rank_skips",
    "graph_kept_by_continue",
    "leaking_tail",
    "norm_gradient_at_zero",
    "zero_grad_inside_window",
}


def marks_of(name):
    """Two ranks take twice the time, so CI has only two such scripts."""
    return pytest.mark.any_torch if name in ANY_TORCH else pytest.mark.full if name.startswith("ddp_") else ()


def scripts_in(folder):
    paths = sorted((SCRIPTS / folder).glob("*.py"))
    return [pytest.param(path, id=path.stem, marks=marks_of(path.stem)) for path in paths]


def run_on(misstep, python, path, *options):
    ranks = ("--ranks", 2) if path.stem.startswith("ddp_") or path.parent.name.startswith("ddp-") else ()
    return misstep("test", *ranks, *options, "--", python, path)


def golden_findings(path):
    return set(GOLDEN[path.stem]) ^ CORRECTED.get(path.stem, set())


def findings_in(done, path):
    return {label.replace(f"{path.parent}/", "") for label in labels_of(done.report["findings"])}


def errors_in(done):
    return {finding["property"] for finding in done.report["findings"] if finding["severity"] == "error"}


@pytest.mark.parametrize("path", scripts_in("sound"))
def test_a_sound_loop_gets_no_error(misstep, python, path):
    done = run_on(misstep, python, path)
    assert not errors_in(done), done.out
    assert done.code == 0, done.out
    assert findings_in(done, path) == golden_findings(path), done.out
    assert sum(fault["fired"] > 0 for case in done.report["scenarios"] for fault in case["faults"]) >= 8


@pytest.mark.parametrize("path", scripts_in("buggy"))
def test_a_bug_is_found_at_its_line(misstep, python, path):
    expected = EXPECTED[path.name]
    resumes = ("--resume", "") if expected["property"] == "resume-identical" else ()
    done = run_on(misstep, python, path, *resumes)
    allowed = {expected["property"], *expected.get("also", [])}
    assert errors_in(done) <= allowed, done.out
    assert findings_in(done, path) == golden_findings(path), done.out
    assert done.code == (expected["severity"] == "error"), done.out
    found = [f for f in done.report["findings"] if f["property"] in allowed and f["severity"] == expected["severity"]]
    lines = [path.read_text().splitlines()[int(finding["source"].rpartition(":")[2]) - 1] for finding in found]
    assert any(text in line for line in lines for text in [expected["line"], *expected.get("or_lines", [])]), done.out
    assert len({finding["property"] for finding in found}) == len(found), "one cause must be one finding"


@pytest.mark.full
@pytest.mark.parametrize("folder", sorted(FOUNDING.iterdir()), ids=lambda folder: folder.name)
def test_a_founding_bug_is_found_and_its_twin_is_sound(misstep, python, folder):
    expected = set(json.loads((folder / "train.json").read_text())["expect"]["violated"])
    assert errors_in(run_on(misstep, python, folder / "train.py")) >= expected
    twin = run_on(misstep, python, folder / "repaired.py")
    assert twin.code == 0, twin.out


@pytest.mark.full
@pytest.mark.parametrize(
    "path",
    [param.values[0] for folder in ("sound", "buggy") for param in scripts_in(folder)],
    ids=lambda path: path.stem,
)
def test_under_protect_none_gains_a_finding(misstep, python, path):
    resumes = ("--resume", "") if path.stem == "rng_not_restored" else ()
    done = run_on(misstep, python, path, "--protect", *resumes)
    assert done.report["summary"]["inconclusive"] == 0, done.out
    before = {tuple(label.split()[1:3]): label.split()[0] for label in golden_findings(path)}
    for finding in done.report["findings"]:
        assert before.get((finding["property"], finding["cause"])) in ("error", finding["severity"]), done.out
