"""A literal implementation of Algorithm 1 with lists, autograd and AdamW. It shares no code with `commem`."""

import copy
import math

import torch
from torch.nn.functional import normalize


def entropy(logits):
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def compute_update_rate(rule, ema, update_number):
    return {"ema": ema, "cumulative": 1 / (update_number + 1), "full": 1.0}[rule]


def sparsity_loss(prototypes):
    n = len(prototypes)
    if n < 2:
        return 0.0
    return (prototypes @ prototypes.T)[~torch.eye(n, dtype=torch.bool)].square().sum() / (n * (n - 1))


class LiteralComMem:
    entropy_weight = 1

    def __init__(self, text, config, tower=None):
        self.text, self.config = normalize(text, dim=-1), config
        self.cache = {label: [] for label in range(len(text))}
        self.replacements = dict.fromkeys(self.cache, 0)
        self.consolidations = 0
        self.tower, self.norms = copy.deepcopy(tower), []
        if tower is not None:
            layers = [
                module
                for module in self.tower.modules()
                if isinstance(module, torch.nn.BatchNorm2d | torch.nn.LayerNorm)
            ]
            self.norms = [p.requires_grad_() for layer in layers for p in layer.parameters()]
            self.pretrained = [p.detach().clone() for p in self.norms]
            self.optimizer = torch.optim.AdamW(self.norms, lr=config.lr_n, weight_decay=0)

    def step(self, views):
        config = self.config
        views = normalize(views if self.tower is None else self.tower(views), dim=-1)
        weights = (-entropy(views @ self.text.T / config.tau) / config.tau_e).softmax(0).detach()
        backward_indices = weights.argsort(descending=True, stable=True)[:8]
        views = torch.stack([view if i in backward_indices else view.detach() for i, view in enumerate(views)])
        f = normalize(weights @ views, dim=0)
        self.update_detailed_memory(f.detach())

        active_labels = [label for label, entries in self.cache.items() if entries]
        visual = torch.stack(
            [torch.stack([entry for entry, _ in self.cache[label]]).mean(0) for label in active_labels]
        )
        delta_t = torch.zeros_like(self.text, requires_grad=True)
        delta_v = torch.zeros_like(visual, requires_grad=True)
        groups = [{"params": [delta_t], "lr": config.lr_t}, {"params": [delta_v], "lr": config.lr_v}]
        optimizer = torch.optim.AdamW(groups, eps=config.adam_eps)

        def forward():
            t, v = normalize(self.text + delta_t, dim=-1), normalize(visual + delta_v, dim=-1)
            z = f @ t.T / config.tau
            return (
                z.index_add(0, torch.tensor(active_labels), config.alpha * torch.exp(-config.beta * (1 - f @ v.T))),
                t,
                v,
            )

        z, t, v = forward()
        pair_logits = t[active_labels] @ v.T / config.tau_c
        align = -(pair_logits.log_softmax(1).diagonal() + pair_logits.log_softmax(0).diagonal()).mean()
        loss = (
            self.entropy_weight * entropy(z)
            + config.lambda_align * align
            + config.lambda_sparse * (sparsity_loss(t) + sparsity_loss(v))
        )
        loss.backward()
        optimizer.step()
        if self.norms:
            self.step_norms()

        with torch.no_grad():
            z, t, _ = forward()
            if entropy(z) / math.log2(len(t)) < config.tau_conf and config.nc_rule != "none":
                self.consolidations += 1
                rate = compute_update_rate(config.nc_rule, config.lambda_nc, self.consolidations)
                self.text = normalize((1 - rate) * self.text + rate * t, dim=-1)
        return z

    def step_norms(self):
        if self.config.reset_norms:
            for parameter, pretrained in zip(self.norms, self.pretrained, strict=True):
                parameter.data.copy_(pretrained)
            self.optimizer.state.clear()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def update_detailed_memory(self, f):
        config = self.config
        logits = f @ self.text.T / config.tau
        label, sample_entropy = int(logits.argmax()), float(entropy(logits))
        entries = self.cache[label]
        if len(entries) < config.k:
            entries.append((f, sample_entropy))
            return
        worst_index = max(range(len(entries)), key=lambda i: entries[i][1])
        if sample_entropy < entries[worst_index][1] and config.hpc_rule != "none":
            self.replacements[label] += 1
            rate = compute_update_rate(config.hpc_rule, config.lambda_hpc, self.replacements[label])
            mean = torch.stack([entry for entry, _ in entries]).mean(0)
            entries[worst_index] = (normalize((1 - rate) * mean + rate * f, dim=0), sample_entropy)
