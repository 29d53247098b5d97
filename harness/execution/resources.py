"""Execution options. Only the device type affects a run's id: see `distributed/target_devices.py`."""

import os
from typing import Annotated, Literal, Self

import psutil
from pydantic import Field, model_validator

from commem.errors import InputError
from harness.environment import check_platform
from harness.execution import cgroups
from harness.validation import InputModel, Lowercase

ResourceCount = Annotated[int, Field(ge=1, le=4096)]


class Resources(InputModel, frozen=True):
    address: str | None = None  # of a Ray cluster
    no_ray: bool = False
    device: Annotated[Literal["cpu", "cuda"], Lowercase] | None = None
    workers: ResourceCount | None = None
    cpus: ResourceCount | None = None  # per worker; the default reserves 1, and on a private Ray also uses idle cores
    streams_per_gpu: ResourceCount | None = None
    population: ResourceCount | None = None
    checkpoint_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 60.0
    gpu_memory: Annotated[float, Field(gt=0, le=4096, allow_inf_nan=False)] | None = None  # in GB, for --dry-run

    @model_validator(mode="after")
    def _check_platform_and_options(self) -> Self:
        check_platform()
        if self.no_ray and self.address:
            raise InputError("--no-ray and --address cannot be combined.")
        if self.gpu_memory and self.device == "cpu":
            raise InputError("--gpu-memory plans for a GPU, so it cannot be combined with --device cpu.")
        return self


def count_cores() -> int:
    """Returns the number of physical cores available to this process. SLURM's allocation applies even if unenforced."""
    process = psutil.Process()
    limits = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 0, psutil.cpu_count(logical=False)]
    limits += [cgroups.read_cpu_limit(), _read_slurm_variable("CPUS_PER_TASK") or _read_slurm_variable("CPUS_ON_NODE")]
    return min(filter(None, limits), default=1)


def get_memory_bytes() -> int:
    """Returns the minimum of the machine's memory, the cgroup's limit and SLURM's allocation."""
    per_cpu_total = _read_slurm_variable("MEM_PER_CPU") * _read_slurm_variable("CPUS_ON_NODE")
    slurm_bytes = (_read_slurm_variable("MEM_PER_NODE") or per_cpu_total) * 2**20
    return min(filter(None, [psutil.virtual_memory().total, cgroups.read_memory_limit(), slurm_bytes]))


def is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def _read_slurm_variable(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0)
