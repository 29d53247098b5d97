"""Restricted unpicklers for `torch.save` and TorchScript files, which import and call none of a file's globals."""

import functools
import pickle
import types
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Self

import torch
from torch import Tensor

MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")  # attributes of nn.Module that state dict keys omit
STORAGE_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "BoolStorage": torch.bool,
}


class Placeholder(dict[Any, Any]):
    """Replaces an instance of a pickled class. Its items are the instance's arguments, elements and attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        instance = super().__new__(cls)
        instance.extend(arguments)
        return instance

    def __init__(self, *arguments: Any, **options: Any) -> None: ...

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def extend(self, values: Iterable[Any]) -> None:
        self.update(enumerate(values, len(self)))


class RestrictedUnpickler(pickle.Unpickler):
    """Rebuilds tensors, and replaces every other global with a subclass of `Placeholder` of the same name."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:  # each function is a new object, because a pickle can set attributes on it
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return lambda *arguments: getattr(torch._utils, name)(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, subclass, arguments, state: rebuild(*arguments)
            case "torch.storage", "UntypedStorage":
                return torch.UntypedStorage
            case "torch", _ if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
        return type(name, (Placeholder,), {})


class _TorchScriptUnpickler(RestrictedUnpickler):
    def __init__(self, file: Any, archive_root: zipfile.Path) -> None:
        super().__init__(file)
        self.read_storage = functools.cache(lambda key: bytearray((archive_root / "data" / key).read_bytes()))

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset)
        return super().find_class(module, name)

    def persistent_load(self, persistent_id: Any) -> Tensor:
        _, dtype, key, _, size = persistent_id
        return torch.frombuffer(self.read_storage(key), dtype=dtype) if size else torch.empty(0, dtype=dtype)


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load_torchscript(path: Path) -> Any:
    """Returns the saved module, with a `Placeholder` for it and for each of its submodules.

    OpenAI's `clip` package downloads this format, which recent torch releases no longer load.
    """
    with zipfile.ZipFile(path) as archive:
        archive_root = zipfile.Path(archive, PurePosixPath(archive.namelist()[0]).parts[0] + "/")
        with (archive_root / "data.pkl").open("rb") as file:
            return _TorchScriptUnpickler(file, archive_root).load()


def load_checkpoint(path: Path, mmap: bool) -> Any:
    """Returns the object that `torch.save` wrote to `path`, with a `Placeholder` for each instance of a class.

    `weights_only=True` cannot do this: it rejects dict subclasses and pickle protocols above 3.
    """
    module = types.ModuleType("restricted_pickle")
    vars(module).update(Unpickler=RestrictedUnpickler, load=lambda file, **_: RestrictedUnpickler(file).load())
    return torch.load(path, "cpu", module, weights_only=False, mmap=mmap)


def flatten_object(value: Any, prefix: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the tensors and scalars in `value` with their dotted keys, and each class name under `KEY.__class__`."""
    if isinstance(value, Tensor | str | int | float):
        yield prefix.removesuffix("."), value
    elif isinstance(value, dict | list | tuple) and id(value) not in ancestors:
        if isinstance(value, Placeholder):
            yield f"{prefix}__class__", type(value).__name__
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                item_prefix = prefix if key in MODULE_CONTAINERS else f"{prefix}{key}."
                yield from flatten_object(item, item_prefix, (*ancestors, id(value)))
