"""DiffTPT (Feng et al., 2023): TPT on an image's crops and on variations of it made by a diffusion model."""

from dataclasses import dataclass
from typing import ClassVar

from commem import ops
from commem.lazy import Tensor, torch
from commem.methods.confidence import compute_confident_weights, floor_fraction, mask_lowest
from commem.methods.tpt import TPT, TPTConfig
from commem.settings import MAX_VIEWS, Settings, setting


@dataclass(frozen=True, kw_only=True)
class DiffTPTConfig(TPTConfig):
    views: int = setting(65, low=1, high=MAX_VIEWS)
    confident: float = setting(0.3, above=0, high=1)  # of those that pass `similar`, and the centre view
    steps: int = setting(4, low=1, high=1000)

    similar: float = setting(0.8, low=0, high=1)  # the share of views kept for their likeness to the centre one
    generated: int = setting(63, low=1, high=MAX_VIEWS)  # variations of each image, which follow its `views`
    variations: str = ""  # the folder that holds them

    multi_view_fields: ClassVar[tuple[str, ...]] = (
        Settings.multi_view_fields
    )  # the variations are always there to choose among

    @property
    def generated_view_count(self) -> int:
        return self.generated

    @property
    def generated_view_directory(self) -> str:
        return self.variations


class DiffTPT(TPT):
    """The variations arrive as further views. Those whose logits are least like the centre view's are dropped."""

    Config = DiffTPTConfig
    title = "DiffTPT"

    def select_views(self, logits: Tensor) -> Tensor:
        directions = ops.l2_normalize(logits)
        distance = -ops.dot(directions, directions[:, 0])
        distance[:, 0] = -torch.inf
        alike = mask_lowest(distance, 1 + floor_fraction(self.column("similar"), logits.shape[1] - 1))
        return compute_confident_weights(ops.entropy(logits), self.confident, candidate_mask=alike)
