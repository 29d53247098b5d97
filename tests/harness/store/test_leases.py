"""The leases of a dead command expire and its runs are taken over; those of a live command are renewed.

The tests backdate the modification time of a lease file instead of waiting for `LEASE_TIMEOUT_SECONDS`.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from harness.execution.loop import StreamLoop
from harness.store import ResultsDirectory, Store, leases
from harness.store.leases import LEASE_TIMEOUT_SECONDS, RENEWAL_INTERVAL_SECONDS, LeaseManager
from tests.support.commands import assert_same_results, wait_until

RUN_OPTIONS = {"methods": "tda", "limit": 4}


@pytest.fixture
def create_manager(tmp_path, monkeypatch):
    """Returns a function that creates the `LeaseManager` of a live command on `out`, with a short renewal interval."""
    monkeypatch.setattr(leases, "RENEWAL_INTERVAL_SECONDS", 0.02)
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(LeaseManager(ResultsDirectory(tmp_path / "out"))))


def write_lease_file(tmp_path, names, machine="another host", pid=1):
    """Writes a lease file that is never renewed, as a killed command leaves it, and returns its path."""
    path = tmp_path / "out/.claims" / f"{'0' * 32}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "pid": pid, "names": names}))
    return path


def set_file_age(path, age_seconds):
    os.utime(path, (time.time() - age_seconds,) * 2)


def expire_and_wait_for_renewal(manager):
    path = manager.directory.local_path / manager.lease_file
    set_file_age(path, 10 * LEASE_TIMEOUT_SECONDS)
    wait_until(lambda: time.time() - path.stat().st_mtime < LEASE_TIMEOUT_SECONDS, 20)


def record_lease_attempts(monkeypatch, after_attempt):
    """Returns a list of the (acquired, denied) run counts of each `Store.lease_runs` call.

    `after_attempt` is called with the number of calls so far.
    """
    attempts, lease_runs = [], Store.lease_runs

    def record_attempt(store, runs):
        acquired_runs, denied_runs = lease_runs(store, runs)
        attempts.append((len(acquired_runs), len(denied_runs)))
        assert len(attempts) < 20, "the lease was never acquired"
        after_attempt(len(attempts))
        return acquired_runs, denied_runs

    monkeypatch.setattr(Store, "lease_runs", record_attempt)
    return attempts


def test_a_lease_survives_a_missed_renewal():
    assert 2 * RENEWAL_INTERVAL_SECONDS < LEASE_TIMEOUT_SECONDS


def test_a_lease_from_another_machine_expires_only_after_the_timeout(create_manager, tmp_path):
    lease_path, manager = write_lease_file(tmp_path, ["a"]), create_manager()
    set_file_age(lease_path, LEASE_TIMEOUT_SECONDS / 2)
    assert manager.acquire_leases(["a", "b"]) == {"b"} and lease_path.exists()
    set_file_age(lease_path, 2 * LEASE_TIMEOUT_SECONDS)
    assert manager.acquire_leases(["a"]) == {"a"} and not lease_path.exists()


def test_expiry_does_not_depend_on_the_local_clock(create_manager, tmp_path, monkeypatch):
    write_lease_file(tmp_path, ["a"])
    skewed_time = time.time() + 10 * LEASE_TIMEOUT_SECONDS
    monkeypatch.setattr(time, "time", lambda: skewed_time)
    assert create_manager().acquire_leases(["a"]) == set()


def test_a_lease_from_this_machine_expires_as_soon_as_its_process_exits(create_manager, tmp_path):
    manager = create_manager()
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as process:
        lease_path = write_lease_file(tmp_path, ["a"], leases._get_machine_id(), process.pid)
        assert manager.acquire_leases(["a"]) == set()
        process.kill()
        wait_until(lambda: manager.acquire_leases(["a"]), LEASE_TIMEOUT_SECONDS / 2)  # the process is a zombie
    assert not lease_path.exists()
    write_lease_file(tmp_path, ["b"], leases._get_machine_id(), process.pid)
    assert manager.acquire_leases(["b"]) == {"b"}


def test_a_live_holder_renews_its_lease_until_it_closes(create_manager):
    holder, contender = create_manager(), create_manager()
    assert holder.acquire_leases(["a"]) == {"a"}
    for _ in range(3):
        expire_and_wait_for_renewal(holder)
        assert contender.acquire_leases(["a"]) == set()
    holder.close()
    assert contender.acquire_leases(["a"]) == {"a"}


def test_a_command_takes_over_the_runs_of_a_dead_holder_after_expiry(run_harness, tmp_path, monkeypatch):
    run_ids = run_harness(out="expected", **RUN_OPTIONS).runs["run_id"].tolist()
    lease_path = write_lease_file(tmp_path, run_ids)

    def expire_lease(attempt_count):
        if attempt_count == 2:
            set_file_age(lease_path, 2 * LEASE_TIMEOUT_SECONDS)

    attempts = record_lease_attempts(monkeypatch, expire_lease)
    run_harness(**RUN_OPTIONS)
    assert attempts == [(0, 1), (0, 1), (1, 0)] and not lease_path.exists()
    assert_same_results(tmp_path / "out", tmp_path / "expected")


def test_a_command_waits_for_the_results_of_a_live_holder(run_harness, create_manager, tmp_path, monkeypatch):
    holder = create_manager()
    holder.acquire_leases(run_harness(out="expected", **RUN_OPTIONS).runs["run_id"].tolist())

    def advance_holder(attempt_count):
        if attempt_count == 1:
            expire_and_wait_for_renewal(holder)
        elif attempt_count == 2:
            shutil.copytree(tmp_path / "expected/samples.parquet", tmp_path / "out/samples.parquet", dirs_exist_ok=True)
            holder.close()

    attempts = record_lease_attempts(monkeypatch, advance_holder)
    monkeypatch.setattr(StreamLoop, "__init__", None)  # executing any run fails
    run_harness(**RUN_OPTIONS)
    assert attempts == [(0, 1), (0, 1), (0, 0)]
    assert_same_results(tmp_path / "out", tmp_path / "expected")
