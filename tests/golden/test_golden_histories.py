"""Histories that an earlier release recorded keep their verdicts."""

import json
import tarfile
from pathlib import Path

from executable import labels_of

HERE = Path(__file__).parent
GOLDEN = json.loads((HERE / "histories.json").read_text())
# Findings that are gained or lost.
CORRECTED = {
    # A routine fp16 overflow ends its run.
    "scripts/update_still_scaled/grad_overflow_1.jsonl": {"error recovers overflow-stops update_still_scaled.py:22"},
}


def test_every_golden_history_keeps_its_verdict(misstep):
    with tarfile.open(HERE / "histories.tar.xz") as archive:
        archive.extractall(misstep.folder, filter="data")
    found, wanted = {}, {}
    for name, (outcome, *findings) in GOLDEN.items():
        rerun = (misstep.folder / name).with_suffix(".rerun.jsonl")
        entry = misstep("check", name, *(("--rerun", rerun) if rerun.exists() else ())).only
        found[name] = (entry["outcome"], labels_of(entry["findings"]))
        wanted[name] = (outcome, set(findings) ^ CORRECTED.get(name, set()))
    assert found == wanted
    assert CORRECTED.keys() <= GOLDEN.keys()
