"""The two sbatch files. The slow tests run them on a real Slurm."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil
import pytest

from harness.execution import cgroups
from harness.execution.resources import count_cores, get_memory_bytes
from tests.support.commands import PROJECT_ROOT, assert_same_results, read_probe_log, wait_for_exit, wait_until
from tests.support.ray_cluster import requires_loopback_only
from tests.support.searches import SEARCH_SPACE_YAML, read_trials
from tests.support.slurm_cluster import SlurmCluster

RAY_JOB_OPTIONS, ARRAY_JOB_OPTIONS = "--gpus-per-node=1", "--array=1-2 --cpus-per-task=1 --mem=3G"


@pytest.mark.parametrize("script", ["ray.sbatch", "array.sbatch"])
def test_sbatch_files_are_valid_bash(script):
    subprocess.run(["bash", "-n", PROJECT_ROOT / "harness/cluster" / script], check=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (32, 256)),
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 8, "MEM_PER_NODE": 32768}, (4, 32)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_CPU": 2048}, (8, 16)),
        ({"CPUS_ON_NODE": 64, "MEM_PER_NODE": 0}, (32, 256)),  # --exclusive --mem=0
    ],
)
def test_core_count_and_memory_match_allocation(monkeypatch, tmp_path, variables, expected):
    monkeypatch.setattr(cgroups, "PROC_DIRECTORY", tmp_path)
    non_slurm_environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    monkeypatch.setattr(
        os, "environ", non_slurm_environment | {f"SLURM_{name}": str(value) for name, value in variables.items()}
    )
    virtual_memory = psutil.virtual_memory()._replace(total=256 * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: virtual_memory)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64 if logical else 32)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(range(64)), raising=False)
    assert (count_cores(), get_memory_bytes() / 2**30) == expected


@requires_loopback_only
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a network namespace")
@pytest.mark.parametrize(
    ("node_addresses", "expected_address"),
    [(["10.1.0.1", "10.0.0.2"], "10.1.0.1"), (["127.0.1.1", "10.0.0.2"], "10.0.0.1"), (["127.0.1.1"], "127.0.0.1")],
    ids=["NodeAddr", "NodeAddr resolves to loopback", "single node"],
)
def test_the_head_address_is_reachable_from_the_other_nodes(tmp_path, node_addresses, expected_address):
    records = [
        f"NodeName=n{index} Arch=x86_64 NodeAddr={address} Port=1" for index, address in enumerate(node_addresses)
    ]
    commands = {"scontrol": "echo '{}'".format("\n".join(records)), "srun": f"echo $RAY_ADDRESS > {tmp_path}/address"}
    for name, command in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "SLURMD_NODENAME": "n0",
        "SLURM_JOB_NODELIST": "n[0-1]",
        "PYTHONPATH": str(PROJECT_ROOT),
    }
    environment["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    network = "ip link add eth0 type veth peer name eth1 && ip address add 10.0.0.1/24 dev eth0"
    script = f'{network} && for name in lo eth0 eth1; do ip link set $name up; done && exec bash "$0" lr_ablation'
    command = ["unshare", "--net", "bash", "-c", script, PROJECT_ROOT / "harness/cluster/ray.sbatch"]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "Ray did not start" in result.stderr  # srun only records the address
    assert (tmp_path / "address").read_text().partition(":")[0] == expected_address


def test_batch_script_forwards_sigterm(run_in_process, probe_space, tiny_backbones, tmp_path, disable_report):
    """With proctrack/cgroup, Slurm signals the script and not its children."""
    (tmp_path / "slow").touch()
    arguments = [probe_space, "--limit=400", "--no-ray", "--cpus=1", "--backbones", tiny_backbones["vit"]]
    arguments += ["--out", tmp_path / "a b"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    script = subprocess.Popen(
        ["bash", "harness/cluster/array.sbatch", *arguments], cwd=PROJECT_ROOT, env=env, **pipe_options
    )
    wait_until(lambda: read_probe_log(tmp_path))
    script.send_signal(signal.SIGTERM)
    wait_for_exit(script, expected_status=130)
    (tmp_path / "slow").unlink()
    run_in_process("sweep", probe_space, "--limit 400", out="a b")
    assert [step["step"] for step in read_probe_log(tmp_path)] == list(range(400))


@pytest.fixture
def slurm(tmp_path, tmp_path_factory):
    with SlurmCluster(tmp_path, shared_directory=tmp_path_factory.getbasetemp()) as slurm:
        yield slurm
        print(slurm.read_output())


def count_repeated_steps(directory):
    """Returns the number of repeated steps. Steps 0 to 2 are ignored, because they do not identify their stream."""
    step_counts = Counter(
        (run, step["step"]) for step in read_probe_log(directory) for run in step["runs"] if step["step"] > 2
    )
    return step_counts.total() - len(step_counts)


def wait_for_active_workers(directory, worker_count):
    """Waits until `worker_count` processes have each logged more than 10 new steps, and returns the new steps."""
    start_index = len(read_probe_log(directory))

    def has_active_workers():
        step_counts = Counter((step["pid"], step.get("node")) for step in read_probe_log(directory)[start_index:])
        return sum(step_count > 10 for step_count in step_counts.values()) >= worker_count

    wait_until(has_active_workers, 400)
    return read_probe_log(directory)[start_index:]


def read_command_lines_and_tokens(slurm):
    """Returns the concatenated command lines of the cluster's processes, and their RAY_AUTH_TOKEN values."""
    command_lines, tokens = "", set()
    for process in slurm.list_processes():
        with contextlib.suppress(psutil.Error):
            command_lines += " ".join(process.cmdline()) + "\n"
            tokens.add(process.environ().get("RAY_AUTH_TOKEN"))
    return command_lines, tokens - {None, ""}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options"), [("ray.sbatch", RAY_JOB_OPTIONS), ("array.sbatch", ARRAY_JOB_OPTIONS)], ids=["ray", "array"]
)
def test_job_repeats_no_steps_after_preemption_or_time_limit(
    slurm, run_in_process, probe_space, tiny_backbones, disable_report, script, options
):
    directory = slurm.work_directory
    probe_space.write_text(probe_space.read_text().replace("pause: 0.02", "pause: 0.5"))
    (directory / "slow").touch()
    arguments = (probe_space, "--limit 1000 --seeds 0,1 --population 6 --checkpoint-seconds 3600")
    job_id = slurm.submit_job(
        options, script, *arguments, "--backbones", tiny_backbones["vit"], "--out", directory / "my results"
    )

    wait_for_active_workers(directory, 2)
    urgent_job_id = slurm.run_command("sbatch --parsable --partition=urgent --nodes=2 --exclusive --wrap=true")
    assert slurm.wait_for_job(urgent_job_id) == [0] and set(slurm.get_job_field(job_id, "Restarts")) == {"1"}

    wait_for_active_workers(directory, 2)
    slurm.run_command(f"scontrol update JobId={job_id} TimeLimit=2")
    wait_until(lambda: set(slurm.get_job_field(job_id, "Restarts")) == {"2"})
    slurm.run_command(f"scontrol update JobId={job_id} TimeLimit=60")

    wait_for_active_workers(directory, 2)
    (directory / "slow").unlink()
    assert set(slurm.wait_for_job(job_id)) == {0} and set(slurm.get_job_field(job_id, "Restarts")) == {"2"}
    assert count_repeated_steps(directory) == 0
    assert_same_results(directory / "my results", run_in_process("sweep", *arguments))


