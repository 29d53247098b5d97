"""The method registry: built-in methods by name, and custom methods as `module:Class` or as the class itself."""

import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from commem.errors import InputError, make_unknown_name_error
from commem.method import Method, find_defining_class, is_built_in
from commem.methods import METHODS, load
from commem.settings import Settings
from harness.stale_modules import find_stale_modules, has_other_code_loaded, is_superseded
from harness.user_modules import (
    EMPTY_DIGEST,
    ModuleFile,
    find_user_modules,
    list_referenced_modules,
    scan_imports,
    walk_code,
)


@dataclass(frozen=True)
class MethodSpec:
    name: str
    cls: type[Method]
    version: str  # for a custom method, a hash of its source, so that an edit invalidates stored results
    modules: tuple[ModuleFile, ...] = ()  # the user's modules that define it, and those that it imports

    @property
    def Config(self) -> type[Settings]:
        return self.cls.Config

    def resolve_defaults(self, dataset: str, architecture: str, tau: float) -> dict[str, Any]:
        """Returns the default settings for `dataset` and `architecture`. `tau` is the backbone's temperature."""
        field_defaults = {field.name: field.default for field in fields(self.Config) if field.default is not MISSING}
        return {
            **field_defaults,
            **self.Config.defaults(dataset),
            **self.Config.resolve_backbone_defaults(architecture, tau, dataset),
        }

    def list_package_paths(self) -> set[Path]:
        """Returns the files and directories that a cluster's workers need in order to import the method."""
        return {module.top_level_path for module in self.modules}

    def check_source(self) -> None:
        """Raises an `InputError` if this process has loaded one of `modules` from other code than `version` hashes."""
        for module in filter(has_other_code_loaded, self.modules):
            raise InputError(f"{module.path} has changed since it was imported; reload it, or run the command again.")


_registry: dict[str, MethodSpec] = {}


def resolve_method(name: str) -> MethodSpec:
    return _registry.get(name) or register_method(name)


def register_method(method: Any) -> MethodSpec:
    """Registers `method`, a name or a class, with the version of its current code, for `resolve_method`."""
    if isinstance(method, str) and ":" not in method:
        name = method.strip().lower().removesuffix("-zs").replace("-", "").replace("+", "_plus")
        if name not in METHODS:
            raise make_unknown_name_error("method", method.strip(), METHODS)
        return _registry.setdefault(name, MethodSpec(name, load(name), str(load(name).Config.version)))
    previously_loaded = set(sys.modules)
    cls = _import_class(method.strip()) if isinstance(method, str) else method
    if not (inspect.isclass(cls) and issubclass(cls, Method)) or inspect.isabstract(cls):
        raise InputError(f"{method} must be a subclass of commem.Method that defines adapt().")
    name = method.strip() if isinstance(method, str) else f"{cls.__module__}:{cls.__name__}"
    if cls is method and name in METHODS.values():
        return register_method(next(key for key, target in METHODS.items() if target == name))
    modules = _find_modules(cls, sys.modules.keys() - previously_loaded)
    _registry[name] = MethodSpec(name, cls, _compute_version(cls, modules), modules)
    return _registry[name]


def _import_class(target: str) -> Any:
    module_name, _, class_name = target.partition(":")
    try:
        return getattr(importlib.import_module(module_name), class_name)
    except Exception as error:
        raise InputError(
            f"cannot import the method {target} ({type(error).__name__}: {error}). Write it as module:Class, with the "
            "module in the working directory or on PYTHONPATH."
        ) from error


