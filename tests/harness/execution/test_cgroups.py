"""CPU and memory limits of containers, on fake /proc and cgroup files."""

import os

import psutil
import pytest

from commem import InputError
from harness.execution import cgroups
from harness.execution.resources import count_cores, get_memory_bytes

GIB = 2**30
V2_MOUNT = "30 25 0:26 / {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1_MOUNTS = (
    "31 25 0:27 {cgroup} {{root}}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {cgroup} {{root}}/memory rw - cgroup cgroup rw,memory\n"
    "33 25 0:29 / {{root}}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_CGROUPS = "4:memory:/docker/a\n3:cpuset:/other\n2:cpu,cpuacct:/docker/a\n0::/\n"


def build_v1_files(directory, quota, memory_limit):
    return {
        f"cpu/{directory}/cpu.cfs_quota_us": quota,
        f"cpu/{directory}/cpu.cfs_period_us": 100000,
        f"memory/{directory}/memory.limit_in_bytes": memory_limit,
    }


@pytest.fixture
def write_cgroups(monkeypatch, tmp_path):
    """Simulates a host with 32 cores and 256 GiB."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    host_memory = psutil.virtual_memory()._replace(total=256 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(range(32)), raising=False)
    monkeypatch.setattr(cgroups, "PROC_DIRECTORY", tmp_path)

    def write_files(cgroup_text, mount_text, files):
        for name, content in (files | {"cgroup": cgroup_text, "mountinfo": mount_text.format(root=tmp_path)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n" if name in files else content)

    return write_files


@pytest.mark.parametrize(
    ("cgroup_text", "mount_text", "files", "expected"),
    [
        pytest.param("", "", {}, (32, 256), id="no cgroups"),
        pytest.param("0::/\n", V2_MOUNT, {"cpu.max": "max 100000", "memory.max": "max"}, (32, 256), id="v2 unlimited"),
        pytest.param("0::/\n", V2_MOUNT, {"cpu.max": "250000 100000", "memory.max": 8 * GIB}, (2, 8), id="v2 Docker"),
        pytest.param("0::/\n", V2_MOUNT, {"cpu.max": "50000 100000", "memory.high": GIB}, (1, 1), id="half a core"),
        pytest.param(
            "0::/pod/container\n",
            V2_MOUNT,
            {"pod/memory.max": 4 * GIB, "pod/container/memory.max": "max", "pod/container/cpu.max": "300000 100000"},
            (3, 4),
            id="v2 limit on an ancestor",
        ),
        pytest.param(
            V1_CGROUPS, V1_MOUNTS.format(cgroup="/docker/a"), build_v1_files(".", 400000, GIB), (4, 1), id="v1 Docker"
        ),
        pytest.param(
            V1_CGROUPS, V1_MOUNTS.format(cgroup="/"), build_v1_files("docker/a", 200000, GIB), (2, 1), id="v1 host"
        ),
        pytest.param(
            V1_CGROUPS,
            V1_MOUNTS.format(cgroup="/"),
            build_v1_files(".", -1, 2**63 - 4096),
            (32, 256),
            id="v1 unlimited",
        ),
    ],
)
def test_cores_and_memory_are_the_cgroup_limits(write_cgroups, cgroup_text, mount_text, files, expected):
    write_cgroups(cgroup_text, mount_text, files)
    assert (count_cores(), get_memory_bytes() / GIB) == expected


def test_a_run_over_the_cgroup_memory_limit_is_rejected_without_ray(write_cgroups, run_in_process):
    write_cgroups("0::/\n", V2_MOUNT, {"memory.max": GIB // 2})
    with pytest.raises(InputError, match=r"a worker has 0\.4 GB"):
        run_in_process("sweep", "lr_ablation --limit 2")
