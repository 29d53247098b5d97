"""Synthetic features and tiny CLIP models for tests."""

import json

import open_clip
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize

TEXT_CONFIG = {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
VISION_CONFIGS = {
    "resnet": {"image_size": 32, "layers": [1, 2, 1, 1], "width": 4, "head_width": 32, "patch_size": None},
    "vit": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
    "pooled": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8, "pool_type": "avg"},
}


def make_features(step_count, views=1, classes=6, width=24, seed=0, dtype=torch.float64):
    """Returns text prototypes [C, D] and a stream [T, N, D] with CLIP's geometry: a narrow range of cosines."""
    generator = torch.Generator().manual_seed(seed)

    def sample_unit_vectors(*shape):
        return normalize(torch.randn(*shape, width, generator=generator, dtype=dtype), dim=-1)

    centers, text_offset, image_offset = sample_unit_vectors(classes), sample_unit_vectors(1), sample_unit_vectors(1)
    labels = torch.randint(classes, (step_count,), generator=generator)
    images = image_offset + 0.2 * centers[labels, None] + 0.2 * sample_unit_vectors(step_count, 1)
    images = images + 0.1 * sample_unit_vectors(step_count, views)
    return normalize(text_offset + 0.2 * centers, dim=-1), normalize(images, dim=-1)


def write_tiny_clip(directory, tower_type="resnet", seed=0, tau=0.01):
    """Writes a tiny random CLIP in open_clip's format, and returns `directory`, a valid value for `--backbones`."""
    config = {"embed_dim": 24, "quick_gelu": True, "vision_cfg": VISION_CONFIGS[tower_type], "text_cfg": TEXT_CONFIG}
    torch.manual_seed(seed)
    model = open_clip.CLIP(**config)
    for layer in model.visual.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(0.1, 0.1)
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.visual.train()(torch.nn.functional.interpolate(torch.randn(64, 3, 8, 8) * 1.5 - 0.5, 32))
        model.logit_scale.fill_(-torch.tensor(tau).log())
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return directory
