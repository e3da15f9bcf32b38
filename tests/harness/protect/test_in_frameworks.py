"""Each framework's plain script, protected."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.full
SCRIPTS = Path(__file__).parents[1] / "script/frameworks"
FRAMEWORKS = ["lightning", "accelerate", "huggingface", "speechbrain"]
# How each treats an epoch's tail, which no skip changes.
TAILS = {"light-tail", "dropped-tail"}


def script_of(framework, precision):
    return [SCRIPTS / f"with_{framework}.py", "--precision", precision, "--batch-norm", "--epochs", 8]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_standard_case_passes(misstep, frameworks_python, framework, precision):
    """test_frameworks.py shows the same scripts fail without the flag."""
    done = misstep("test", "--protect", "--", frameworks_python, *script_of(framework, precision))
    assert (done.code, done.report["summary"]["inconclusive"]) == (0, 0), done.out
    causes = {finding["cause"]: finding["cases"] for finding in done.report["findings"]}
    # A routine overflow is the scaler's business, and holds no schedule.
    advanced = causes.pop("advances-on-skip", []) if precision == "fp16" else []
    assert set(causes) <= TAILS and not any(case.startswith("nan_loss") for case in advanced), done.out


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_healthy_run_keeps_its_bits_also_through_routine_overflows(misstep, frameworks_python, framework):
    """On a CPU only `misstep test` gives these frameworks fp16. Its fingerprint is a digest of the last weights."""
    updates = {}
    for precision in ("fp32", "fp16"):
        command = ["--case", "clean", "--", frameworks_python, *script_of(framework, precision), "--gain", 40]
        plain, protected = (misstep("test", *flag, *command).only for flag in ((), ("--protect",)))
        assert plain["fingerprint"] and protected["fingerprint"] == plain["fingerprint"]
        for key in ("applied", "scale", "lr", "batches"):
            assert [window[key] for window in protected["windows"]] == [window[key] for window in plain["windows"]]
        updates[precision] = sum(window["applied"] for window in plain["windows"])
    assert 0 < updates["fp16"] < updates["fp32"], "the gain must make some windows overflow"
