"""Startup, isolation and shutdown of the private Ray instance that a command starts by default."""

import contextlib
import ipaddress
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.support.commands import (
    PROJECT_ROOT,
    read_probe_log,
    read_runs,
    split_arguments,
    start_command,
    wait_for_exit,
    wait_until,
)
from tests.support.searches import SEARCH_SPACE_YAML, read_trials

PROXY_VARIABLES = ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


def monitor_command(command):
    """Polls until `command` exits. Returns its processes, and the IP addresses that they listen on or connect to."""
    processes, addresses = set(), set()
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes |= {psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)}
        pids = {process.pid for process in processes}
        for connection in psutil.net_connections():
            if connection.pid in pids and (connection.raddr or connection.status == psutil.CONN_LISTEN):
                addresses.add((connection.raddr or connection.laddr).ip)
        time.sleep(0.5)
    return processes, addresses


def list_live_commands(processes):
    command_lines = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            command_lines += [process.cmdline()] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return command_lines


def test_the_doctor_starts_a_private_ray():
    code = "from harness.doctor.__main__ import _check_ray; print(_check_ray())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert re.fullmatch(r"a private Ray instance started, with [1-9]\d* cores and \d+ GPUs\n", result.stdout), (
        result.stderr
    )


def test_a_search_on_a_private_ray_is_isolated_silent_and_equal_to_no_ray(
    run_in_process, tiny_backbones, tmp_path, disable_report
):
    """Also traces every connect() call if strace is installed. With -D, strace is not the driver's parent."""
    (home := tmp_path / "home").mkdir()
    (space := tmp_path / "space.yaml").write_text(SEARCH_SPACE_YAML)
    trace_path, ray_output = tmp_path / "trace", tmp_path / "ray"
    strace = split_arguments("strace -D -f --seccomp-bpf -qq -e trace=connect -e signal=none -o", trace_path)
    prefix = strace if shutil.which("strace") else []
    options = split_arguments("--limit 40 --device cpu --backbones", tiny_backbones["vit"], "--out", ray_output)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = os.environ | dict.fromkeys(PROXY_VARIABLES, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        environment |= {"no_proxy": "", "NO_PROXY": "", "HOME": str(home), "MPLCONFIGDIR": str(tmp_path)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        arguments = [*prefix, sys.executable, "-m", "harness.sweep", space, *options]
        command = subprocess.Popen(arguments, env=environment, cwd=PROJECT_ROOT, **pipes)
        processes, addresses = monitor_command(command)
        surviving_commands = list_live_commands(
            processes
        )  # before wait_for_exit, which waits for strace and thus for all tracees
        out, err = wait_for_exit(command)
        assert not select.select([proxy], [], [], 0)[0], "a process connected to the proxy"
    assert len(processes) > 5 and not surviving_commands
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert err == "" and "ray" not in out.replace(str(ray_output), "").lower()
    assert not list(home.iterdir())
    if prefix:
        connect_calls = [line for line in trace_path.read_text().splitlines() if "AF_INET" in line]
        assert connect_calls and not [line for line in connect_calls if not re.search(r'127\.0\.0\.1"|"::1"', line)]
    local_output = run_in_process("sweep", space, "--limit 40")
    pd.testing.assert_frame_equal(read_trials(local_output), read_trials(ray_output))


@pytest.mark.parametrize("stop_signal", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
def test_a_stop_signal_saves_progress_and_leaves_no_processes_or_files(
    run_in_process, probe_space, tiny_backbones, tmp_path, disable_report, stop_signal
):
    (tmp_path / "slow").touch()
    options = "--limit 1000 --workers 1 --device cpu --backbones", tiny_backbones["vit"], "--out", tmp_path / "out"
    command = start_command("sweep", probe_space, *options, start_new_session=True)
    wait_until(lambda: read_probe_log(tmp_path))
    processes = psutil.Process(command.pid).children(recursive=True)
    command_lines = " ".join(argument for process in processes for argument in process.cmdline())
    (temp_directory,) = set(re.findall(r"/\S*/commem-\w{8}\b", command_lines))
    os.killpg(command.pid, stop_signal)  # as a terminal does
    for process in processes if stop_signal == signal.SIGTERM else ():  # SLURM also signals other process groups
        with contextlib.suppress(psutil.Error):
            process.terminate()
    _, err = wait_for_exit(command, expected_status=130)
    assert err.strip() == "Stopped. Progress is saved: run the same command to resume."
    assert (
        not list_live_commands(processes) and len(read_probe_log(tmp_path)) < 1000 and not Path(temp_directory).exists()
    )
    (tmp_path / "slow").unlink()
    assert len(read_runs(run_in_process("sweep", probe_space, "--limit 1000"))) == 6
    assert [step["step"] for step in read_probe_log(tmp_path)] == list(range(1000))
