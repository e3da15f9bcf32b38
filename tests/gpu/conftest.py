"""Each test here runs on a GPU if there is one. `./dev test --full` also runs it on the CPU, which proves its logic."""

import json
import os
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


@pytest.fixture(params=["cuda", pytest.param("cpu", marks=pytest.mark.full)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpus")
    return request.param


@pytest.fixture
def run_passing(misstep, device):
    """Runs a scenario on the device, requires that it passed there, and returns its entry in the report."""

    def run(**scenario):
        done = misstep.run({"timeout": 90, **scenario}, "--device", device)
        assert done.code == 0, done.out + done.err
        entry = done.only
        assert entry["status"] == "passed"
        assert entry["device"] == device
        entry["skipped"] = [window["index"] for window in entry["windows"] if not window["applied"]]
        entry["batches"] = [batch for window in entry["windows"] for batch in window["batches"]]
        return entry

    return run
