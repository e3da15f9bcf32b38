"""Limits on what a script really allocates."""

import shutil

import pytest
from executable import Misstep

LOOP = """
    for step in range(8):
        x, y = draw()
        try:
            hidden = model(x)
            with torch.no_grad():
                noise = torch.zeros(1 << 22).sum()  # 16 MiB that no graph keeps
            nn.functional.cross_entropy(hidden + noise, y).backward()
            optimizer.step()
        except {catches}:
            hidden = None
        optimizer.zero_grad()
"""


def limit(misstep, python, path, **keys):
    fault = {"kind": "memory_limit", "batch": 3, **keys}
    return misstep.run({"command": [python, path], "faults": [fault]}, "--verbose")


def test_the_error_arises_at_the_allocation_that_does_not_fit(misstep, python, script):
    path = script(LOOP.format(catches="KeyError"))
    done = limit(misstep, python, path, bytes="8MiB")
    assert done.only["outcome"] == "out_of_memory", done.out
    assert "an allocation of 16777216 bytes does not fit" in done.only["reason"]
    fits = limit(misstep, python, path, bytes="17MiB")
    assert fits.code == 0 and 16 << 20 < fits.only["peak_bytes"] < 17 << 20, fits.out


@pytest.mark.parametrize(("of_peak", "applied"), [(1, 8), (0.9, 7)])
def test_a_handler_gets_the_error_and_the_clean_peak_is_enough(misstep, python, script, of_peak, applied):
    done = limit(misstep, python, script(LOOP.format(catches="torch.OutOfMemoryError")), of_peak=of_peak)
    assert (done.code, sum(window["applied"] for window in done.only["windows"])) == (0, applied), done.out
    assert "real allocations" not in done.out


@pytest.mark.any_torch
def test_another_pytorch_either_has_the_allocator_or_is_said_to_lack_it(misstep, python, script):
    done = limit(misstep, python, script(LOOP.format(catches="torch.OutOfMemoryError")), bytes="8MiB")
    applied = sum(window["applied"] for window in done.only["windows"])
    has_it = tuple(map(int, done.report["environment"]["torch"].split(".")[:2])) >= (2, 10)
    assert (done.code, applied, "real allocations" in done.out) == (0, 7 if has_it else 8, not has_it), done.out


def test_an_install_without_the_allocator_counts_tensors_and_says_so(misstep, python, script, build, monkeypatch):
    prefix = misstep.folder / "prefix"
    shutil.copytree(build / "lib/misstep", prefix / "lib/misstep", ignore=shutil.ignore_patterns("*allocator*"))
    (prefix / "share").symlink_to(build / "share")
    (prefix / "bin").mkdir()
    for name in ("misstep", "misstep-reaper"):
        shutil.copy(build / "bin" / name, prefix / "bin")
    monkeypatch.setattr(Misstep, "program", prefix / "bin/misstep")
    done = limit(misstep, python, script(LOOP.format(catches="KeyError")), bytes="8MiB")
    assert done.code == 0 and done.only["peak_bytes"] < 1 << 20, done.out
    assert any("real allocations" in what for what in done.only["not_tested"])
