"""cuDNN's fused convolution, bias, residual and ReLU kernel, which saves two or three passes over memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from commem.speedups import Speedup

RELATIVE_TOLERANCE = {torch.float16: 1e-2, torch.float32: 1e-4}  # relative to the maximum absolute output


class FusedConvolution:
    """Verifies each shape on first use, since cuDNN selects a kernel per shape. Any mismatch disables fusion."""

    def __init__(self) -> None:
        self.speedup, self.verified_shapes = Speedup("cuDNN fusion"), set[object]()

    def is_supported(self, x: Tensor) -> bool:
        return x.is_cuda and x.dtype in RELATIVE_TOLERANCE and not self.speedup.failure_reason

    def __call__(self, conv: Any, x: Tensor, residual: Tensor | None, run_unfused: Callable[[], Tensor]) -> Tensor:
        """Returns ReLU of `conv(x)` plus `residual`. `run_unfused` computes the reference result."""
        padding, stride, dilation, groups = conv.geometry

        def run_fused() -> Tensor:
            arguments = conv.bias, stride, padding, dilation, groups
            if residual is None:
                return torch.cudnn_convolution_relu(x, conv.weight, *arguments)
            return torch.cudnn_convolution_add_relu(x, conv.weight, residual, 1.0, *arguments)

        key = x.device, x.dtype, x.shape, conv.weight.shape, *stride, residual is None
        if key in self.verified_shapes:
            return run_fused()
        expected = run_unfused()
        if (max_value := expected.abs().max()).isfinite():  # a diverged run cannot verify the kernel
            atol = RELATIVE_TOLERANCE[x.dtype] * float(max_value)
            if self.speedup.run_check(lambda: torch.testing.assert_close(run_fused(), expected, rtol=0, atol=atol)):
                self.verified_shapes.add(key)
                return run_fused()  # matches later calls, so that the result is independent of call order
        return expected


FUSION = FusedConvolution()
