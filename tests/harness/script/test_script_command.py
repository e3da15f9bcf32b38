"""`misstep test` as a user meets it: its output, its options, and scripts that cannot be tested."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

UNGUARDED = """
    for step in range(10**9):
        x, y = draw()
        loss = nn.functional.cross_entropy(model(x), y) / 4
        loss.backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
"""
GUARDED = UNGUARDED.replace("optimizer.step()", "finite() and optimizer.step()")


def test_an_endless_script_is_described_and_its_one_cause_is_told_once(misstep, python, script):
    done = misstep("test", "--junit", "junit.xml", "--html", "page.html", "--", python, script(UNGUARDED))
    assert done.code == 1
    assert "as measured over its first 2100 batches" in done.out.splitlines()[0]
    assert "4 batches for each update" in done.out
    assert done.report["measured"]["accumulation"] == 4
    assert done.out.count("error[") == 1
    (finding,) = done.report["findings"]
    line = (misstep.folder / "train.py").read_text().splitlines()[int(finding["source"].removeprefix("train.py:")) - 1]
    assert (finding["property"], line.strip()) == ("state-finite", "optimizer.step()")
    assert len(finding["cases"]) > 10
    assert [batch["weight"] for batch in done.scenarios["clean"]["windows"][0]["batches"]] == [0.25] * 4

    again = misstep(*shlex.split(finding["replay"])[1:])
    assert again.code == 1
    assert again.only["findings"] == done.scenarios[finding["cases"][0]]["findings"]


@pytest.mark.full
def test_strict_fails_on_warnings_and_a_baseline_only_on_what_is_new(misstep, python, script):
    cases = ("--case", "nan_grad@5", "--case", "nan_loss@4-")
    name = script(GUARDED)
    strict = misstep("test", *cases, "--strict", "--", python, name)
    assert strict.code == 1
    assert [finding["severity"] for finding in strict.report["findings"]] == ["warning"]
    (misstep.folder / "report.json").rename(misstep.folder / "old.json")

    script("\n\n" + GUARDED)
    moved = misstep("test", *cases, "--strict", "--baseline", "old.json", "--", python, name)
    assert (moved.code, moved.report["findings"][0]["known"]) == (0, True)

    script(UNGUARDED)
    assert misstep("test", *cases, "--baseline", "old.json", "--", python, name).code == 1
    (misstep.folder / "report.json").rename(misstep.folder / "old.json")
    assert misstep("test", "--case", "nan_grad@9", "--baseline", "old.json", "--", python, name).code == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('no config'); raise KeyError('lr')", ["fails by itself", "no config", "KeyError: 'lr'", "train.py"]),
        ("def broken(:", ["fails by itself", "SyntaxError"]),
        ("print('nothing to do')", ["never trains", "nothing to do"]),
        ("import sys; sys.path[:] = sys.path[:1]; import torch", ["PyTorch is not installed", "No module named"]),
    ],
)
def test_a_script_that_cannot_be_tested_gets_its_own_error_output(misstep, python, source, words):
    done = misstep("test", "--", python, misstep.write("train.py", source))
    assert done.code == 3
    assert all(word in " ".join(done.out.split()) for word in words), done.out
    assert "probe/" not in done.out
    assert done.only["status"] == "error"


def test_a_missing_program_is_named(misstep):
    done = misstep("test", "--", "no-such-python", "train.py")
    assert (done.code, "cannot start no-such-python" in done.out) == (3, True)


@pytest.mark.any_torch
def test_what_the_probe_cannot_follow_is_inconclusive(misstep, python, script):
    done = misstep("test", "--", python, script("model(draw()[0]).backward(torch.ones(4, 4))\noptimizer.step()"))
    assert (done.code, done.only["status"]) == (3, "inconclusive")
    assert "no loss was found" in done.only["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("python", "train.py"), "must follow `--`"),
        (("--case", "nan_los@5", "--", "python"), 'did you mean "nan_loss"'),
        (("--case", "nan_loss", "--", "python"), "KIND[:OPTION]@BATCH"),
        (("--baseline", "train.py", "--", "python"), "train.py"),
        (("--report", "train.py", "--", "python", "train.py"), "already reads or writes"),
        (("--resume", "'open", "--", "python"), "quote is not closed"),
        (("--set", "trainer.tial=drop", "--", "python"), 'did you mean "tail"'),
        (("--", "torchrun", "--nnodes", "2", "train.py"), "--nnodes 1"),
    ],
)
def test_bad_usage_runs_nothing(misstep, arguments, words):
    misstep.write("train.py", "pass")
    done = misstep("test", *arguments)
    assert (done.code, words in done.err) == (2, True), done.err


@pytest.mark.any_torch
def test_torchrun_is_stood_in_for_and_a_long_run_shows_its_hang(misstep, python, script):
    name = script("""
        torch.distributed.init_process_group("nccl")
        torch.manual_seed(torch.distributed.get_rank())
        model = nn.parallel.DistributedDataParallel(model.to(0), device_ids=[0])
        def train(x, y):
            loss = nn.functional.cross_entropy(model(x), y)
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        for step in range(10**9):
            train(*draw())
    """)
    torchrun = Path(python).with_name("torchrun")
    done = misstep("test", "--case", "nan_loss@3/rank1", "--", torchrun, "--standalone", "--nproc_per_node=2", name)
    assert (done.code, done.only["outcome"], done.only["redirected"]) == (1, "deadlock", True), done.out
    assert [(f["property"], f["rank"], f["batch"]) for f in done.only["findings"]] == [("no-deadlock", 1, 3)]


@pytest.mark.full
def test_a_command_that_is_not_python_runs_afresh(misstep, python, script):
    misstep.write("train.sh", f"rm keep.txt\n{shlex.quote(python)} {script(UNGUARDED)}\n")
    misstep.write("keep.txt", "mine")
    assert (
        misstep("test", "--case", "nan_grad@5", "--", "bash", "train.sh").only["properties"]["state-finite"]
        == "violated"
    )
    assert (misstep.folder / "keep.txt").read_text() == "mine"


def processes_with(word):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            found += [entry.name] * (word.encode() in (entry / "cmdline").read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.parametrize("how", [None, signal.SIGINT, signal.SIGKILL])
def test_no_child_is_left(misstep, how):
    word = f"left-behind-{os.getpid()}-{how}"
    nap = [sys.executable, "-c", "import time; time.sleep(600)", word]
    misstep.write(
        "train.py", f"import subprocess as s\nchild = s.Popen({nap}, start_new_session=True)\n{how and 'child.wait()'}"
    )
    command = subprocess.Popen([misstep.program, "test", "--", sys.executable, "train.py"], cwd=misstep.folder)
    deadline = time.monotonic() + 120
    if how:
        while not processes_with(word) and time.monotonic() < deadline:
            time.sleep(0.05)
        command.send_signal(how)
    assert command.wait() == (-how if how == signal.SIGKILL else 3)
    while how == signal.SIGKILL and processes_with(word) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not processes_with(word)


@pytest.mark.full
def test_a_data_set_made_anew_for_each_epoch_still_shows_the_tail(misstep, python, script):
    body = """
        for epoch in range(3):
            optimizer.zero_grad()
            data = torch.utils.data.TensorDataset(torch.randn(40, 8), torch.randint(4, (40,)))
            for index, (x, y) in enumerate(torch.utils.data.DataLoader(data, batch_size=4)):
                (nn.functional.cross_entropy(model(x), y) / 4).backward()
                if index % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad()
    """
    done = misstep("test", "--case", "clean", "--", python, script(body))
    assert "epochs of 10 batches; the tail of 2 is dropped" in " ".join(done.out.split())


@pytest.mark.full
def test_batches_for_one_optimizer_alone_are_no_tail_of_the_other(misstep, python, script):
    body = """
        generator = nn.Linear(8, 8)
        rare = torch.optim.SGD(generator.parameters(), lr=0.1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(12):
            x, y = draw()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            if step % 3 == 0:
                rare.zero_grad()
                nn.functional.cross_entropy(model(generator(x)), y).backward()
                rare.step()
    """
    done = misstep("test", "--case", "clean", "--", python, script(body))
    assert (done.code, done.report["findings"]) == (0, []), done.out


@pytest.mark.full
def test_a_script_that_insists_on_a_gpu_is_told_what_could_not_be_redirected(misstep, python, script):
    body = """
        assert torch.cuda.is_available(), "no GPU"
        raise ImportError("no fused kernels")
    """
    done = misstep("test", "--", python, script(body), env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.code == 3
    assert "redirected to the CPU it ended with: ImportError: no fused kernels" in done.only["problems"][0]


@pytest.mark.parametrize("options", [(), pytest.param(("--fresh",), marks=pytest.mark.full)], ids=["forked", "fresh"])
def test_a_case_that_crashes_shows_what_the_script_printed(misstep, python, script, options):
    body = """
        for step in range(8):
            x, y = draw()
            loss = nn.functional.cross_entropy(model(x), y)
            if not loss.isfinite():
                print("dropping batch", step)
                loss = torch.zeros(())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    done = misstep("test", *options, "--case", "nan_loss@3", "--", python, script(body))
    assert (done.code, done.only["outcome"]) == (1, "crashed")
    assert "dropping batch 3" in done.only["output"]
    assert "does not require grad" in done.only["output"].splitlines()[-1]
