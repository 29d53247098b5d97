"""The error of ComMem's gradient on a GPU, caused by limiting the backward views and by float16."""

from collections.abc import Iterator, Sequence

import open_clip
import torch
from torch import Tensor

from commem import ComMem
from commem.adaptation.adapter import Adapter
from commem.clip.backbone import Backbone
from harness.bench.operation_counts import IMAGENET_CONFIG
from harness.data import ImageRef


class AllViewsComMem(ComMem):
    backward_views = None


def compare_gradients(
    backbone_name: str, device: torch.device, images: Sequence[ImageRef]
) -> Iterator[dict[str, tuple[float, float]]]:
    """Yields, per image, each variant's cosine and relative error against the float32 gradient over all 64 views."""
    float32_backbone = Backbone(backbone_name, device, "strict")
    float16_backbone = Backbone(backbone_name, device, "float16")
    text = float32_backbone.text.prototypes([[f"a photo of a {name}."] for name in open_clip.IMAGENET_CLASSNAMES])

    def compute_gradient(backbone: Backbone, method: type[ComMem], views: Tensor) -> Tensor:
        encoder = Adapter(backbone.image_encoder, method(text, [IMAGENET_CONFIG]))
        return encoder.gradient(encoder.method.objective(encoder(views))[1])[0]

    for image in images:
        prepared = float32_backbone.preprocess.prepare_image(image.open_image(), IMAGENET_CONFIG)
        views = float32_backbone.preprocess.make_views([prepared], IMAGENET_CONFIG, 0, device)
        expected = compute_gradient(float32_backbone, AllViewsComMem, views)
        gradients = {
            "8 views": compute_gradient(float32_backbone, ComMem, views),
            "8 views, float16": compute_gradient(float16_backbone, ComMem, views),
        }
        yield {
            variant: (
                float(torch.cosine_similarity(actual, expected, 0, 0)),
                float((actual - expected).norm() / expected.norm()),
            )
            for variant, actual in gradients.items()
        }
