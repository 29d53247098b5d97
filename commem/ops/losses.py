"""Gradients of the prototype losses, in closed form.

Each loss is a function of the cosines between prototypes, so its gradient for one prototype is a weighted sum of the
others. These functions return the weights, and one matrix product then gives the gradient of the whole of Eq. 14.
"""

from commem.lazy import Tensor, torch


def compute_contrastive_weights(cosines: Tensor, pair_mask: Tensor, tau_c: Tensor, symmetric: bool = True) -> Tensor:
    """Returns d L_align / d cosines (Eq. 16), for text-by-visual `cosines` [B, C, C].

    `pair_mask` is True where both classes have entries. The loss has a softmax over text prototypes for each visual
    prototype and, if `symmetric`, a softmax over visual prototypes for each text prototype.
    """
    logits = torch.where(pair_mask, cosines / tau_c, torch.finfo(cosines.dtype).min)
    weights = logits.mT.softmax(-1).mT
    if symmetric:
        weights = logits.softmax(-1).add_(weights)
    weights.diagonal(dim1=1, dim2=2).sub_(1 + symmetric)
    active_class_count = pair_mask.diagonal(dim1=1, dim2=2).sum(-1).clamp_min(1)[:, None, None]
    return weights.mul_(pair_mask).div_(active_class_count * tau_c)


def compute_sparsity_scale(count: Tensor | int) -> Tensor | float:
    """Returns s in d L_sparse / d p_i = s * sum over j != i of (p_i . p_j) p_j (Eq. 17); zero if `count` < 2."""
    pair_count = count * (count - 1)
    return 4 * (pair_count > 0) / (pair_count + (pair_count == 0))
