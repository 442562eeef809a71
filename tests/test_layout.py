"""Imports run one way, and the package leaves other modules as they are."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lpp"
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}
SHARED = {"settings", "errors", "atomic", "gc_tuning", "damage"}
ORDER = ["data", "scheduling", "model", "engine", "perception", "cluster", "experiments"]


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("package", [*ORDER, "reporting"])
def test_a_package_imports_only_those_below_it(package):
    allowed = SHARED | {package, *ORDER[: ORDER.index(package) if package in ORDER else 0]}
    names = {name for file in (PACKAGE / package).rglob("*.py") for name in imports(file)}
    if package == "experiments":
        allowed.add("reporting")
    else:
        assert not {name.partition(".")[0] for name in names} & {"hydra", "omegaconf"}
    assert {name.split(".")[1] for name in names if name.startswith("lpp.")} <= allowed


def test_no_files_import_each_other():
    graph = {name: set(imports(file)) & FILES.keys() for name, file in FILES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\btorch(\.\w+)*\._[a-z]", "lpp.model.torch_private"),
        (r"\bray\._[a-z]|\bmock\b|sys\.modules\[", "lpp.cluster.local_ray"),
    ],
)
def test_private_names_and_patches_have_one_file_each(pattern, home):
    assert [name for name, file in FILES.items() if re.search(pattern, file.read_text())] == [home]
