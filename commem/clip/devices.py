"""Device selection, with a diagnostic if this torch build cannot use the machine's NVIDIA GPU."""

import os
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

from commem.errors import InputError
from commem.lazy import torch

CUDA_12_BACKEND = "cu126"  # supports NVIDIA drivers 525 and later, and GPUs from Maxwell to Hopper
CUDA_12_TORCH_REQUIREMENT = "torch<2.15"  # later releases have no CUDA 12 build


class UnusableGpuError(InputError):
    """The machine has a GPU that this build of torch cannot use."""


def choose_device(device: "str | torch.device | None") -> "torch.device":
    """Returns `device`, by default CUDA if there is a GPU. Raises `UnusableGpuError` if torch cannot use the GPU."""
    try:
        selected = torch.device(device or "cuda")
    except RuntimeError as error:
        raise InputError(f"device '{device}' is invalid; use cpu or cuda.") from error
    if selected.type != "cuda":
        return selected
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:  # torch warns with the cause
        is_available = torch.cuda.is_available()
    if is_available and (selected.index or 0) < torch.cuda.device_count():
        _check_architecture(selected)
        return selected
    if not is_available and (gpu_name := _find_visible_gpu()):
        reason = str(caught_warnings[0].message) if caught_warnings else "CUDA initialization failed"
        raise _make_unusable_gpu_error(gpu_name, reason if torch.version.cuda else "it was built without CUDA")
    if device:
        raise InputError(f"torch finds no device '{selected}' on this machine; use cpu.")
    return torch.device("cpu")


def get_default_precision(cuda: bool) -> str:
    return "float16" if cuda else "float32"


def has_gpu_driver() -> bool:
    """Returns True if a GPU driver is present, without importing torch.

    A container may have a driver but no nvidia-smi. /dev/kfd is AMD's driver.
    """
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd")) or bool(_find_visible_gpu())


def query_free_memory() -> list[int]:
    """Returns the free bytes of each GPU. Uses nvidia-smi, because torch would create a CUDA context on every GPU."""
    torch.cuda.empty_cache()
    matches = re.findall(r"^GPU-(\S+), (\d+)$", _query_nvidia_smi("uuid,memory.free"), re.MULTILINE)
    free_bytes = {uuid: int(megabytes) * 2**20 for uuid, megabytes in matches}
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [min(gpu.total_memory, free_bytes.get(str(getattr(gpu, "uuid", "")), gpu.total_memory)) for gpu in gpus]


def _query_nvidia_smi(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _check_architecture(device: "torch.device") -> None:
    """Raises `UnusableGpuError` if torch has no code for the compute capability of `device`.

    Machine code (sm) runs on later GPUs of the same major version, and PTX (compute) on any later GPU.
    """
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # an AMD build, for example
        return
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch's warning duplicates the error
            major, minor = torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        if "driver" not in str(error):
            raise
        raise _make_unusable_gpu_error(_find_visible_gpu() or "the GPU", str(error)) from error
    if not any(
        int(version) <= 10 * major + minor and (code_type == "compute" or int(version) // 10 == major)
        for code_type, version in targets
    ):
        raise _make_unusable_gpu_error(
            torch.cuda.get_device_name(device), f"it has no code for compute capability {major}.{minor}"
        )


def _find_visible_gpu() -> str | None:
    """Returns the name of the first visible GPU from nvidia-smi, since torch may detect none.

    CUDA ignores CUDA_VISIBLE_DEVICES from its first invalid entry on, so only the first entry is checked.
    """
    output = _query_nvidia_smi("index,uuid,driver_version,name")
    entry = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    for index, uuid, driver, name in re.findall(r"^(\d+), (\S+), (\S+), (.+)$", output, re.MULTILINE):
        if entry == index or entry.startswith("MIG-") or (entry.startswith("GPU-") and uuid.startswith(entry)):
            return f"{name} (driver {driver})"
    return None


def _make_unusable_gpu_error(gpu_name: str, reason: str) -> InputError:
    reason = re.split(r"\. |\n| \(Triggered", reason)[0].rstrip(".")  # drops torch's advice
    install_command = (
        f"uv pip install --python {shlex.quote(sys.executable)} --torch-backend={CUDA_12_BACKEND} "
        "--reinstall-package=torch --reinstall-package=torchvision "
        f"{shlex.quote(CUDA_12_TORCH_REQUIREMENT)} torchvision"
    )
    return UnusableGpuError(
        f"torch {torch.version.__version__} cannot use {gpu_name}: {reason}. For a GPU no newer than the H100, install "
        f"the build for CUDA 12: `{install_command}`. PyTorch's Previous Versions page has the pip command. "
        'To run on the CPU instead, pass --device cpu, or device="cpu" in Python.'
    )
