import re
import shlex
from xml.etree import ElementTree

import pytest

NAN_IN_FP32 = {"trainer": {"accumulation": 4}, "faults": [{"kind": "nan_loss", "batch": 5}]}


def rows_of(text):
    cells = [re.split(r"\s{3,}", line) for line in text.splitlines()]
    return {row[0]: row[1:] for row in cells if len(row) > 1}


def test_presets_are_shown_side_by_side(misstep):
    result = misstep("compare", misstep.write("nan.json", NAN_IN_FP32), "--presets", "safe,lightning,megatron")
    assert result.code == 0
    rows = rows_of(result.out)
    assert rows["result"] == ["safe", "lightning", "megatron"]
    assert rows["outcome"] == ["completed", "completed", "stopped (patience)"]
    assert rows["violated"] == ["none", "state-finite", "none"]
    assert rows["updates applied"] == ["6", "6", "1"]
    assert rows["updates skipped"] == ["0", "0", "1"]
    assert rows["samples lost"] == ["4", "0", "8"]
    assert rows["final loss"][1] == "nan"
    assert {"final loss scale", "peak memory", "time"} < rows.keys()
    assert rows["trainer.bad_grads"] == ["skip", "apply", "stop"]
    assert not [key for key in rows if key.startswith(("trainer.scaler", "workload", "name"))]
    said = " ".join(result.out.split())
    assert "lightning parts from safe in window 1: the update of lightning makes its state non-finite" in said
    assert "megatron did not apply window 1 (nan_loss injected at batch 5)" in said

    assert result.report["equivalent"] is False
    (comparison,) = result.report["comparisons"]
    assert [run["scenario"] for run in comparison["runs"]] == list(result.scenarios)
    last = result.scenarios["nan[trainer.preset=safe]"]["windows"][-1]["batches"]
    assert comparison["runs"][0]["final_loss"] == pytest.approx(sum(batch["loss"] for batch in last) / 4)
    for entry in result.scenarios.values():
        assert misstep(*shlex.split(entry["replay"])[1:]).only["fingerprint"] == entry["fingerprint"]


@pytest.mark.parametrize(("flags", "code", "failures"), [((), 0, []), (("--equivalent",), 1, [2])])
def test_only_equivalent_fails_and_junit_agrees(misstep, flags, code, failures):
    arguments = misstep.write("nan.json", NAN_IN_FP32), "--presets", "safe,lightning", "--junit", "junit.xml"
    assert misstep("compare", *arguments, *flags).code == code
    (suite,) = ElementTree.parse(misstep.folder / "junit.xml").getroot()
    assert [i for i, case in enumerate(suite) if case.find("failure") is not None] == failures
    assert suite.get("failures") == str(len(failures))


def test_runs_are_told_apart_whatever_they_are_called(misstep):
    def labels(*arguments):
        result = misstep("compare", *arguments)
        assert len(result.scenarios) == len(result.report["scenarios"])
        return [run["label"] for run in result.report["comparisons"][0]["runs"]]

    old, new = misstep.write("old/train.json", {}), misstep.write("new/train.json", {})
    assert labels(old, new) == ["old/train", "new/train"]
    assert labels(old, old) == ["train", "train#2"]
    matrix = misstep.write("m.json", {"matrix": {"trainer.preset": ["safe", "pytorch", "fairseq"]}})
    assert labels(matrix, "--filter", "*=[sf]*") == ["trainer.preset=safe", "trainer.preset=fairseq"]
    assert labels(matrix, "--presets", "megatron, safe") == ["megatron", "safe"]


def test_the_settings_show_other_faults_and_data(misstep):
    files = misstep.write("a.json", {}), misstep.write("b.json", {"seed": 3, "faults": NAN_IN_FP32["faults"]})
    (comparison,) = misstep("compare", *files).report["comparisons"]
    assert comparison["settings"] == {"seed": ["0", "3"], "faults": ["none", "nan_loss batch=5"]}


@pytest.mark.parametrize("flags", [(), ("--equivalent",)])
def test_a_run_that_cannot_be_made_is_no_success(misstep, flags):
    files = misstep.write("a.json", {}), misstep.write("b.json", {"device": "cuda"})
    result = misstep("compare", *files, *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.code, result.report["equivalent"]) == (3, None)
    assert "b cannot be compared with a: b did not run" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "there is no scenario to compare"),
        (("a.json",), "there is only one scenario to compare"),
        (("a.json", "--presets", "safe"), "there is only one scenario to compare"),
        (("a.json", "--presets", "safe,lightening"), 'did you mean "lightning"?'),
        (("a.json", "--presets", "safe,"), 'unknown preset ""'),
        (("a.json", "--presets", "safe,safe"), "named twice"),
        (("a.json", "missing.json"), "missing.json"),
        (("a.json", "a.json", "--html", "a.json"), "already reads or writes that file"),
        (("script.json", "--presets", "safe,pytorch"), "a preset cannot change what a script does"),
    ],
)
def test_bad_usage_runs_nothing(misstep, arguments, message):
    misstep.write("a.json", {})
    misstep.write("script.json", {"command": ["true"]})
    result = misstep("compare", *arguments)
    assert (result.code, result.report) == (2, None)
    assert message in result.err


def test_the_table_in_the_docs_is_what_the_command_prints(misstep, reference):
    result = misstep("compare", "--presets", "all")
    assert result.code == 0
    assert len(result.out.splitlines()) > 10
    assert f"\n\n{result.out}\n" in reference["presets"]
