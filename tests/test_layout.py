"""The packages' imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lpp"
SHARED = {"settings", "errors", "atomic", "garbage", "damage"}
ORDER = ["data", "scheduling", "engine", "perception", "cluster", "experiments"]


def imports(package):
    for file in (PACKAGE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                yield node.module
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("package", [*ORDER, "reporting"])
def test_a_package_imports_only_those_below_it(package):
    allowed = SHARED | {package, *ORDER[: ORDER.index(package) if package in ORDER else 0]}
    names = set(imports(package))
    if package == "experiments":
        allowed.add("reporting")
    else:
        assert not {name.partition(".")[0] for name in names} & {"hydra", "omegaconf"}
    assert {name.split(".")[1] for name in names if name.startswith("lpp.")} <= allowed