def _find_modules(cls: type[Method], new_imports: set[str]) -> tuple[ModuleFile, ...]:
    """Returns the user's modules that `cls` depends on. Raises an `InputError` if it was loaded from earlier code."""
    user_classes, references = _list_user_classes(cls), list[Any]()
    defining_modules = {
        base.__module__: ModuleFile.read(base.__module__, Path(inspect.getfile(base)).absolute())
        for base in user_classes
    }
    plugin_classes = [base for base in user_classes if issubclass(base, Method | Settings)]
    if _is_local(cls):
        list(_serialize_code(cls, set(), references))
    code_objects = [value for value in references if isinstance(value, types.CodeType)]
    names = [name for code in code_objects for name in scan_imports(code)]
    used_values = [value for value in references if not any(value is base for base in user_classes)]
    names += list_referenced_modules(used_values, {name for code in code_objects for name in code.co_names})
    user_module_names = {base.__module__ for base in plugin_classes} | find_user_modules(defining_modules).keys()
    for name in defining_modules.keys() & user_module_names:
        names += defining_modules[name].list_imports()
        # Packages are skipped, because their attributes depend on which of their submodules are loaded.
        if defining_modules[name].package != name:
            values = [value for value in vars(sys.modules[name]).values() if isinstance(value, types.ModuleType)]
            names += list_referenced_modules(values)  # imports by a computed name
    user_packages = {base.__module__.partition(".")[0] for base in plugin_classes}
    modules = find_user_modules(names, user_packages) | defining_modules
    if stale_names := find_stale_modules(modules, new_imports):
        raise InputError(
            f"{cls.__name__} was imported before an edit of its code. Restart Python, or call importlib.reload on "
            f"{', then '.join(stale_names)}, and repeat any `from ... import` of their names."
        )
    for value in (value for value in (*user_classes, *references) if is_superseded(value, modules)):
        raise InputError(
            f"{value.__qualname__} was imported before {value.__module__} was reloaded; import it again, and repeat "
            "the definitions that use it."
        )
    return tuple(module for _, module in sorted(modules.items()))


def _compute_version(cls: type[Method], modules: Iterable[ModuleFile]) -> str:
    """Returns a hash of the source of `cls`, the files of its bases and Config, other `modules` and Config.version."""
    digests = {module.name: module.digest for module in modules}
    source_hash = _hash_strings(_serialize_code(cls, set(), [])) if _is_local(cls) else digests[cls.__module__]
    defining_modules = {base.__module__ for base in _list_user_classes(cls)}
    dependency_hashes = sorted({digests[name] for name in defining_modules} - {source_hash})
    dependency_hashes += [
        f"{name} {digest}"
        for name, digest in digests.items()
        if name not in defining_modules and digest != EMPTY_DIGEST
    ]
    if is_built_in(find_defining_class(cls.Config, "version")) and cls.Config.version != 1:
        dependency_hashes.append(str(cls.Config.version))
    return _hash_strings([source_hash, *dependency_hashes]) if dependency_hashes else source_hash


def _hash_strings(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _list_user_classes(cls: type[Method]) -> list[type]:
    """Returns those of `cls`, its Config and their base classes that are defined in the user's files."""
    bases = [base for base in (*cls.__mro__, *cls.Config.__mro__) if not is_built_in(base) and not _is_local(base)]
    libraries = {*sys.stdlib_module_names, "torch"}
    return [base for base in bases if base.__module__.partition(".")[0] not in libraries]


def _is_local(value: Any) -> bool:
    """Returns True if the class or function `value` is defined in a notebook, a script or a function body."""
    return value.__module__ == "__main__" or "<locals>" in value.__qualname__


def _serialize_code(value: Any, visited_ids: set[int], references: list[Any]) -> Iterator[str]:
    """Yields the text that versions a class with no source file: its code and the notebook objects that it uses.

    Run ids depend on this text. Every visited object not defined in the notebook is appended to `references`.
    """
    children: Any = ()
    if not (isinstance(value, type | types.FunctionType) and _is_local(value)):
        references.append(value)
    if isinstance(value, type | types.FunctionType):
        yield f"{value.__module__}.{value.__qualname__}"
        if _is_local(value) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            if isinstance(value, type):
                members = {
                    name: member
                    for name, member in vars(value).items()
                    if callable(member) or not name.startswith(("__", "_abc"))
                }
                members.pop("__annotate_func__", None)  # it references the class namespace, including the line number
                children = value.__bases__, members
            else:
                used_globals = {
                    name: value.__globals__[name]
                    for block in walk_code(value.__code__)
                    for name in block.co_names
                    if name in value.__globals__
                }
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                children = value.__code__, value.__defaults__, value.__kwdefaults__, used_globals, cells
    elif isinstance(value, types.CodeType):
        children = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, types.MethodType | classmethod | staticmethod | property):
        children = [value.fget if isinstance(value, property) else value.__func__]
    elif isinstance(value, dict | list | tuple | set | frozenset):
        children = value.items() if isinstance(value, dict) else value
        children = sorted(value, key=repr) if isinstance(value, set | frozenset) else children
    elif hasattr(value, "tolist") or not hasattr(value, "__dict__"):
        yield repr(value.tolist()) if hasattr(value, "tolist") else repr(value).partition(" at 0x")[0]
    elif id(value) not in visited_ids:
        visited_ids.add(id(value))
        children = type(value), vars(value), getattr(value, "func", None), getattr(value, "keywords", None)
    for child in children:
        yield from _serialize_code(child, visited_ids, references)
