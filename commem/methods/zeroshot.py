"""CLIP without adaptation."""

from commem.lazy import Tensor
from commem.methods.batched import BatchedMethod


class ZeroShot(BatchedMethod):
    """Scores the center view against the text prototypes."""

    title = "Zero-shot"
    state = ()

    def classify_batch(self, features: Tensor) -> Tensor:
        return self.compute_text_logits(features[:, :1])[:, :, 0]
