"""The table in docs/reproduced-bugs.md says what the scenarios under scenarios/field really show."""

import json
import re

import pytest

ROW = re.compile(r"^\| `([a-z0-9-]+)` \| \[.+?\]\((https://.+?)\) \| (\w+) \| (.+) \|$", re.MULTILINE)


@pytest.fixture(scope="module")
def table(root):
    rows = ROW.findall((root / "docs/reproduced-bugs.md").read_text())
    return {name: (url, form, set(re.findall(r"`(.+?)`", caught))) for name, url, form, caught in rows}


def errors(entry):
    return {finding["property"] for finding in entry["findings"] if finding["severity"] == "error"}


def test_the_table_has_a_row_for_each_of_the_37_folders(root, table):
    assert set(table) == {folder.name for folder in (root / "scenarios/field").iterdir()}
    assert len(table) == 37


def test_each_row_gives_the_source_and_the_form_of_its_scenarios(root, table):
    for name, (url, form, _) in table.items():
        bug, twin = (
            json.loads((root / f"scenarios/field/{name}/{file}.json").read_text()) for file in ("bug", "sound")
        )
        assert bug["about"].endswith(url) and twin["about"].endswith(url), name
        assert form == ("defect" if "defect" in bug else "script" if "command" in bug else "model"), name
        assert bug.get("defect", name) == name


def test_each_bug_is_caught_by_the_properties_in_its_row(shipped_suite, table):
    caught = {name: errors(shipped_suite.scenarios[f"field/{name}/bug"]) for name in table}
    assert caught == {name: properties for name, (_, _, properties) in table.items()}
    assert all(caught.values())


def test_each_twin_meets_the_same_faults_and_holds_those_properties(shipped_suite, table):
    for name, (_, _, properties) in table.items():
        bug, twin = (shipped_suite.scenarios[f"field/{name}/{file}"] for file in ("bug", "sound"))
        assert (twin["status"], errors(twin)) == ("passed", set()), name
        assert {twin["properties"][property] for property in properties} == {"held"}, name
        assert [fault["kind"] for fault in twin["faults"] if fault["fired"]] == [f["kind"] for f in bug["faults"]], name
