"""Batched AugMix (Hendrycks et al., 2020) at severity 1.

At each depth, the chains of all views are sorted by their sampled operation, so that each operation runs once, on a
slice. All random draws, and therefore all shapes, are known on the host: nothing is read back from the device.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from commem.images.transfer import copy_to_device

CHAIN_COUNT, MAX_CHAIN_DEPTH = 3, 3
DRAWS_PER_CHAIN = 2 + 3 * MAX_CHAIN_DEPTH  # weight and length, then an operation, a level and a sign per depth
DRAWS_PER_VIEW = 1 + CHAIN_COUNT * DRAWS_PER_CHAIN
OPERATIONS = (
    "autocontrast",
    "equalize",
    "posterize",
    "solarize",
    "rotate",
    "shear_x",
    "shear_y",
    "translate_x",
    "translate_y",
)
ROTATE, SHEAR, TRANSLATE = 4, 5, 7  # indices into OPERATIONS
NO_OPERATION = len(OPERATIONS)  # for a chain that has ended


def apply_augmix(crops: Tensor, draws: np.ndarray) -> None:
    """Applies AugMix in place to `crops` [n, 3, H, W] in [0, 255], using uniform `draws` [n, DRAWS_PER_VIEW]."""
    chains: np.ndarray = draws[:, 1:].reshape(len(draws), CHAIN_COUNT, DRAWS_PER_CHAIN).swapaxes(0, 1)
    weights = -np.log1p(-chains[..., 0])
    weights *= (1 - draws[:, 0]) / weights.sum(0)  # Dirichlet(1, 1, 1), scaled by a Beta(1, 1) mixing weight
    chains = chains.reshape(-1, DRAWS_PER_CHAIN)
    images = crops.round().to(torch.uint8)
    indices = np.tile(np.arange(len(crops)), CHAIN_COUNT)  # each chain's index into `images`
    for depth in range(MAX_CHAIN_DEPTH):
        operation, level, sign = chains[:, 2 + 3 * depth : 5 + 3 * depth].T
        is_active = chains[:, 1] * MAX_CHAIN_DEPTH >= depth
        operations = np.where(is_active, (operation * len(OPERATIONS)).astype(int), NO_OPERATION)
        signed_levels = (0.1 + 0.9 * level) * np.where(sign < 0.5, -1, 1)
        order = operations.argsort()
        images = apply_operations(images, indices[order], operations[order], signed_levels[order])
        indices = order.argsort()
    device_indices, crop_weights, chain_weights = copy_to_device(
        crops.device, indices, draws[:, 0, None, None, None], weights[..., None, None, None]
    )
    crops.mul_(crop_weights)
    for chain, weight in zip(images.index_select(0, device_indices).chunk(CHAIN_COUNT), chain_weights, strict=True):
        crops.addcmul_(chain, weight)


def apply_operations(images: Tensor, indices: np.ndarray, operations: np.ndarray, levels: np.ndarray) -> Tensor:
    """Returns `images[indices]` (uint8 [n, 3, H, W]), each transformed by its operation at its level.

    `operations` are indices into `OPERATIONS`, or `NO_OPERATION`, in ascending order. `levels` are signed, and their
    magnitudes are on a scale of 0 to 10.
    """
    boundaries = np.searchsorted(operations, [*range(ROTATE + 1), NO_OPERATION])
    autocontrast, equalize, posterize, solarize, warp = map(slice, boundaries, boundaries[1:])
    height, width = images.shape[2:]
    device_indices, thresholds, matrices, x, y = copy_to_device(
        images.device,
        indices,
        255 - (np.abs(levels[solarize, None, None, None]) * 25.6).astype(np.uint8),
        _build_affine_matrices(operations[warp], levels[warp], width, height).transpose(2, 0, 1)[..., None, None],
        (2 * np.arange(width) + 1) / width - 1,
        (2 * np.arange(height)[:, None] + 1) / height - 1,
    )
    images = images.index_select(0, device_indices)
    if len(group := images[autocontrast]):
        _apply_autocontrast(group)
    if len(group := images[equalize]):
        _equalize_histogram(group.flatten(2))
    if len(group := images[posterize]):
        group.bitwise_and_(0xF0)  # 4 bits at any level up to 1
    if len(group := images[solarize]):
        group.bitwise_xor_((group > thresholds).view(torch.uint8).neg_())  # 255 - value, above the threshold
    if len(group := images[warp]):
        grid = matrices[2].addcmul(matrices[1], y).addcmul(matrices[0], x)  # a matmul could use TF32
        group.copy_(F.grid_sample(group.float(), grid.permute(0, 2, 3, 1), align_corners=False).round_())
    return images


def _apply_autocontrast(images: Tensor) -> None:
    minimum = images.amin((2, 3), keepdim=True)
    value_range = images.amax((2, 3), keepdim=True).sub_(minimum)
    is_constant = value_range == 0
    images.copy_(
        images.sub_(minimum.masked_fill_(is_constant, 0)) / value_range.masked_fill_(is_constant, 255).mul(1 / 255)
    )


def _equalize_histogram(channels: Tensor) -> None:
    """Equalizes `channels` [n, 3, pixels] in place, like Pillow.

    A channel with fewer than 255 pixels below its maximum value is unchanged.
    """
    values = channels.long()
    counts = values.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, values.new_ones(1).expand_as(values))
    cumulative_counts = counts.cumsum(2)
    lower_counts = cumulative_counts - counts
    step = lower_counts.gather(2, cumulative_counts.argmax(2, keepdim=True)) // 255
    table = (lower_counts / step).add_(0.5).clamp_(max=255)
    table = torch.where(step == 0, torch.arange(256, dtype=table.dtype, device=table.device), table)
    torch.gather(table.to(torch.uint8), 2, values, out=channels)


def _build_affine_matrices(operations: np.ndarray, levels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Returns affine matrices [n, 2, 3] from output to input coordinates, both in [-1, 1]."""
    matrix = np.tile(np.eye(2, 3), (len(levels), 1, 1))
    angle = np.radians(np.trunc(3 * levels)) * (operations == ROTATE)
    matrix[:, 0, 0] = matrix[:, 1, 1] = np.cos(angle)
    matrix[:, 0, 1], matrix[:, 1, 0] = -np.sin(angle), np.sin(angle)
    for axis, size in enumerate((width, height)):
        shear = 0.03 * levels * (operations == SHEAR + axis)  # the origin is the top left corner
        matrix[:, axis, 1 - axis] += shear
        matrix[:, axis, 2] = shear + 2 * np.trunc(levels * size / 30) / size * (operations == TRANSLATE + axis)
    return matrix
