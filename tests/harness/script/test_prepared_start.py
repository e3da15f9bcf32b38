"""What a script does before its first fault is paid for once, and its cases are none the worse for that."""

import subprocess

import pytest

pytestmark = pytest.mark.any_torch

# It counts its starts, and its batches, in files outside the shadow.
COUNTED = """
    import os, random
    def count(name):
        with open(os.path.join(os.environ["COUNTS"], name), "a") as file:
            file.write(".")
    count("starts")
    with open("rows", "w") as rows:
        rows.writelines(f"{i}\\n" for i in range(99))
    rows, log = open("rows", "rb", 0), open("log", "w", 1)
    random.seed(0)
    batches = range(24)
    exec(sys.argv[1])
    for i, _ in enumerate(batches):
        count("batches")
        print(i, file=log)
        assert int(rows.readline()) == i and open("log").read().split() == list(map(str, range(i + 1)))
        x, y = draw()
        (nn.functional.cross_entropy(model(x * random.random()), y) / 2).backward()
        if i % 2:
            finite() and optimizer.step()
            optimizer.zero_grad()
"""
CASES = [word for case in ("nan_loss@2", "nan_grad@3", "inf_grad@5", "inf_loss@2") for word in ("--case", case)]


def run(misstep, python, name, setup, *options, threads=1):
    counts = misstep.folder / f"counts{len(options)}"
    variables = {"COUNTS": str(counts), "MISSTEP_UNGUARDED": str(counts), "OMP_NUM_THREADS": str(threads)}
    done = misstep("test", *CASES, *options, "--", python, name, setup, env=variables)
    assert done.code == 0, done.out
    results = [{key: case[key] for key in ("windows", "fingerprint", "properties")} for case in done.scenarios.values()]
    return results, (counts / "starts").stat().st_size


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "batches = torch.utils.data.DataLoader(range(24), num_workers=1)",
        """
import queue, threading
waiting = queue.Queue(1)
threading.Thread(target=lambda: [waiting.put(i) for i in range(24)], daemon=True).start()
batches = (waiting.get() for _ in range(24))
""",
    ],
    ids=["plain", "workers", "thread"],
)
def test_forked_cases_share_one_start_and_equal_fresh_ones(misstep, python, script, setup):
    forked, starts = run(misstep, python, script(COUNTED), setup)
    fresh, fresh_starts = run(misstep, python, "train.py", setup, "--fresh")
    assert forked == fresh
    # Beside the cases' start, there are the clean run's and its rerun's.
    assert (starts, fresh_starts) == (3, 6)


def test_no_case_waits_for_the_threads_of_openmp(misstep, python, script):
    setup = "torch.set_num_threads(2); model.register_forward_hook(lambda *_: torch.ones(1 << 20).sum() and None)"
    version = subprocess.check_output([python, "-c", "import torch; print(torch.__version__)"], text=True)
    # The OpenMP in pip's 2.6 cannot be stopped for a fork, so there each case starts anew.
    starts = 6 if version.startswith("2.6.") else 3
    assert run(misstep, python, script(COUNTED), setup, "--jobs", "1", threads=2)[1] == starts


def test_a_script_that_is_never_safe_to_fork_starts_for_each_case(misstep, python, script):
    name = script(COUNTED)
    misstep.write(name, "import os\npipe = os.pipe()\n" + (misstep.folder / name).read_text())
    assert run(misstep, python, name, "")[1] == 6
