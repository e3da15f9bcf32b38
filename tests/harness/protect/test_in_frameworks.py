"""Each framework's plain script, protected."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
SCRIPTS = Path(__file__).parents[1] / "script/frameworks"
FRAMEWORKS = ["lightning", "accelerate", "huggingface", "speechbrain"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_nothing_is_poisoned_and_the_schedule_is_held(misstep, frameworks_python, framework, precision):
    """test_frameworks.py shows each of these findings in the same scripts without the flag."""
    cases = [word for case in ("nan_loss@4", "nan_activation@4", "nan_grad@1-") for word in ("--case", case)]
    script = [SCRIPTS / f"with_{framework}.py", "--precision", precision, "--batch-norm", "--epochs", 8]
    done = misstep("test", "--protect", *cases[: 6 if precision == "fp32" else 4], "--", frameworks_python, *script)
    assert done.code == 0, done.out
    assert not re.search("state-finite]|schedule-follows-updates]|patience-exact]", done.out), done.out
