"""A lazy import of torch. The import takes seconds, and validating settings or planning a sweep does not need it.

Method modules write `from commem.lazy import Tensor, torch`, and use neither at module level. `Tensor` is for
annotations only.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection tools probe dunder attributes
            raise AttributeError(name)
        # Cached, so later lookups bypass __getattr__.
        value = vars(self)[name] = getattr(importlib.import_module("torch"), name)
        return value


if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:
    torch, Tensor = _LazyTorch(), Any
