"""Detection of loaded modules that are older than their files, so that old code never runs under the new version.

Python does not record which source a module was executed from. The first time that an execution of a module is seen, it
is compared with the file, and its digest is recorded for all later checks.
"""

import ast
import collections
import contextlib
import inspect
import marshal
import os
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

import psutil

from harness.user_modules import ModuleFile, find_user_modules, scan_imports, walk_code

CLOCK_TOLERANCE_SECONDS = 2
PYC_HEADER_BYTES = 16

# By the id of the spec, which each import or reload creates anew. The spec is retained so that its id is not reused.
_loaded_digests: dict[int, tuple[ModuleSpec, str | None]] = {}


def has_other_code_loaded(file: ModuleFile, is_new_import: bool = True) -> bool:
    """Returns True if the module `file.name` is loaded from a source whose digest is not `file.digest`.

    `is_new_import` states that a module which is seen for the first time was imported after `file.digest` was taken, or
    just before. Its definitions are then not compared with the file.
    """
    module = sys.modules.get(file.name)
    if module is None or (spec := module.__spec__) is None or spec.origin is None:
        return False
    if id(spec) not in _loaded_digests:
        current = ModuleFile.read(file.name, Path(spec.origin).absolute())
        is_current = _is_loaded_from(module, current, not is_new_import or current.digest != file.digest)
        _loaded_digests[id(spec)] = spec, current.digest if is_current else None
    return _loaded_digests[id(spec)][1] != file.digest


def find_stale_modules(files: Mapping[str, ModuleFile], new_imports: Collection[str]) -> list[str]:
    """Returns the names of the modules in `files` that must be reloaded, in the order in which to reload them.

    These are the edited modules and their importers. An importer is also stale if it was executed before the reload of
    a module that it imports: it may hold values of the earlier code. `new_imports` have just been imported.
    """
    load_order = [name for name in list(sys.modules) if name in files]  # a reload moves a module to the end
    stale_names = {name for name in load_order if has_other_code_loaded(files[name], name in new_imports)}
    modified_names = {
        name for name in load_order if name not in new_imports and _is_modified_since_start(files[name].path)
    }
    if not stale_names and not modified_names:
        return []
    dependencies = {name: _find_load_time_imports(files[name], files) for name in load_order}
    for index, name in enumerate(load_order):
        for later_name in dependencies[name] & modified_names & set(load_order[index + 1 :]):
            is_cycle = name.startswith(f"{later_name}.") or name in find_user_modules([later_name])
            stale_names |= set() if is_cycle else {name}
    affected_names = [name for name in load_order if name in stale_names or dependencies[name] & stale_names]
    return sorted(affected_names, key=lambda name: len(dependencies[name] | {name}))


def is_superseded(value: Any, files: Mapping[str, ModuleFile]) -> bool:
    """Returns True if `value` is a class or a function of an earlier execution of one of the modules in `files`."""
    if not isinstance(value, type | types.FunctionType) or value.__module__ not in files:
        return False
    current = getattr(sys.modules.get(value.__module__), value.__qualname__, value)
    if current is value or type(current) is not type(value):
        return False
    if not _is_modified_since_start(files[value.__module__].path):
        return False
    if isinstance(value, type):
        return current.__qualname__ == value.__qualname__
    # IPython's autoreload updates old functions in place.
    old_function, new_function = inspect.unwrap(value), inspect.unwrap(current)
    has_same_defaults = repr(old_function.__defaults__) == repr(new_function.__defaults__)
    return old_function.__code__ != new_function.__code__ or not has_same_defaults


def _is_modified_since_start(path: Path) -> bool:
    return path.stat().st_ctime > psutil.Process().create_time() - CLOCK_TOLERANCE_SECONDS


def _find_load_time_imports(file: ModuleFile, files: Mapping[str, ModuleFile]) -> set[str]:
    """Returns the modules in `files` that executing `file` imports, directly or not."""
    pending, names = [file], set[str]()
    while pending:
        new_names = (files.keys() & _list_top_level_imports(pending.pop())) - names
        names |= new_names
        pending += [files[name] for name in new_names]
    return names