@pytest.mark.slow
def test_ray_respects_allocation_and_is_isolated(slurm, probe_space, tiny_backbones):
    directory = slurm.work_directory
    probe_space.write_text(probe_space.read_text().replace("pause: 0.02", "pause: 0.5"))
    (directory / "slow").touch()
    arguments = (probe_space, "--limit 400 --seeds 0,1 --population 6 --backbones", tiny_backbones["vit"])
    env = {"TRACE": "1", "http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
    job_id = slurm.submit_job("--cpus-per-task=1 --gpus-per-node=2", "ray.sbatch", *arguments, env=env)
    steps = wait_for_active_workers(directory, 2)
    command_lines, (token,) = read_command_lines_and_tokens(slurm)
    status_command = "ray status --address " + re.search(r"--gcs-address=(\S+)", command_lines)[1]
    slurm.run_command(status_command, env={"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token})
    slurm.run_command(status_command, expected_status=1)
    (directory / "slow").unlink()
    assert slurm.wait_for_job(job_id) == [0]
    assert len({step["node"] for step in steps}) == 2
    resource_arguments = [
        argument for argument in command_lines.split() if argument.startswith("--static_resource_list")
    ]
    assert len(resource_arguments) == 2
    assert all(",CPU,1," in argument and ",GPU,2," in argument for argument in resource_arguments)
    assert token not in command_lines + slurm.read_output()
    assert not slurm.list_temporary_files() and not list(slurm.home.iterdir())
    wait_until(lambda: not read_command_lines_and_tokens(slurm)[1], 60)
    trace = "".join((directory / f"node{node_number}.trace").read_text() for node_number in (1, 2))
    connections = set(re.findall(r'port=htons\((\d+)\).*?"(?:::ffff:)?(.*?)"', trace))
    # Ray looks up the route to a name server to determine its own address, which sends no packet.
    assert {host for port, host in connections if port != "53"} - {"127.0.0.1", "::1"} == {"10.0.0.1", "10.0.0.2"}
    assert ("9", "127.0.0.1") not in connections


@pytest.mark.slow
def test_ray_job_propagates_failure_of_ray_or_command(slurm):
    job_id = slurm.submit_job(RAY_JOB_OPTIONS, "ray.sbatch", "lr_ablation", env={"RAY_MUST_FAIL": "1"})
    assert slurm.wait_for_job(job_id) == [1]
    assert "Ray did not start" in slurm.read_output()
    job_id = slurm.submit_job(f"{RAY_JOB_OPTIONS} --nodes=1", "ray.sbatch", "evaluate --methods comem")
    assert slurm.wait_for_job(job_id) == [2]
    assert "comem" in slurm.read_output() and not slurm.list_temporary_files()


@pytest.mark.slow
def test_two_tasks_on_one_node_share_a_search(slurm, run_in_process, tiny_backbones, disable_report):
    directory = slurm.work_directory
    space = SEARCH_SPACE_YAML.replace("{lr_n: 0}", f"{{lr_n: 0, log_directory: '{directory}', pause: 0.03}}")
    (directory / "space.yaml").write_text(f"method: tests.support.probe_methods:Probe{space}")
    (directory / "slow").touch()
    arguments = (directory / "space.yaml", "--limit 40")
    job_arguments = (*arguments, "--backbones", tiny_backbones["vit"], "--out shared")
    job_id = slurm.submit_job(f"{ARRAY_JOB_OPTIONS} --nodelist=node1", "array.sbatch", *job_arguments)
    assert slurm.wait_for_job(job_id) == [0, 0]
    assert len({step["node"] for step in read_probe_log(directory)}) == 2 and count_repeated_steps(directory) == 0
    (directory / "slow").unlink()
    expected_output = run_in_process("sweep", *arguments)
    assert_same_results(directory / "shared", expected_output)
    pd.testing.assert_frame_equal(read_trials(directory / "shared"), read_trials(expected_output))
