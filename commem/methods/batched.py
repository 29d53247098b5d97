"""The base class of methods that score all images against the same text prototypes, and can therefore batch them."""

from abc import abstractmethod
from typing import Any

from commem.lazy import Tensor, torch
from commem.method import Method

# The maximum size of a batch's largest tensor. On a CPU, that tensor should fit in the cache.
MAX_CPU_ELEMENTS, MAX_GPU_ELEMENTS = 2**19, 2**26


class BatchedMethod(Method):
    def __init__(self, text: Tensor, configs: Any = None) -> None:
        from commem.clip.encoders.layers import FrozenLinear  # deferred, because it imports torch

        super().__init__(text, configs)
        self.tau = self.column("tau")
        self.text_similarity = FrozenLinear(self.prototypes, None, self.dtype)  # [..., D] -> [..., C]

    @abstractmethod
    def classify_batch(self, features: Tensor) -> Tensor:
        """Implements `run` for one batch of images: [T, N, D] -> [T, B, C]."""

    def count_peak_elements(self, view_count: int) -> int:
        """Returns the size of the largest tensor in `classify_batch`, per image and run."""
        return view_count * max(self.prototypes.shape)

    def compute_text_logits(self, features: Tensor) -> Tensor:
        """Returns the zero-shot logits of each view in each run: [T, N, D] -> [T, B, N, C]."""
        return self.text_similarity(features)[:, None] / self.tau[..., None]

    def adapt(self, views: Tensor) -> Tensor:
        return self.classify_batch(views[None])[0]

    def run(self, features: Tensor) -> Tensor:
        max_elements = MAX_CPU_ELEMENTS if self.device.type == "cpu" else MAX_GPU_ELEMENTS
        batch_size = max(1, max_elements // (len(self.configs) * self.count_peak_elements(features.shape[1])))
        return torch.cat([self.classify_batch(batch) for batch in features.split(batch_size)])
