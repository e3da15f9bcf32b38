"""`misstep test --protect` passes what `misstep test` fails."""

import pytest


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_careless_loop_fails_and_passes_once_it_is_protected(misstep, python, careless, ranks):
    command = ["--ranks", ranks] * (ranks > 1) + ["--", python, careless(setup="accumulation = 2")]
    assert misstep("test", "--case", "nan_loss@3", *command).code == 1
    done = misstep("test", "--protect", "--strict", *command)
    assert done.code == 0, done.out


def test_the_declared_keys_are_imposed_and_then_checked(misstep, python, careless):
    keys = ["--set", "trainer.patience.limit=2", "--set", 'trainer.spike={"windows": 3}']
    cases = ["--case", "nan_grad@3-", "--case", "loss_spike@9"]
    done = misstep("test", "--protect", "--strict", *keys, *cases, "--", python, careless())
    assert done.code == 0, done.out
    stopped, spiked = done.scenarios.values()
    assert (stopped["outcome"], stopped["batches_run"]) == ("stopped", 6)
    assert [window["applied"] for window in spiked["windows"]][8:11] == [True, False, True]
    assert "--protect" in stopped["replay"]
