"""Sweeps, searches and comparisons of the methods in `commem`. They run on Ray Tune, and write Parquet and a report.

`run` executes an experiment, and `load` reads its results. docs/walkthrough.md defines the terms stream, run and
population, which these docstrings use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import load, run, trainable

__all__ = ["load", "run", "trainable"]


def __getattr__(name: str) -> Any:
    """Imports the public functions lazily, so that a command's --help does not load their dependencies."""
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute '{name}'")
    return getattr(importlib.import_module("harness.api"), name)
