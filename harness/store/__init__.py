"""Stores results as Parquet files. This package never deletes a run's data or overwrites a user's file."""

from harness.store.directory import ResultsDirectory
from harness.store.reader import StoreReader
from harness.store.results import Results
from harness.store.store import Store

__all__ = ["Results", "ResultsDirectory", "Store", "StoreReader"]
