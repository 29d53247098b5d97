"""The cluster files' setup commands, with real virtual environments and pip, and a local index of stub wheels."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from tests.support.commands import PROJECT_ROOT

BUILD_BACKEND = """
import shutil
def build_editable(wheel_directory, *arguments, **options):
    return shutil.copy("stub-1-py3-none-any.whl", wheel_directory).rpartition("/")[2]
"""


def write_wheel(directory, name, version, metadata=""):
    directory.mkdir(exist_ok=True)
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        prefix = f"{name}-{version}.dist-info"
        wheel.writestr(f"{prefix}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}")
        wheel.writestr(f"{prefix}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{prefix}/RECORD", "")


def read_cluster_config(name):
    return yaml.safe_load((PROJECT_ROOT / f"harness/cluster/{name}.yaml").read_text())


def run_node_setup(home, role):
    """Runs ssh.yaml's setup commands for `role` with `home` as HOME, and returns the completed process."""
    project = home / "commem-harness"
    shutil.copytree(PROJECT_ROOT / "harness/cluster", project / "harness/cluster")
    (project / ".python-version").write_text("{}.{}\n".format(*sys.version_info))
    (project / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="stub"\nbackend-path=["."]\n')
    (project / "stub.py").write_text(BUILD_BACKEND)
    write_wheel(project, "stub", 1, "Provides-Extra: cluster\nRequires-Dist: ray\n")
    search_path = os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), os.defpath])
    environment = {"HOME": str(home), "PATH": search_path, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
    environment |= {"PIP_FIND_LINKS": str(home.parent / "index"), "PIP_NO_COMPILE": "1"}
    config = read_cluster_config("ssh")
    script = "\n".join(config["setup_commands"] + config[f"{role}_setup_commands"])
    return subprocess.run(["bash", "-ec", script], env=environment, cwd=home, capture_output=True, text=True)


def test_worker_installs_head_ray_version_despite_newer_release(tmp_path):
    write_wheel(tmp_path / "index", "ray", "2.61.0")
    result = run_node_setup(tmp_path / "head", "head")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "head/commem-versions/python.txt").read_text().strip() == platform.python_version()
    write_wheel(tmp_path / "index", "ray", "2.61.1")
    for path in read_cluster_config("ssh")["cluster_synced_files"]:
        shutil.copytree(*(tmp_path / role / path.removeprefix("~/") for role in ("head", "worker")))
    result = run_node_setup(tmp_path / "worker", "worker")
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.glob("worker/commem-venv/lib/*/*/ray-*")] == ["ray-2.61.0.dist-info"]


def test_worker_requests_head_python_patch_version(tmp_path):
    head_version = "{}.{}.99".format(*sys.version_info)
    for name in ("bin", "commem-versions", "commem-venv/bin"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "commem-venv/bin/python").symlink_to(sys.executable)
    (tmp_path / "commem-versions/python.txt").write_text(head_version)
    (tmp_path / "bin/uv").write_text('#!/bin/sh\necho "$@"\nexit 7\n')  # a failed download
    (tmp_path / "bin/uv").chmod(0o755)
    result = run_node_setup(tmp_path, "worker")
    assert (result.returncode, result.stdout.split()) == (7, ["python", "install", "--no-bin", head_version])
    assert not (tmp_path / "commem-venv").exists()


@pytest.mark.parametrize("role", ["head", "worker"])
def test_aws_setup_commands_match_ssh_setup_commands(role):
    aws_config, ssh_config = read_cluster_config("aws"), read_cluster_config("ssh")
    key = f"{role}_setup_commands"
    assert aws_config[key] == [f"{command} boto3" for command in ssh_config[key]]
    assert aws_config["cluster_synced_files"] == ssh_config["cluster_synced_files"]


def test_the_required_ray_leaves_gpus_visible_to_tasks_that_request_none():
    """Nodes are inspected by such tasks. Ray 2.55 sets CUDA_VISIBLE_DEVICES to an empty string in them."""
    dependencies = map(
        Requirement, tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    specifier = next(requirement.specifier for requirement in dependencies if requirement.name == "ray")
    oldest_version = (PROJECT_ROOT / ".ci/oldest.txt").read_text().partition("ray==")[2].split()[0]
    assert "2.55.1" not in specifier and oldest_version in specifier
