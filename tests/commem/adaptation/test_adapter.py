import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commem import ComMem, Config, ops
from commem.adaptation.adapter import Adapter
from commem.clip.encoders import build_image_encoder, fused, scale_shift
from commem.clip.encoders.layers import OneQueryAttention, PassDtypes
from commem.methods.commem import BACKWARD_VIEWS
from tests.support.reference_commem import LiteralComMem
from tests.support.towers import ADAPTING_CONFIG, TOWER_TYPES, make_tower_and_inputs, run_stream


@pytest.mark.parametrize(("tower_type", "step_count"), [("resnet", 50), ("vit", 50), ("pooled", 20)])
def test_population_matches_reference_with_encoder_adaptation(tiny_backbones, tower_type, step_count):
    tower, text, images = make_tower_and_inputs(tiny_backbones[tower_type], step_count, views=3)
    population = [
        ADAPTING_CONFIG,
        dataclasses.replace(ADAPTING_CONFIG, reset_norms=True),
        dataclasses.replace(ADAPTING_CONFIG, lr_n=0),
    ]
    method = ComMem(text, population)
    actual = run_stream(Adapter(build_image_encoder(tower, torch.float64), method), images)
    assert method.replacements[0].any() and method.consolidations[0].any()  # the stream triggers both updates
    for run_index, config in enumerate(population):
        compared_steps = step_count if run_index == 0 else 20
        expected = run_stream(LiteralComMem(text, config, tower), images[:compared_steps])
        torch.testing.assert_close(actual[:compared_steps, run_index], expected, rtol=0, atol=1e-8)
    assert min((actual[:, a] - actual[:, b]).abs().max() for a, b in [(0, 1), (0, 2), (1, 2)]) > 1e-3


@pytest.mark.parametrize("tower_type", TOWER_TYPES)
@pytest.mark.parametrize(
    ("dtypes", "feature_tolerance", "gradient_tolerance"),
    [([torch.float32], 1e-4, 1e-4), ([torch.float32, torch.bfloat16], 1e-4, 0.02), ([torch.float16], 0.15, 0.15)],
)
def test_features_and_gradients_match_reference_at_reduced_precision(
    tiny_backbones, tower_type, dtypes, feature_tolerance, gradient_tolerance
):
    if torch.bfloat16 in dtypes and not ops.CPU.has_bfloat16:
        pytest.skip("requires a CPU with bfloat16")
    tower, text, images = make_tower_and_inputs(tiny_backbones[tower_type], 1, views=2, dtype=torch.float32)
    adapter = Adapter(build_image_encoder(tower, *dtypes), ComMem(text, [ADAPTING_CONFIG, ADAPTING_CONFIG]))
    expected = tower(images[0])
    assert (adapter.encoder(images[0]) - expected).norm() < feature_tolerance * expected.norm()

    reference = LiteralComMem(text, ADAPTING_CONFIG, tower)
    reference.step(images[0])
    adapter.step(images[0])
    momentum = torch.cat([reference.optimizer.state[parameter]["exp_avg"] for parameter in reference.norms])
    assert adapter.optimizer.momentum.dtype == torch.float32
    assert (adapter.optimizer.momentum[1] - momentum).norm() < gradient_tolerance * momentum.norm()


