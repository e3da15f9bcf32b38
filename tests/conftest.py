import fcntl
import os
import pickle
import sys
from pathlib import Path

import pytest
from executable import BUILD, ROOT, Misstep

for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """misstep keeps a record of each report that it writes, which must not go among the developer's own."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def misstep(tmp_path):
    return Misstep(tmp_path)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def reference():
    """The sections of docs/reference.md, by their headings in lower case."""
    sections = (ROOT / "docs/reference.md").read_text().split("\n## ")[1:]
    return {section.partition("\n")[0].lower(): section for section in sections}


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def shipped_suite(tmp_path_factory):
    """Run once, by whichever of pytest's processes needs it first."""
    base = tmp_path_factory.getbasetemp()
    with open((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shipped-suite", "a+b") as shared:
        fcntl.flock(shared, fcntl.LOCK_EX)
        shared.seek(0)
        if not (saved := shared.read()):
            shared.write(saved := pickle.dumps(Misstep(tmp_path_factory.mktemp("suite"))("run")))
        return pickle.loads(saved)


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships, as CSV with the label last."""
    import numpy as np
    from sklearn.datasets import load_digits

    path = tmp_path_factory.mktemp("data") / "digits.csv"
    np.savetxt(path, np.column_stack(load_digits(return_X_y=True)), fmt="%d", delimiter=",")
    return path


@pytest.fixture(scope="session")
def frameworks_python():
    """A Python that has the packages of .ci/frameworks.txt. `./dev test --full` installs it."""
    python = Path(os.environ.get("MISSTEP_FRAMEWORKS_PYTHON", ROOT / ".deps-frameworks/bin/python"))
    if not python.exists():
        pytest.skip("the frameworks are not installed: `./dev test --full` installs them")
    return python


@pytest.fixture(scope="session")
def fabric_python():
    """A Python that has Lightning Fabric. `./dev test` installs it."""
    python = ROOT / ".deps-fabric/bin/python"
    if not python.exists():
        pytest.skip("Lightning Fabric is not installed: `./dev test` installs it")
    return python


@pytest.fixture(scope="session")
def python():
    """The Python under test. `./dev test --full` names the oldest and the newest PyTorch's in turn."""
    return os.environ.get("MISSTEP_TEST_PYTHON", sys.executable)
