"""The worker nodes that a cluster's autoscaler may launch. Ray has no API for them, so its configuration is read."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from commem.errors import InputError

DEFAULT_MAX_WORKERS = 2  # Ray's default for a cluster file without `max_workers`
CONFIG_OPTION = "--autoscaling-config="
KUBERNETES_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class NodeType(NamedTuple):
    resources: dict[str, float]
    max_workers: int


class AutoscalerLimits(NamedTuple):
    node_types: tuple[NodeType, ...] = ()
    max_workers: int = 0  # across all node types


def parse_autoscaler_limits(config: dict[str, Any]) -> AutoscalerLimits:
    """Returns the node types of the cluster file `config` that can have workers, with Ray's defaults applied."""
    max_workers, node_types = config.get("max_workers", DEFAULT_MAX_WORKERS), []
    for name, node_type in config.get("available_node_types", {}).items():
        default_count = 0 if name == config.get("head_node_type") else max_workers
        if worker_count := min(node_type.get("max_workers", default_count), max_workers):
            node_types.append(NodeType(node_type.get("resources") or {}, worker_count))
    return AutoscalerLimits(tuple(node_types), max_workers)


def read_autoscaler_limits(session_name: str) -> AutoscalerLimits:
    """Returns the limits of the autoscaler of the Ray session `session_name`. It must be called on the head node.

    The path comes from the monitor process's arguments: it need not be ~/ray_bootstrap_config.yaml, and that file may
    belong to an earlier cluster.
    """
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            arguments = process.cmdline()
            is_monitor = any(Path(argument).match("ray/autoscaler/*/monitor.py") for argument in arguments[1:3])
            if is_monitor and any(session_name in argument for argument in arguments):
                return parse_autoscaler_limits(_read_monitor_config(process))
    return parse_autoscaler_limits(_fetch_kuberay_config())


def _read_monitor_config(monitor: psutil.Process) -> dict[str, Any]:
    """Returns the cluster file that `monitor` was started with, or {} if the cluster does not autoscale."""
    for argument in monitor.cmdline():
        if argument.startswith(CONFIG_OPTION):
            path = Path(argument.removeprefix(CONFIG_OPTION))
            if path.parts[0] == "~":
                path = Path(monitor.environ().get("HOME", "~"), *path.parts[1:]).expanduser()
            path = path if path.is_absolute() else monitor.cwd() / path
            try:
                return yaml.safe_load(path.read_text()) or {}
            except (OSError, yaml.YAMLError) as error:
                raise InputError(f"cannot read the autoscaler's configuration {path} on the head: {error}") from error
    return {}


def _fetch_kuberay_config() -> dict[str, Any]:
    """Returns the equivalent cluster file under KubeRay, whose autoscaler is in another container, and otherwise {}."""
    if "RAY_CLUSTER_NAME" not in os.environ or not KUBERNETES_NAMESPACE_FILE.exists():
        return {}
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    try:
        return AutoscalingConfigProducer(
            os.environ["RAY_CLUSTER_NAME"], KUBERNETES_NAMESPACE_FILE.read_text().strip()
        )()
    except OSError:  # includes HTTP 403: only the head of an autoscaling cluster may read its RayCluster resource
        return {}
