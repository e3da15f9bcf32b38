"""A capsule of format 1, which `misstep watch` saved from capsule-1.py, still replays."""

import os
import shutil
import sys
from pathlib import Path

SAMPLES = Path(__file__).parent


def test_a_capsule_of_format_1_replays(misstep):
    result = misstep("replay", SAMPLES / "capsule-1.safetensors", "--", sys.executable, SAMPLES / "capsule-1.py")
    first = result.only["first_nonfinite"]
    assert (result.code, first["batch"], first["op"]) == (1, 5, "aten::div in SqrtBackward0")
    assert result.report["diagnosis"]["samples"] == [2]


def test_a_launch_record_of_format_1_gives_replay_its_command(misstep):
    records = misstep.folder / "state/misstep/launches"
    records.mkdir(parents=True, mode=0o700)
    # Under the name that the capsule holds.
    Path(shutil.copy(SAMPLES / "launch-1.json", records / "6431af7b953c70271e31e62e75d6ce4a.json")).chmod(0o600)
    shutil.copy(SAMPLES / "capsule-1.py", misstep.folder)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"XDG_STATE_HOME": str(misstep.folder / "state"), "PATH": path}
    result = misstep("replay", SAMPLES / "capsule-1.safetensors", env=variables)
    assert (result.code, result.only["first_nonfinite"]["batch"]) == (1, 5)
