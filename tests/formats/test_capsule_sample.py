"""A capsule of format 1, which `misstep watch` saved from capsule-1.py, still replays."""

import sys
from pathlib import Path

SAMPLES = Path(__file__).parent


def test_a_capsule_of_format_1_replays(misstep):
    result = misstep("replay", SAMPLES / "capsule-1.safetensors", "--", sys.executable, SAMPLES / "capsule-1.py")
    first = result.only["first_nonfinite"]
    assert (result.code, first["batch"], first["op"]) == (1, 5, "aten::div in SqrtBackward0")
    assert result.report["diagnosis"]["samples"] == [2]
