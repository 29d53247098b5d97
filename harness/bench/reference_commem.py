"""The reference implementation of ComMem, on open_clip with autograd and torch's AdamW.

It runs one configuration at a time, with one forward and one backward pass. Only the normalization layers require
gradients. On CUDA, the encoders run under float16 autocast.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from commem import Config
from harness.bench.reference_baselines import entropy


def make_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.float16, enabled=device.type == "cuda")


def sparsity_loss(prototypes: Tensor) -> Tensor:
    cosines, n = prototypes @ prototypes.T, len(prototypes)
    return (cosines.square().sum() - cosines.diagonal().square().sum()) / max(1, n * (n - 1))


def copy_trainable_tower(tower: Any) -> tuple[Any, list[Tensor]]:
    """Returns a copy of `tower` in which only the normalization layers require gradients, and their parameters."""
    norm_types = (nn.BatchNorm2d, nn.LayerNorm)
    frozen = [p for m in tower.modules() if not isinstance(m, norm_types) for p in m.parameters(recurse=False)]
    tower = copy.deepcopy(tower, {id(parameter): parameter for parameter in frozen})
    return tower, [p.requires_grad_() for m in tower.modules() if isinstance(m, norm_types) for p in m.parameters()]


class ReferenceComMem:
    """ComMem with the default update rules. It adapts a copy of `tower`, if one is given."""

    def __init__(self, text: Tensor, config: Config, tower: Any = None) -> None:
        self.text, self.config, self.tower = text, config, None
        self.cache: dict[int, list[tuple[float, Tensor]]] = {}
        if tower is not None:
            self.tower, norm_parameters = copy_trainable_tower(tower)
            self.norm_optimizer = torch.optim.AdamW(norm_parameters, config.lr_n, weight_decay=0)

    @torch.no_grad()
    def update_detailed_memory(self, f: Tensor) -> None:
        logits = self.text @ f / self.config.tau
        sample_entropy, entries = entropy(logits).item(), self.cache.setdefault(int(logits.argmax()), [])
        if len(entries) < self.config.k:
            entries.append((sample_entropy, f))
        elif sample_entropy < entries[-1][0]:
            mean = torch.stack([feature for _, feature in entries]).mean(0)
            entries[-1] = (sample_entropy, normalize(mean.lerp(f, self.config.lambda_hpc), dim=0))
        entries.sort(key=lambda entry: entry[0])

    @torch.enable_grad()
    def step(self, views: Tensor) -> Tensor:
        config = self.config
        if self.tower is not None:
            with make_autocast(views.device):
                views = self.tower(views)
        views = normalize(views.float(), dim=-1)
        weights = (-entropy(views.detach() @ self.text.T / config.tau) / config.tau_e).softmax(0)
        f = normalize(weights @ views, dim=0)
        self.update_detailed_memory(f.detach())

        labels = torch.tensor(list(self.cache), device=f.device)
        means = torch.stack([torch.stack([entry[1] for entry in entries]).mean(0) for entries in self.cache.values()])
        residuals = [torch.zeros_like(prototypes, requires_grad=True) for prototypes in (self.text, means)]
        groups = [{"params": [residuals[0]], "lr": config.lr_t}, {"params": [residuals[1]], "lr": config.lr_v}]
        optimizer = torch.optim.AdamW(groups, eps=config.adam_eps)

        def forward() -> tuple[Tensor, Tensor, Tensor]:
            text, visual = normalize(self.text + residuals[0], dim=-1), normalize(means + residuals[1], dim=-1)
            affinity = config.alpha * (-config.beta * (1 - visual @ f)).exp()
            return (text @ f / config.tau).index_add(0, labels, affinity), text, visual

        logits, text, visual = forward()
        pair_logits, targets = text[labels] @ visual.T / config.tau_c, torch.arange(len(labels), device=f.device)
        align = cross_entropy(pair_logits, targets) + cross_entropy(pair_logits.T, targets)
        sparse = sparsity_loss(text) + sparsity_loss(visual)
        (entropy(logits) + config.lambda_align * align + config.lambda_sparse * sparse).backward()
        optimizer.step()
        if self.tower is not None:
            self.norm_optimizer.step()
            self.norm_optimizer.zero_grad()
        with torch.no_grad():
            logits, text, _ = forward()
            if entropy(logits) / math.log2(len(text)) < config.tau_conf:
                self.text = normalize(self.text.lerp(text, config.lambda_nc), dim=-1)
        return logits


@torch.no_grad()
def compute_reference_prototypes(
    model: Any, tokenizer: Any, prompts: Sequence[Sequence[str]], device: torch.device
) -> Tensor:
    with make_autocast(device):
        features = [model.encode_text(tokenizer(list(texts)).to(device), normalize=True) for texts in prompts]
    return normalize(torch.stack([class_features.float().mean(0) for class_features in features]), dim=-1)
