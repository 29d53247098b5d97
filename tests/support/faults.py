"""Fault injection for the results directory."""

import errno
import os
from pathlib import Path

import pytest

from harness.store import ResultsDirectory


def inject_write_failure(monkeypatch, should_fail):
    """Raises ENOSPC halfway through each file for which `should_fail(name, write_count)` is True. Leases are exempt."""
    original_write_file, written_names = ResultsDirectory.write_file, []

    def write_file(self, name, content, durable=True):
        if name.startswith(".claims"):
            return original_write_file(self, name, content)
        written_names.append(name)
        if not should_fail(name, len(written_names)):
            return original_write_file(self, name, content)

        def write_first_half(path, data):
            with path.open("wb") as file:
                file.write(bytes(data)[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "write_bytes", write_first_half)
            original_write_file(self, name, content)

    monkeypatch.setattr(ResultsDirectory, "write_file", write_file)
