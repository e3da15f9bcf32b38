"""`misstep watch` saves a capsule when it should, and changes nothing."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from safetensors import safe_open


def unwatched(project, *words):
    environment = {**os.environ, **project.env}
    return subprocess.run([sys.executable, *words], cwd=project.folder, env=environment, capture_output=True, text=True)


def test_input_output_arguments_and_exit_code_are_the_commands_own(misstep):
    script = "import sys; print(sys.argv[1:], input()); print('aside', file=sys.stderr); sys.exit(7)"
    command = [misstep.program, "watch", "--", sys.executable, "-c", script, "--out", "[a, b]", "$HOME", ""]
    done = subprocess.run(command, cwd=misstep.folder, input="typed\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, "['--out', '[a, b]', '$HOME', ''] typed\n", "aside\n")
    assert list(misstep.folder.iterdir()) == []


def test_a_signal_reaches_the_command(misstep):
    script = "import signal, sys; signal.signal(15, lambda *_: sys.exit(42)); print(flush=True); input()"
    command = [misstep.program, "watch", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 42


def test_a_command_that_cannot_start_is_explained(misstep):
    result = misstep("watch", "--", "train.py")
    assert result.code == 2
    assert "-- python train.py" in result.err


def test_a_folder_that_cannot_be_made_is_a_warning_at_the_start(misstep):
    misstep.write("file", "")
    result = misstep("watch", "--out", "file/out", "--", "echo", "ran")
    assert (result.code, result.out) == (0, "ran\n")
    assert "is not a folder" in result.err


def test_an_isolated_python_is_a_warning_too(misstep):
    result = misstep("watch", "--", sys.executable, "-I", "-c", "print('ran')")
    assert (result.code, result.out) == (0, "ran\n")
    assert "-I cannot be watched" in result.err


def test_the_run_goes_on_with_the_same_bits(accumulated):
    assert (accumulated.run.code, accumulated.run.out) == (0, unwatched(accumulated, "loops.py", "accumulating").stdout)
    assert f"misstep replay {accumulated.capsule}" in accumulated.run.err


def test_the_capsule_holds_good_weights_and_the_whole_window(accumulated):
    with safe_open(accumulated.capsule, "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert (metadata["misstep_capsule"], metadata["producer"]) == ("1", "python")
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert tensors["weights/4.weight"].shape == (4, 16)
    assert [batch["number"] for batch in json.loads(metadata["ranks"])[0]["batches"]] == [12, 13]
    summary = accumulated.summary
    assert (summary["trigger"], summary["batch"], summary["window"]) == ("gradient", 13, 3)
    assert (len(summary["losses"]), summary["norms"][-1]) == (14, "nan")


def test_routine_back_offs_are_ignored(project):
    result = project.watch("loops.py", "scaled")
    assert (result.code, result.err) == (0, "")
    assert float(result.out.split()[1]) < 2**20
    assert not (project.folder / "out").exists()


def test_a_full_disk_costs_only_the_capsule(accumulated, project):
    command = [project.misstep.program, "watch", "--out", "out", "--", sys.executable, "loops.py", "accumulating"]
    done = subprocess.run(
        command,
        cwd=project.folder,
        env={**os.environ, **project.env},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert (done.returncode, done.stdout) == (0, accumulated.run.out)
    assert "no capsule could be saved" in done.stderr
    assert list((project.folder / "out").iterdir()) == []


@pytest.mark.full
@pytest.mark.parametrize("loop", ["large", "compiled", "skipping", "scaled", "scaled_with_a_bad_loss"])
def test_other_loops_keep_their_bits_too(project, loop):
    watched = project.watch("loops.py", loop)
    assert (watched.code, watched.out) == (0, unwatched(project, "loops.py", loop).stdout)
    assert "digest" in watched.out
