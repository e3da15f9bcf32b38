import json
import re
import subprocess

import pytest
from executable import ROOT
from jsonschema import Draft202012Validator

SCHEMAS = ROOT / "docs/schemas"
BUGGY = {"defect": "missing-division", "trainer": {"accumulation": 2}}
EVENTFUL = {
    "workload": {"samples": 64, "data": None},
    "trainer": {"ranks": 2, "accumulation": 2, "precision": "fp16", "ema": 0.9, "checkpoint": {"every": 1}},
    "faults": [
        {"kind": "nan_loss", "batch": 1, "rank": 1},
        {"kind": "alloc_failure", "batch": 2},
        {"kind": "restart", "batch": 4},
        {"kind": "rank_drift", "batch": 6, "rank": 1},
    ],
}


def closed(schema):
    """The published schemas allow keys that a later release adds. This release must write none that they lack."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: value if key == "if" else closed(value) for key, value in schema.items()}
    describes_object = (
        schema.get("type") in ("object", ["object", "null"]) and "properties" in schema and "if" not in schema
    )
    return {"additionalProperties": False, **inner} if describes_object and "allOf" not in schema else inner


def validator(name):
    schema = json.loads((SCHEMAS / f"{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    for event in schema.get("else", {}).get("allOf", []):
        event["then"]["properties"] |= {"rank": True, "type": True}
    return Draft202012Validator(closed(schema))


def read_scenario(path):
    return json.loads(re.sub(r"^\s*//.*", "", path.read_text(), flags=re.MULTILINE))


def test_the_schemas_have_the_keys_that_the_readers_have(build, tmp_path):
    subprocess.run([build / "tests/write_schemas", tmp_path], check=True)
    for name in ("scenario.schema.json", "history.schema.json"):
        assert (SCHEMAS / name).read_text() == (tmp_path / name).read_text(), "run: write_schemas docs/schemas"
    # These few are not in the readers' lists.
    by_name = re.findall(r'member\("(\w+)"\)', (ROOT / "harness/scenario/scenario_reader.cpp").read_text())
    assert by_name
    assert [key for key in by_name if f'"{key}":' not in (SCHEMAS / "scenario.schema.json").read_text()] == []


def test_the_shipped_scenarios_fit():
    scenario = validator("scenario")
    files = [*(ROOT / "scenarios").rglob("*.json"), ROOT / "tests/formats/scenario-1.json"]
    assert len(files) > 100
    assert {str(file): error.message for file in files for error in scenario.iter_errors(read_scenario(file))} == {}


@pytest.mark.parametrize(
    ("scenario", "fits"),
    [
        ({"$schema": "scenario.schema.json", "trainer": {"preset": "fairseq", "patience": None}}, True),
        ({"faults": [{"kind": "memory_limit", "bytes": "1.5MiB", "batch": {"from": 2}, "rank": "all"}]}, True),
        ({"trainer": {"acumulation": 2}}, False),
        ({"trainer": {"ranks": 0}}, False),
        ({"trainer": {"optimizer": {"betas": [0.9]}}}, False),
        ({"faults": [{"kind": "nan_los"}]}, False),
        ({"faults": [{"kind": "nan_loss", "seconds": 1}]}, False),
        ({"faults": [{"batch": 1}]}, False),
        ({"faults": [{"kind": "nan_loss", "batch": -1}]}, False),
        ({"expect": {"violated": ["finite"]}}, False),
        ({"defect": "none-such"}, False),
        ({"format": 2}, False),
    ],
)
def test_the_schema_and_the_reader_agree(misstep, scenario, fits):
    assert validator("scenario").is_valid(scenario) == fits
    assert misstep("list", "scenarios", misstep.write("a.json", scenario)).code == (0 if fits else 2)


def check_history(path):
    history = validator("history")
    header, *events = map(json.loads, path.read_text().splitlines())
    validator("scenario").validate(header["scenario"])
    for line in (header, *events):
        history.validate(line)
    return events


def test_real_histories_fit_and_damaged_ones_do_not(misstep):
    check_history(ROOT / "tests/formats/history-1.jsonl")
    check_history(ROOT / "tests/formats/history-2-sharded.jsonl")
    events = check_history(misstep.folder / misstep.run(EVENTFUL, "--history", "kept").only["history"])
    assert {"launch", "checkpoint", "fault", "nonfinite", "out_of_memory", "collective"} < {e["type"] for e in events}
    window = next(event for event in events if event["type"] == "window")
    for damage in ({"lr": "fast"}, {"rank": -1}, {"state": {}}):
        assert not validator("history").is_valid(window | damage)


def test_the_reports_of_the_built_in_trainer_fit(misstep):
    report = validator("report")
    report.validate(json.loads((ROOT / "tests/formats/report-1.json").read_text()))
    suite = {
        "eventful": EVENTFUL,
        "buggy": BUGGY,
        "absent": {"device": "cuda"},
        "dead": {"faults": [{"kind": "rank_kill"}]},
    }
    files = [misstep.write(f"{name}.json", scenario) for name, scenario in suite.items()]
    first = misstep("run", *files, "--history", "kept", env={"CUDA_VISIBLE_DEVICES": ""}).report
    report.validate(first)
    for command in (("check", "kept/buggy.jsonl"), ("compare", *files[:2]), ("explore", "buggy.json", "--cases", "2")):
        report.validate(misstep(*command).report)
    report.validate(misstep("replay", misstep.write("first.json", first)).report)
    first["scenarios"][0]["windows"][0]["applied"] = "yes"
    assert not report.is_valid(first)


@pytest.mark.full
def test_the_report_of_the_shipped_suite_fits(shipped_suite):
    validator("report").validate(shipped_suite.report)
