"""The definition of patch attention."""

from itertools import pairwise

import torch
from torch import Tensor

from cuda_ops.attention.patches import Patches
from cuda_ops.attention.rotary import Rotary


def compute_position_bias(table: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Returns (..., heads, Q, K) from a (3, 2 * radius + 1, heads) table and cells (..., Q or K, 3)."""
    radius = table.shape[1] // 2
    indices = (queries[..., :, None, :] - keys[..., None, :, :]).clamp(-radius, radius) + radius
    return (table[0][indices[..., 0]] + table[1][indices[..., 1]] + table[2][indices[..., 2]]).movedim(-1, -3)


def patch_attention(
    qkv: Tensor,
    patches: Patches,
    offset: Tensor,
    bias_table: Tensor | None = None,
    rotary: Rotary | None = None,
) -> Tensor:
    if rotary is not None:  # a pair of channels is a complex number
        angles = (rotary.positions.to(qkv.dtype)[:, :, None] * rotary.frequencies).flatten(1)
        pairs = torch.view_as_complex(qkv[:, :2].unflatten(-1, (-1, 2)).contiguous())
        rotated = torch.view_as_real(pairs * torch.exp(1j * angles)[:, None, None])
        qkv = torch.cat([rotated.flatten(-2), qkv[:, 2:]], 1)
    out = torch.zeros_like(qkv[:, 0])
    for cloud_start, cloud_end in pairwise([0, *offset.tolist()]):
        cloud_rows = patches.order[cloud_start:cloud_end].long()
        for start in range(0, len(cloud_rows), patches.size):
            queries = cloud_rows[start : start + patches.size]
            keys = cloud_rows[: start + patches.size][-patches.size :]
            scores = torch.einsum("qhc,khc->hqk", qkv[queries, 0], qkv[keys, 1]) * qkv.shape[-1] ** -0.5
            if bias_table is not None:
                scores = scores + compute_position_bias(bias_table, patches.grid[queries], patches.grid[keys])
            out[queries] = torch.einsum("hqk,khc->qhc", scores.softmax(-1), qkv[keys, 2])
    return out