@pytest.mark.parametrize("tower_type", TOWER_TYPES)
def test_only_views_with_the_largest_gradients_get_a_backward_pass(tiny_backbones, tower_type):
    tower, text, images = make_tower_and_inputs(tiny_backbones[tower_type], 4, views=3 * BACKWARD_VIEWS)
    population = [dataclasses.replace(ADAPTING_CONFIG, tau_e=tau_e) for tau_e in (0.01, 10)]
    actual = run_stream(Adapter(build_image_encoder(tower, torch.float64), ComMem(text, population)), images)
    for run_index, config in enumerate(population):
        expected = run_stream(LiteralComMem(text, config, tower), images)
        torch.testing.assert_close(actual[:, run_index], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("tower_type", TOWER_TYPES)
def test_diverged_encoder_does_not_affect_other_runs(tiny_backbones, tower_type):
    tower, text, images = make_tower_and_inputs(tiny_backbones[tower_type], 6, views=1, dtype=torch.float32)
    encoder = build_image_encoder(tower, torch.float32)
    logits = run_stream(Adapter(encoder, ComMem(text, [ADAPTING_CONFIG, Config(lr_n=1e38)])), images)
    assert not logits[-1, 1].isfinite().any()
    torch.testing.assert_close(logits[:, :1], run_stream(Adapter(encoder, ComMem(text, [ADAPTING_CONFIG])), images))


@given(st.tuples(*[st.integers(1, 37)] * 3), st.booleans(), st.booleans(), st.sampled_from([0, 1]))
def test_both_scale_shift_kernels_match_autograd(shape, has_residual, has_relu, is_bfloat16):
    torch.manual_seed(0)
    x, residual_input, gradient = torch.randn(3, *shape)
    scale, shift = torch.randn(2, shape[0], shape[2])
    leaves = [tensor.clone().requires_grad_() for tensor in (x, residual_input, scale, shift)]
    y = leaves[0] * leaves[2][:, None] + leaves[3][:, None] + leaves[1] * has_residual
    y = y.relu() if has_relu else y
    expected = torch.autograd.grad(y, leaves, gradient)
    dtype, tolerance = [(torch.float32, 1e-4), (torch.bfloat16, 0.15)][is_bfloat16]
    for kernels in (fused, scale_shift):
        actual, standardized, relu_mask = kernels.forward(
            x.clone(), scale, shift, residual_input if has_residual else None, has_relu, dtype
        )
        torch.testing.assert_close(actual, y)
        d_residual = gradient.to(dtype, copy=True)
        sums = kernels.backward(d_residual, scale, standardized, relu_mask)
        torch.testing.assert_close(
            (standardized, d_residual * has_residual, *sums), expected, rtol=0, atol=tolerance, check_dtype=False
        )


@pytest.mark.parametrize("kernels", [fused, scale_shift])
def test_batch_statistics_are_accurate_on_a_large_batch(kernels):
    x = 5 + torch.rand(2, 400_000, 4, generator=torch.Generator().manual_seed(0))
    variance, mean = torch.var_mean(x.double(), 1, correction=0, keepdim=True)
    expected, gain = (x - mean) / (variance + 1e-5).sqrt(), kernels.standardize_channels(x, 1e-5)
    torch.testing.assert_close(
        (x, gain), (expected, (variance[:, 0] + 1e-5).rsqrt()), rtol=0, atol=1e-5, check_dtype=False
    )


def test_resnet_gradient_matches_reference_when_pooling_drops_an_odd_row(tiny_backbones):
    tower, text, _ = make_tower_and_inputs(tiny_backbones["resnet"], 1, 1)
    views = torch.randn(1, 3, 46, 38, dtype=torch.float64)
    adapter = Adapter(build_image_encoder(tower, torch.float64), ComMem(text, [ADAPTING_CONFIG]))
    reference = LiteralComMem(text, ADAPTING_CONFIG, tower)
    for _ in range(3):
        torch.testing.assert_close(adapter.step(views)[0], reference.step(views), rtol=0, atol=1e-8)


def test_attention_pool_gradient_is_independent_of_thread_count():
    """bfloat16 would amplify a last-bit difference to one in the third significant digit."""
    torch.manual_seed(0)
    weights, tokens = torch.randn(3, 96, 96) / 10, torch.randn(1, 197, 96, requires_grad=True)
    attention = OneQueryAttention(list(weights), list(weights[:, 0]), 12, PassDtypes(torch.float32, torch.float32))
    initial_thread_count, gradients = torch.get_num_threads(), []
    for thread_count in (1, 2, initial_thread_count):
        torch.set_num_threads(thread_count)
        gradients += torch.autograd.grad(attention(tokens).square().sum(), tokens)
    assert torch.equal(*gradients[:2])
