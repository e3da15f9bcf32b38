"""How soon `misstep explore` finds each planted defect, how far it shrinks it, and what it finds in `safe`.

`measure` is a short form. Run as a program, this makes the whole sweep: 10 seeds, and 20,000 cases of `safe`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

CASES = 200
SAFE_CASES_FOR_A_SEED = 500


def explore(build, scenario, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        path, report = Path(folder, "scenario.json"), Path(folder, "report.json")
        path.write_text(json.dumps(scenario))
        command = [build.resolve() / "bin/misstep", "explore", path, "--report", report, *map(str, arguments)]
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=False)
        return json.loads(report.read_text())


def defects_of(build):
    listed = subprocess.check_output([build / "bin/misstep", "list", "defects"], text=True)
    return [line.split()[0] for line in listed.splitlines() if line[:1].strip()]


def sweep(build, defects, seeds, *arguments):
    failures = []
    for seed in seeds:
        for defect in defects:
            report = explore(build, {"defect": defect}, "--seed", seed, "--cases", CASES, *arguments)
            failure = report["explore"][0]["failure"]
            failures.append((defect, failure if failure and failure["repeats"] else None))
            print(json.dumps({"defect": defect, "seed": seed, "failure": failure}), file=sys.stderr, flush=True)
    found = [(defect, failure) for defect, failure in failures if failure]
    faults = {defect: set() for defect in defects}
    for defect, failure in found:
        faults[defect].add(len(failure["shrunk"].get("faults", [])))
    cases = [failure["case"] + 1 for _, failure in found]
    return {
        "searches": len(failures),
        "found": len(found),
        "median_cases_to_find": median(cases) if cases else None,
        "most_cases_to_find": max(cases, default=None),
        "most_shrink_runs": max((failure["shrink_runs"] for _, failure in found), default=None),
        "most_faults_left": max((count for counts in faults.values() for count in counts), default=None),
        "defects_whose_faults_left_vary": [defect for defect, counts in faults.items() if len(counts) > 1],
    }


def search_safe(build, cases, first_seed, *arguments):
    totals = {"cases": 0, "passed": 0}
    seed = first_seed
    while totals["cases"] < cases:
        count = min(SAFE_CASES_FOR_A_SEED, cases - totals["cases"])
        report = explore(build, {}, "--seed", seed, "--cases", count, *arguments)
        totals["cases"] += len(report["scenarios"])
        totals["passed"] += report["summary"]["passed"]
        others = [(run["replay"], run["problems"]) for run in report["scenarios"] if run["status"] != "passed"]
        progress = {"seed": seed, **totals, "others": others, "failure": report["explore"][0]["failure"]}
        print(json.dumps(progress), file=sys.stderr, flush=True)
        seed += 1
    return totals


def measure(build: Path) -> dict:
    return {"defects": sweep(build, defects_of(build)[::2], [0]), "safe": search_safe(build, 500, 0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--seeds", type=int, default=10, help="for each defect")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--defect", action="append", help="only this one; may be repeated")
    parser.add_argument("--safe-cases", type=int, default=20000)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    arguments = ["--jobs", options.jobs] if options.jobs else []
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    defects = sweep(options.build, options.defect or defects_of(options.build), seeds, *arguments)
    safe = search_safe(options.build, options.safe_cases, options.first_seed, *arguments)
    print(json.dumps({"defects": defects, "safe": safe}, indent=2))
    return 0 if defects["found"] == defects["searches"] and safe["passed"] == safe["cases"] else 1


if __name__ == "__main__":
    sys.exit(main())
