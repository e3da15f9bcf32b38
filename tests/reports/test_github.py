import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

BUGGY = {"defect": "missing-division", "trainer": {"accumulation": 2}}
ODD_NAME = "a,b: 100% <img src=x> | *c* `d` [e](f) $g$ https://h.example\n::error::made up"


def on_github(misstep, *arguments, **variables):
    """The result, the annotations as the runner would read them, and the step summary."""
    summary = misstep.folder / "summary.md"
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary), "GITHUB_WORKSPACE": str(misstep.folder)}
    result = misstep(*arguments, env=env | variables)
    annotations = []
    for line in (result.out + result.err).splitlines():
        if match := re.fullmatch(r"\s*::(\S+?)(?: (.*?))?::(.*)", line):
            properties = dict(part.split("=", 1) for part in (match[2] or "").split(",") if part)
            annotations.append({key: unquote(text) for key, text in {**properties, match[1]: match[3]}.items()})
        else:
            assert "##[" not in line
    return result, annotations, summary.read_text() if summary.exists() else None


def test_each_failure_gets_an_annotation_and_leads_the_summary(misstep):
    misstep.write("suite/a-good.json", {})
    misstep.write("suite/b-known.json", {**BUGGY, "expect": {"violated": ["accumulation-exact"]}})
    misstep.write("suite/c-doubtful.json", {"faults": [{"kind": "rank_drift", "what": "scale"}]})
    misstep.write("suite/d-bad.json", BUGGY)
    (misstep.folder / "summary.md").write_text("from an earlier command\n")
    result, (doubtful, bad), summary = on_github(misstep, "run", "suite", GITHUB_WORKSPACE=str(misstep.folder.parent))
    assert result.code == 1
    assert (doubtful["title"], bad["title"]) == ("c-doubtful (inconclusive)", "d-bad (accumulation-exact)")
    assert "rank_drift did not fire" in doubtful["error"]
    assert bad["file"] == f"{misstep.folder.name}/suite/d-bad.json"
    assert bad["error"].endswith("\nreplay: misstep run suite/d-bad.json")
    assert summary.startswith("from an earlier command\n\n### misstep: 2 passed, 1 failed, 1 inconclusive\n")
    assert summary.index("d-bad") < summary.index("c-doubtful") < summary.index("a-good")


def test_nothing_is_added_elsewhere(misstep):
    _, annotations, summary = on_github(misstep, "run", misstep.write("a.json", BUGGY), GITHUB_ACTIONS="")
    assert (annotations, summary) == ([], None)


def test_a_summary_that_cannot_be_written_does_not_change_the_verdict(misstep):
    result, _, _ = on_github(misstep, "run", misstep.write("a.json", {}), GITHUB_STEP_SUMMARY="missing/summary.md")
    assert result.code == 0
    assert "cannot add to the step summary" in result.err


def test_compare_is_annotated_only_when_it_fails(misstep):
    arguments = "compare", misstep.write("a.json", {}), misstep.write("b.json", BUGGY)
    _, annotations, summary = on_github(misstep, *arguments)
    assert annotations == []
    assert re.search(r"\| updates applied +\| 24 +\| 12 +\|", summary)
    _, (annotation,), _ = on_github(misstep, *arguments, "--equivalent")
    assert annotation["error"].startswith("b parts from a in window 0")


def test_users_text_is_neither_a_command_nor_markup(misstep):
    # Long enough that the terminal's wrapping puts the command at the start of a line.
    about = "x" * 85 + " ::add-mask::a ##[error]made up </pre></details><h1>"
    file = misstep.write("odd, 5%: name.json", {**BUGGY, "name": ODD_NAME, "about": about})
    _, (annotation,), summary = on_github(misstep, "run", file)
    assert annotation["title"] == ODD_NAME.replace("\n", r"\x0a") + " (accumulation-exact)"
    assert annotation["file"] == file
    assert set(re.findall(r"</?(\w+)", summary)) == {"details", "summary", "b", "pre"}
    assert summary.count("</pre>") == 1
    (row,) = [line for line in summary.splitlines() if line.startswith("| failed")]
    unescaped = re.sub(r"\\.", "", row)
    assert unescaped.count("|") == 5
    assert not re.search(r"[*`\[$]|://", unescaped)


def test_the_summary_stays_within_githubs_limit(misstep):
    misstep.write("a.json", {**BUGGY, "about": "long " * 40000, "rerun": False, "matrix": {"seed": list(range(6))}})
    _, annotations, summary = on_github(misstep, "run", "a.json")
    assert len(annotations) == 6
    assert len(summary.encode()) < 2**20
    assert "did not fit here" in summary


def test_a_replay_command_survives_the_shell(misstep):
    values = ["$(touch made) 'x'", '`touch made`; "y" *']
    file = misstep.write("-a b;$(touch made)'.json", {"matrix": {"about": values}})
    for entry in misstep("compare", "./" + file, "--set", "name=<&> $HOME").report["scenarios"]:
        command = f'misstep() {{ "$0" "$@" --report again.json; }}; {entry["replay"]}'
        subprocess.run(["sh", "-c", command, misstep.program], cwd=misstep.folder, check=True)
        (again,) = json.loads((misstep.folder / "again.json").read_text())["scenarios"]
        assert (again["name"], again["about"]) == (entry["name"], entry["about"])
    assert not (misstep.folder / "made").exists()


def test_the_workflow_in_the_docs_passes_actionlint(root):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    (workflow,) = re.findall(r"```yaml\n(.*?)```", (root / "docs/ci.md").read_text(), re.DOTALL)

    def lint(text):
        return subprocess.run(["actionlint", "-"], input=text, text=True, capture_output=True, check=False)

    assert (lint(workflow).returncode, lint(workflow).stdout) == (0, "")
    assert lint(workflow.replace("runs-on", "run-on")).returncode == 1
