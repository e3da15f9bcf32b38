"""Hand-written LibTorch loops get what a script gets."""

import pytest
from example_loops import EXAMPLES, check_example


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "memory" else pytest.mark.full) for n in EXAMPLES])
def test_the_standard_cases_pass_a_sound_loop_and_fail_a_careless_one(misstep, build, name):
    check_example(misstep, build / "bin/misstep-example-loops", name)


@pytest.mark.parametrize("name", EXAMPLES)
def test_one_case_shows_the_mistake(misstep, build, name):
    check_example(misstep, build / "bin/misstep-example-loops", name, "--case", EXAMPLES[name].case)


@pytest.mark.parametrize(("options", "applied"), [([], 39), (["--careless"], 38)])
def test_a_kept_graph_no_longer_fits_under_a_memory_limit(misstep, build, options, applied):
    faults = [{"kind": "nan_loss", "batch": 5}, {"kind": "memory_limit", "of_peak": 1.05}]
    done = misstep.run({"command": [str(build / "bin/misstep-example-loops"), "memory", *options], "faults": faults})
    assert sum(window["applied"] for window in done.only["windows"]) == applied, done.out
