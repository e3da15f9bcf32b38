"""`--equivalent` must be neither jumpy nor blind."""

import json

import pytest

SET_UPS = {
    "two-ranks": {"trainer": {"ranks": 2}},
    "accumulated": {"trainer": {"accumulation": 2}},
    "doubled": {"workload": {"batch_size": 8}},
}
PRECISIONS = ("fp32", "fp16", "bf16")


def compare(misstep, base, variants, *arguments):
    """The exit code, and each later variant's pair with the first."""
    misstep.write("_base.json", {"rerun": False, **base})
    files = [misstep.write(f"{name}.json", {"extends": "_base.json", **keys}) for name, keys in variants.items()]
    result = misstep("compare", *files, "--equivalent", *arguments)
    assert result.report, result.err
    (comparison,) = result.report["comparisons"]
    return result.code, {pair["runs"][1]: pair for pair in comparison["pairs"]}


def in_precision(precision, **keys):
    return {"precision": precision, "scaler": {"initial": 1024}, **keys}


def partings(pairs):
    return {name: (pair["cause"], pair["window"]) for name, pair in pairs.items()}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_three_set_ups_agree_under_safe_and_not_under_lightning(misstep, precision):
    base = {"workload": {"model": "lm"}, "trainer": in_precision(precision)}
    code, pairs = compare(misstep, base, SET_UPS)
    assert code == 0, pairs
    assert [pair["updates_agreed"] for pair in pairs.values()] == [12, 12]
    code, pairs = compare(misstep, base, SET_UPS, "--presets", "lightning")
    assert code == 1
    assert partings(pairs) == {"accumulated": ("batch_weights", 0), "doubled": ("batch_weights", 0)}


def test_lightning_agrees_where_all_batches_hold_as_many_units(misstep):
    assert compare(misstep, {"trainer": {"preset": "lightning"}}, SET_UPS)[0] == 0


def test_what_changes_no_update_is_equivalent(misstep):
    base = {"workload": {"model": "lm", "samples": 128, "batch_size": 16}, "trainer": {"accumulation": 2}}
    variants = {
        "plain": {},
        "recomputed": {"trainer": {"activation_checkpointing": True}},
        "split": {"faults": [{"kind": "memory_limit", "batch": 3, "of_peak": 0.7}]},
        "restarted": {"faults": [{"kind": "restart", "batch": 5}], "trainer": {"checkpoint": {"every": 2}}},
        "infinite-loss": {"faults": [{"kind": "inf_loss", "batch": 1}], "trainer": {"bad_loss": "backward"}},
        "scaled": {"trainer": in_precision("fp16")},
    }
    code, pairs = compare(misstep, base, variants)
    assert code == 0, pairs
    assert [name for name, pair in pairs.items() if "bit for bit" not in pair["reason"]] == ["split", "scaled"]


def test_adam_may_follow_noise_where_the_true_gradient_is_zero(misstep):
    # The bias before BatchNorm has no gradient, and clipping undoes a missing division by 3, but for rounding.
    base = {"workload": {"batch_norm": True, "samples": 1200}, "trainer": {"accumulation": 3, "clip_norm": 0.2}}
    code, pairs = compare(misstep, base, {"mean": {}, "summed": {"defect": "missing-division"}})
    assert code == 0, pairs
    assert "bit for bit" not in pairs["summed"]["reason"]


def test_a_default_that_is_written_out_is_no_other_optimizer(misstep):
    written_out = {"trainer": {"ranks": 2, "optimizer": {"weight_decay": 0.01}}}
    variants = {"accumulated": SET_UPS["accumulated"], "written-out": written_out}
    assert compare(misstep, {"workload": {"model": "lm"}}, variants)[0] == 0


def test_twice_the_gradient_at_half_the_rate_is_the_same_only_under_sgd(misstep):
    summed = {"defect": "missing-division", "trainer": {"optimizer": {"lr": 0.005}}}
    for optimizer, code in (({"name": "sgd", "momentum": 0.9}, 0), ({"name": "adamw"}, 1)):
        trainer = {"accumulation": 2, "normalise": "fixed", "clip_norm": None, "optimizer": {"lr": 0.01, **optimizer}}
        assert compare(misstep, {"trainer": trainer}, {"mean": {}, "summed": summed})[0] == code


