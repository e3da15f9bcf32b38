import os
import pty
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
HOSTILE = '<b>&"]]> \x1b[2J\x00\n$(x) é'


def test_the_terminal_and_junit_match_their_snapshots(misstep):
    misstep.write("history.jsonl", (HERE.parent / "formats/history-1.jsonl").read_text())
    result = misstep("check", "history.jsonl", "--junit", "junit.xml")
    assert re.sub(r" +\d+\.\d\d s ", " TIME ", result.out) == (HERE / "terminal.txt").read_text()
    junit = re.sub(r'time="[\d.]+"', 'time="0"', (misstep.folder / "junit.xml").read_text())
    assert junit == (HERE / "junit.xml").read_text()


def test_junit_tells_each_status_apart(misstep):
    suite = {
        "a": {},
        "b": {"defect": "missing-division", "trainer": {"accumulation": 2}},
        "c": {"faults": [{"kind": "rank_drift", "what": "scale"}]},
        "d": {"device": "cuda"},
    }
    names = [misstep.write(f"{name}.json", scenario) for name, scenario in suite.items()]
    assert misstep("run", *names, "--junit", "junit.xml", env={"CUDA_VISIBLE_DEVICES": ""}).code == 1
    (suite,) = ElementTree.parse(misstep.folder / "junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "failure", "error", "skipped"]


def test_users_text_stays_text(misstep):
    result = misstep.run({"name": f"../{HOSTILE}", "about": HOSTILE}, "--junit", "junit.xml", "--history", "kept")
    assert (result.only["name"], result.only["about"]) == (f"../{HOSTILE}", HOSTILE)
    assert Path(result.only["history"]).parent == Path("kept")
    shown = r'../<b>&"]]> \x1b[2J\x00\x0a$(x) é'
    assert shown in result.out
    assert ElementTree.parse(misstep.folder / "junit.xml").find(".//testcase").get("name") == shown


def test_json_has_strings_for_what_is_not_a_number(misstep):
    entry = misstep.run({"faults": [{"kind": "nan_loss", "batch": 0}, {"kind": "inf_loss", "batch": 1}]}).only
    assert [window["batches"][0]["loss"] for window in entry["windows"][:2]] == ["nan", "inf"]


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_progress_and_colour_unless_it_declines(misstep, no_color, coloured):
    ours, theirs = pty.openpty()
    command = [misstep.program, "run", misstep.folder / misstep.write("a.json", {})]
    subprocess.run(command, stdout=theirs, env={**os.environ, "TERM": "xterm", "NO_COLOR": no_color}, check=True)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "0 of 1 done" in shown
    assert ("\x1b[1;32mPASS" in shown) == coloured
