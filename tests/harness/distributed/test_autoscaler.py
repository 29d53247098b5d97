"""Planning for, and requesting, the nodes of an autoscaling cluster."""

import json

import pytest
import yaml

from harness.distributed import nodes
from harness.distributed.autoscaler import parse_autoscaler_limits
from harness.execution.resources import Resources
from harness.experiment.builder import build_experiment
from tests.support.commands import PROJECT_ROOT, read_probe_log, read_runs, start_command, wait_for_exit, wait_until
from tests.support.ray_cluster import RayCluster, requires_loopback_only


def read_aws_config():
    return yaml.safe_load((PROJECT_ROOT / "harness/cluster/aws.yaml").read_text())


@requires_loopback_only
def test_a_sweep_scales_the_real_autoscaler_up_from_zero_workers(probe_space, tiny_backbones, tmp_path):
    aws_node_types = read_aws_config()["available_node_types"]
    worker_type = aws_node_types["gpu_spot"] | {"max_workers": 2, "node_config": {}}
    assert worker_type["min_workers"] == 0
    worker_type["resources"] |= {"CPU": 1, "object_store_memory": 100_000_000}
    node_types = {"ray.head.default": aws_node_types["head"] | {"node_config": {}}, "gpu_spot": worker_type}
    (tmp_path / "slow").touch()
    with RayCluster(node_types=node_types) as cluster:
        arguments = probe_space, "--address", cluster.address, "--backbones", tiny_backbones["vit"]
        arguments += "--out", tmp_path / "out"
        options = "--limit 64 --set pause=2 --seeds 0,1 --population 6"
        driver = start_command("sweep", *arguments, options, env=cluster.env, write_report=False)
        try:
            wait_until(
                lambda: len({step["node"] for step in read_probe_log(tmp_path)}) == 2 or driver.poll() is not None, 300
            )
            (tmp_path / "slow").unlink()
            assert "2 GPUs, up to 1 stream on each" in wait_for_exit(driver)[0]
        finally:
            driver.kill()
        invalid_driver = start_command("sweep", *arguments, "--seeds 2 --cpus 2 --device cuda", env=cluster.env)
        assert "--cpus 2 cannot be met" in wait_for_exit(invalid_driver, 2)[1]
    assert len({step["node"] for step in read_probe_log(tmp_path)}) == 2
    assert read_runs(tmp_path / "out")["status"].tolist() == ["ok"] * 12


@pytest.mark.parametrize(
    ("head_gpu_count", "max_workers", "node_types", "expected_gpu_count"),
    [
        (0, 257, [(1, 257)], 257),
        (0, 256, [(1, None)], 256),  # a node type without max_workers takes the global one
        (0, 3, [(1, 8)], 3),
        (0, 3, [(1, 8), (4, 2), (0, 8)], 9),  # the global max_workers applies across node types
        (2, 2, [(1, 2), (8, 0)], 4),
    ],
)
def test_the_plan_counts_every_gpu_within_the_limits(
    monkeypatch, tiny_backbones, head_gpu_count, max_workers, node_types, expected_gpu_count
):
    head_resources = {"CPU": 8, "GPU": head_gpu_count, nodes.HEAD_RESOURCE: 1}
    available_node_types = {"head": {"resources": head_resources}}
    for index, (gpu_count, worker_count) in enumerate(node_types):
        limit = {} if worker_count is None else {"max_workers": worker_count}
        available_node_types[f"worker{index}"] = {"resources": {"CPU": 8, "GPU": gpu_count}, **limit}
    config = {"max_workers": max_workers, "head_node_type": "head", "available_node_types": available_node_types}
    monkeypatch.setattr(nodes, "_fetch_autoscaler_limits", lambda: parse_autoscaler_limits(config))
    monkeypatch.setattr(nodes.ray, "nodes", lambda: [{"Alive": True, "NodeID": "0", "Resources": head_resources}])
    monkeypatch.setattr(nodes, "_check_nodes", lambda *arguments: [])
    ((run, _), *_) = build_experiment(
        "lr_ablation", lambda with_model_names: "cuda", backbones=[tiny_backbones["vit"]], limit=2
    ).estimate_runs()
    actor_resources = nodes.ActorResources([run], Resources(), is_private=False)
    assert actor_resources.hardware.device_count == actor_resources.count_available_actors() == expected_gpu_count


def test_the_iam_policy_lets_the_head_pass_the_role_of_the_workers():
    from ray.autoscaler._private.aws.config import DEFAULT_RAY_IAM_ROLE, DEFAULT_RAY_INSTANCE_PROFILE

    worker_config = read_aws_config()["available_node_types"]["gpu_spot"]["node_config"]
    assert worker_config["IamInstanceProfile"] == {"Name": DEFAULT_RAY_INSTANCE_PROFILE}
    comments = (PROJECT_ROOT / "harness/cluster/aws.yaml").read_text()
    assert f"aws iam put-role-policy --role-name {DEFAULT_RAY_IAM_ROLE} " in comments
    (statement,) = json.loads((PROJECT_ROOT / comments.partition("file://")[2].split()[0]).read_text())["Statement"]
    assert (statement["Effect"], statement["Action"]) == ("Allow", "iam:PassRole")
    assert statement["Resource"] == f"arn:aws:iam::*:role/{DEFAULT_RAY_IAM_ROLE}"
