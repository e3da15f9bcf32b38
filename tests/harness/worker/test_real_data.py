NAN_LOSSES = {"kind": "nan_loss", "batch": [7, 100, 101, 350], "rank": 1}
OVERFLOWS = {"kind": "grad_overflow", "batch": [30, 200, 420], "rank": 0}


def on_digits(digits):
    return {"data": str(digits), "holdout": 0.2, "batch_size": 16, "epochs": 12, "width": 64}


def test_safe_learns_the_digits_through_nans_and_overflows(misstep, digits):
    trainer = {"precision": "fp16", "ranks": 2, "optimizer": {"lr": 0.003}}
    entry = misstep.run({"workload": on_digits(digits), "trainer": trainer, "faults": [NAN_LOSSES, OVERFLOWS]}).only
    assert (entry["status"], entry["precision"]) == ("passed", "fp16")
    assert [fault["fired"] for fault in entry["faults"]] == [4, 3]
    assert entry["evaluation"]["samples"] == 360
    assert entry["evaluation"]["accuracy"] >= 0.95


def test_pytorch_is_poisoned_by_the_same_nan_in_fp32(misstep, digits):
    trainer = {"preset": "pytorch", "ranks": 2}
    result = misstep.run({"workload": on_digits(digits), "trainer": trainer, "faults": [NAN_LOSSES], "rerun": False})
    (finding,) = result.only["findings"]
    assert (result.code, finding["property"], finding["rank"], finding["batch"]) == (1, "state-finite", 1, 7)
    assert result.only["evaluation"]["accuracy"] == 0


def test_the_language_model_learns_a_text(misstep):
    lines = [f"batch {number} of window {number // 4} é" + " was skipped" * (number % 3) for number in range(200)]
    workload = {"model": "lm", "data": misstep.write("log.txt", "\n".join(lines)), "holdout": 0.1, "batch_size": 8}
    entry = misstep.run({"workload": {**workload, "epochs": 2}, "trainer": {"optimizer": {"lr": 0.01}}}).only
    assert entry["status"] == "passed"
    assert len({batch["units"] for window in entry["windows"] for batch in window["batches"]}) > 5
    assert entry["evaluation"]["accuracy"] > 0.6
