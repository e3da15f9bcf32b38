"""The shipped suite passes, covers every fault and key, and shows what one scenario's `expect` cannot say alone."""

import json

import pytest


def weights(window):
    return [batch["weight"] for batch in window["batches"]]


def test_every_scenario_passes_and_says_what_it_is_about(shipped_suite):
    assert shipped_suite.code == 0, shipped_suite.out
    assert all(entry["about"] for entry in shipped_suite.report["scenarios"])


def test_every_fault_kind_fires(misstep, shipped_suite):
    fired = {
        fault["kind"] for entry in shipped_suite.report["scenarios"] for fault in entry["faults"] if fault["fired"]
    }
    assert fired == {line.split()[0] for line in misstep("list", "faults").out.splitlines()}


def test_every_policy_key_is_set_and_documented(misstep, root, reference):
    def keys(value):
        return {
            key for name, inner in value.items() for key in {name} | (keys(inner) if isinstance(inner, dict) else set())
        }

    optional = {"checkpoint": {}, "scale_watch": {}}
    history = misstep.folder / misstep.run({"trainer": optional}, "--history", ".").only["history"]
    scenario = json.loads(history.read_text().splitlines()[0])["scenario"]
    suite = "".join(path.read_text() for path in (root / "scenarios").rglob("*.json"))
    docs = reference["scenarios"]
    assert [key for key in keys(scenario["trainer"]) if f'"{key}"' not in suite and f'.{key}"' not in suite] == []
    assert [key for key in keys(scenario) if f"`{key}`" not in docs] == []


def test_the_spiking_networks_nan_comes_under_a_finite_loss_and_its_tail_leaks(shipped_suite):
    symptom = shipped_suite.scenarios["reports/snn-accumulation/symptom"]
    batches = [batch for window in symptom["windows"] for batch in window["batches"]]
    assert isinstance(batches[symptom["first_nonfinite"]["batch"]]["loss"], float)
    assert shipped_suite.scenarios["reports/snn-accumulation/memory-limit"]["first_nonfinite"] is None
    leaking = shipped_suite.scenarios["reports/snn-accumulation/leaking-tail"]
    assert [sum(weights(window)) for window in leaking["windows"]] == [1, 1, 1.5, 1, 0]


def test_checkpointing_saves_memory_and_changes_no_bit(shipped_suite):
    plain = shipped_suite.scenarios["reports/fp16-detector/fp32-unlimited"]
    recomputed = shipped_suite.scenarios["reports/fp16-detector/fp32-checkpointed"]
    assert recomputed["fingerprint"] == plain["fingerprint"]
    assert recomputed["peak_bytes"] < 0.6 * plain["peak_bytes"]


def test_the_limit_that_checkpointing_meets_is_too_low_without_it(misstep, root):
    path = root / "scenarios/memory/activation-checkpointing.json"
    assert misstep("run", path, "--set", "trainer.activation_checkpointing=false").only["outcome"] == "out_of_memory"


@pytest.mark.parametrize("other", ["accumulation-2", "doubled-batch"])
def test_the_three_set_ups_give_the_same_updates(shipped_suite, other):
    def norms(name):
        return [w["gradient_norm"] for w in shipped_suite.scenarios[f"reports/ddp-nan/same-updates-{name}"]["windows"]]

    assert norms(other) == pytest.approx(norms("2-ranks"), rel=1e-4)


def test_a_batch_is_really_split(shipped_suite):
    window = shipped_suite.scenarios["memory/batch-is-split"]["windows"][1]
    assert [batch["state"] for batch in window["batches"]] == ["split", "split"]
    assert sum(weights(window)) == pytest.approx(1)
