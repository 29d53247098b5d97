"""Leases coordinate the commands that write to one results directory, so that no run is executed twice.

Each command lists its leases in a small file that it rewrites periodically, which works on any network file system and
in an object store. Correctness does not depend on leases: if one expires early, a run is executed twice and stored
once.
"""

import contextlib
import json
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator

import psutil

from harness.store.directory import ResultsDirectory

LEASE_DIRECTORY = ".claims"
FILENAME_PATTERN = re.compile(r"[0-9a-f]{32}\.json")
LEASE_TIMEOUT_SECONDS = 30  # a lease expires this long after its last renewal
RENEWAL_INTERVAL_SECONDS = 5


class LeaseManager:
    """Holds the leases of one command, and renews them on a background thread until `close` is called."""

    def __init__(self, directory: ResultsDirectory) -> None:
        self.directory, self.lease_file = directory, f"{LEASE_DIRECTORY}/{uuid.uuid4().hex}.json"
        self.held_leases: set[str] = set()
        self.lock, self.closed = threading.RLock(), threading.Event()
        self._write_lease_file()
        threading.Thread(target=self._renew_leases, daemon=True).start()

    def acquire_leases(self, names: Collection[str]) -> set[str]:
        """Acquires the leases in `names` that no other command holds, and returns them.

        It checks again after writing its lease file, so if two commands race, at least one detects the conflict and
        releases the lease.
        """
        with self.lock:
            available_names = set(names) - self._read_foreign_leases()
            if available_names:
                self.held_leases |= available_names
                self._write_lease_file()
                self.release_leases(available_names & self._read_foreign_leases())
            return available_names & self.held_leases

    def acquire_shared_leases(self, names: Collection[str]) -> None:
        """Acquires `names` until the command ends, even if other commands also hold them."""
        with self.lock:
            if not self.held_leases.issuperset(names):
                self.held_leases.update(names)
                self._write_lease_file()

    def is_held(self, name: str) -> bool:
        """Returns True if this command or another live command holds the lease `name`."""
        with self.lock:
            return name in self.held_leases or name in self._read_foreign_leases()

    def release_leases(self, names: Collection[str]) -> None:
        with self.lock, contextlib.suppress(OSError):  # if the disk is full, the lease lasts until the command ends
            if self.held_leases.intersection(names):
                self.held_leases.difference_update(names)
                self._write_lease_file()

    @contextlib.contextmanager
    def hold_lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Holds the inter-process lock `name`. Yields whether it was acquired, which is always True with `wait`."""
        while not (is_acquired := bool(self.acquire_leases([name]))) and wait:
            time.sleep(random.uniform(0.05, 0.5))
        try:
            yield is_acquired
        finally:
            self.release_leases([name])

    def close(self) -> None:
        with self.lock:
            self.closed.set()
            self.directory.delete_file(self.lease_file)

    def _write_lease_file(self) -> None:
        if not self.closed.is_set():
            lease = {"machine": _get_machine_id(), "pid": os.getpid(), "names": list(self.held_leases)}
            self.directory.write_file(self.lease_file, json.dumps(lease).encode(), durable=False)

    def _renew_leases(self) -> None:
        while not self.closed.wait(RENEWAL_INTERVAL_SECONDS):
            with self.lock, contextlib.suppress(OSError):
                self._write_lease_file()

    def _read_foreign_leases(self) -> set[str]:
        """Returns the leases of other live commands, and deletes the lease files that expired or whose process exited.

        Ages are relative to the modification time of `self.lease_file`, because the clocks of machines may differ.
        """
        files, names = self.directory.list_files(LEASE_DIRECTORY, FILENAME_PATTERN), set()
        local_file_info = files.pop(self.lease_file, None)
        for file, file_info in files.items():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                lease = json.loads(self.directory.read_file(file) or b"")
                is_expired = (
                    local_file_info
                    and (local_file_info.mtime - file_info.mtime).total_seconds() > LEASE_TIMEOUT_SECONDS
                )
                if is_expired or (lease["machine"] == _get_machine_id() and not _is_process_alive(lease["pid"])):
                    self.directory.delete_file(file)
                else:
                    names.update(lease["names"])
        return names


def _get_machine_id() -> str:
    """Returns the host name and PID namespace. Containers may share a host name without sharing process ids."""
    pid_namespace = os.readlink("/proc/self/ns/pid") if psutil.LINUX else ""  # noqa: PTH115
    return f"{socket.gethostname()} {pid_namespace}"


def _is_process_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
