"""What misstep reports of the real frameworks, with accumulation 4 and epochs of 10 batches."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.full
SCRIPTS = Path(__file__).with_name("frameworks")
FRAMEWORKS = ["pytorch", "lightning", "accelerate", "huggingface", "speechbrain"]


@pytest.fixture
def test_on(misstep, frameworks_python):
    def run(framework, arguments, *options):
        return misstep("test", *options, "--", frameworks_python, SCRIPTS / f"with_{framework}.py", *arguments.split())

    return run


def causes_in(done):
    return {finding["cause"] for finding in done.report["findings"]}


def totals_of(case):
    return [round(sum(batch["weight"] for batch in window["batches"]), 3) for window in case["windows"]]


def only(*cases):
    return [word for case in cases for word in ("--case", case)]


@pytest.mark.parametrize(
    ("framework", "totals", "causes"),
    [
        ("pytorch", [1, 1, 1.5], {"leaking-tail", "mean-of-means", "advances-on-skip"}),
        ("lightning", [1, 1, 0.5], {"light-tail", "mean-of-means", "advances-on-skip"}),
        ("accelerate", [1, 1, 0.5], {"light-tail", "mean-of-means"}),
        ("huggingface", [1, 1, 1], {"advances-on-skip"}),
        ("speechbrain", [1, 1, 0], {"dropped-tail", "mean-of-means", "advances-on-skip"}),
    ],
)
def test_fp16_skips_and_halves_and_leaves_batch_norm_poisoned(test_on, framework, totals, causes):
    done = test_on(framework, "--precision fp16 --tokens --batch-norm")
    assert causes_in(done) == causes | {"buffers", "never-stops"}, done.out
    assert (done.code, done.report["measured"]["redirected"], done.report["summary"]["inconclusive"]) == (1, True, 0)
    assert totals_of(done.scenarios["clean"])[:3] == totals
    for case in ("nan_loss@4", "grad_overflow@7"):
        windows = done.scenarios[case]["windows"]
        assert (windows[1]["applied"], windows[1]["scale"], windows[3]["scale"]) == (False, 65536, 32768)
        assert (done.scenarios[case]["precision"], done.scenarios[case]["status"]) == ("fp16", "passed")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_nan_loss_poisons_the_weights_without_a_scaler(test_on, framework, precision):
    done = test_on(framework, f"--precision {precision}", *only("nan_loss@25", "inf_loss@1-"))
    case = done.scenarios["nan_loss@25"]
    assert (case["properties"]["state-finite"], case["outcome"], case["precision"]) == (
        "violated",
        "completed",
        precision,
    )
    endless = done.scenarios["inf_loss@1-"]
    assert (endless["outcome"], endless["batches_run"]) == (
        ("stopped", 5) if framework == "speechbrain" else ("completed", 30)
    )
    assert ("stops at non-finite loss number 4" in done.out) == (framework == "speechbrain")


def test_accelerate_advances_the_schedule_under_a_fused_optimizer(test_on):
    assert "advances-on-skip" in causes_in(test_on("accelerate", "--precision fp16 --fused", *only("nan_loss@4")))


@pytest.mark.parametrize(
    ("framework", "precision", "totals"),
    [
        ("pytorch", "fp32", [1, 2.25]),
        ("lightning", "fp32", [1, 0.75]),
        ("lightning", "fp16", [1, 0]),
        ("accelerate", "fp32", [1, 1.25]),
    ],
)
def test_skipping_a_windows_last_batch(test_on, framework, precision, totals):
    done = test_on(framework, f"--precision {precision} --skip", *only("nan_loss@7"))
    assert (done.code, totals_of(done.only)[:2]) == (0, totals), done.out
    assert ("carried-window" in causes_in(done)) == (totals[1] > 1)


@pytest.mark.parametrize(
    ("framework", "cause", "code", "words"),
    [("lightning", "stops-alone", 0, "returning None"), ("accelerate", "parted", 1, "different weights")],
)
def test_skipping_on_one_rank_raises_or_parts_the_ranks(test_on, framework, cause, code, words):
    done = test_on(framework, "--skip --batches 20", "--ranks", 2, *only("clean", "nan_loss@7/rank1"))
    assert done.scenarios["clean"]["status"] == "passed", done.out
    assert [batch["weight"] for batch in done.scenarios["clean"]["windows"][0]["batches"]] == [0.125] * 8
    (found,) = [finding for finding in done.report["findings"] if finding["cause"] != "light-tail"]
    assert (found["cause"], done.code) == (cause, code), done.out
    assert words in found["message"], done.out
