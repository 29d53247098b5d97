"""Tests for GPUs that this torch build cannot use, and for the caller's backend settings. No GPU is required."""

import subprocess
import types
import warnings

import pytest
import torch
from PIL import Image

from commem import Classifier, InputError
from commem.clip.devices import choose_device
from commem.clip.encoders.base import use_deterministic_convolutions

OLD_DRIVER_MESSAGE = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver."
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
GPU_FAILURES = {
    "driver on your system is too old": {"initializes": False},
    "built without CUDA": {"initializes": False, "cuda": None},
    "no code for compute capability 7.0": {"capability": (7, 0)},
    r"too old \(found version 12020\). For": {"capability": RuntimeError(OLD_DRIVER_MESSAGE)},
}


@pytest.fixture
def fake_machine(monkeypatch):
    def return_or_raise(value):
        if isinstance(value, Exception):
            raise value
        return value

    def configure_machine(
        initializes=True,
        cuda="13.0",
        capability=(8, 6),
        architectures=CUDA_13_ARCHITECTURES,
        smi_output="0, GPU-ab12, 535.1, Tesla V100\n",
    ):
        def is_available():
            if cuda and not initializes:
                warnings.warn(f"CUDA initialization: {OLD_DRIVER_MESSAGE}", stacklevel=1)
            return initializes

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(
            subprocess, "run", lambda *_, **__: types.SimpleNamespace(stdout=return_or_raise(smi_output))
        )
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(
            torch.cuda, "device_count", lambda: 1
        )  # the driver's count, even if CUDA initialization fails
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: return_or_raise(capability))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")

    with warnings.catch_warnings(action="error"):
        yield configure_machine


@pytest.mark.parametrize("requested_device", [None, "cuda", "cuda:0"])
@pytest.mark.parametrize("reason", GPU_FAILURES)
def test_unusable_gpu_error_gives_cause_and_fix(fake_machine, reason, requested_device):
    fake_machine(**GPU_FAILURES[reason])
    with pytest.raises(InputError, match=f"Tesla V100.*{reason}.*--torch-backend=cu12.*'torch<2.15'.*--device cpu"):
        choose_device(requested_device)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("visible_devices", "is_hidden"),
    [("", True), ("-1", True), ("NoDevFiles", True), ("3,0", True), ("0,3", False), ("GPU-ab", False)],
)
def test_hidden_gpu_is_ignored_without_warning(fake_machine, monkeypatch, visible_devices, is_hidden):
    fake_machine(initializes=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    if is_hidden:
        assert choose_device(None).type == "cpu"
    else:
        with pytest.raises(InputError, match="driver 535"):
            choose_device(None)


@pytest.mark.parametrize(
    "smi_output", [FileNotFoundError(), subprocess.CalledProcessError(6, ""), "No devices were found"]
)
def test_machine_without_gpu_uses_cpu(fake_machine, smi_output):
    fake_machine(initializes=False, smi_output=smi_output)
    assert choose_device(None).type == "cpu"
    with pytest.raises(InputError, match="finds no device"):
        choose_device("cuda")


@pytest.mark.parametrize(
    "gpu_options", [{}, {"capability": (8, 9)}, {"capability": (13, 0)}, {"architectures": ["gfx90a"]}], ids=str
)
def test_usable_gpu_is_selected(fake_machine, gpu_options):
    fake_machine(**gpu_options)
    assert choose_device(None).type == "cuda"
    with pytest.raises(InputError, match="finds no device"):
        choose_device("cuda:1")


def read_backend_settings():
    """Returns each level's precision, also after top-level changes, which only the unset levels inherit."""
    backends, cudnn, values = torch.backends, torch.backends.cudnn, []
    top_level_precision = backends.fp32_precision
    for backends.fp32_precision in ("ieee", "tf32", top_level_precision):
        values += [level.fp32_precision for level in (backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul)]
    return values, cudnn.enabled, cudnn.deterministic, cudnn.benchmark


@pytest.fixture
def cudnn():
    yield (cudnn := torch.backends.cudnn)
    torch.backends.fp32_precision = cudnn.fp32_precision = "none"
    cudnn.allow_tf32, cudnn.benchmark = True, False


def test_caller_backend_settings_are_restored(tiny_backbones, cudnn):
    backends, classifier = torch.backends, Classifier(["cat", "dog"], backbone=tiny_backbones["resnet"], device="cpu")
    for target, name, value in [
        (cudnn, "benchmark", True),
        (backends, "fp32_precision", "tf32"),
        (backends, "fp32_precision", "ieee"),
        (cudnn, "fp32_precision", "tf32"),
        (cudnn.conv, "fp32_precision", "ieee"),
        (cudnn.conv, "fp32_precision", "tf32"),
        (cudnn, "allow_tf32", False),
        (cudnn, "allow_tf32", True),
    ]:
        setattr(target, name, value)
        expected = read_backend_settings()
        with pytest.raises(KeyError), use_deterministic_convolutions():
            assert (cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark) == ("ieee", True, False)
            raise KeyError
        assert classifier.predict(Image.new("RGB", (40, 40))).index in (0, 1)
        assert read_backend_settings() == expected, (target, name, value)
