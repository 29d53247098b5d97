"""Probes of the private torch operators that the CPU path calls, which any torch release may remove or change.

Each is called as the encoders call it, on integers small enough that the result is exact even in bfloat16.
"""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


def has_cpu_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()  # its name in older releases


def has_working_operators(dtype: torch.dtype) -> bool:
    """Returns True if every private operator exists and is correct in `dtype`. Otherwise warns with the reason."""
    with ThreadPoolExecutor(1) as pool:  # the caller's autocast, default device and tracing are thread-local
        error = pool.submit(_check_operators, dtype).exception()
    if error:
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"torch {torch.__version__}'s private CPU operators fail in {dtype} ({reason}); using slower operators.",
            RuntimeWarning,
            stacklevel=2,
        )
    return error is None


def _check_operators(dtype: torch.dtype) -> None:
    bfloat16_probes = [_probe_softmax_gradient] if dtype == torch.bfloat16 else []
    for probe in (_probe_linear, _probe_convolution, *bfloat16_probes):
        for actual, expected in probe(dtype):
            if actual.dtype != dtype or not torch.equal(actual.double(), expected):
                raise ArithmeticError(f"incorrect result in {probe.__name__}")


def _make_integer_tensors(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, shape, generator=generator, dtype=dtype) for shape in shapes]


def _probe_linear(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    onednn = torch.ops.mkldnn
    x, weight, bias = _make_integer_tensors(dtype, (2, 3, 8), (5, 8), (5,))
    product, packed = x.double() @ weight.double().T, onednn._reorder_linear_weight(weight, 256)
    yield onednn._linear_pointwise(x, packed, bias, "none", [], ""), product + bias
    yield onednn._linear_pointwise(x[0], weight.T.contiguous().T, None, "none", [], ""), product[0]


def _probe_convolution(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    onednn = torch.ops.mkldnn
    *tensors, bias = _make_integer_tensors(dtype, (2, 3, 5, 5), (4, 3, 3, 3), (2, 4, 3, 3), (4,))
    x, weight, residual = (tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors)
    geometry = ([1, 1], [2, 2], [1, 1], 1)  # padding, stride, dilation, groups
    conv = (x, onednn._reorder_convolution_weight(weight, *geometry, list(x.shape)), bias, *geometry)
    y = torch.nn.functional.conv2d(x.double(), weight.double(), bias.double(), stride=2, padding=1)
    yield onednn._convolution_pointwise(*conv, "none", [], ""), y
    yield onednn._convolution_pointwise(*conv, "relu", [], ""), y.relu()
    for activation, expected in ((None, y + residual), ("relu", (y + residual).relu())):
        yield onednn._convolution_pointwise_.binary(residual.clone(), *conv, "add", 1.0, activation, [], ""), expected


def _probe_softmax_gradient(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    (gradient,) = _make_integer_tensors(dtype, (3, 4))
    weights = torch.tensor([[1 / 2, 1 / 4, 1 / 8, 1 / 8]] * 3, dtype=torch.float64)
    expected = weights * (gradient - (gradient * weights).sum(-1, keepdim=True))
    yield torch._softmax_backward_data(gradient, weights.to(dtype), -1, dtype), expected
