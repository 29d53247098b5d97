"""Determines whether a CUDA error was caused by the GPU or by the run."""

import gc
import os
import re
import socket

import torch

from harness.execution.planner import GB, PROCESS_OVERHEAD_BYTES, USABLE_GPU_FRACTION

CUDA_ERROR_PATTERN = re.compile("out of memory|cuda|cublas|cudnn|find an engine", re.IGNORECASE)


def is_cuda_error(error: Exception, device: str | None) -> bool:
    is_on_gpu = device != "cpu" and torch.cuda.is_available()
    return is_on_gpu and isinstance(error, RuntimeError) and bool(CUDA_ERROR_PATTERN.search(str(error)))


def describe_memory_shortage(device: str | None, planned_bytes: int) -> str:
    """Returns a message if other processes leave less than `planned_bytes` on `device`, and otherwise "".

    Raises RuntimeError if the CUDA context of this process is no longer usable.
    """
    torch.cuda.synchronize(device)
    release_gpu_memory()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    available_bytes = PROCESS_OVERHEAD_BYTES + free_bytes + torch.cuda.memory_reserved(device)
    has_shortage = available_bytes < min(planned_bytes, USABLE_GPU_FRACTION * total_bytes)
    return f"other processes leave {free_bytes / GB:.1f} of its {total_bytes / GB:.1f} GB free" * has_shortage


def release_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def get_gpu_name(device: str | None) -> str:
    """Returns a name with the host's index of `device`. Under Ray, the index within a worker is always 0."""
    index, visible_devices = torch.device(device or "cuda").index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"GPU {visible_devices.split(',')[index] if visible_devices else index} of {socket.gethostname()}"
