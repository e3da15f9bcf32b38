"""`torch.compile` stays on, and a compiled script gets the verdict that its code deserves."""

import shutil
from pathlib import Path

import pytest
from marks import rows

SCRIPT = Path(__file__).with_name("language_model.py")
CASES = ("clean", "nan_loss@3", "nan_activation@4", "nan_grad@5")


@pytest.fixture
def check(misstep, python):
    shutil.copy(SCRIPT, misstep.folder)

    def run(words, cases, *options, **keys):
        named = [word for case in cases for word in ("--case", case)]
        done = misstep("test", *named, *options, "--", python, SCRIPT.name, *words.split(), **keys)
        return done, {f"{each['property']} {each['cause']}" for each in done.report["findings"]}

    return run


SOUND = {name: name.split() for name in ("model aot_eager", "step aot_eager", "blocks aot_eager", "model inductor")}


@pytest.mark.parametrize("words", rows(SOUND, in_ci=[], any_torch=["model aot_eager"]))
def test_a_sound_script_passes_with_every_fault_fired(check, words):
    done, found = check(words, CASES)
    assert (done.code, found, done.report["measured"].get("compiler")) == (0, set(), SOUND[words][1]), done.out
    mark = "def forward(self, tokens" if done.report["environment"]["torch"].startswith("2.6.") else "# loss"
    loss_line = next(number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if mark in line)
    assert f"made at {SCRIPT.name}:{loss_line}" in done.out
    assert [sum(not each["applied"] for each in case["windows"]) for case in done.report["scenarios"]] == [0, 1, 1, 1]
    assert done.report["scenarios"][0]["properties"]["modes-consistent"] == "held"


@pytest.mark.full
def test_the_weights_of_elements_in_a_loss_are_seen(check):
    done, found = check("model aot_eager weighted", ["clean"])
    assert (found, done.report["scenarios"][0]["properties"]["accumulation-exact"]) == (set(), "held"), done.out
    assert "weights:   0.5 for each batch" in done.out


# The script's words, the case, and the property. The first two are no mistakes without the compiler.
MISTAKES = {
    "nan-when-compiled": ("model aot_eager nan-when-compiled", "clean", "nan-only-when-injected"),
    "saves-wrapper": ("model aot_eager saves-wrapper", "restart@6", "resume-identical"),
    "always-drops": ("model aot_eager always-drops", "clean", "modes-consistent"),
    "summed": ("step aot_eager summed", "clean", "accumulation-exact"),
    "unguarded": ("step aot_eager unguarded", "nan_grad@5", "state-finite"),
}


@pytest.mark.parametrize("name", rows(MISTAKES, in_ci=["always-drops"]))
def test_a_mistake_is_found(check, name):
    words, case, violated = MISTAKES[name]
    done, found = check(words, [case], *(("--resume", "") if "restart" in case else ()))
    assert any(each.startswith(violated) for each in found), done.out


@pytest.mark.full
def test_a_backend_that_fails_here_is_turned_off_and_that_is_said(check):
    done, found = check("model inductor", ["nan_loss@3"], env={"CXX": "no-such-compiler"})
    assert (done.code, found, "compiler" in done.report["measured"]) == (0, set(), False), done.out
    assert any("torch.compile" in each for each in done.report["scenarios"][0]["not_tested"])


@pytest.mark.full
def test_the_users_own_switch_turns_it_off(check):
    done, found = check("model aot_eager nan-when-compiled", ["clean"], env={"TORCHDYNAMO_DISABLE": "1"})
    assert (done.code, found, "compiler" in done.report["measured"]) == (0, set(), False), done.out


@pytest.mark.full
def test_a_compiled_model_is_protected(check):
    done, _ = check("model aot_eager unguarded", ["nan_loss@3", "nan_grad@5"], "--protect")
    assert (done.code, done.report["measured"].get("compiler")) == (0, "aot_eager"), done.out
