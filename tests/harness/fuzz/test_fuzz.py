"""Runs each reader under libFuzzer, AddressSanitizer and UndefinedBehaviorSanitizer."""

import fcntl
import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.full

RUNS = {"scenario": 20_000, "table": 50_000, "history": 3_000, "capsule": 10_000}

TABLES = [
    'x,y,kind\r\n1, "2.5",3\r\n\r\n-1,+1e2,"a,""b"\r0,0,3.0',
    "sep=;\nTitle;;\nlength;width;label\nm;m;\n1,5;\u22122,250;oak\n0,125;4;elm\n;;\n",
    ",0,1,2,3\n0,5,6,7,1\n1,8,9,10,0\n",
    "# a comment\n1.0e+00 2.0e+00  0\n3\t4 1\n#N/A 1 1\n",
]
DIAGNOSIS = {
    "trigger": "loss",
    "reproduced": True,
    "error": None,
    "rank": 0,
    "ranks": 2,
    "batch": 37,
    "window": 9,
    "precision": "fp16",
    "scale": 1024,
    "losses": [0.5, "nan"],
    "norms": [1, "inf"],
    "phase": "backward",
    "op": "aten::div in SqrtBackward0",
    "module": "head",
    "source": "train.py:21",
    "inputs": [{"dtype": "float32", "shape": [8], "min": 0, "max": 3.5, "nan": 0, "inf": 0}],
    "samples": [3],
    "survives": {"fp32": False, "bf16": True},
}
CAPSULE_HEADER = {
    "__metadata__": {"crc32": "00000000", "misstep_capsule": "1", "producer": "libtorch", "summary": "{}"},
    "weight": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
}
# Between them: restarts, a deadlock, a killed rank, a split batch and a scaler that stops.
HISTORIES = [
    {"faults": [{"kind": "restart", "batch": 3}]},
    {"trainer": {"ranks": 2}, "faults": [{"kind": "rank_kill", "batch": 1, "rank": 1}]},
    {"trainer": {"ranks": 2, "agreement": "implicit"}, "faults": [{"kind": "nan_loss", "batch": 1, "rank": 1}]},
    {"trainer": {"accumulation": 3, "tail": "leak"}, "faults": [{"kind": "alloc_failure", "batch": 1}]},
    {"trainer": {"preset": "fairseq", "precision": "fp16"}, "faults": [{"kind": "nan_grad", "batch": {"from": 2}}]},
]
SCRIPT_HISTORIES = {
    "schedule_advances_on_skip.py": {"kind": "grad_overflow", "batch": 2},
    "ddp_one_rank_skips.py": {"kind": "nan_loss", "batch": 2, "rank": 1},
}


def seeds(name, root, misstep):
    samples = root / "tests/formats"
    if name == "table":
        return [text.encode(encoding) for text in TABLES for encoding in ("utf-8", "utf-16")]
    if name == "scenario":
        files = [samples / "scenario-1.json", *sorted((root / "scenarios").glob("**/*.json"))]
        return [b'# loose\n{"Seed": "1e3", "rerun": True,}', *(file.read_bytes() for file in files)]
    if name == "capsule":
        texts = [json.dumps(content, separators=(",", ":")).encode() for content in (DIAGNOSIS, CAPSULE_HEADER)]
        texts.append(b"misstep run 'a b.json' --filter 'it'\\''s' --set seed=1")
        return texts + [file.read_bytes() for file in sorted(samples.glob("*capsule*"))]
    for number, scenario in enumerate(HISTORIES):
        misstep.write(f"runs/{number}.json", {"rerun": False, "workload": {"samples": 16, "width": 2}, **scenario})
    for name, fault in SCRIPT_HISTORIES.items():
        command = [sys.executable, str(root / "tests/scripts/buggy" / name)]
        trainer = {"ranks": 2} if name.startswith("ddp_") else {}
        scenario = {"command": command, "trainer": trainer, "batches": 6, "rerun": False, "faults": [fault]}
        misstep.write(f"runs/{name}.json", scenario)
    misstep("run", "runs", "--history", "histories", "--jobs", "1")
    made = sorted((misstep.folder / "histories").glob("*.jsonl"))
    assert len(made) >= len(HISTORIES) + len(SCRIPT_HISTORIES)
    return [file.read_bytes() for file in [*sorted(samples.glob("*.jsonl")), *made]]


@pytest.fixture(scope="session")
def fuzzers(root, build):
    compiler = shutil.which("clang++-22") or shutil.which("clang++")
    if compiler is None:
        pytest.skip("libFuzzer needs clang++, which is not installed")
    folder = build / "fuzz"
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_PREFIX_PATH={sys.prefix}"]
    options += ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    with open(build / "fuzz.lock", "w") as lock:  # Each of pytest's processes has a session of its own.
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["cmake", "-S", root / "tests/harness/fuzz", "-B", folder, "-G", "Ninja", *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", os.environ.get("JOBS", "2")], check=True)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_no_input_breaks_the_reader(name, fuzzers, root, misstep):
    corpus = misstep.folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(seeds(name, root, misstep)):
        (corpus / str(number)).write_bytes(seed)
    seconds = os.environ.get("MISSTEP_FUZZ_SECONDS")
    extent = [f"-max_total_time={seconds}"] if seconds else ["-seed=1", f"-runs={RUNS[name]}"]
    options = ["-timeout=60", "-len_control=0", f"-artifact_prefix={fuzzers}/{name}-"]
    done = subprocess.run(
        [fuzzers / f"{name}_fuzzer", corpus, *extent, *options],
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert "DONE" in done.stderr
