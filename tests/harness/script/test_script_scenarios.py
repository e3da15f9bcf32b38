"""Scenarios with a `command`: chosen faults, declared policies and restarts."""

import pytest

LOOP = """
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    bad = 0
    for epoch in range(3):
        for i in range(10):
            x, y = draw()
            y[: i % 3] = -100
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.cross_entropy(model(x), y)
            bad += not loss.isfinite()
            if bad > 2:
                raise ValueError("out of patience")
            scaler.scale(loss / 4).backward()
            if i % 4 == 3 or i == 9:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 2.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                schedule.step()
"""
NAN = [{"kind": "nan_loss", "batch": 5}]
ENDLESS = [{"kind": "nan_loss", "batch": {"from": 5}}]
PATIENCE = {"counts": "loss", "reset": "never"}
SCHEDULE, EXACT = "schedule-follows-updates", "accumulation-exact"
# What is declared, the faults, and then the errors and the warnings that must follow.
DECLARATIONS = [
    ({}, NAN, [], [EXACT, SCHEDULE]),
    ({"normalise": "fixed", "on_skip": {"schedule": "advance"}}, NAN, [], []),
    ({"preset": "lightning", "precision": "fp16", "accumulation": 4}, NAN, [], []),
    ({"normalise": "units"}, [], [EXACT], []),
    ({"normalise": "batches"}, [], [EXACT], []),
    ({"normalise": "fixed", "accumulation": 2}, [], [EXACT], []),
    ({"normalise": "fixed", "tail": "step", "clip_norm": 2}, [], [], []),
    ({"normalise": "fixed", "tail": "drop"}, [], [EXACT], []),
    ({"normalise": "fixed", "clip_norm": 1}, [], [EXACT], []),
    ({"on_skip": {"schedule": "hold"}}, NAN, [SCHEDULE], [EXACT]),
    ({"bad_loss": "drop_batch"}, NAN, ["batch-used-once"], [EXACT, SCHEDULE]),
    ({"bad_grads": "stop"}, NAN, ["patience-exact"], [EXACT, SCHEDULE]),
    ({"scaler": {"initial": 1024, "interval": 3}}, NAN, [], [EXACT, SCHEDULE]),
    ({"scaler": {"interval": 4}}, [], ["scale-follows-policy"], [EXACT]),
    ({"patience": {"limit": 2, **PATIENCE}}, ENDLESS, [], [EXACT]),
    ({"patience": {"limit": 1, **PATIENCE}}, ENDLESS, ["patience-exact"], [EXACT]),
    ({"patience": {"limit": 3, **PATIENCE}}, ENDLESS, ["patience-exact"], [EXACT]),
]


def run_all(misstep, command, scenarios):
    for index, keys in enumerate(scenarios):
        misstep.write(f"suite/{index:02}.json", {"command": command, "directory": "..", **keys})
    return misstep("run", "suite", "--jobs", 1, "--history", "kept")


def test_declaring_a_key_turns_its_warning_into_silence_or_an_error(misstep, python, script):
    scenarios = [
        {"trainer": trainer, "faults": faults, "expect": {"violated": errors, "warned": warnings}}
        for trainer, faults, errors, warnings in DECLARATIONS
    ]
    done = run_all(misstep, [python, script(LOOP)], scenarios)
    assert (done.code, done.report["summary"]["passed"]) == (0, len(scenarios)), done.out

    first = done.scenarios["00"]
    assert [(window["applied"], window["scale"]) for window in first["windows"][:3]] == [
        (True, 1024),
        (False, 1024),
        (True, 512),
    ]
    assert (first["first_nonfinite"]["batch"], first["first_nonfinite"]["injected"]) == (5, True)
    stored = misstep("check", "kept/00.jsonl").only
    assert (stored["windows"], stored["fingerprint"]) == (first["windows"], first["fingerprint"])


def test_a_fault_that_never_fires_is_no_pass(misstep, python, script):
    faults = [{"kind": "nan_loss", "batch": 500}, {"kind": "nan_activation", "batch": 5, "module": "nowhere"}]
    done = run_all(misstep, [python, script(LOOP)], [{"faults": [fault]} for fault in faults])
    assert done.code == 3
    assert all("did not fire" in entry["problems"][0] for entry in done.report["scenarios"])


def test_a_scenario_is_skipped_only_for_what_it_says_it_needs(misstep, python):
    command = [python, misstep.write("train.py", "import no_such_package")]
    done = run_all(misstep, command, [{"needs": ["no_such_package"]}, {"needs": ["torch"]}, {}])
    assert [entry["status"] for entry in done.report["scenarios"]] == ["skipped", "error", "error"]


RESUMING = """
    import os
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    start = 0
    if "--resume" in sys.argv and os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scaler.load_state_dict(saved["scaler"])
        torch.set_rng_state(saved["random"])
        start = saved["step"] + 1
    for step in range(start, 24):
        x, y = draw()
        optimizer.zero_grad()
        scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % 6 == 5:
            state = {"model": model, "optimizer": optimizer, "scaler": scaler}
            state = {name: part.state_dict() for name, part in state.items()}
            torch.save({**state, "random": torch.get_rng_state(), "step": step}, "new.pt")
            os.replace("new.pt", "last.pt")
"""


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({}, None),
        ({'scaler.load_state_dict(saved["scaler"])': "pass"}, "the loss scale is 1024 and not 512"),
        ({'optimizer.load_state_dict(saved["optimizer"])': "pass"}, "the optimizer's state"),
        ({'"new.pt"': '"last.pt"'}, "could not resume"),
    ],
)
def test_a_restart_finds_what_a_checkpoint_lacks(misstep, python, script, edits, words):
    body = RESUMING
    for old, new in edits.items():
        body = body.replace(old, new)
    done = misstep("test", "--resume", "--resume", "--tag", "restart", "--", python, script(body))
    verdicts = {entry["properties"]["resume-identical"] for entry in done.report["scenarios"]}
    assert (done.code, "violated" in verdicts, "inconclusive" in verdicts) == (bool(words), bool(words), False), (
        done.out
    )
    assert words is None or words in done.report["findings"][0]["message"]
    assert not (misstep.folder / "last.pt").exists()


def test_a_fault_that_a_restart_rolls_back_is_not_held_against_it(misstep, python, script):
    faults = [{"kind": "nan_grad", "batch": [3, 7, 17]}, {"kind": "restart", "batch": 9}]
    done = misstep.run({"command": [python, script(RESUMING)], "resume": ["--resume"], "faults": faults})
    assert (done.code, done.only["properties"]["resume-identical"]) == (0, "held"), done.out


def test_state_is_still_seen_after_main_has_let_go_of_it(misstep, python, script):
    name = script("""
        def main():
            net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
            adam, scaler = torch.optim.Adam(net.parameters()), torch.amp.GradScaler("cpu")
            for _ in range(4):
                x, y = draw()
                adam.zero_grad()
                scaler.scale(nn.functional.cross_entropy(net(x), y)).backward()
                scaler.step(adam)
                scaler.update()
        main()
    """)
    done = misstep.run({"command": [python, name], "faults": [{"kind": "nan_activation", "batch": 3}]})
    assert [finding["cause"] for finding in done.only["findings"]] == ["buffers"]
