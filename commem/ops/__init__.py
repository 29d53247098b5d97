"""Tensor operations that several methods share."""

import functools
import math

from commem.lazy import Tensor, torch

MIN_ONEDNN_MULTIPLY_ADDS = 2**21  # per matrix product; below it the call overhead exceeds the saving


class _CpuCapabilities:
    """The capabilities of this CPU and torch release, probed on first access instead of on import."""

    @functools.cached_property
    def has_onednn(self) -> bool:
        from commem.ops import private

        return (
            torch.backends.mkldnn.is_available()
            and torch.backends.cpu.get_cpu_capability().startswith("AVX")
            and private.has_working_operators(torch.float32)
        )

    @functools.cached_property
    def has_bfloat16(self) -> bool:
        """Whether the CPU has bfloat16 matrix multiplication, which has twice the throughput of float32."""
        from commem.ops import private

        return self.has_onednn and private.has_cpu_bfloat16() and private.has_working_operators(torch.bfloat16)


CPU = _CpuCapabilities()


def can_use_onednn(x: Tensor) -> bool:
    """Returns True if oneDNN can be called directly on `x`. torch's float32 default, MKL, is half as fast on AMD."""
    return x.device.type == "cpu" and x.dtype in (torch.float32, torch.bfloat16) and CPU.has_onednn


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns [B, M, K] @ [B, K, N], using the fastest kernel for the size. It is not differentiable."""
    if not can_use_onednn(a):
        return torch.bmm(a, b)
    if a.shape[1] * a.shape[2] * b.shape[2] < MIN_ONEDNN_MULTIPLY_ADDS:
        # With B = 1, bmm would split the product across threads and round differently, so it is padded to B = 2.
        return torch.bmm(a, b) if len(a) > 1 else torch.bmm(a.expand(2, -1, -1), b.expand(2, -1, -1))[:1]
    products = [torch.ops.mkldnn._linear_pointwise(x, y.T, None, "none", [], "") for x, y in zip(a, b, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def dot(vectors: Tensor, f: Tensor) -> Tensor:
    """Returns the dot products [B, M] of each run's `vectors` [B, M, D] with its `f` [B, D]."""
    return torch.bmm(f[:, None], vectors.mT)[:, 0]


def l2_norm(x: Tensor) -> Tensor:
    """Returns the L2 norm over the last dimension, with keepdim, clamped to be nonzero."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)


def l2_normalize(x: Tensor) -> Tensor:
    return x / l2_norm(x)


def project_to_tangent(gradient: Tensor, f: Tensor) -> Tensor:
    """Returns the component of `gradient` orthogonal to the unit vector `f`, which survives L2 normalization."""
    return gradient - (gradient * f).sum(-1, keepdim=True) * f


def entropy(logits: Tensor) -> Tensor:
    """Returns the entropy in nats of softmax(logits), over the last dimension (Eq. 6)."""
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def entropy_gradient(logits: Tensor) -> Tensor:
    """Returns d entropy / d logits."""
    log_p = logits.log_softmax(-1)
    p = log_p.exp()
    return p * ((p * log_p).sum(-1, keepdim=True) - log_p)


def scaled_entropy(nats: Tensor, class_count: int) -> Tensor:
    """Returns `nats` / log2(C), the scale of TDA's and DPE's thresholds. Its maximum is 0.693, not 1."""
    return nats / math.log2(class_count)


def affinity(similarity: Tensor, alpha: Tensor | float, beta: Tensor | float) -> Tensor:
    """Returns A(s) = alpha * exp(-beta * (1 - s)) for s = `similarity`."""
    return alpha * ((similarity - 1) * beta).exp()


def adam_first_step(start: Tensor, gradient: Tensor, lr: Tensor | float, eps: Tensor | float) -> Tensor:
    """Returns `start` plus a zero-initialized residual after one AdamW step: exactly start - lr * g / (|g| + eps).

    `gradient` is overwritten, which saves a pass over memory.
    """
    buffer = gradient.abs().add_(eps)
    gradient.div_(buffer)
    if isinstance(lr, torch.Tensor):
        return torch.addcmul(start, gradient, lr, value=-1, out=buffer)
    return torch.add(start, gradient, alpha=-lr, out=buffer)
