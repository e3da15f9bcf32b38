"""The rules of docs/architecture.md."""

import ast
import re
import subprocess

import pytest

SEES_LIBTORCH = ("trainer/", "harness/probe/", "harness/worker/", "harness/native/allocator/")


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


def test_only_the_trainer_the_probes_and_the_worker_see_libtorch(root):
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


def patches_in(source):
    """The lines at which Python code replaces something of a module's or a class's that it does not own."""
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]
    foreign = {
        (alias.asname or alias.name).partition(".")[0]
        for node in imports
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).startswith("torch")
    }

    def is_foreign(node):
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            if ast.unparse(node).startswith("sys.modules['torch"):
                return True
            node = node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "vars":
            return any(map(is_foreign, node.args))
        return isinstance(node, ast.Name) and node.id in foreign

    for node in ast.walk(tree):  # Such as `scaler_type = torch.amp.GradScaler`.
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and is_foreign(node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            foreign |= {target.id for target in targets if isinstance(target, ast.Name)}

    def patches(node):
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return not isinstance(node.ctx, ast.Load) and is_foreign(node.value)
        if not isinstance(node, ast.Call):
            return False
        name = ast.unparse(node.func).rpartition(".")[2]
        # A callback that is handed one of PyTorch's inner modules has no other use for it.
        awaits_inner_module = name == "after_import" and ast.unparse(node.args[0]).startswith("'torch.")
        return name in ("setattr", "delattr", "Point", "Library") or awaits_inner_module

    return [node.lineno for node in ast.walk(tree) if patches(node)]


@pytest.mark.parametrize(
    "patch",
    [
        "torch.save = print",
        "kind = torch.amp.GradScaler; kind.step = print",
        "setattr(torch.Tensor, 'item', print)",
        "sys.modules['torch'].save = print",
        "vars(torch)['save'] = print",
        "after_import('torch.distributed', print)",
        "Point('torch', 'load').around(print)",
    ],
)
def test_a_patch_is_recognised(patch):
    assert patches_in(f"import torch\n{patch}") == [2]


def test_only_attach_patches_pytorch_and_it_knows_none_of_its_users(root):
    package = root / "harness/python/misstep"
    layer = set((package / "attach").glob("*.py"))
    assert any(patches_in(path.read_text()) for path in layer)
    for path in package.rglob("*.py"):
        if path in layer:
            assert not re.search(r"misstep(\.| import .*)(probe|watch|protection|replay)\b", path.read_text()), path
        else:
            assert patches_in(path.read_text()) == [], path
