"""A damaged capsule is refused with the cause, and nothing in a capsule is ever run."""

import json
import re
import struct
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save


@pytest.fixture
def sample(root):
    return (root / "tests/formats/capsule-1.safetensors").read_bytes()


def rewritten(data, **changes):
    """With a checksum that is right again."""
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    header["__metadata__"].update(changes, crc32="00000000")
    text = json.dumps(header, separators=(",", ":")).encode()
    data = struct.pack("<Q", len(text)) + text + data[end:]
    return data.replace(b'"crc32":"00000000"', b'"crc32":"%08x"' % zlib.crc32(data))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": (lambda data: b"", "cut off"),
    "five bytes": (lambda data: data[:5], "cut off"),
    "half a header": (lambda data: data[:200], "cut off in its header"),
    "a byte short": (lambda data: data[:-1], "cut off"),
    "a byte more": (lambda data: data + b"\0", "follow its end"),
    "a bit of a tensor": (lambda data: flipped(data, len(data) - 9), "checksum"),
    "a bit of the summary": (lambda data: flipped(data, data.index(b"trigger")), "checksum"),
    "a bit of a shape": (lambda data: flipped(data, data.index(b'"shape":[') + 9), "disagree"),
    "a bit of the length": (lambda data: flipped(data, 6), "not a capsule"),
    "text": (lambda data: b"epoch 1: loss nan\n" * 9, "not a capsule"),
    "a checkpoint": (lambda data: save({"weight": torch.ones(2)}), "not a capsule"),
    "a later format": (lambda data: rewritten(data, misstep_capsule="2"), 'format "2"'),
    "a deep summary": (lambda data: rewritten(data, summary='{"a":' + "[" * 10**5), "nested too deeply"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_with_its_cause(misstep, sample, name):
    damage, cause = DAMAGE[name]
    (misstep.folder / "c.safetensors").write_bytes(damage(sample))
    result = misstep("replay", "c.safetensors", "--", "touch", "/dev/null/never")
    assert (result.code, result.out, result.report) == (2, "", None)
    assert result.err.startswith("error: c.safetensors: ")
    assert cause in result.err


@pytest.mark.parametrize("launch", [None, "0" * 32, "../../../record"])
def test_no_command_is_taken_from_a_capsule(misstep, sample, launch):
    command = [sys.executable, "-c", "print('it ran')"]
    record = {"format": 1, "command": command, "folder": str(misstep.folder)}
    misstep.write("record.json", record)
    (misstep.folder / "state/misstep/launches").mkdir(parents=True)
    summary = json.dumps({"launch": launch, "script": misstep.write("theirs.py", "print('it ran')"), **record})
    (misstep.folder / "c.safetensors").write_bytes(rewritten(sample, summary=summary))
    result = misstep("replay", "c.safetensors", env={"XDG_STATE_HOME": str(misstep.folder / "state")})
    assert (result.code, result.only["status"]) == (3, "error")
    assert "no command is taken from a capsule" in " ".join(result.out.split())
    assert "it ran" not in result.out


def test_a_record_that_others_can_write_is_not_used(misstep, sample):
    record = {"format": 1, "command": [sys.executable, "-c", "print('it ran')"], "folder": str(misstep.folder)}
    path = misstep.folder / misstep.write("state/misstep/launches/abc.json", record)
    summary = '{"launch": "abc", "ranks": 1, "trigger": "loss"}'
    (misstep.folder / "c.safetensors").write_bytes(rewritten(sample, summary=summary))
    path.parent.chmod(0o700)
    for mode, runs in ((0o600, True), (0o666, False)):
        path.chmod(mode)
        result = misstep("replay", "c.safetensors", env={"XDG_STATE_HOME": str(misstep.folder / "state")})
        assert (result.code, "it ran" in result.out) == (3, runs)


def test_a_script_that_fails_or_hangs_first_is_explained(misstep, root):
    capsule = root / "tests/formats/capsule-1.safetensors"
    result = misstep("replay", capsule, "--", sys.executable, "-c", "open('data.csv')")
    assert result.code == 3
    assert "FileNotFoundError" in result.out
    result = misstep("replay", capsule, "--timeout", 1, "--", "sleep", "600")
    assert result.code == 3
    assert "no answer in 1 s" in result.out


def test_a_folder_must_hold_one_capsule(misstep):
    assert "holds 0 capsules" in misstep("replay", ".").err
    assert misstep("replay", "absent.safetensors").code == 2


def test_a_replay_leaves_no_process_even_in_another_session(misstep, sample):
    nap = [sys.executable, "-c", "import time; time.sleep(600)"]
    misstep.write("train.py", f"import subprocess\nprint('pid', subprocess.Popen({nap}, start_new_session=True).pid)")
    misstep.folder.joinpath("capsule.safetensors").write_bytes(sample)
    done = misstep("replay", "capsule.safetensors", "--", sys.executable, "train.py")
    assert not Path("/proc", re.search(r"pid (\d+)", done.out)[1]).exists()
