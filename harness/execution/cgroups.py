"""The CPU and memory limits of this process's cgroup (v1 or v2), as set by Docker, Kubernetes, systemd or SLURM."""

from collections.abc import Iterator
from pathlib import Path

PROC_DIRECTORY = Path("/proc/self")


def read_cpu_limit() -> int | None:
    """Returns the CPU quota in cores, rounded down to at least 1, or None if there is no quota."""
    limits = []
    for directory in _list_cgroup_directories("cpu"):
        match _read_fields(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # no quota is "max" in v2, and -1 in v1
                limits.append(max(1, int(quota) // int(period)))
    return min(limits, default=None)


def read_memory_limit() -> int | None:
    """Returns the memory limit in bytes, or None if there is none. In v1, no limit reads as about 2**63."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    fields = [field for directory in _list_cgroup_directories("memory") for field in _read_fields(directory, *names)]
    return min((int(field) for field in fields if field.isdigit()), default=None)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup for `controller` and its visible ancestors, whose limits also apply."""
    cgroup_paths = {}
    for line in _read_text(PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read_text(PROC_DIRECTORY / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        filesystem_type, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if filesystem_type in cgroup_paths and (filesystem_type == "cgroup2" or controller in options):
            root, mount_point = mount.split()[3:5]
            cgroup_path = cgroup_paths[filesystem_type]
            relative_path = cgroup_path.relative_to(root) if cgroup_path.is_relative_to(root) else Path()
            yield from (mount_point / ancestor for ancestor in (relative_path, *relative_path.parents))


def _read_fields(directory: Path, *names: str) -> list[str]:
    return [field for name in names for field in _read_text(directory / name).split()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
