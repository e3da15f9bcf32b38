"""How long the HTML page takes to open in headless Chromium, at 1,000 scenarios and at 100,000 batches."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "reports"))
from chromium import Chromium

TINY = {"width": 2, "depth": 1, "batch_size": 1}
SUITES = {
    "one_scenario": {"workload": {**TINY, "samples": 24}},
    "1000_scenarios": {"workload": {**TINY, "samples": 24}, "matrix": {"seed": list(range(1000))}},
    "100000_batches": {"workload": {**TINY, "samples": 100000}, "trainer": {"accumulation": 4}},
}


def seconds_to_open(browser, page):
    start = time.perf_counter()
    browser.open(page)
    return time.perf_counter() - start


def measure(build: Path) -> dict:
    program = shutil.which("chromium")
    if not program:
        return {"skipped": "Chromium is not installed"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        pages = {suite: Path(name, f"{suite}.html") for suite in SUITES}
        for suite, page in pages.items():
            page.with_suffix(".json").write_text(json.dumps({"rerun": False, **SUITES[suite]}))
            subprocess.check_output([build / "bin/misstep", "run", page.with_suffix(".json"), "--html", page])
        browser = Chromium(program, Path(name, "profile"))
        rounds = [{suite: seconds_to_open(browser, page) for suite, page in pages.items()} for _ in range(5)]
        browser.close()
        seconds = {suite: median(one[suite] for one in rounds) for suite in pages}
        return {
            suite: {
                "megabytes": round(page.stat().st_size / 1e6, 2),
                "seconds_to_open": round(seconds[suite], 3),
                "times_one_scenario": round(seconds[suite] / seconds["one_scenario"], 2),
            }
            for suite, page in pages.items()
        }
