"""CPU versions of the functions in `scale_shift.py`, with one or two passes over memory instead of up to five.

Numba compiles them on first use and caches the result on disk. They are single-threaded, because Numba's thread pool
would contend with torch's.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor


def standardize_channels(x: Tensor, eps: float) -> Tensor:
    """Accumulates in float64, because torch's BatchNorm loses three digits on a batch of channels-last images."""
    sums, square_sums = x.new_zeros(2, len(x), x.shape[2], dtype=torch.float64)
    _accumulate_moments(x, sums, square_sums)
    mean = sums / x.shape[1]
    gain = ((square_sums / x.shape[1] - mean.square()).clamp_min(0) + eps).rsqrt().float()
    _center_and_scale(x, mean.float(), gain)
    return gain


def forward(
    x: Tensor, scale: Tensor, shift: Tensor, residual: Tensor | None, relu: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    standardized, relu_mask = torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=torch.bool)
    min_value = 0.0 if relu else -np.inf
    _run_forward_kernel(x, scale.contiguous(), shift.contiguous(), residual, min_value, standardized, relu_mask)
    return x, standardized, relu_mask


def backward(gradient: Tensor, scale: Tensor, standardized: Tensor, relu_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    d_scale, d_shift = scale.new_zeros(2, *scale.shape)
    _run_backward_kernel(gradient, scale.contiguous(), standardized, relu_mask, d_scale, d_shift)
    return d_scale, d_shift


def _compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    compiled: Any = numba.njit(function, nogil=True)
    with contextlib.suppress(RuntimeError):  # no writable cache directory
        compiled.enable_caching()
    return lambda *arguments: compiled(
        *(_to_numpy(value) if isinstance(value, Tensor) else value for value in arguments)
    )


def _to_numpy(x: Tensor) -> np.ndarray:
    """Returns a NumPy view of `x`. NumPy has no bfloat16, so that is viewed as uint16: the high half of a float32."""
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def _decode_element(value: Any) -> Any:
    """Converts an element of a float32 or bfloat16 array to float32."""


@overload(_decode_element)
def _overload_decode_element(value: Any) -> Any:
    def decode_bfloat16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << 16).view(np.float32)

    def identity(value: Any) -> Any:
        return value

    return decode_bfloat16 if value == numba.uint16 else identity


def _encode_element(value: Any, array: Any) -> Any:
    """Rounds the float32 `value` to the element type of `array`."""


@overload(_encode_element)
def _overload_encode_element(value: Any, array: Any) -> Any:
    def encode_bfloat16(value: Any, array: Any) -> Any:
        return np.uint16(np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> 16)

    def identity(value: Any, array: Any) -> Any:
        return value

    return encode_bfloat16 if array.dtype == numba.uint16 else identity


@_compile_kernel
def _accumulate_moments(x: Any, sums: Any, square_sums: Any) -> None:
    for b in range(x.shape[0]):
        for i in range(x.shape[1]):
            for c in range(x.shape[2]):
                value = np.float64(x[b, i, c])
                sums[b, c] += value
                square_sums[b, c] += value * value


@_compile_kernel
def _center_and_scale(x: Any, mean: Any, gain: Any) -> None:
    for b in range(x.shape[0]):
        for i in range(x.shape[1]):
            for c in range(x.shape[2]):
                x[b, i, c] = (x[b, i, c] - mean[b, c]) * gain[b, c]


@_compile_kernel
def _run_forward_kernel(
    x: Any, scale: Any, shift: Any, residual: Any, min_value: float, standardized: Any, relu_mask: Any
) -> None:
    lower_bound = np.float32(min_value)
    for b in range(x.shape[0]):
        for i in range(x.shape[1]):
            for c in range(x.shape[2]):
                y = x[b, i, c] * scale[b, c] + shift[b, c]
                if residual is not None:
                    y += residual[b, i, c]
                standardized[b, i, c], relu_mask[b, i, c] = _encode_element(x[b, i, c], standardized), y > lower_bound
                x[b, i, c] = lower_bound if y < lower_bound else y  # propagates NaN


@_compile_kernel
def _run_backward_kernel(
    gradient: Any, scale: Any, standardized: Any, relu_mask: Any, d_scale: Any, d_shift: Any
) -> None:
    for b in range(gradient.shape[0]):
        for i in range(gradient.shape[1]):
            for c in range(gradient.shape[2]):
                g = _decode_element(gradient[b, i, c]) * np.float32(relu_mask[b, i, c])
                d_scale[b, c] += g * _decode_element(standardized[b, i, c])
                d_shift[b, c] += g
                gradient[b, i, c] = _encode_element(g, gradient)
                standardized[b, i, c] = _encode_element(g * scale[b, c], standardized)
