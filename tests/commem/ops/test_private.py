"""If a torch release removes or changes a private operator, the results are unchanged and only speed is lost."""

import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from commem import ComMem, ops
from commem.adaptation.adapter import Adapter
from commem.clip.backbone import Backbone
from commem.ops import private
from tests.support.reference_commem import LiteralComMem
from tests.support.towers import ADAPTING_CONFIG, make_tower_and_inputs, run_stream

ONEDNN_OPERATORS = [
    "_linear_pointwise",
    "_reorder_linear_weight",
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_reorder_convolution_weight",
]
pytestmark = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")),
    reason="requires oneDNN and a CPU with AVX",
)
requires_bfloat16 = pytest.mark.skipif(not private.has_cpu_bfloat16(), reason="requires a CPU with bfloat16")


@pytest.fixture(autouse=True)
def reset_cpu_capabilities(monkeypatch):
    monkeypatch.setattr(ops.CPU, "__dict__", {})


class MissingOperator:
    def __getattr__(self, name):
        raise AttributeError("no such operator")

    def __call__(self, *arguments):
        raise AttributeError("no such operator")


class IncorrectOperator:
    """Calls the real operator with its first argument doubled."""

    def __init__(self, operator):
        self.operator = operator

    def __getattr__(self, overload):
        return IncorrectOperator(getattr(self.operator, overload))

    def __call__(self, first_argument, *arguments):
        return self.operator(2 * first_argument, *arguments)


def break_operator(monkeypatch, owner, name, failure):
    monkeypatch.setattr(
        owner, name, MissingOperator() if failure == "missing" else IncorrectOperator(getattr(owner, name))
    )


def assert_adapter_matches_reference(model_directory):
    tower, text, images = make_tower_and_inputs(model_directory, 2, views=2, dtype=torch.float32)
    actual = run_stream(
        Adapter(Backbone(model_directory, "cpu").image_encoder, ComMem(text, [ADAPTING_CONFIG])), images
    )
    expected = run_stream(LiteralComMem(text, ADAPTING_CONFIG, tower), images)
    torch.testing.assert_close(actual[:, 0], expected, rtol=0, atol=0.02)


def test_probes_pass_under_any_torch_mode_and_have_no_side_effects():
    rng_state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"), torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        counter = FlopCounterMode(display=False)
        with counter:
            assert ops.CPU.has_onednn and ops.CPU.has_bfloat16 == private.has_cpu_bfloat16()
    assert counter.get_total_flops() == 0 and torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("failure", ["missing", "incorrect"])
@pytest.mark.parametrize("name", ONEDNN_OPERATORS)
def test_broken_onednn_operator_falls_back_to_public_operators(tiny_backbones, monkeypatch, name, failure):
    break_operator(monkeypatch, torch.ops.mkldnn, name, failure)
    with pytest.warns(
        RuntimeWarning, match="no such operator" if failure == "missing" else "incorrect result"
    ) as recorded_warnings:
        assert not ops.CPU.has_onednn and not ops.CPU.has_bfloat16
    assert len(recorded_warnings) == 1
    assert_adapter_matches_reference(tiny_backbones["resnet" if "convolution" in name else "vit"])


@requires_bfloat16
@pytest.mark.parametrize("failure", ["missing", "incorrect"])
def test_broken_softmax_gradient_falls_back_to_float32_backward(tiny_backbones, monkeypatch, failure):
    break_operator(monkeypatch, torch, "_softmax_backward_data", failure)
    with pytest.warns(RuntimeWarning, match="bfloat16"):
        assert ops.CPU.has_onednn and not ops.CPU.has_bfloat16
    assert_adapter_matches_reference(tiny_backbones["vit"])


def test_bfloat16_is_disabled_without_a_capability_query(monkeypatch):
    for name in ("get_capabilities", "_is_avx512_bf16_supported"):
        monkeypatch.delattr(torch.cpu, name, raising=False)
    assert ops.CPU.has_onednn and not ops.CPU.has_bfloat16
