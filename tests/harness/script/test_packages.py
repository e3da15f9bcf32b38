"""A sound script and a broken one on each of the real packages."""

import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("packages")
# The error of the broken one, which is at the line that says so, and the library that has the line beside it.
BROKEN = {
    "fabric": ("accumulation-exact", "clip-before-unscale", None),
    "trl": ("state-finite", "weights", "accelerate"),
    "peft": ("memory-released", "held", "transformers"),
    "timm": ("batch-used-once", "lost", None),
    "diffusers": ("state-finite", "weights", "accelerate"),
    "distilgpt2": ("state-finite", "weights", "accelerate"),
}
# For GPT-2 the Trainer counts each row's first label, which is never predicted, so the weights add up to less than 1.
# timm's scaler does not tell the loop of a skip, so its EMA is updated all the same.
ODDITIES = {"distilgpt2": ["unexplained"], "timm": ["ema-on-skip"]}
PACKAGES = [pytest.param(name, marks=() if name == "fabric" else pytest.mark.full) for name in BROKEN]


@pytest.fixture
def test_on(misstep, request):
    def run(package, *arguments):
        python = request.getfixturevalue("fabric_python" if package == "fabric" else "frameworks_python")
        fetch = "import huggingface_hub as hub; hub.hf_hub_download('distilbert/distilgpt2', 'model.safetensors')"
        if package == "distilgpt2" and subprocess.run([python, "-c", fetch], capture_output=True).returncode != 0:
            pytest.skip("distilbert/distilgpt2 cannot be fetched")
        # `./dev bench` gives the real model all of its cases.
        cases = ("--case", "nan_grad@5") if package == "distilgpt2" else ()
        return misstep("test", *cases, "--", python, SCRIPTS / f"with_{package}.py", *arguments)

    return run


@pytest.mark.parametrize("package", PACKAGES)
def test_the_sound_script_passes(misstep, test_on, package):
    done = test_on(package)
    assert done.code == 0, done.out
    assert {finding["cause"] for finding in done.report["findings"]} <= {"never-stops", *ODDITIES.get(package, ())}, (
        done.out
    )
    assert any(case["properties"]["accumulation-exact"] == "held" for case in done.scenarios.values())
    assert not (misstep.folder / "out").exists()


@pytest.mark.parametrize("package", PACKAGES)
def test_the_broken_script_fails_at_its_line(test_on, package):
    done = test_on(package, "broken")
    (error,) = (finding for finding in done.report["findings"] if finding["severity"] == "error")
    library = error["library"] and error["library"].partition("/")[0]
    assert (done.code, error["property"], error["cause"], library) == (1, *BROKEN[package]), done.out
    file, _, line = error["source"].rpartition(":")
    assert Path(file).read_text().splitlines()[int(line) - 1].endswith("# Here.")
