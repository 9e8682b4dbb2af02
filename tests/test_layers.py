"""Calls go down the table of docs/architecture.md, never up."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from helpers import ROOT

PACKAGE = ROOT / "python/comfy_int8"
# Lowest first.
PYTHON = (
    "errors files config ops quantized checkpoint nn speech kitchen models bench diagnosis cli "
    "__init__ __main__"
)
HOST = {"comfy", "comfy_api", "folder_paths", "nodes", "server"}
MAY_INCLUDE = {"core": {"core"}, "cpu": {"core", "cpu"}, "cuda": {"core", "cuda"}}


def imports(file):
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for statement in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module = resolve_name("." * statement.level + (statement.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in statement.names)


def test_python():
    rank = PYTHON.split().index
    for file in PACKAGE.rglob("*.py"):
        own = rank(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for top, *rest in (name.split(".") for name in imports(file)):
            assert top not in HOST, file
            assert top != "comfy_int8" or rank(rest[0]) <= own, (file, rest)


def test_no_modules_import_each_other():
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {part for name in imports(file) for part in (name, name.rpartition(".")[0])}
        for module, file in files.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= files.keys()  # it raises at a circle


def test_kernels_know_nothing_above_them():
    for folder, allowed in MAY_INCLUDE.items():
        for file in filter(lambda path: path.is_file(), (ROOT / folder).rglob("*")):
            text = file.read_text("utf-8")
            assert set(re.findall(r'#include "(\w+)/', text)) <= allowed, file
            assert not re.search("#include <(torch|ATen|c10|pybind11|Python)", text), file


def test_only_the_installer_can_start_a_process():
    """The Comfy registry holds a pack back for review if its code names any of these."""
    for file in (ROOT / "__init__.py", *(ROOT / "nodes").rglob("*.py"), *PACKAGE.rglob("*.py")):
        found = re.search(
            r"subprocess|os\.(system|popen|exec|spawn)|\b(?<!\.)(eval|exec)\(",
            file.read_text("utf-8"),
        )
        assert not found, file
