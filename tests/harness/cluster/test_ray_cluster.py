"""Sweeps on a real multi-node Ray cluster on loopback."""

import collections
import getpass
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.support import tiny_models
from tests.support.commands import (
    PROJECT_ROOT,
    assert_same_results,
    create_image_dataset,
    read_probe_log,
    read_runs,
    read_samples,
    split_arguments,
    start_command,
    wait_for_exit,
    wait_until,
)
from tests.support.ray_cluster import (
    RAY_EXECUTABLE,
    RayCluster,
    find_free_port,
    is_port_listening,
    kill_process_tree,
    requires_loopback_only,
)

SSHD_EXECUTABLE = shutil.which("sshd", path="/usr/sbin:/usr/bin")


@pytest.mark.parametrize("name", ["ssh", "aws"])
def test_cluster_files_match_ray_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((PROJECT_ROOT / f"harness/cluster/{name}.yaml").read_text()))
    validate_config(config)
    assert config["file_mounts"]["~/commem-harness"] == "."


@pytest.fixture(scope="module")
def shared_cluster():
    """A cluster of only a head. Each test class adds its worker nodes, and kills them afterwards."""
    with RayCluster(dashboard=True) as cluster:
        yield cluster


@requires_loopback_only
class TestOnTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, shared_cluster):
        for _ in range(2):
            shared_cluster.add_node("--num-cpus=1")
        yield shared_cluster
        shared_cluster.kill_worker_nodes()

    @pytest.fixture
    def start_sweep(self, cluster, tiny_backbones, tmp_path):
        def start_driver(*arguments):
            defaults = ("--device cpu --address", cluster.address, "--backbones", tiny_backbones["vit"])
            arguments = (*defaults, "--out", tmp_path / "cluster", *arguments)
            return start_command("sweep", *arguments, env=cluster.env, write_report=False)

        return start_driver

    @pytest.fixture
    def project_copy(self, tmp_path):
        """A copy of the project that records its device as "edited", unlike the code installed on the nodes."""
        for name in ("commem", "harness", "search_spaces"):
            shutil.copytree(
                PROJECT_ROOT / name, tmp_path / "project" / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        loop_file = tmp_path / "project/harness/execution/loop.py"
        loop_file.write_text(loop_file.read_text().replace("else device.type,", 'else "edited",'))
        return tmp_path / "project"

    @pytest.mark.skipif(not (SSHD_EXECUTABLE and shutil.which("rsync")), reason="needs openssh-server and rsync")
    def test_ray_submit_through_sshd(
        self, cluster, project_copy, run_in_process, tiny_backbones, tmp_path, disable_report
    ):
        for key in ("host", "user"):
            subprocess.run([*split_arguments("ssh-keygen -q -t ed25519 -f", tmp_path / key), "-N", ""], check=True)
        Path("/run/sshd").mkdir(exist_ok=True) if os.geteuid() == 0 else None
        port, remote_environment = find_free_port(), cluster.env | {"COMMEM_CACHE": os.environ["COMMEM_CACHE"]}
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in remote_environment.items())
        (tmp_path / "shell").write_text(f'export {exports}\ncd\nexec bash -c "$SSH_ORIGINAL_COMMAND"\n')
        for name in (".bashrc", ".bash_profile"):
            (cluster.home / name).write_text(f"export PATH={Path(sys.executable).parent}:$PATH\n")
        (tmp_path / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
            f"StrictModes no\nPasswordAuthentication no\nPidFile none\nForceCommand bash {tmp_path}/shell\n"
        )
        proxy_command = (
            f"ssh -q -i {tmp_path}/user -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -p {port}"
        )
        config = yaml.safe_load((PROJECT_ROOT / "harness/cluster/ssh.yaml").read_text())
        config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
        config["auth"] = {"ssh_user": getpass.getuser(), "ssh_private_key": str(tmp_path / "user")}
        config["auth"]["ssh_proxy_command"] = f"{proxy_command} -W 127.0.0.1:{port} 127.0.0.1"
        config |= {"cluster_name": f"test{port}", "file_mounts": {"~/commem-harness": "."}}
        for key in ("head_setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
            config[key] = ["true"]  # the cluster is running, and the file's commands would call `ray stop`
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))

        def run_command(*arguments, expected_status=0):
            environment = os.environ | cluster.env | {"HOME": str(tmp_path), "RAY_TMPDIR": str(tmp_path)}
            options = {"env": environment, "cwd": project_copy, "capture_output": True, "text": True, "timeout": 300}
            result = subprocess.run(split_arguments(*arguments), **options)
            assert result.returncode == expected_status, result.stdout + result.stderr
            return result.stdout

        cluster_file, loop_file = tmp_path / "cluster.yaml", project_copy / "harness/execution/loop.py"
        sweep_arguments = ("lr_ablation --limit 20 --backbones", tiny_backbones["vit"], "--out", Path("results/a b"))
        with subprocess.Popen([SSHD_EXECUTABLE, "-D", "-f", tmp_path / "sshd_config"]) as sshd:
            try:
                wait_until(lambda: is_port_listening(port))
                run_command(RAY_EXECUTABLE, "up", cluster_file, "--yes --disable-usage-stats --no-config-cache")
                loop_file.write_text(loop_file.read_text().replace('"edited"', '"edited after ray up"'))
                submit_command = (RAY_EXECUTABLE, "submit", cluster_file, "harness/cluster/submit.py --")
                stdout = run_command(*submit_command, *sweep_arguments, expected_status=1)
                assert "the head's copy may be stale" in stdout
                run_command(sys.executable, "-m harness.cluster.submit", cluster_file, *sweep_arguments)
                run_command(RAY_EXECUTABLE, "rsync-down", cluster_file, "~/results/", tmp_path / "home")
            finally:
                kill_process_tree(sshd.pid)
        assert_same_results(tmp_path / "home/a b", run_in_process("sweep", "lr_ablation --limit 20"))
        assert set(read_runs(tmp_path / "home/a b")["device"]) == {"edited after ray up"}

    def test_ray_job_submit_uploads_code_and_persists_results(
        self, cluster, project_copy, run_in_process, tiny_backbones, disable_report
    ):
        job_command = split_arguments(
            RAY_EXECUTABLE,
            f"job submit --address http://127.0.0.1:{cluster.dashboard_port} --working-dir . --",
            sys.executable,
        )
        job_command += split_arguments(
            "-m harness.sweep lr_ablation --limit 20 --out results/job --backbones", tiny_backbones["vit"]
        )
        environment = {name: value for name, value in (os.environ | cluster.env).items() if name != "RAY_ADDRESS"}
        result = subprocess.run(
            job_command, env=environment, cwd=project_copy, capture_output=True, text=True, timeout=200
        )
        assert result.returncode == 0 and "2 cores, up to 2 workers" in result.stdout, result.stdout + result.stderr
        assert_same_results(cluster.home / "results/job", run_in_process("sweep", "lr_ablation --limit 20"))
        assert set(read_runs(cluster.home / "results/job")["device"]) == {"edited"}

    @pytest.mark.parametrize(
        ("option", "message"), [("--device cuda", "no node has a GPU"), ("--cpus 2", "no eligible node has 2 cores")]
    )
    def test_unsatisfiable_resource_request_fails_immediately(self, start_sweep, option, message):
        assert message in wait_for_exit(start_sweep("lr_ablation --limit 2", option), expected_status=2, timeout=60)[1]

    @pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to hide a directory from one node")
    def test_missing_data_error_names_the_node(self, cluster, start_sweep, tmp_path):
        dataset_directory = create_image_dataset(tmp_path / "custom")
        mount_script = f'mount -t tmpfs none {dataset_directory}/dog && exec "$@"'
        name = cluster.add_node("--num-cpus=1", prefix=["unshare", "--mount", "bash", "-c", mount_script, "bash"])
        try:
            stderr = wait_for_exit(start_sweep("lr_ablation --datasets", dataset_directory), expected_status=2)[1]
        finally:
            cluster.kill_node(name)
        assert stderr.count("node node") == 1 and f"node {name} " in stderr and "8 of 24 images" in stderr
        assert not (tmp_path / "cluster/runs.parquet").exists()

    def test_run_that_crashes_worker_has_bounded_retries(self, start_sweep, probe_space, tmp_path):
        probe_space.write_text(probe_space.read_text().replace("[1, 2, 3, 4, 5, 6]", "[1, 2]"))
        (tmp_path / "k2_crashes").touch()
        wait_for_exit(start_sweep(probe_space), expected_status=1)
        table = read_runs(tmp_path / "cluster").set_index("k")
        assert table["status"].to_dict() == {1: "ok", 2: "failed"} and "died 3 times" in table["error"][2]

    @pytest.mark.parametrize(
        ("kind", "kill_count"),
        [("search", 3), *(pytest.param(kind, 10, marks=pytest.mark.slow) for kind in ("grid", "search"))],
    )
    def test_results_are_unchanged_by_killed_processes(
        self, cluster, start_sweep, run_in_process, tmp_path, disable_report, kind, kill_count
    ):
        space, pause, checkpoint_seconds, window_size = tmp_path / "space.yaml", 0.01, 0.2, 16
        space_by_kind = {
            "grid": "limit: 300\nseeds: [0, 1]\ngrid: {k: [1, 3], lr_n: [0, 1e-4]}",
            "search": "limit: 96\ntrials: 16\nbatch: 4\norders: 2\nfinalists: 1\nconfirm_orders: 2\n"
            "search: {alpha: {uniform: [0, 60]}, lr_t: {log: [1e-5, 1e-1]}}",
        }
        fixed = {"log_directory": str(tmp_path), "pause": pause} | ({"lr_n": 0} if kind == "search" else {})
        space.write_text(
            f"method: tests.support.probe_methods:Probe\nfixed: {json.dumps(fixed)}\n{space_by_kind[kind]}\n"
        )
        expected_output = run_in_process("sweep", space)
        total_step_count = len(read_probe_log(tmp_path))
        (tmp_path / "log").unlink()
        (tmp_path / "slow").touch()

        rng = random.Random(kind)
        victims = rng.sample(["actor"] * 5 + ["node"] * 2 + ["driver"] * 3, 10)
        victims = victims if kill_count == 10 else ["node", "driver", "actor"]
        kill_steps = sorted(rng.sample(range(1, int(0.08 * kill_count * total_step_count), 20), kill_count))
        arguments = (space, f"--checkpoint-seconds {checkpoint_seconds}")
        driver, killed_pids = start_sweep(*arguments), set()
        try:
            for victim, kill_step in zip(victims, kill_steps, strict=True):
                wait_until(lambda: (log := read_probe_log(tmp_path))[kill_step:] and log[-1]["pid"] not in killed_pids)  # noqa: B023
                log = read_probe_log(tmp_path)
                assert driver.poll() is None
                if victim == "driver":
                    driver.kill(), driver.communicate()
                    killed_pids |= {step["pid"] for step in log}
                    if (tmp_path / "cluster/samples.parquet").exists() and (tmp_path / "cluster/runs.parquet").exists():
                        finished_runs = read_runs(tmp_path / "cluster").query("status == 'ok'")
                        assert set(finished_runs["run_id"]) <= set(read_samples(tmp_path / "cluster")["run_id"])
                    driver = start_sweep(*arguments)
                elif victim == "node":
                    cluster.kill_node(cluster.find_node_by_pid(log[-1]["pid"]))
                    cluster.add_node("--num-cpus=1")
                else:
                    os.kill(log[-1]["pid"], signal.SIGKILL)
                killed_pids.add(log[-1]["pid"])
            wait_for_exit(driver)
        finally:
            driver.kill()

        assert_same_results(tmp_path / "cluster", expected_output)
        if kind == "search":
            expected_trials = pd.read_parquet(expected_output / "trials.parquet")
            pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "cluster/trials.parquet"), expected_trials)
        log = read_probe_log(tmp_path)
        assert len({step["node"] for step in log}) > 2  # a node that joined was used
        last_pid_by_step = {(run, step["step"]): step["pid"] for step in log for run in step["runs"]}
        lost_step_pids = [step["pid"] for step in log if last_pid_by_step[step["runs"][0], step["step"]] != step["pid"]]
        assert lost_step_pids or kill_count < 10  # a few kills may all fall just after a checkpoint
        assert all(
            count <= checkpoint_seconds / pause + window_size for count in collections.Counter(lost_step_pids).values()
        )


