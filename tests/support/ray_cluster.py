"""A real Ray cluster on loopback, whose nodes can be killed individually."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.commands import hide_transformers, wait_until

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
# A cluster's nodes listen on every interface and its head queries cloud metadata, so it must have no network.
requires_loopback_only = pytest.mark.skipif(
    any(stats.isup and name != "lo" for name, stats in psutil.net_if_stats().items()),
    reason="starts Ray nodes; run it with no network but loopback (docs/development.md)",
)


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def is_port_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill_process_tree(pid):
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


class RayCluster:
    """A cluster whose head has no CPUs. `env` holds the environment variables that a driver needs to connect.

    With `node_types`, Ray's autoscaler launches worker nodes of those types as processes on this machine.
    """

    def __init__(self, dashboard=False, node_types=None):
        self.home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.port, self.dashboard_port = find_free_port(), find_free_port()
        self.nodes, self.started_node_count = {}, 0
        self.address = f"127.0.0.1:{self.port}"
        self.env = {
            "HOME": str(self.home),
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{find_free_port()}",
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_failure_threshold": "4",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            **hide_transformers(self.home / "stubs"),
        }
        dashboard_options = [f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard_port}"]
        options = ["--head", f"--port={self.port}", f"--temp-dir={self.home}", "--num-cpus=0", *dashboard_options]
        prefix = self.configure_autoscaler(node_types) if node_types else ()
        options += ["--autoscaling-config=~/ray_bootstrap_config.yaml"] if node_types else []
        self.head = self.add_node(*options, prefix=prefix)

    def configure_autoscaler(self, node_types):
        """Writes the cluster file into the private home directory, and returns the prefix of the head's command."""
        from ray.autoscaler._private.fake_multi_node import node_provider

        head_id = node_provider.FAKE_HEAD_NODE_ID
        provider = {"type": "external", "module": f"{node_provider.__name__}.FakeMultiNodeProvider"}
        provider |= {"head_node_id": head_id, "gcs_address": self.address, "launch_multiple": True}
        provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
        config = {"cluster_name": "test", "max_workers": 8, "provider": provider, "auth": {}}
        config |= {"available_node_types": node_types, "head_node_type": node_provider.FAKE_HEAD_NODE_TYPE}
        config |= {"file_mounts": {}, "cluster_synced_files": [], "setup_commands": [], "initialization_commands": []}
        config |= {f"{role}_{stage}_commands": [] for role in ("head", "worker") for stage in ("setup", "start_ray")}
        config |= {"idle_timeout_minutes": 5, "upscaling_speed": 1}
        (self.home / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
        variables = ["RAY_FAKE_CLUSTER=1", "RAY_enable_autoscaler_v2=1", "AUTOSCALER_UPDATE_INTERVAL_S=1"]
        return ["env", *variables, f"RAY_CLOUD_INSTANCE_ID={head_id}", f"RAY_OVERRIDE_NODE_ID_FOR_TESTING={head_id}"]

    def add_node(self, *options, prefix=()):
        """Starts a node, and returns its name."""
        self.started_node_count += 1
        name, min_port = f"node{self.started_node_count}", 20000 + 300 * self.started_node_count
        command = [*prefix, RAY_EXECUTABLE, "start", "--block", f"--node-name={name}"]
        command += ["--object-store-memory=100000000"]
        command += [f"--min-worker-port={min_port}", f"--max-worker-port={min_port + 299}", *options]
        command += [f"--dashboard-agent-listen-port={find_free_port()}"]
        command += [] if "--head" in options else [f"--address={self.address}", f"--temp-dir={self.home}/{name}"]
        log_path = self.home / f"{name}.log"
        with log_path.open("w") as file:
            environment = os.environ | self.env | {"PYTHONUNBUFFERED": "1"}
            self.nodes[name] = subprocess.Popen(command, env=environment, cwd=self.home, stdout=file, stderr=file)
        wait_until(lambda: "Ray runtime started" in log_path.read_text() or self.nodes[name].poll() is not None)
        assert self.nodes[name].poll() is None, log_path.read_text()
        return name

    def find_node_by_pid(self, pid):
        parents = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(name for name, node in self.nodes.items() if node.pid in parents)

    def kill_node(self, name):
        kill_process_tree(self.nodes[name].pid)
        self.nodes.pop(name).wait()

    def kill_worker_nodes(self):
        for name in self.nodes.keys() - {self.head}:
            self.kill_node(name)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for name in reversed(list(self.nodes)):
            self.kill_node(name)
        shutil.rmtree(self.home, ignore_errors=True)
