"""Eq. 12 for BatchNorm, with the residual and ReLU that follow it, on tensors [B, pixels, channels] of B runs.

Scale and shift [B, channels] stay in float32, because a step of 1e-6 would be lost to rounding in float16.
"""

import torch
from torch import Tensor


def standardize_channels(x: Tensor, eps: float) -> Tensor:
    """Standardizes each run's channels in place to mean 0 and variance 1, and returns 1 / std [B, channels]."""
    variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), 1, correction=0, keepdim=True)
    gain = (variance + eps).rsqrt()
    torch.addcmul(-mean * gain, x, gain, out=x)
    return gain[:, 0]


def forward(
    x: Tensor, scale: Tensor, shift: Tensor, residual: Tensor | None, relu: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output, `x` in the backward `dtype`, and the mask of positive ReLU inputs. May overwrite `x`."""
    y = torch.addcmul(shift[:, None], x, scale[:, None], out=torch.empty_like(x))
    if residual is not None:
        y += residual
    return (y.relu_(), x.to(dtype), y > 0) if relu else (y, x.to(dtype), None)


def backward(gradient: Tensor, scale: Tensor, standardized: Tensor, relu_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the gradients of scale and shift.

    Overwrites `gradient` with the gradient of the residual, and `standardized` with the gradient of x.
    """
    if relu_mask is not None:
        gradient *= relu_mask
    d_scale = standardized.mul_(gradient).sum(1, dtype=scale.dtype)
    torch.mul(gradient, scale[:, None], out=standardized)
    return d_scale, gradient.sum(1, dtype=scale.dtype)