SMALL_CHANGES = {
    "rate": ({"trainer": {"optimizer": {"lr": 0.00101}}}, ("learning_rate", 0)),
    "seed": ({"seed": 1}, ("start", 0)),
    "width": ({"workload": {"width": 31}}, ("model", 0)),
    "order": ({"workload": {"shuffle": False}}, ("data", 0)),
    "dropout": ({"workload": {"dropout": 0.02}}, ("gradient", 0)),
    "summed": ({"defect": "missing-division"}, ("batch_weights", 0)),
    "clipped": ({"trainer": {"clip_norm": 0.5}}, ("clipping", 0)),
    "sgd": ({"trainer": {"optimizer": {"name": "sgd"}}}, ("optimizer", 0)),
    "no-decay": ({"trainer": {"optimizer": {"weight_decay": 0}}}, ("optimizer", 0)),
    "beta1": ({"trainer": {"optimizer": {"betas": [0.89, 0.999]}}}, ("optimizer", 1)),
    "beta2": ({"trainer": {"optimizer": {"betas": [0.9, 0.99]}}}, ("optimizer", 1)),
    "dropped": ({"faults": [{"kind": "nan_loss", "batch": 19}]}, ("samples", 9)),
    "skipped": ({"faults": [{"kind": "nan_grad", "batch": 19}]}, ("skipped", 9)),
    "last-skipped": ({"faults": [{"kind": "nan_grad", "batch": 23}]}, ("updates", 11)),
    "nudged": ({"faults": [{"kind": "grad_overflow", "batch": 19, "factor": 1.1}]}, ("faults", 9)),
    "longer": ({"workload": {"epochs": 2}}, ("updates", 12)),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_small_change_is_seen_where_it_starts_and_named(misstep, precision):
    variants = {"plain": {}} | {name: change for name, (change, _) in SMALL_CHANGES.items()}
    code, pairs = compare(misstep, {"trainer": in_precision(precision, accumulation=2, clip_norm=None)}, variants)
    assert code == 1
    assert partings(pairs) == {name: parting for name, (_, parting) in SMALL_CHANGES.items()}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_from_another_batch_size_hides_no_change(misstep, precision):
    changes = {
        "rate": {"trainer": {"optimizer": {"lr": 0.00101}}},
        "no-decay": {"trainer": {"optimizer": {"weight_decay": 0.1}}},
        "beta1": {"trainer": {"optimizer": {"betas": [0.85, 0.999]}}},
        "light-tail": {"trainer": {"normalise": "fixed"}},
        "nudged": {"faults": [{"kind": "grad_overflow", "batch": 19, "factor": 1.2}]},
    }
    base = {"workload": {"samples": 100}, "trainer": in_precision(precision, accumulation=2, clip_norm=None)}
    halved = {"workload": {"batch_size": 2}, "trainer": {"accumulation": 4}}
    _, pairs = compare(misstep, base, {"halved": halved, "plain": {}, **changes})
    assert [name for name, pair in pairs.items() if pair["verdict"] != "different"] == ["plain"]
    assert pairs["plain"]["verdict"] == "equivalent"
    assert (pairs["light-tail"]["window"], pairs["nudged"]["window"]) == (12, 9)


@pytest.mark.parametrize(
    ("faults", "preset", "cause"),
    [([{"kind": "nan_loss"}], "safe", "no_updates"), ([{"kind": "nan_loss", "batch": 3}], "pytorch", "nonfinite")],
)
def test_without_evidence_nothing_is_equivalent(misstep, faults, preset, cause):
    code, pairs = compare(misstep, {"faults": faults, "trainer": {"preset": preset}}, {"a": {}, "b": {}})
    assert (code, pairs["b"]["verdict"], pairs["b"]["cause"]) == (3, "inconclusive", cause)


def test_a_chaotic_run_is_inconclusive_once_rounding_has_taken_over(misstep):
    base = {"workload": {"samples": 4000}, "trainer": in_precision("bf16", optimizer={"lr": 0.03})}
    code, pairs = compare(misstep, base, {name: SET_UPS[name] for name in ("accumulated", "doubled")})
    assert (code, pairs["doubled"]["cause"]) == (3, "drift")
    assert pairs["doubled"]["updates_agreed"] > 5


@pytest.mark.full
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", ["mlp", "snn", "ctc", "detector", "lm"])
def test_no_model_or_seed_raises_a_false_alarm(misstep, model, precision):
    optimizers = [{"name": "adamw"}, {"name": "sgd", "lr": 0.02, "momentum": 0.9}]
    for seed in range(4):
        workload = {"model": model, "samples": 2400 if model == "mlp" else 320}
        trainer = in_precision(precision, optimizer=optimizers[seed % 2])
        code, pairs = compare(misstep, {"seed": seed, "workload": workload, "trainer": trainer}, SET_UPS)
        # In 16 bits, the detector's L1 loss turns rounding into chaos within some thirty updates.
        assert code in ((0, 3) if model == "detector" and precision != "fp32" else (0,)), json.dumps(pairs)
