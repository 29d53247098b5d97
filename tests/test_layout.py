"""The import rules of docs/development.md."""

import ast
import collections
import graphlib

import pytest

from tests.support.commands import PROJECT_ROOT

COMMANDS = {("harness", name) for name in ("coop", "evaluate", "generate", "predict", "sweep")}
COMMANDS |= {("harness", "bench", "search"), ("harness", "cluster", "submit")}


def get_module_name(path):
    return tuple(part for part in path.relative_to(PROJECT_ROOT).with_suffix("").parts if part != "__init__")


SYNTAX_TREES = {
    get_module_name(path): ast.parse(path.read_bytes())
    for package in ("commem", "harness")
    for path in (PROJECT_ROOT / package).rglob("*.py")
}


def iterate_imports(module):
    """Yields the modules that `module` imports, including inside functions and for type checking."""
    for node in ast.walk(SYNTAX_TREES[module]):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = tuple(filter(None, (*getattr(node, "module", "").split("."), *alias.name.split("."))))
            yield name if name in SYNTAX_TREES or len(name) == 1 else name[:-1]


def find_importers(*prefix):
    return {module for module in SYNTAX_TREES for name in iterate_imports(module) if name[: len(prefix)] == prefix}


def is_command(module):
    return module in COMMANDS or module[-1] == "__main__"


@pytest.mark.parametrize("depth", [2, 9], ids=["between packages", "between modules"])
def test_there_is_no_import_cycle(depth):
    sorter = graphlib.TopologicalSorter()
    for module in SYNTAX_TREES:
        node = module if is_command(module) else module[:depth]  # a command is above its package
        dependencies = {name[:depth] for name in iterate_imports(module) if name in SYNTAX_TREES}
        sorter.add(node, *dependencies - {node})
    assert len(list(sorter.static_order())) > 20


def test_only_the_distributed_package_imports_ray():
    assert {module[:2] for module in find_importers("ray")} == {("harness", "distributed")}


@pytest.mark.parametrize("package", ["harness", "pandas"])
def test_the_library_does_not_import(package):
    assert {module[0] for module in find_importers(package)} == {"harness"}


def test_only_commands_import_the_api_or_the_cli_package():
    importers = find_importers("harness", "api") | find_importers("harness", "cli")
    violations = {module for module in importers if not is_command(module) and module[:2] != ("harness", "cli")}
    assert violations <= {("harness",)}
    assert not {module for module in find_importers("harness", "api") if module[:2] == ("harness", "cli")}


def test_no_test_module_imports_another():
    for path in (PROJECT_ROOT / "tests").rglob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        assert [name for name in modules if name.startswith("tests.") and ".test_" in name] == [], path


def test_class_names_are_unique():
    nodes = (node for tree in SYNTAX_TREES.values() for node in tree.body)
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
