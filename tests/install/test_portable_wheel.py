"""The wheel of `./dev wheel`, on a machine that has no compiler."""

import shutil
import subprocess
import zipfile

import pytest

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def wheel(root, machine):
    built = list(root.glob("dist/misstep-*-py3-none-manylinux_2_34_x86_64.whl"))
    if not built:
        pytest.skip("the portable wheel is not built: `./dev wheel` builds it")
    shutil.copytree(root / "scenarios/scripts", machine.folder / "shipped")
    return shutil.copy(built[0], machine.folder)


@pytest.fixture
def user(machine, monkeypatch):
    tools = machine.folder / "no-compiler"
    if not tools.exists():
        tools.mkdir()
        for name in ("python3", "sh", "bash", "env", "realpath", "dirname"):
            (tools / name).symlink_to((machine.folder / "bin" / name).resolve())
    folders = {"XDG_STATE_HOME": "state", "PIPX_HOME": "pipx", "PIPX_BIN_DIR": "pipx/bin", "PIPX_MAN_DIR": "pipx/man"}
    for name, folder in {**folders, "UV_CACHE_DIR": "uv", "UV_TOOL_DIR": "uv/tools", "PATH": tools}.items():
        monkeypatch.setitem(machine.environment, name, str(machine.folder / folder))
    return machine


def finds_the_kept_graph(user, *command):
    words = ("test", "--case", "nan_loss@1", "--", command[-1], "shipped/skip-keeps-graph/train.py")
    return "memory-released" in user.run(*command[:-1], *words, code=1)


def test_it_needs_no_libtorch_and_no_folder_of_this_machine(root, wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    programs = [
        path.relative_to(tmp_path)
        for path in tmp_path.rglob("*")
        if path.is_file() and path.read_bytes().startswith(b"\x7fELF")
    ]
    needs = subprocess.check_output(["readelf", "--dynamic", *programs], text=True, cwd=tmp_path)
    assert len(programs) >= 5 and "torch" not in needs and str(root) not in needs


@pytest.mark.parametrize("version", ["2.6.0", "2.16.0"])
def test_it_tests_watches_and_replays(user, pytorch, wheel, version):
    tools = user.virtual_environment(f"portable-{version}", pytorch[version])
    user.run(tools / "pip", "install", "--no-index", wheel)
    misstep, python, out = tools / "misstep", tools / "python", f"capsules-{version}"
    assert finds_the_kept_graph(user, misstep, python)
    user.run(misstep, "watch", "--out", out, "--", python, "shipped/snn-accumulation/train.py")
    assert "aten::exp" in user.run(misstep, "replay", out, code=1)

    (user.folder / "clean.json").write_text("{}")
    said = " ".join(user.run(misstep, "run", "clean.json", code=3).split())
    assert "no built-in trainer" in said and "pip install" in said


def test_pipx_and_uvx_reach_a_script_in_another_environment(user, pytorch, wheel, monkeypatch):
    tools = user.virtual_environment("installers")
    user.run(tools / "pip", "install", "pipx==1.21.8", "uv==0.13.15")
    scripts_own = user.virtual_environment("of-the-script", pytorch["2.6.0"])
    user.run(tools / "pipx", "install", wheel)
    monkeypatch.setitem(user.environment, "PATH", f"{scripts_own}:{user.environment['PATH']}")
    assert finds_the_kept_graph(user, user.folder / "pipx/bin/misstep", "python")
    assert finds_the_kept_graph(user, tools / "uvx", "--offline", "--from", wheel, "misstep", "python")
