"""Each test here runs on a GPU if there is one, and on the stand-in device of tests/stand_in/, which is none."""

import json
import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def gpus(build, tmp_path_factory):
    """Names for CUDA_VISIBLE_DEVICES. Skips the test unless this build can use at least one."""
    scenario = tmp_path_factory.mktemp("gpus") / "one-batch.json"
    scenario.write_text(json.dumps({"workload": {"samples": 4}, "rerun": False}))
    answer = subprocess.run(
        [build / "bin/misstep", "run", scenario, "--device", "cuda"], capture_output=True, text=True
    )
    if "built without CUDA" in answer.stderr:
        pytest.skip("this misstep was built without CUDA")
    count = int(subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]))
    if count == 0:
        pytest.skip("no GPU was found")
    assert answer.returncode != 2, f"PyTorch finds {count} GPU(s), but: {answer.stderr}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


@pytest.fixture(params=["cuda", "standin", pytest.param("cpu", marks=pytest.mark.full)])
def device(request, build, monkeypatch):
    """For the built-in trainer."""
    if request.param == "cuda":
        request.getfixturevalue("gpus")
    if request.param == "standin":
        monkeypatch.setenv("MISSTEP_WORKER", str(build / "tests/misstep_stand_in_worker"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return request.param


@pytest.fixture(params=["cuda", "standin"])
def script_device(request, root, build, monkeypatch, tmp_path):
    """Scripts find its name in DEVICE. What the test's folder has in site-packages/ counts as installed."""
    packages = [tmp_path / "site-packages"]
    if request.param == "cuda":
        request.getfixturevalue("gpus")
    else:
        packages.append(root / "tests/stand_in/site-packages")
        monkeypatch.setenv("STANDIN_LIBRARY", str(build / "tests/libmisstep_stand_in.so"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, packages)))
    monkeypatch.setenv("DEVICE", request.param)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copytree(root / "tests/gpu/scripts", tmp_path, dirs_exist_ok=True)
    return request.param


@pytest.fixture
def run_passing(misstep, device):
    """Runs a scenario on the device, requires that it passed there, and returns its entry in the report."""

    def run(**scenario):
        done = misstep.run({"timeout": 90, **scenario}, "--device", "cpu" if device == "cpu" else "cuda")
        assert done.code == 0, done.out + done.err
        entry = done.only
        assert entry["status"] == "passed"
        assert entry["device"] == device
        entry["skipped"] = [window["index"] for window in entry["windows"] if not window["applied"]]
        entry["batches"] = [batch for window in entry["windows"] for batch in window["batches"]]
        return entry

    return run
