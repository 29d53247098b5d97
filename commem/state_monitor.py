"""Detection of changes outside a method's `state`, which a checkpoint or a saved classifier would lose."""

import collections
import contextlib
import functools
import io
import itertools
import logging
import operator
import random
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commem.learner import Learner
from commem.method import collect_transient_attributes, is_built_in
from commem.settings import Settings

SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, bytearray, np.generic)
OPAQUE_TYPES = (type, types.ModuleType, Settings, logging.Logger, io.IOBase)
CLASS_PREFIX = "__class__."


class StateMonitor:
    """Tracks the attributes of `learner`'s method. Construct it before the first step and before `load_state_dict`.

    It is disabled for built-in methods, which the test suite checks instead.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.is_enabled = not learner.is_built_in and learner.method.state is not None
        names = ("parameters", *learner.adapter.optimizer.state) if learner.adapter else ()
        self.declared_paths = {
            *(learner.method.state or ()),
            *collect_transient_attributes(type(learner.method)),
            *(f"optimiser.{name}" for name in names),
        }
        self.initial_checksums = self._compute_checksums(learner)

    def find_undeclared_state(self) -> list[str]:
        """Returns the paths of the attributes that have changed and that `load_state_dict` would not restore."""
        current_checksums = self._compute_checksums(self.learner)
        if not (changed_paths := _list_differences(self.initial_checksums, current_checksums)):
            return []
        # An alias of a declared tensor is restored too, as is any value derived by an overridden `load_state_dict`.
        restored = self.learner.build_initial_copy()
        with torch.no_grad():
            restored.load_state_dict(
                {name: value.detach().clone() for name, value in self.learner.state_dict().items()}
            )
            for path in changed_paths:
                with contextlib.suppress(AttributeError):
                    operator.attrgetter(path)(restored.method)  # evaluates a `cached_property`
        unrestored_paths = _list_differences(self._compute_checksums(restored), current_checksums)
        paths = [path for path in changed_paths if path in unrestored_paths or path.startswith(CLASS_PREFIX)]
        return [path for path in paths if not any(path.startswith(f"{parent}.") for parent in paths)]

    def _compute_checksums(self, learner: Learner) -> dict[str, int]:
        """Returns a CRC-32 per attribute path of the method. A container's items share the container's path."""
        if not self.is_enabled:
            return {}
        backbone, method = learner.backbone, learner.method
        shared_objects = (backbone, *vars(backbone).values(), *backbone.model.modules(), learner.adapter)
        visited = {id(value): value for value in shared_objects}  # retains temporary objects, so that no id is reused
        pending = collections.deque([("", method), ("optimiser", learner.adapter and learner.adapter.optimizer)])
        for base in itertools.filterfalse(is_built_in, type(method).__mro__):
            pending += [(CLASS_PREFIX + name, value) for name, value in vars(base).items() if _is_data(name, value)]
        checksums: dict[str, int] = {}
        while pending:
            path, value = pending.popleft()
            if path in self.declared_paths:
                continue
            checksums[path] = zlib.crc32(_serialize_value(value), checksums.get(path, 0))
            if not isinstance(value, SCALAR_TYPES + OPAQUE_TYPES) and id(value) not in visited:
                if not isinstance(value, Tensor | tuple):
                    visited[id(value)] = value
                pending += [(f"{path}.{name}".strip("."), child) for name, child in _list_children(value)]
        return checksums


def _list_differences(first: dict[str, int], second: dict[str, int]) -> list[str]:
    return sorted(path for path in first.keys() | second.keys() if first.get(path) != second.get(path))


def _is_data(name: str, value: Any) -> bool:
    """Returns True if the class attribute `name` is not a method, a descriptor or an interpreter attribute."""
    return not name.startswith(("__", "_abc")) and not hasattr(value, "__get__")


def _serialize_value(value: Any) -> Any:
    """Returns a buffer with the contents of `value` that `_list_children` does not yield."""
    if isinstance(value, Tensor):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        flat = dense.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.tobytes()
    return repr(value if isinstance(value, SCALAR_TYPES) else type(value)).encode()


def _list_children(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the attributes of `value` with their names, and its other contents with an empty name."""
    items: Any = ()
    if isinstance(value, Tensor):
        yield from [("", value.grad if value.is_leaf else None), ("", tuple(value.shape))]
        return
    if isinstance(value, dict):
        items = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        items = [len(value), *value]
    elif isinstance(value, np.ndarray):
        items = [value.shape, *(value.flat if value.dtype.hasobject else ())]
    elif isinstance(value, types.FunctionType):
        items = [value.__closure__, value.__defaults__]
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # an empty cell
            items = [value.cell_contents]
    elif isinstance(value, types.GeneratorType):
        items = [value.gi_frame and dict(value.gi_frame.f_locals)]
    elif isinstance(value, random.Random | functools.partial) or not hasattr(value, "__dict__"):
        try:  # slots, random generators, iterators and bound methods expose their contents to pickle
            items = value.__reduce_ex__(4)[1:3]
        except Exception:
            items = [repr(value).partition(" at 0x")[0]]
    yield from (("", item) for item in items)
    for name, attribute in getattr(value, "__dict__", {}).items():
        if isinstance(value, torch.nn.Module) and name in ("_parameters", "_buffers", "_modules"):
            yield from attribute.items()
        elif not (is_built_in(type(value)) and isinstance(getattr(type(value), name, None), functools.cached_property)):
            yield name, attribute
