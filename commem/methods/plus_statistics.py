"""The running statistics with which `commem_plus` detects a non-i.i.d. stream. docs/method.md explains the design."""

from commem import ops
from commem.lazy import Tensor, torch

RECENT_RATE = 0.2  # the rate of the short-term moving average of the predictions
AUTOCORRELATION_WINDOW = 500  # samples over which the label autocorrelation is estimated
LONG_TERM_WINDOW = 200  # samples per class in the long-term mean prediction
MAX_AUTOCORRELATION = 0.98
DRIFT_WINDOW = 100  # samples in the running mean of dL/df
DUPLICATE_WINDOW = 32  # the number of recent features that a frame is compared with
DUPLICATE_COSINE = 0.999  # a frame is a duplicate if its cosine to one of them exceeds this


class DuplicateDetector:
    """Detects duplicates of recent frames, such as those from a frozen camera."""

    state = ("features", "count")

    def __init__(self, run_count: int, width: int, like: Tensor) -> None:
        self.run_indices = torch.arange(run_count, device=like.device)
        self.features = like.new_zeros(run_count, DUPLICATE_WINDOW, width)
        self.count = torch.zeros_like(self.run_indices)

    def is_new(self, f: Tensor) -> Tensor:
        """Records `f` [B, D], and returns a mask [B] of the runs in which it is not a duplicate.

        A duplicate overwrites its match, so that the stored feature tracks changes of the encoder.
        """
        cosine, match_index = ops.dot(self.features, f).max(-1)
        new_mask = ~(cosine > DUPLICATE_COSINE)
        self.features[self.run_indices, torch.where(new_mask, self.count % DUPLICATE_WINDOW, match_index)] = f
        self.count += new_mask
        return new_mask


class PredictionHistory:
    """Estimates the label autocorrelation from the predictions. `usual` and `recent` are their long and short means."""

    state = ("usual", "recent", "moments", "count")

    def __init__(self, run_count: int, class_count: int, like: Tensor) -> None:
        self.class_count = class_count
        self.usual, self.recent = (like.new_full((run_count, class_count), 1 / class_count) for _ in range(2))
        self.moments, self.count = like.new_zeros(run_count, 2), like.new_zeros(run_count, 1)

    def estimate_autocorrelation(self) -> Tensor:
        """Returns the autocorrelation [B, 1]: 0 on a shuffled stream, and near 1 on a stream sorted by class."""
        return (self.moments[:, :1] / (self.moments[:, 1:] + 1e-9)).clamp(0, MAX_AUTOCORRELATION)

    def record_predictions(self, p: Tensor, sample_weight: Tensor) -> None:
        """Records the probabilities `p` [B, C] in the runs where `sample_weight` [B, 1] is 1, and not where it is 0."""
        deviation = self.recent - self.usual  # `moments` are those of a regression of the next prediction on it
        products = torch.stack([((p - self.usual) * deviation).sum(-1), deviation.square().sum(-1)], -1)
        self.moments.lerp_(products, sample_weight / (self.count + 10).clamp_max(AUTOCORRELATION_WINDOW))
        window = (self.count + 2 + self.class_count).clamp_max(LONG_TERM_WINDOW * self.class_count)
        self.usual.lerp_(p, sample_weight / window)
        self.recent.lerp_(p, sample_weight * RECENT_RATE)
        self.count += sample_weight


class CollapseGuard:
    """Prevents the encoder from minimizing entropy by shifting all features toward the same few classes."""

    state = ("drift", "count")

    def __init__(self, run_count: int, width: int, like: Tensor) -> None:
        self.drift, self.count = like.new_zeros(run_count, width), like.new_zeros(run_count, 1)

    def center_gradient(self, df: Tensor, fraction: Tensor, sample_weight: Tensor) -> Tensor:
        """Returns `df` [B, D] minus `fraction` of its running mean, the component that would shift all features."""
        centered = df - fraction * self.drift
        self.count += sample_weight
        self.drift.lerp_(df, sample_weight / (self.count + 1).clamp_max(DRIFT_WINDOW))
        return centered