@pytest.mark.slow
@requires_loopback_only
def test_ninety_streams_on_four_nodes_of_eight_gpus(tiny_backbones, tmp_path):
    """Each step only sleeps, so two cores and 23 GB can simulate 32 GPUs. With -s, prints their utilization."""
    datasets = ",".join(
        str(create_image_dataset(tmp_path / f"data{index}", images_per_class=10, seed=index)) for index in range(15)
    )
    backbones, pause = f"{tiny_backbones['vit']},{tiny_models.write_tiny_clip(tmp_path / 'second', 'resnet')}", 1.0
    (tmp_path / "space.yaml").write_text(
        "method: tests.support.probe_methods:Probe\n"
        f"fixed: {{log_directory: '{tmp_path}', pause: {pause}}}\ngrid: {{k: [1, 2, 3]}}"
    )
    (tmp_path / "slow").touch()
    with RayCluster() as cluster:
        for _ in range(4):
            cluster.add_node("--num-cpus=8", "--num-gpus=8")
        arguments = f"--seeds 0,1,2 --population 1 --address {cluster.address} --datasets {datasets}"
        arguments += f" --backbones {backbones} --out {tmp_path}/out"
        driver = start_command("sweep", tmp_path / "space.yaml", arguments, env=cluster.env)
        assert "32 GPUs, up to 1 stream on each" in wait_for_exit(driver, timeout=1200)[0]
    table, log = read_runs(tmp_path / "out"), pd.DataFrame(read_probe_log(tmp_path))
    assert len(table.drop_duplicates(["dataset", "backbone", "seed"])) == 90 and set(table["status"]) == {"ok"}
    assert count_max_workers_per_gpu(read_probe_log(tmp_path)) == 1
    assert log["pid"].nunique() == 32 and len(log) == 270 * 30

    def compute_utilization(start, end):
        return log["time"].between(start, end).sum() * pause / (32 * (end - start))

    steady_utilization = compute_utilization(
        log.groupby("pid")["time"].min().max(), log.query("step == 0")["time"].max()
    )
    print(
        f"utilization: {steady_utilization:.1%} with all actors started and trials pending, "
        f"{compute_utilization(log['time'].min(), log['time'].max()):.1%} overall"
    )


