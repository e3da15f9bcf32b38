"""No secret goes into a file that is meant to be shared."""

import json
import subprocess
import sys

import pytest

SECRET = "s3cr3t"
CRASHES = """
    import os
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(draw()[0]).square().mean()
        if not loss.isfinite():
            print("config:", {"api_key": "s3cr3t" + "-from-a-file"}, sys.argv, os.environ["SOME_TOKEN"])
            {}[" ".join(sys.argv[1:])]
        loss.backward()
        optimizer.step()
"""
ARGUMENTS = [
    *("--hf-token", "s3cr3t-1", "--wandbApiKey=s3cr3t-2", "logger.password=s3cr3t-3", "AUTH.SECRET", "s3cr3t-4"),
    *("--data", "https://me:s3cr3t-5@example.invalid/x", "hf_" + "s3cr3t" * 6, "s3cr3t-from-a-variable"),
]
HARMLESS = ["--tokenizer", "gpt2", "--eos-token", "end1", "--max_tokens", "512", "--label-key", "class1", "--key", "3"]


def test_no_report_history_or_page_holds_one(misstep, python, script):
    files = ("--html", "page.html", "--junit", "junit.xml", "--history", "kept", "--resume=--token s3cr3t-6")
    variables = {"SOME_TOKEN": ARGUMENTS[-1], "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}
    variables["XDG_STATE_HOME"] = str(misstep.folder / "state")
    name = script(CRASHES)
    done = misstep("test", *files, "--case", "nan_loss@2", "--", python, name, *ARGUMENTS, *HARMLESS, env=variables)
    assert (done.code, done.only["outcome"]) == (1, "crashed"), done.out
    assert done.only["command"][-len(HARMLESS) - 1 :] == ["<hidden:SOME_TOKEN>", *HARMLESS]
    assert "--hf-token '<hidden:HF_TOKEN>'" in done.only["replay"]
    written = [path for path in misstep.folder.rglob("*") if path.is_file() and path.name != name]
    assert len(written) >= 5 and [path for path in written if SECRET in path.read_text()] == []
    assert SECRET not in done.out + done.err


def test_the_script_gets_it_and_a_replay_takes_it_from_the_variable(misstep, python, script):
    name = script(f"assert sys.argv[2] == '{SECRET}'\n" + "model(draw()[0]).sum().backward(); optimizer.step()\n")
    scenario = {"command": [python, name, "--token", SECRET], "faults": [{"kind": "nan_loss", "batch": 0}]}
    done = misstep.run(scenario, "--history", "kept")
    assert (
        done.code == 1 and SECRET not in json.dumps(done.report) + (misstep.folder / done.only["history"]).read_text()
    )
    first = misstep("test", "--report", "first.json", "--case", "nan_loss@0", "--", *scenario["command"])
    assert first.code == 1, first.out
    assert "set TOKEN" in misstep("replay", "first.json").out
    assert misstep("replay", "first.json", env={"TOKEN": SECRET}).code == 1


@pytest.mark.parametrize(
    ("words", "hidden"),
    [(ARGUMENTS[:6], 4), (HARMLESS, 0), (["--credentials", sys.executable, "--use-auth", "true", "--auth", "-v"], 0)],
)
def test_python_and_the_executable_hide_the_same(misstep, root, words, hidden):
    count = "import sys; from misstep.secrets import named_in; print(len(named_in(sys.argv)))"
    in_python = subprocess.check_output([sys.executable, "-Bc", count, *words], cwd=root / "harness/python")
    done = misstep("test", "--", "true", *words)
    assert int(in_python) == sum("<hidden:" in word for word in done.only["command"]) == hidden
