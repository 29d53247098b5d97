"""The user's modules that a plug-in imports.

Imports are read from the bytecode and resolved without being executed, so the result does not depend on which modules
are loaded, or in which order.
"""

import dis
import functools
import hashlib
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

EXCLUDED_PACKAGES = ("commem", "harness", "__main__")
IMPORT_FUNCTIONS = ("import_module", "__import__")
EMPTY_DIGEST = hashlib.sha256().hexdigest()


class ModuleFile(NamedTuple):
    name: str
    path: Path
    digest: str  # the SHA-256 of the file

    @classmethod
    def read(cls, name: str, path: Path) -> "ModuleFile":
        return cls(name, path, hashlib.sha256(path.read_bytes()).hexdigest())

    @property
    def package(self) -> str:
        """The package that the module's relative imports are resolved against."""
        return self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]

    @property
    def top_level_path(self) -> Path:
        """The directory of the module's top-level package, or `path` if the module is in no package."""
        return self.path.parents[self.package.count(".")] if self.package else self.path

    def compile_source(self) -> types.CodeType | None:
        """Returns the file's code object, or None for an extension module or a file with a syntax error."""
        return _compile_source(self.path.read_bytes(), str(self.path)) if self.path.suffix == ".py" else None

    def list_imports(self) -> list[str]:
        code = self.compile_source()
        return list(scan_imports(code, self.package)) if code else []


def find_user_modules(names: Iterable[str], user_packages: Collection[str] = ()) -> dict[str, ModuleFile]:
    """Returns the user's modules among `names`, with their parent packages and transitive imports, sorted by name.

    The top-level `user_packages` count as the user's even if they are installed.
    """
    pending, visited, modules = list(names), {""}, {}
    while pending:
        if (name := pending.pop()) in visited or (top_level := name.partition(".")[0]) in EXCLUDED_PACKAGES:
            continue
        visited.add(name)
        pending.append(name.rpartition(".")[0])
        path = _locate_module(name)[0]
        if path and (top_level in user_packages or not _is_library_file(name, path)):
            modules[name] = ModuleFile.read(name, path)
            pending += modules[name].list_imports()
    return dict(sorted(modules.items()))


def walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields `code`, and the code of every function and class that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from walk_code(constant)


@functools.cache
def scan_imports(code: types.CodeType, package: str = "") -> tuple[str, ...]:
    """Returns the absolute names that `code` imports at any depth. `from a import b` gives both `a` and `a.b`."""
    names = []
    for block in walk_code(code):
        instructions = [
            instruction
            for instruction in dis.get_instructions(block)
            if instruction.opname not in ("EXTENDED_ARG", "PUSH_NULL")
        ]
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                target = "." * instructions[index - 2].argval + instruction.argval
                members = instructions[index - 1].argval or ()
            elif instruction.opname == "LOAD_CONST" and instructions[index - 1].argval in IMPORT_FUNCTIONS:
                target, members = str(instruction.argval), ()
            else:
                continue
            if package.count(".") + bool(package) >= len(target) - len(target.lstrip(".")):
                name = importlib.util.resolve_name(target, package)
                names += [name, *(f"{name}.{member}" for member in members)]
    return tuple(names)


def list_referenced_modules(values: Iterable[Any], attributes: Collection[str] = ()) -> Iterator[str]:
    """Yields the names of the modules among `values`, and of the modules that define the other values.

    For a package it also yields the submodules that are named in `attributes`, as `package.submodule.score` uses.
    """

    def list_submodules(name: str) -> Iterator[str]:
        yield name
        path, directories = _locate_module(name)
        if directories and not (path and _is_library_file(name, path)):
            for attribute in attributes:
                if not attribute.startswith("__"):
                    yield from list_submodules(f"{name}.{attribute}")

    for value in values:
        if isinstance(value, types.ModuleType):
            yield from list_submodules(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            yield str(value.__module__)
        else:
            yield type(value).__module__


def _locate_module(name: str) -> tuple[Path | None, list[str]]:
    """Returns the file of the module `name` and the directories of its submodules, without importing its parents."""
    parent, _, child = name.rpartition(".")
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
    elif parent:
        spec = PathFinder.find_spec(child, _locate_module(parent)[1])
    else:
        spec = importlib.util.find_spec(name) if name else None
    if spec is None:
        return None, []
    path = Path(spec.origin).absolute() if spec.has_location and spec.origin else None
    return path if path and path.is_file() else None, list(spec.submodule_search_locations or ())


@functools.cache
def _is_library_file(name: str, path: Path) -> bool:
    """Returns True if the module `name` at `path` belongs to the standard library or to an installed distribution.

    The source tree of an editable install is excluded, because its files are edited in place.
    """
    if {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    install_directory = ModuleFile(name, path, "").top_level_path.parent  # as with `pip install --target`
    record_prefix = f"\n{path.relative_to(install_directory).as_posix()},".encode()
    return any(record_prefix in b"\n" + record.read_bytes() for record in install_directory.glob("*.dist-info/RECORD"))


@functools.cache
def _compile_source(source: bytes, filename: str) -> types.CodeType | None:
    try:
        return compile(source, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
