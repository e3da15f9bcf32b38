"""The rules of docs/architecture.md."""

import re
import subprocess

SEES_LIBTORCH = ("trainer/", "harness/probe/", "harness/worker/")


def sources(root, *folders):
    paths = [path for folder in folders for path in (root / folder).rglob("*") if path.suffix in (".cpp", ".h", ".cu")]
    assert paths
    return {str(path.relative_to(root)): path for path in paths}


def includes(root, path, seen=None):
    """Everything that the file includes, also through the project's own headers."""
    seen = set() if seen is None else seen
    for name in re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE):
        if name not in seen:
            seen.add(name)
            if (root / name).is_file():
                includes(root, root / name, seen)
    return seen


def test_only_the_trainer_the_probe_and_the_worker_see_libtorch(root):
    for name, path in sources(root, "harness", "reports").items():
        if not name.startswith(SEES_LIBTORCH):
            assert [h for h in includes(root, path) if h.startswith(("ATen/", "c10/", "torch/"))] == [], name


def test_the_executable_does_not_link_libtorch(misstep):
    libraries = subprocess.run(["ldd", misstep.program], check=True, capture_output=True, text=True).stdout
    assert "libc.so" in libraries
    assert not re.search(r"lib(torch|c10)", "".join(line.split()[0] for line in libraries.splitlines()))


def test_the_checker_knows_only_the_policy_of_the_trainer(root):
    for name, path in sources(root, "harness/checker").items():
        assert {h for h in includes(root, path) if h.startswith("trainer/")} <= {"trainer/policy.h"}, name


def test_the_trainer_knows_nothing_of_the_harness(root):
    for name, path in sources(root, "trainer").items():
        assert [h for h in includes(root, path) if h.startswith(("harness/", "reports/"))] == [], name


def test_links_in_the_docs_lead_somewhere(root):
    for page in [root / "README.md", *(root / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
