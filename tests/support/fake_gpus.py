"""Fake NVIDIA GPUs that compute on the CPU. Flag files in a directory inject their failures."""

import os
import types
from pathlib import Path

import pytest
import torch

from commem.clip import devices
from commem.clip.backbone import Backbone
from harness.execution import worker
from harness.execution.planner import GB
from tests.support.probe_methods import Probe, is_in_method_check

STICKY_CUDA_ERROR = (
    "CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be asynchronously reported"
)


def install_fake_gpus(monkeypatch, flag_directory, gpu_count=1, model_name="RTX 3090", total_bytes=24 * GB):
    """Patches torch.cuda in this process. Flag files in `flag_directory` inject failures.

    `full0` exhausts the memory of GPU 0, `sticky0` gives it a sticky CUDA error, and `asserted` gives all GPUs one.
    """

    def has_flag(flag_name, device):
        gpu_index = os.environ.get("CUDA_VISIBLE_DEVICES") or torch.device(device or "cuda").index or 0
        return (flag_directory / f"{flag_name}{gpu_index}").exists()

    def synchronize(device=None):
        if has_flag("sticky", device) or (flag_directory / "asserted").exists():
            raise RuntimeError(STICKY_CUDA_ERROR)

    def load_backbone(weights, device, precision):
        synchronize(device)
        if has_flag("full", device):
            raise torch.OutOfMemoryError("CUDA out of memory")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            return Backbone(weights, "cpu", precision)

    mocks = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: gpu_count,
        "get_arch_list": list,
        "get_device_name": lambda index: model_name,
        "get_device_properties": lambda index: types.SimpleNamespace(uuid=f"u{index}", total_memory=total_bytes),
        "synchronize": synchronize,
        "mem_get_info": lambda device: (GB // 5 if has_flag("full", device) else total_bytes - GB, total_bytes),
        "memory_reserved": lambda device: 0,
    }
    for function_name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, function_name, mock)
    monkeypatch.setattr(devices, "_query_nvidia_smi", lambda fields: f"0, GPU-u0, 580.1, {model_name}\n")
    monkeypatch.setattr(worker, "Backbone", load_backbone)


class FakeGpuProbe(Probe):
    """A probe whose run with k=2 can raise CUDA errors. If FAKE_GPU_DIRECTORY is set, importing it installs a GPU."""

    def learn(self, f):
        if not is_in_method_check() and any(config.k == 2 for config in self.configs):
            if (self.directory / "k2_asserts").exists():
                (self.directory / "asserted").touch()
                raise RuntimeError("CUDA error: device-side assert triggered")
            if (self.directory / "k2_too_large").exists():
                raise torch.OutOfMemoryError("CUDA out of memory")
        return super().learn(f)


if "FAKE_GPU_DIRECTORY" in os.environ:
    install_fake_gpus(pytest.MonkeyPatch(), Path(os.environ["FAKE_GPU_DIRECTORY"]))
