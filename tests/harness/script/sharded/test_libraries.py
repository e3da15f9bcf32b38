"""DeepSpeed, the frameworks that set a layout up, and the bugs in the libraries themselves."""

import os

import pytest

pytestmark = pytest.mark.full


@pytest.mark.parametrize("words", ["1 bf16", "2 fp16", "3 fp16"])
def test_a_sound_loop_passes_under_deepspeed(misstep, frameworks_python, with_deepspeed, found, words):
    command = (frameworks_python, "with_deepspeed.py", *words.split())
    done = misstep("test", "--ranks", 2, "--against-ranks", 1, "--", *command, env=with_deepspeed)
    assert done.code == 0, done.out
    assert f"ZeRO {words[0]}" in done.report["measured"]["layout"]
    assert done.report["scenarios"][0]["properties"]["accumulation-exact"] == "held"


def test_deepspeed_resumes_from_its_own_checkpoint(misstep, frameworks_python, with_deepspeed):
    command = (str(frameworks_python), "with_deepspeed.py", "2", "bf16", "saves")
    options = ("--ranks", 2, "--resume", " ".join(command), "--filter", "restart@*")
    done = misstep("test", *options, "--", *command, env=with_deepspeed)
    assert done.code == 0, done.out
    assert "held" in {case["properties"]["resume-identical"] for case in done.report["scenarios"]}


@pytest.mark.parametrize("framework", ["accelerate", "lightning", "trainer"])
@pytest.mark.parametrize(("layout", "named"), [("fsdp1", "FSDP1"), ("fsdp2", "FSDP2"), ("deepspeed", "ZeRO")])
def test_a_framework_keeps_the_layout_that_was_asked_for(
    misstep, frameworks_python, with_deepspeed, framework, layout, named
):
    """None of them guards fp32."""
    command = (frameworks_python, f"with_{framework}.py", layout)
    env = with_deepspeed if layout == "deepspeed" else None
    done = misstep("test", "--ranks", 2, "--case", "clean", "--case", "nan_grad@3/rank1", "--", *command, env=env)
    assert named in done.report["measured"]["layout"], done.out
    clean, struck = (case["properties"] for case in done.report["scenarios"])
    assert (clean["ranks-agree"], clean["batch-used-once"], struck["state-finite"]) == ("held", "held", "violated"), (
        done.out
    )


def test_each_bug_of_a_library_is_found_and_its_workaround_passes(misstep, root, frameworks_python, with_deepspeed):
    path = os.pathsep.join([str(frameworks_python.parent), os.environ["PATH"]])
    done = misstep("run", root / "scenarios/_libraries", env={**with_deepspeed, "PATH": path})
    assert (done.code, done.report["summary"]["passed"]) == (0, 10), done.out


def test_trl_under_the_zero_3_configuration_that_it_ships(misstep, root, frameworks_python, with_deepspeed):
    (configuration,) = frameworks_python.parents[1].glob("lib/python3.12/*/trl/accelerate_configs/zero3.yaml")
    (script,) = (root / "tests").rglob("with_trl.py")
    launch = (frameworks_python.with_name("accelerate"), "launch", "--config_file", configuration, "--num_processes", 2)
    done = misstep("test", "--case", "clean", "--", *launch, script, "broken", env=with_deepspeed)
    assert (done.code, done.report["measured"]["layout"]) == (0, "DeepSpeed ZeRO 3"), done.out
