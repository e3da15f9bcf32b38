"""The file guard fails closed, and misstep runs out of neither disk nor memory."""

import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

SAVES = """
    exec(sys.argv[2] if len(sys.argv) > 2 else "")
    for _ in range(8):
        optimizer.zero_grad()
        model(draw()[0]).square().mean().backward()
        optimizer.step()
        torch.save(model.state_dict(), sys.argv[1])
"""
OPENAT = {"x86_64": 257, "aarch64": 56}[platform.machine()]
# As a static program does, it asks the kernel itself.
RAW_WRITE = f"import ctypes; sys.exit(9) if ctypes.CDLL(None).syscall({OPENAT}, -100, b'ck.pt', 0o1001) >= 0 else 0"
WITHOUT_LANDLOCK = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (0x06, 0, 0, 0x50000 | 38), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, one = ctypes.CDLL(None).prctl, ctypes.c_long(1)
assert prctl(38, one, *[ctypes.c_long(0)] * 3) == 0
assert prctl(22, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def poisons(misstep, *command, env=None):
    done = misstep("test", "--case", "nan_loss@2", "--", *command, env=env)
    assert done.code == 1 and done.only["properties"]["state-finite"] == "violated", done.out + done.err


@pytest.mark.parametrize(
    "launch",
    [
        "export LD_PRELOAD=libm.so.6 PYTHONPATH=.; {}",
        "unset LD_PRELOAD PYTHONPATH; exec {}",
        "env -i {}",
        "{} 'import os; os.environ.clear()'",
        "{0} | tee ck.pt",
    ],
    ids=["sets", "unsets", "env-i", "clears", "pipes"],
)
def test_no_launcher_shakes_off_the_shadow_or_the_probe(misstep, python, script, launch):
    misstep.write("ck.pt", "good")
    poisons(misstep, "bash", "-c", launch.format(shlex.join([python, script(SAVES), "ck.pt"])))
    assert (misstep.folder / "ck.pt").read_text() == "good"


def test_a_checkpoint_in_shared_memory_is_kept(misstep, python, script):
    with tempfile.NamedTemporaryFile("w", dir="/dev/shm") as file:
        print("good", file=file, flush=True)
        poisons(misstep, python, script(SAVES), file.name)
        assert Path(file.name).read_text() == "good\n"


def test_only_new_downloads_reach_a_cache(misstep, python, script):
    old = ["cache/runs/ck.pt", "cache/models--a--b/refs/main"]
    for name in old:
        misstep.write(name, "good")
    downloads = """
import os, pathlib
for name in ("models--a--b/refs/main", "models--a--b/blobs/1", "models--a--b/blobs/2.incomplete", "runs/new.pt"):
    pathlib.Path("cache", name).parent.mkdir(exist_ok=True)
    pathlib.Path("cache", name).write_text("new")
os.path.lexists("cache/models--a--b/link") or os.symlink("blobs/1", "cache/models--a--b/link")
"""
    cache = str(misstep.folder / "cache")
    poisons(misstep, python, script(SAVES), old[0], downloads, env={"HF_HUB_CACHE": cache, "HF_DATASETS_CACHE": cache})
    files = {
        str(path.relative_to(misstep.folder)): path.read_text() for path in Path(cache).rglob("*") if path.is_file()
    }
    assert files == {
        **dict.fromkeys(old, "good"),
        "cache/models--a--b/blobs/1": "new",
        "cache/models--a--b/link": "new",
    }


def test_landlock_denies_what_gets_past_the_shadow(misstep, python, script):
    misstep.write("ck.pt", "good")
    done = misstep("test", "--case", "clean", "--", python, script(SAVES), "other.pt", RAW_WRITE)
    if "no Landlock" in done.err:
        pytest.skip("this kernel has no Landlock")
    assert (done.code, (misstep.folder / "ck.pt").read_text()) == (0, "good"), done.out


def test_a_kernel_without_landlock_gets_a_warning_and_a_verdict(misstep, python, script):
    command = [misstep.program, "test", "--case", "clean", "--", python, script(SAVES), "ck.pt"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_LANDLOCK, *command], cwd=misstep.folder, capture_output=True)
    assert (done.returncode, done.stderr.count(b"no Landlock")) == (0, 1), done


@pytest.mark.parametrize(
    ("work", "said"),
    [
        ("open('big', 'wb').write(bytes(9 << 20))", "outgrew misstep's scratch space"),
        (
            "model.register_forward_hook(lambda *_: None if finite() else open('/dev/full', 'wb', 0).write(b'x'))",
            "room",
        ),
    ],
    ids=["cap", "full-after-a-fault"],
)
def test_a_lack_of_room_is_an_error_and_no_finding(misstep, python, script, work, said):
    name = script(SAVES.replace("optimizer.zero_grad()", "finite() and optimizer.zero_grad()"))
    done = misstep("test", "--case", "nan_grad@2", "--", python, name, "ck.pt", work, env={"MISSTEP_SCRATCH_MIB": "8"})
    assert (done.code, done.only["status"], done.only["findings"]) == (3, "error", []), done.out
    assert said in done.only["problems"][0]


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_scratch_space_goes_however_misstep_ends(misstep, python, script, end):
    scratch = misstep.folder / "tmp"
    scratch.mkdir()
    waits = "import os, time; os.makedirs('a/b'); os.chmod('a', 0o500); open('ready', 'w'); time.sleep(600)"
    command = [misstep.program, "test", "--", python, script(SAVES), "ck.pt", waits]
    with subprocess.Popen(command, cwd=misstep.folder, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        while not list(scratch.rglob("ready")):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(end)
    for _ in range(300):
        time.sleep(0.1 if any(scratch.iterdir()) else 0)
    assert list(scratch.iterdir()) == []
