"""first_nonfinite names the operation, and tells a fault's value from one that arose by itself."""

import pytest


def origin(misstep, faults, workload=None, trainer=None, **keys):
    workload = {"samples": 32, "width": 8, **(workload or {})}
    entry = misstep.run({"rerun": False, "workload": workload, "trainer": trainer or {}, "faults": faults, **keys}).only
    first = entry["first_nonfinite"]
    return first["phase"], first["op"], first["injected"]


def degenerate(how):
    return {"kind": "degenerate_batch", "batch": 2, "how": how}


def test_a_fault_does_not_take_the_blame_for_a_batch_that_was_bad_without_it(misstep):
    spoil = {"kind": "nan_loss", "batch": 2}
    assert origin(misstep, [spoil, degenerate("no_labels")]) == ("forward", "aten::mul", True)
    assert origin(misstep, [spoil, degenerate("no_labels")], {"guards": False}) == ("forward", "aten::div", False)


def test_an_overflow_is_injected_only_if_the_scale_alone_would_not_have_made_it(misstep):
    spike = [{"kind": "grad_overflow", "batch": 0}]
    for scale, injected in [(1024, True), (2**30, False)]:
        found = origin(misstep, spike, trainer={"precision": "fp16", "scaler": {"initial": scale}})
        assert found == ("backward", "aten::_to_copy in ToCopyBackward0", injected)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_masked_row_is_found_behind_dropout_and_activation_checkpointing(misstep, recompute):
    workload = {"model": "lm", "guards": False, "dropout": 0.1}
    found = origin(misstep, [degenerate("all_masked")], workload, {"activation_checkpointing": recompute})
    assert found == ("forward", "aten::_softmax", False)


def test_a_planted_defects_own_operation_is_named(misstep):
    assert origin(misstep, [degenerate("no_labels")], defect="loss-divided-by-zero") == ("forward", "aten::div", False)


def test_tracing_changes_no_bit_of_the_run(misstep):
    def ending(fault):
        workload = {"samples": 32, "width": 8, "guards": False, "dropout": 0.2, "batch_norm": True}
        entry = misstep.run({"rerun": False, "workload": workload, "faults": fault}).only
        return entry["first_nonfinite"]["injected"], entry["fingerprint"]

    # Both drop batch 2, and only the first is traced.
    traced, untraced = ending([degenerate("no_labels")]), ending([{"kind": "nan_loss", "batch": 2}])
    assert (traced, untraced[0]) == ((False, untraced[1]), True)


def test_an_attention_overflow_is_blamed_on_the_product_and_not_on_the_mask_or_the_softmax(misstep):
    trainer = {"precision": "fp16", "optimizer": {"lr": 8}, "scaler": {"initial": 1}}
    assert origin(misstep, [], {"model": "lm", "guards": False, "width": 32}, trainer) == (
        "forward",
        "aten::bmm",
        False,
    )