def _list_top_level_imports(file: ModuleFile) -> list[str]:
    """Returns the names that the unconditional import statements of `file` import, and their parent packages."""
    if file.compile_source() is None:
        return []
    statements = [
        node for node in ast.parse(file.path.read_bytes()).body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    names = scan_imports(compile(ast.Module([*statements], []), file.path, "exec"), file.package)
    return [name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)]


def _is_loaded_from(module: types.ModuleType, file: ModuleFile, compare_definitions: bool) -> bool:
    """Returns True if `file` matches the cached bytecode of `module` and, if `compare_definitions`, its namespace."""
    assert module.__spec__
    if not _is_modified_since_start(file.path) or type(module.__spec__.loader) is not SourceFileLoader:
        return True  # another loader may transform the code, so only later edits are detected
    if (code := file.compile_source()) is None:
        return False
    bytecode_path = Path(module.__spec__.cached or "")
    if not sys.dont_write_bytecode and bytecode_path.is_file() and os.access(bytecode_path.parent, os.W_OK):
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
            if marshal.loads(bytecode_path.read_bytes()[PYC_HEADER_BYTES:]) != code:
                bytecode_path.unlink()  # Python would reuse it after an edit with equal size and mtime
                return False
    tree = ast.parse(file.path.read_bytes())
    assigned_attributes = [
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store
    ]
    return not compare_definitions or _has_definitions(
        vars(module), tree.body, set(walk_code(code)), assigned_attributes
    )


def _count_bindings(statements: Iterable[ast.AST]) -> collections.Counter[str]:
    """Counts the statements that bind or delete each name in one scope."""
    counts, pending = collections.Counter[str](), list(statements)
    while pending:
        match pending.pop():
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) as definition:
                nodes = ast.walk(definition)
                counts.update([name, *(name for node in nodes if isinstance(node, ast.Global) for name in node.names)])
            case ast.alias(name=name, asname=alias):
                counts[alias or name] += 1
            case (
                ast.Name(id=name, ctx=ast.Store() | ast.Del())
                | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store() | ast.Del())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
            ):
                counts[name] += 1
            case node:
                pending += ast.iter_child_nodes(node)
    return counts


def _has_definitions(
    namespace: Mapping[str, Any],
    statements: list[ast.stmt],
    code_objects: set[types.CodeType],
    assigned_attributes: list[str],
) -> bool:
    """Returns True if `namespace` has the functions, classes and literals that `statements` bind exactly once."""
    counts = _count_bindings(statements) + collections.Counter(assigned_attributes)

    def is_defined(statement: ast.stmt) -> bool:
        match statement:
            case ast.FunctionDef(name=name, args=arguments) if counts[name] == 1 and name in namespace:
                function = inspect.unwrap(getattr(namespace[name], "fget", namespace[name]))
                if not isinstance(function, types.FunctionType) or function.__code__.co_name != name:
                    return True  # a decorator has replaced it
                defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
                nodes = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
                return function.__code__ in code_objects and all(map(_is_value_of, defaults, nodes))
            case ast.ClassDef(name=name, body=body) if counts[name] == 1 and isinstance(namespace.get(name), type):
                return _has_definitions(vars(namespace[name]), body, code_objects, assigned_attributes)
            case ast.Assign(targets=[ast.Name(id=name)], value=node) | ast.AnnAssign(ast.Name(id=name), value=node):
                return counts[name] != 1 or name not in namespace or _is_value_of(namespace[name], node)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                return counts[name] != 1 or name in namespace or name.startswith("__")  # a private name is mangled
        return True

    return all(map(is_defined, statements))


def _is_value_of(value: Any, node: ast.expr | None) -> bool:
    """Returns False if `node` is a literal other than `value`. A resized container counts as mutated, not edited."""
    try:
        literal = ast.literal_eval(node) if node else None
        if isinstance(literal, int | float) and isinstance(value, int | float):
            return literal == value
        is_resized = isinstance(literal, list | dict | set) and len(literal) != len(value)
        return type(literal) is not type(value) or is_resized or literal == value
    except (ValueError, TypeError, RuntimeError):  # not a literal, or `value` contains arrays
        return True
