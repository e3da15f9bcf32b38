import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def programs(misstep):
    shutil.copytree(Path(__file__).with_name("programs"), misstep.folder, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def with_deepspeed(frameworks_python, tmp_path_factory):
    """An environment in which the frameworks' Python finds DeepSpeed as an installed package."""
    folder = frameworks_python.parents[1] / "scalers"
    if not (folder / "deepspeed").exists():
        pytest.skip("DeepSpeed is not installed: `./dev test --full` installs it")
    link = tmp_path_factory.mktemp("deepspeed") / "site-packages"
    link.symlink_to(folder)
    return {"PYTHONPATH": str(link)}


@pytest.fixture
def found():
    """Each finding's severity, property and cause."""
    return lambda done: {" ".join(map(each.get, ("severity", "property", "cause"))) for each in done.report["findings"]}