@pytest.mark.slow
@requires_loopback_only
def test_gpu_of_killed_actor_is_reused_with_short_trials(probe_space, tiny_backbones, tmp_path):
    """With -s, prints the delay until the GPU is reused."""
    (tmp_path / "slow").touch()
    with RayCluster() as cluster:
        cluster.add_node("--num-cpus=1", "--num-gpus=1"), cluster.add_node("--num-cpus=1", "--num-gpus=1")
        arguments = f"--seeds 0,1,2,3,4,5,6,7,8,9 --population 1 --address {cluster.address}"
        arguments += f" --backbones {tiny_backbones['vit']}"
        command = start_command("sweep", probe_space, arguments, "--out", tmp_path / "out", env=cluster.env)
        wait_until(lambda: len({step["node"] for step in read_probe_log(tmp_path)}) == 2)
        victim, kill_time = read_probe_log(tmp_path)[-1], time.time()
        os.kill(victim["pid"], signal.SIGKILL)
        wait_for_exit(command)
    resumed_times = [
        step["time"]
        for step in read_probe_log(tmp_path)
        if step["node"] == victim["node"] and step["pid"] != victim["pid"]
    ]
    assert resumed_times and set(read_runs(tmp_path / "out")["status"]) == {"ok"}
    print(f"GPU reused after {resumed_times[0] - kill_time:.1f} s")


