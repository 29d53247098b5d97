"""Frozen layers. Their weights are constant, so they are packed once and only the input gets a gradient."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from commem.ops import can_use_onednn

onednn = torch.ops.mkldnn
NormParameters = tuple[Tensor, Tensor]  # the per-run scale and shift of one norm layer, each [B, channels]
NormLookup = Callable[[Any], NormParameters | None]  # maps a norm layer to its parameters; None if pretrained


class PassDtypes(NamedTuple):
    """The dtypes of the frozen weights and the activations, in the forward and the backward pass."""

    forward: torch.dtype
    backward: torch.dtype


class FrozenLinear:
    """Computes x @ weight.T + bias in `dtype`, and the input gradient in `backward_dtype` (default: `dtype`)."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, backward_dtype: torch.dtype | None = None
    ) -> None:
        self.weight, self.backward_dtype = weight.detach().to(dtype), backward_dtype or dtype
        self.bias = None if bias is None else bias.detach().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.dtype == torch.float16 and x.device.type == "cpu":  # matches a GPU: accumulates in float32, then rounds
            return self._float32_linear(x).half()
        if not can_use_onednn(x):
            return F.linear(x, self.weight, self.bias)
        return _PackedLinear.apply(x, self) if x.requires_grad else self.apply_packed(x)

    def apply_packed(self, x: Tensor) -> Tensor:
        if x.numel() == x.shape[-1]:  # a single vector uses another kernel, which rounds differently
            return self.apply_packed(torch.stack([x, x]))[0]
        return onednn._linear_pointwise(x.contiguous(), self._packed_weight, self.bias, "none", [], "")

    @cached_property
    def _packed_weight(self) -> Tensor:
        return onednn._reorder_linear_weight(self.weight.contiguous(), 256)

    @cached_property
    def _float32_linear(self) -> "FrozenLinear":
        return FrozenLinear(self.weight, self.bias, torch.float32)

    @cached_property
    def transposed(self) -> "FrozenLinear":
        return FrozenLinear(self.weight.T, None, self.backward_dtype)


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.apply_packed(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed.apply_packed(gradient.to(ctx.layer.backward_dtype)), None


def layer_norm(x: Tensor, layer: Any, norm: NormParameters | None) -> Tensor:
    """Applies Eq. 12 for LayerNorm to `x` [B * N, ..., width]. `norm=None` selects the parameters of `layer`."""
    x = x.to(layer.weight.dtype)
    if norm is None:
        return F.layer_norm(x, x.shape[-1:], layer.weight, layer.bias, layer.eps)
    scale, shift = norm
    standardized = F.layer_norm(x, x.shape[-1:], eps=layer.eps).reshape(len(scale), -1, x.shape[-1])
    return (standardized * scale[:, None]).add_(shift[:, None]).view(x.shape)


class OneQueryAttention:
    """Attention for the first token only.

    Keys and values are never materialized: their projections are applied to the query and to the pooled token, so the
    cost is that of one token instead of L.
    """

    def __init__(self, weights: list[Tensor], biases: list[Tensor], head_count: int, precision: PassDtypes) -> None:
        """Takes `weights` and `biases` in query, key, value order. The key bias cancels in the softmax."""
        width, dtype = weights[0].shape[1], precision.forward
        scale = (width // head_count) ** -0.5
        self.query = FrozenLinear(weights[0] * scale, biases[0] * scale, *precision)
        self.key, self.value = (weight.detach().to(dtype).view(head_count, -1, width) for weight in weights[1:])
        self.value_bias = biases[2].detach().to(dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Maps `tokens` [n, L, width] to the attention output [n, width], before the output projection."""
        tokens = tokens.to(self.key.dtype)
        query = self.query(tokens[:, 0]).view(len(tokens), len(self.key), -1)
        projected_query = _matmul_per_head(query, self.key)  # [n, heads, width]
        pooled = torch.bmm(_compute_softmax(torch.bmm(projected_query, tokens.mT)), tokens)
        return _matmul_per_head(pooled, self.value.mT).flatten(1) + self.value_bias


def _compute_softmax(scores: Tensor) -> Tensor:
    """Computes the softmax explicitly on a CPU, where the rounding of torch's gradient depends on the thread count."""
    if scores.device.type != "cpu" or not scores.requires_grad:
        return scores.softmax(-1)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def _matmul_per_head(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies [n, heads, a] by [heads, a, b]; per image on a CPU, so that rounding is independent of n."""
    if x.device.type == "cpu":
        return torch.stack([torch.bmm(image[:, None], weight)[:, 0] for image in x])
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)
