"""A compiled model keeps its verdict on several ranks."""

import shutil
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("on_ranks.py")
CASES = ("clean", "nan_loss@3/rank1", "nan_grad@5")


@pytest.mark.full
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("words", "violated"),
    [([], set()), (["unguarded"], {"state-finite"}), (["skips-alone"], {"no-deadlock", "memory-released"})],
    ids=["sound", "unguarded", "skips-alone"],
)
def test_only_the_mistake_is_found(misstep, python, layout, words, violated):
    shutil.copy(SCRIPT, misstep.folder)
    named = [word for case in CASES for word in ("--case", case)]
    done = misstep("test", "--ranks", "2", *named, "--", python, SCRIPT.name, layout, *words)
    assert done.report["measured"].get("compiler") == "aot_eager", done.out
    assert (done.code, {each["property"] for each in done.report["findings"]}) == (int(bool(words)), violated), done.out