@requires_loopback_only
class TestOnFakeGpus:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, shared_cluster):
        shared_cluster.add_node("--num-cpus=8", "--num-gpus=1")
        yield shared_cluster
        shared_cluster.kill_worker_nodes()

    @pytest.fixture
    def start_sweep(self, cluster, probe_space, tiny_backbones, tmp_path):
        (tmp_path / "slow").touch()
        probe_space.write_text(probe_space.read_text().replace("probe_methods:Probe", "fake_gpus:FakeGpuProbe"))
        arguments = ("--address", cluster.address, "--backbones", tiny_backbones["vit"], "--out", tmp_path / "out")
        return lambda options: start_command(
            "sweep", probe_space, *arguments, options, env=cluster.env, write_report=False
        )

    def test_streams_per_gpu_limits_concurrent_workers(self, start_sweep, tmp_path):
        wait_for_exit(start_sweep("--seeds 0,1,2,3,4 --streams-per-gpu 2"))
        assert len(read_runs(tmp_path / "out")) == 30 and count_max_workers_per_gpu(read_probe_log(tmp_path)) == 2
        assert set(read_runs(tmp_path / "out")["precision"]) == {"float16"}

    @pytest.mark.parametrize("has_healthy_gpu", [True, False])
    def test_full_and_faulty_gpus_are_marked_unusable(self, cluster, start_sweep, tmp_path, has_healthy_gpu):
        (tmp_path / "full0").touch(), (tmp_path / "sticky1").touch()
        if not has_healthy_gpu:
            cluster.kill_worker_nodes()
        node = cluster.add_node("--num-cpus=2", "--num-gpus=2", prefix=["env", f"FAKE_GPU_DIRECTORY={tmp_path}"])
        stdout, stderr = wait_for_exit(
            start_sweep("--population 2 --streams-per-gpu 1"), expected_status=0 if has_healthy_gpu else 1
        )
        cluster.kill_node(node)
        assert stdout.count("is marked unusable") == 2 and "0.2 of its 24.0 GB free" in stdout and "ECC error" in stdout
        if has_healthy_gpu:
            assert read_runs(tmp_path / "out")["status"].tolist() == ["ok"] * 6
            assert len(read_probe_log(tmp_path)) == 3 * 64
        else:
            assert stderr.splitlines()[-1].startswith("error: no usable GPU remains") and "Traceback" not in stderr


def count_max_workers_per_gpu(log):
    """Returns the maximum number of workers that were active concurrently on one GPU in the probe `log`."""
    frame = pd.DataFrame(log).assign(gpu=lambda rows: rows["node"] + rows["gpus"].map(lambda ids: ids[0]))
    spans = frame.groupby(["gpu", "pid"])["time"].agg(["min", "max"]).reset_index()
    return max(
        ((spans.gpu == span.gpu) & (spans["min"] <= span.min) & (span.min <= spans["max"])).sum()
        for span in spans.itertuples()
    )
