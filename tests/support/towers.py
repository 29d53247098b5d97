"""Tiny image towers, and streams of random images for them."""

import torch
from torch.nn.functional import normalize

from commem import Config
from commem.clip.backbone import load_open_clip_model
from commem.clip.weights import resolve_weights

TOWER_TYPES = ["resnet", "vit", "pooled"]
ADAPTING_CONFIG = Config(lr_n=1e-4, lr_t=1e-3, tau=0.1, tau_c=0.1, tau_conf=0.4)


def make_tower_and_inputs(model_directory, step_count, views, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    text = normalize(torch.randn(5, 24, generator=generator, dtype=dtype), dim=-1)
    images = torch.randn(step_count, views, 3, 32, 32, generator=generator, dtype=dtype)
    return load_open_clip_model(resolve_weights(model_directory)).visual.to(dtype), text, images


def run_stream(method, images):
    return torch.stack([method.step(views) for views in images])
